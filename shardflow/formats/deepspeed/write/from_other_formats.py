"""Restates another format's checkpoint, from its common fields, as DeepSpeed would have saved it."""

from collections import OrderedDict
from typing import Any

from shardflow.checkpoint.dtypes import DTYPES
from shardflow.checkpoint.experts import parse_expert
from shardflow.checkpoint.leaves import Leaf, nested
from shardflow.checkpoint.model import Checkpoint, ParameterGroup, Role, Tensor
from shardflow.checkpoint.pieces import Whole
from shardflow.checkpoint.topology import Topology
from shardflow.checkpoint.training import TrainingState
from shardflow.checkpoint.values import Global, Record, Storage, as_number
from shardflow.containers.stored import Stored
from shardflow.containers.torch_zip.writer import NewStorage
from shardflow.errors import UnsupportedError, UsageError
from shardflow.formats.deepspeed.checkpoint import DEEPSPEED_KEYS, DeepSpeedCheckpoint, DeepSpeedState
from shardflow.formats.deepspeed.config import Config
from shardflow.formats.state_dict.groups import order_doubt
from shardflow.formats.state_dict.training_state import is_adam, step_as_int
from shardflow.text import format_path, some
from shardflow.transforms.renaming import unpadded

#: The release whose layout is written. Its loader wants to find a version.
_DEEPSPEED_VERSION = "0.20.3"
_PRECISIONS = ("float32", "bfloat16", "float16")
_SCHEDULER_KEYS = ("lr_scheduler", "scheduler", "lr_scheduler_state_dict", "scheduler_state_dict")
_SCALE_KEYS = ("scaler.scale", "grad_scaler.scale")


def as_deepspeed(
    source: Checkpoint, job: Config | None, notes: list[str], by_name: bool = False
) -> DeepSpeedCheckpoint:
    """Return a ZeRO-3 checkpoint of whole tensors. `by_name` says that the target's loader needs no parameter order."""
    _require_training_state(source, by_name)
    masters = source.with_role(Role.MASTER)
    precision = _precision(source, job, notes)
    scalars = {
        name: {key: step_as_int(value) if key == "step" else value for key, value in saved.items()}
        for name, saved in ({tensor.name: dict[str, Any]() for tensor in masters} | source.scalars).items()
    }
    steps = [step for saved in scalars.values() if type(step := saved.get("step")) is int]
    step = max(steps, default=0) if source.training.step is None else source.training.step
    config = {
        "zero_optimization": {"stage": 3},
        "bf16": {"enabled": precision == "bfloat16"},
        "fp16": {"enabled": precision == "float16"},
    }
    parameters = {tensor.name for tensor in source.with_role(Role.MASTER, Role.FROZEN)}
    state = _client_state(source, job, step, notes) | {
        "module": _module(source, precision),
        "buffer_names": [name for name in source.entries() if source.find(Role.BUFFER, source.aliases.get(name, name))],
        "optimizer": None,
        "param_shapes": [],
        "shared_params": {alias: name for alias, name in source.aliases.items() if name in parameters},
        "global_steps": step,
        "dp_world_size": source.topology.dp,
        "mp_world_size": 1,
        "ds_config": config,
        "ds_version": _DEEPSPEED_VERSION,
    }
    if not by_name:
        notes.append(
            "DeepSpeed loads by position, so the job's optimizer must hold the same groups in the same order. "
            "For other groups, give them with --param-groups."
        )
        source.warnings += order_doubt(source)
    if source.unpadded_rows:
        notes.append(f"The source's vocabulary padding is removed from {some(source.unpadded_rows)}.")
    if differing := [*source.differing, *map(format_path, source.training.differing)]:
        notes.append(f"These differ by rank, and rank 0's are written: {some(differing)}.")
    notes += [
        f"{what} has no place in a DeepSpeed checkpoint, and is left out." for what in source.training.not_portable
    ]
    native = DeepSpeedState(
        model_state=state,
        config=Config(config, f"the settings of {source.url}"),
        stage=3,
        optimizer_state=_loss_scaling(source, job) if precision == "float16" else {},
        round_robin=False,
        parameter_alignment=False,
        working_dtypes={tensor.name: precision for tensor in masters},
        has_all_frozen=True,
        widen=True,
    )
    return Checkpoint(
        format="deepspeed",
        url=source.url,
        tag=f"global_step{step}",
        topology=Topology(dp=source.topology.dp),
        sources=source.sources,
        # The writers cast the working weights from the masters, as DeepSpeed's loader does.
        tensors={key: unpadded(source, t) for key, t in source.tensors.items() if t.role is not Role.WEIGHT},
        aliases=source.aliases,
        groups=[ParameterGroup(group.names, _settings(source, group)) for group in source.groups],
        scalars=scalars,
        side_files=source.side_files,
        warnings=source.warnings,
        account=source.account,
        architecture=source.architecture,
        training=TrainingState(step=step),
        pickle_protocol=source.pickle_protocol,
        order_given=source.order_given,
        native=native,
    )


