"""Lays out a checkpoint that has Megatron's keys as `torch_dist`, with the optimizer as `fully_reshardable`."""

import itertools
import json
import re
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from shardflow.checkpoint.layout import LayoutBuilder
from shardflow.checkpoint.model import Checkpoint, Role, Tensor
from shardflow.checkpoint.output import Output
from shardflow.checkpoint.pointers import TRACKER
from shardflow.checkpoint.tiling import narrow, pad
from shardflow.containers.dcp.data_files import DataFiles
from shardflow.containers.dcp.metadata import METADATA, Chunk, Item, Metadata, Range, pickle_metadata
from shardflow.containers.torch_zip.writer import add_archive, pickle_archive
from shardflow.errors import CheckpointError, UsageError
from shardflow.formats.megatron.architecture import padded_rows, size_of
from shardflow.formats.megatron.buckets import MASTER
from shardflow.formats.megatron.common_state import common_state, optimizer_step
from shardflow.formats.megatron.discovery import BACKEND, COMMON
from shardflow.formats.megatron.extra_state import extra_state_keys
from shardflow.formats.megatron.flags import flags_not_restored, model_flags
from shardflow.formats.megatron.keys import EXTRA_STATE, Box, Shape, count_layers, parse_key, rank_boxes
from shardflow.formats.megatron.next_job import NextJob, next_job
from shardflow.formats.megatron.saved import Saved
from shardflow.formats.megatron.settings import Settings
from shardflow.formats.megatron.slicing import Boxes
from shardflow.formats.side_files import MODEL_FILES
from shardflow.options.formats import Reshape
from shardflow.text import MIB, some

#: A rank loads every chunk that it needs a part of. A tensor up to this size is one chunk.
WHOLE_BYTES = 4 * MIB
_FILE_BYTES = 128 * MIB
_USUAL_FILE_COUNT = 1024
_MOMENTS = ("exp_avg", "exp_avg_sq")
_CONFIG = "config.json"
#: The Trainer's own. With them it resumes at this step, if the iteration is converted back.
_TRAINER_FILES = re.compile(r"trainer_state\.json|scheduler\.pt")
_BACKEND = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}


def lay_out_megatron(
    source: Checkpoint, target: Reshape, settings: Settings, config: Mapping[str, Any] | None
) -> Output:
    """`config` is the config.json of a model that was translated into Megatron's keys."""
    source.require_masters()
    if source.optimizer_problem and not settings.weights_only:
        remedy = "\nPass --format-setting weights_only=true to write the weights alone."
        raise CheckpointError(source.optimizer_problem + remedy * (source.format != "megatron"))
    with_optimizer = bool(source.groups) and not settings.weights_only
    step = source.training.step
    step = optimizer_step(source) if step is None and with_optimizer else step
    folder, builder = "release" if step is None else f"iter_{step:07}", LayoutBuilder(source.sources, ())
    output = Output(builder.layout, "", folder)
    weights = _weights(source)
    if target.layer_spec and not config:
        output.warnings.append(f"--layer-spec has no effect, since {source.url} has Megatron's keys, and keeps them.")
    if config:
        output.notes += [f"{what} has no place in Megatron, and is left out." for what in source.training.not_portable]
        source.account.compute(["global_steps"], "Megatron calls it iteration")
        source.account.compute(["global_samples"], "Megatron calls it consumed_train_samples")
    if with_optimizer and config and (frozen := [t.name for t in source.with_role(Role.FROZEN)]):
        output.warnings.append(f"These have no optimizer state, so the next job must freeze them: {some(frozen, 3)}.")
    if settings.weights_only:
        kept = {tensor.kind for tensor in weights.values()}
        unused = (tensor for tensor in source.with_role(Role.MASTER, Role.STATE) if tensor.kind not in kept)
        source.account.drop((f"{tensor.kind}/{tensor.name}" for tensor in unused), "weights_only is set")
    job = next_job(source, {key: tensor.shape for key, tensor in weights.items()}, target, settings)
    kinds = {"": weights} | (_states(source) if with_optimizer else {})
    args = _fit_vocabulary(source, kinds, job, output)
    objects = _objects(source, {key: tensor.shape for key, tensor in weights.items()}, job, output)
    args["no_save_rng"] = not any(key.startswith("rng_state") for key in objects)
    common = common_state(source, job, settings, step, with_optimizer, args)
    metadata = _add_data(builder, source, kinds, objects, job, folder)
    add_archive(builder, f"{folder}/{COMMON}", pickle_archive(builder, common.values, source.pickle_protocol))
    builder.add_file(f"{folder}/{METADATA}", pickle_metadata(metadata))
    builder.add_file(f"{folder}/{BACKEND}", json.dumps(_BACKEND).encode())
    _add_side_files(builder, source, folder, config)
    builder.add_file(TRACKER, (folder if step is None else str(step)).encode(), entry_point=True)
    model = (model_flags if config else flags_not_restored)(source.architecture)
    flags = shlex.join(["--ckpt-format", "torch_dist", *job.flags, *model, *common.flags])
    own = "" if config else " the model's own flags,"
    output.notes.append(f"Start Megatron with --load at this folder,{own} and: {flags}")
    output.warnings += common.warnings
    experts = f" with EP {job.ep}" * job.has_experts
    output.summary = f"a Megatron checkpoint for PP {job.pp} × TP {job.tp} × DP {job.dp}{experts}"
    return output