def _settings(source: Checkpoint, group: ParameterGroup) -> dict[str, Any]:
    """Add the key that DeepSpeed's own Adam reads and torch's lacks, since a load replaces the job's groups."""
    settings = dict(group.settings or {})
    if is_adam(source, group):
        settings.setdefault("bias_correction", True)
    return settings


def _require_training_state(source: Checkpoint, by_name: bool) -> None:
    """Refuse a source that a job could not resume from. Name all that it lacks, each with the option that gives it."""
    if problem := source.masters_problem or source.optimizer_problem or source.settings_problem:
        raise UnsupportedError(problem)
    masters = source.with_role(Role.MASTER)
    if not source.groups or not masters:
        raise UnsupportedError(
            f"{source.url} holds weights and no optimizer, and a DeepSpeed checkpoint needs both.\n"
            "To start a job from these weights, `export` them and load them before deepspeed.initialize."
        )
    if experts := [tensor.name for tensor in masters if parse_expert(tensor.name)]:
        raise UnsupportedError(
            f"{source.url} holds the experts of DeepSpeed's MoE layer, such as {experts[0]}, but not how its ranks "
            "share them.\nReshape the DeepSpeed checkpoint that it was made from."
        )
    lacking = []
    if not source.has_order and not by_name:
        lacking.append(
            "Its optimizer was saved flattened, without its groups' lists, and DeepSpeed loads by position. "
            'Pass --param-groups FILE with the job\'s groups in order, as [{"params": ["name", ...]}, ...]. '
            "The output of `shardflow inspect --json` is such a file to start from."
            + " For transformers' model, pass --hf auto instead."
            * (source.format == "megatron")
        )
    held = {name for group in source.groups for name in group.names if source.find(Role.MASTER, name)}
    if unsorted := [tensor.name for tensor in source.with_role(Role.WEIGHT, Role.MASTER) if tensor.name not in held]:
        lacking.append(
            f"The optimizer does not hold {some(unsorted)}. Say what each is: "
            "--frozen GLOB, --buffers GLOB, or --tie ALIAS=NAME for a second name of a parameter."
        )
    if any(group.settings is None for group in source.groups):
        lacking.append("It does not record its groups' settings, and DeepSpeed's load replaces the job's with them.")
    with_state = {tensor.name for tensor in source.with_role(Role.STATE)}
    for group in source.groups:
        idle = [name for name in group.names if name not in with_state and not source.scalars.get(name)]
        if idle and (len(idle) < len(group.names) or (with_state and "betas" in (group.settings or {}))):
            lacking.append(
                f"The optimizer holds {some(idle)}, but has no state for them. If they are frozen, say so with "
                "--frozen GLOB. ZeRO cannot hold a parameter that is trained but never got a gradient."
            )
    if odd := [f"{tensor.name} ({tensor.dtype})" for tensor in masters if tensor.dtype not in _PRECISIONS]:
        lacking.append(f"DeepSpeed's masters are float32, which cannot hold {some(odd)} exactly.")
    if source.ties_problem:
        lacking.append(source.ties_problem)
    if lacking:
        raise UnsupportedError("\n".join([f"{source.url} lacks what a DeepSpeed checkpoint needs.", *lacking]))


def _precision(source: Checkpoint, job: Config | None, notes: list[str]) -> str:
    """Return the working precision from the DeepSpeed config. Without one, use the source's and add a note."""
    if job and job.precision:
        return job.precision
    own = source.precision if source.precision in _PRECISIONS else "float32"
    notes.append(
        f"The working weights are {own}, and a job in another type casts them. A job in fp16 takes its loss scaler "
        "from the checkpoint: for one, pass a --ds-config with fp16.enabled set to true."
    )
    return own


def _loss_scaling(source: Checkpoint, job: Config | None) -> dict[str, Any]:
    """What a new job's scaler starts with, at the scale that torch's GradScaler had reached if that was saved."""
    job = job or Config({}, "")
    fixed = job.get("fp16", "loss_scale") or 0
    if type(fixed) not in (int, float):
        raise UsageError(f"{job.origin}: fp16.loss_scale must be a number, not {fixed!r}.")
    if fixed:
        return {"dynamic_loss_scale": False, "cur_scale": fixed}
    power = job.count("fp16", "initial_scale_power")
    saved = (
        as_number(_value(source.training.values[key].value)) for key in _SCALE_KEYS if key in source.training.values
    )
    return {
        "dynamic_loss_scale": True,
        "cur_scale": next(saved, None) or 2.0 ** (16 if power is None else power),
        "cur_iter": 0,
        "last_overflow_iter": -1,
        "scale_factor": 2.0,
        "scale_window": job.count("fp16", "loss_scale_window") or 1000,
    }


def _module(source: Checkpoint, precision: str) -> OrderedDict[str, Any]:
    """Return the state dict as ZeRO-3 saves it, with an empty placeholder for each parameter."""
    module: OrderedDict[str, Any] = OrderedDict()
    for key, tensor in source.entries().items():
        if tensor is None or tensor.role is Role.BUFFER:
            module[key] = _value(source.module.get(key, tensor))
        else:
            module[key] = NewStorage(precision if tensor.role is Role.MASTER else tensor.dtype).tensor([0])
    return module


def _client_state(source: Checkpoint, job: Config | None, step: int, notes: list[str]) -> dict[str, Any]:
    state = nested({key: Leaf(path, _value(value)) for key, (path, value) in source.training.values.items()})
    if taken := [key for key in state if key in DEEPSPEED_KEYS]:
        source.warnings.append(f"DeepSpeed has its own use for these keys, so they are left out: {some(taken)}.")
    state = {key: value for key, value in state.items() if key not in taken}
    if state:
        notes.append(f"These are carried as client state: {some(state, 12)}.")
    scheduler = next((state[key] for key in _SCHEDULER_KEYS if state.get(key) is not None), None)
    counted = {"last_batch_iteration": step - 1}  # All that DeepSpeed's own schedulers save.
    if scheduler is None:
        scheduler = counted | {"last_epoch": step}
        notes.append(f"The source has no scheduler. If the job has one, it continues from step {step:,}.")
    elif job and job.get("scheduler", "type") and isinstance(scheduler, dict):
        scheduler = counted | scheduler
    return {"skipped_steps": 0} | state | {"lr_scheduler": scheduler}


def _value(value: Any) -> Any:
    """Return a tensor as something that can be pickled. Other values are that already."""
    if isinstance(value, Tensor):
        return _record(value)
    if not isinstance(value, Stored):
        return value
    return value.record or _record(value.named("", Role.OPAQUE))


def _record(tensor: Tensor) -> Record:
    if not isinstance(tensor.pieces, Whole) or tensor.pieces.strides:
        return NewStorage(tensor.dtype, tensor).tensor(tensor.shape)
    record, typed = NewStorage(tensor.dtype).tensor(tensor.shape), DTYPES[tensor.dtype].storage
    kind = Global("torch", typed) if typed else Global("torch.storage", "UntypedStorage")
    count = tensor.numel if typed else tensor.nbytes
    storage = Storage(kind, "cpu", count, tensor.pieces.file, tensor.pieces.offset, tensor.nbytes, None)
    return Record(record.factory, (storage, *record.args[1:]))