def _weights(source: Checkpoint) -> dict[str, Tensor]:
    """Return the working weights. Another framework's are made from their masters, which they must be casts of."""
    weights = source.state_dict()
    if isinstance(source.native, Saved):
        weights = {key: source.find(Role.WEIGHT, key) or tensor for key, tensor in weights.items()}
    if not count_layers({key: tensor.shape for key, tensor in weights.items()}):
        raise UsageError(f"{source.url} does not have Megatron's keys: it has {some(weights, 3)}.")
    return weights


def _states(source: Checkpoint) -> dict[str, dict[str, Tensor]]:
    states = {MASTER: {tensor.name: tensor for tensor in source.with_role(Role.MASTER)}}
    for tensor in source.with_role(Role.STATE):
        states.setdefault(tensor.state, {})[tensor.name] = tensor
    if wide := [name for name, master in states[MASTER].items() if master.dtype == "float64"]:
        raise CheckpointError(f"Megatron's masters are float32, which cannot hold {some(wide, 3)} exactly.")
    if set(states) != {MASTER, *_MOMENTS} or any(states[kind].keys() != states[MASTER].keys() for kind in _MOMENTS):
        raise CheckpointError(
            f"Only Adam's state can be written for Megatron, and {source.url} has {some(states)}, or lacks some.\n"
            "Pass --format-setting weights_only=true to write the weights alone."
        )
    return states


def _fit_vocabulary(
    source: Checkpoint, kinds: dict[str, dict[str, Tensor]], job: NextJob, output: Output
) -> dict[str, Any]:
    """Give the embeddings the rows that the next job has, and return the `args` that describe them."""
    architecture, weights = source.architecture, kinds[""]
    keys = [key for key in weights if parse_key(key).is_vocabulary]
    if not keys:
        return {}
    stored, size = weights[keys[0]].shape[0], source.unpadded_rows.get(keys[0], architecture.get("vocab_size"))
    rows = padded_rows(architecture, size or stored, job.tp)
    if not size:
        output.notes.append(
            "The true vocabulary size is not known, so all rows are kept. Megatron fits them to the job."
        )
        return {"padded_vocab_size": rows, "vocab_size": None}
    for tensors, key in itertools.product(kinds.values(), keys):
        if (tensor := tensors.get(key)) is not None:
            tensors[key] = narrow(tensor, 0, 0, rows) if rows <= tensor.shape[0] else pad(tensor, 0, rows)
    if rows != stored:
        source.account.trim(keys, "the next job has less vocabulary padding")
        output.notes.append(
            f"The vocabulary of {size:,} is padded to {rows:,} rows, and had {stored:,}. Padding is part of "
            "Megatron's softmax, so the loss moves a little."
        )
    return {"padded_vocab_size": rows, "vocab_size": size}


def _objects(source: Checkpoint, shapes: Mapping[str, Shape], job: NextJob, output: Output) -> dict[str, Any]:
    saved = source.native.objects if isinstance(source.native, Saved) else {}
    was = source.architecture
    # A random state is one rank's. Some jobs keep one for each DP rank too.
    same_ranks = (job.tp, job.pp, job.ep) == tuple(size_of(was, axis) for axis in ("tensor", "pipeline", "expert"))
    same_ranks &= job.dp == source.topology.dp or not (was.get("data_parallel_random_init") or job.ep > 1)
    kept = {
        key: value for key, value in saved.items() if EXTRA_STATE in key or (same_ranks and key.startswith("rng_state"))
    }
    if left_out := sorted({key.partition("/")[0] for key in saved.keys() - kept.keys()}):
        output.notes.append(f"These belong to the ranks that saved them, and are left out: {some(left_out)}.")
    return {key: [None] for key in extra_state_keys(shapes)} | kept


def _boxes(key: str, tensor: Tensor, shapes: Mapping[str, Shape], job: NextJob) -> Iterator[Box]:
    """Yield a large tensor's chunks: one for each layer, expert and tensor-parallel rank of the next job."""
    parsed = parse_key(key)
    if tensor.nbytes <= WHOLE_BYTES:
        yield Box(key, (0,) * len(tensor.shape), tensor.shape)
        return
    ways = 1 if parsed.split_axis is None else job.etp if parsed.is_expert else job.tp
    ways = 1 if tensor.shape[parsed.stacked_axes + (parsed.split_axis or 0)] % ways else ways
    for index in itertools.product(*map(range, tensor.shape[: parsed.stacked_axes])):
        for rank in range(ways):
            yield from rank_boxes(key, shapes, index, rank, ways)


def _add_data(
    builder: LayoutBuilder,
    source: Checkpoint,
    kinds: Mapping[str, Mapping[str, Tensor]],
    objects: Mapping[str, Any],
    job: NextJob,
    folder: str,
) -> Metadata:
    total = sum(tensor.nbytes for tensors in kinds.values() for tensor in tensors.values())
    files, metadata = DataFiles(builder, max(_FILE_BYTES, total // _USUAL_FILE_COUNT), folder), Metadata()
    shapes = {key: tensor.shape for key, tensor in kinds[""].items()}
    precision = source.training.precision
    for kind, tensors in kinds.items():
        boxes = Boxes(tensors)
        for name, tensor in tensors.items():
            working = (tensor.role is Role.MASTER and precision) or tensor.dtype
            key, dtype = (f"optimizer.state.{kind}.{name}", "float32") if kind else (name, working)
            chunks = [files.add_chunk(box.corner, boxes[box], dtype) for box in _boxes(name, tensor, shapes, job)]
            metadata.items[key] = Item((key,), dtype, tensor.shape, chunks)
            if kind == MASTER and isinstance(source.native, Saved) and source.native.is_plain:
                alias = f"optimizer.state.fp32_param.{name}"  # So that a job like the source's loads it too.
                metadata.items[alias] = Item((alias,), dtype, tensor.shape, chunks)
    empty: Range = files.add_value([None])
    for key, value in objects.items():
        where = empty if value == [None] else files.add_value(value, source.pickle_protocol)
        metadata.items[key] = Item((key,), None, (), [Chunk((), (), where)])
    return metadata


def _add_side_files(builder: LayoutBuilder, source: Checkpoint, folder: str, config: Mapping[str, Any] | None) -> None:
    if source.format == "megatron":
        files = {file.path.removeprefix(f"{source.tag}/"): file for file in source.side_files}
    else:
        near = source.files_near().items()
        files = {name: file for name, file in near if MODEL_FILES.fullmatch(name) or _TRAINER_FILES.fullmatch(name)}
    if config:
        files.pop(_CONFIG, None)
        builder.add_file(f"{folder}/{_CONFIG}", json.dumps(config, indent=2).encode() + b"\n")
    for path, file in files.items():
        builder.copy_file(f"{folder}/{path}", file)
        if path == "train_state.pt":  # Bridge finds the newest iteration through this copy.
            builder.copy_file("latest_train_state.pt", file)
