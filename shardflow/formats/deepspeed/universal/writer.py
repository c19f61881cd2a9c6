"""Lays out a Universal checkpoint that DeepSpeed loads under ZeRO stages 1, 2 and 3."""

import dataclasses
import functools
from collections import OrderedDict
from typing import Any

import msgspec

from shardflow.checkpoint.layout import LayoutBuilder
from shardflow.checkpoint.merging import per_rank_paths, state_of_rank
from shardflow.checkpoint.model import Role, Sources
from shardflow.checkpoint.output import Output, Superseded
from shardflow.checkpoint.rank_files import model_file_name
from shardflow.checkpoint.values import SIZE, Record
from shardflow.containers.torch_zip.writer import NewStorage, add_archive, pickle_archive
from shardflow.errors import CheckpointError, UsageError
from shardflow.formats.deepspeed.checkpoint import DEEPSPEED_KEYS, DeepSpeedCheckpoint
from shardflow.formats.deepspeed.config import Config
from shardflow.formats.deepspeed.param_groups import require_settings
from shardflow.formats.deepspeed.universal import cutting, loader, origin
from shardflow.formats.deepspeed.universal.discovery import LATEST, OPTIMIZER_STATE, ZERO
from shardflow.formats.deepspeed.universal.state_dict import filled, joined_module
from shardflow.formats.deepspeed.write import batch
from shardflow.formats.deepspeed.write.loss_scaling import scaling_state
from shardflow.formats.side_files import deal_random_states
from shardflow.options.formats import Reshape
from shardflow.text import counted, format_path, some


def lay_out_universal(source: DeepSpeedCheckpoint, target: Reshape, job: Config | None) -> Output:
    """The sizes and the stage in `target` change no tensor. They say which job to check the result for.

    Every tensor is marked as the CPU's, because DeepSpeed's loader puts each on the device that its file names.
    """
    _refuse(source, target)
    untouched = dataclasses.replace(source, sources=Sources(list(source.sources.files), source.sources.stripes))
    output, devices = _lay_out(source, target, job, on_cpu=True)
    if others := sorted(devices - {"cpu"}):
        output.superseded = Superseded(
            functools.cache(lambda: _lay_out(untouched, target, job, on_cpu=False)[0].layout),
            f"An earlier release laid out this result, in which some tensors load onto {some(others)} on every rank.",
        )
    return output


def _lay_out(source: DeepSpeedCheckpoint, target: Reshape, job: Config | None, on_cpu: bool) -> tuple[Output, set[str]]:
    """Return the output, and the devices on which the source's copied tensors had been saved."""
    devices: set[str] = set()
    run = source.native.origin or _origin_of(source)
    tag, warnings = source.tag or f"global_step{source.training.step or 0}", list[str]()
    notes = ['The job needs ZeRO stage 1, 2 or 3, and "checkpoint": {"load_universal": true} in its DeepSpeed config.']
    source = cutting.with_real_vocabulary(source)
    run = msgspec.structs.replace(
        run, vocabularies=source.native.rules.vocabularies, vocab_size=source.native.rules.vocab_size
    )
    cutting.check_rules(source, target.tp, notes)
    rows = cutting.stored_rows(source, target.tp or run.tp, warnings)
    tensors = {key: cutting.with_vocabulary_rows(t, source.native.rules, rows) for key, t in source.tensors.items()}
    whole = dataclasses.replace(source, tensors=tensors)
    builder = LayoutBuilder(source.sources, tensors.values())

    def add(path: str, value: Any) -> None:
        pickled = pickle_archive(builder, value, source.pickle_protocol, on_cpu)
        devices.update(pickled.source_devices)
        add_archive(builder, f"{tag}/{path}", pickled)

    # An optimizer that counts steps in its groups would load a parameter's count, and never advance it.
    has_own_steps = any("step" in scalars for scalars in source.scalars.values())
    for group in (group for group in source.groups if group.names):
        step = loader.saved_step(source, group)
        for name in group.names:
            for stem, role, state in (("fp32", Role.MASTER, ""), *((key, Role.STATE, key) for key in loader.MOMENTS)):
                tensor = tensors[role, name, state]
                value = NewStorage("float32" if source.native.widen else tensor.dtype, tensor).tensor(tensor.shape)
                add(f"{ZERO}/{name}/{stem}.pt", {cutting.PARAM: value, **cutting.cut_keys(tensor, source.native.rules)})
            if has_own_steps:
                add(f"{ZERO}/{name}/step.pt", step)

    stage, remarks = target.zero_stage or (job.stage if job else None), list[str]()
    add(f"{ZERO}/{OPTIMIZER_STATE}", _optimizer_state(source, run, job, remarks))
    if stage not in (1, 2) and not source.pipeline:
        (warnings if (stage or source.native.stage) == 3 else notes).extend(remarks)
    # The loader looks for a model file under the name that its own stage would have saved.
    add(model_file_name(None), _model_state(whole, with_frozen=True))
    add(model_file_name(0), _model_state(whole, with_frozen=False))

    side_files = {file.path if source.tag else f"{tag}/{file.path}": file for file in source.side_files}
    if target.dp:
        side_files, _ = deal_random_states(side_files, (target.pp or run.pp) * (target.tp or run.tp) * target.dp)
    for path, file in side_files.items():
        if not path.startswith("zero_to_"):  # DeepSpeed's scripts for its native layout.
            builder.copy_file(path, file)
    builder.add_file(LATEST, tag.encode(), entry_point=True)

    config_advice = _advise(source, target, job, stage, notes, warnings)
    summary = f"a Universal checkpoint of {counted(len(source.with_role(Role.MASTER)), 'parameter')}"
    return Output(builder.layout, summary, tag, notes=notes, warnings=warnings, config_advice=config_advice), devices


def _origin_of(source: DeepSpeedCheckpoint) -> origin.Origin:
    sizes, native = source.topology, source.native
    layers = origin.Layers.of(source.pipeline) if source.pipeline else None
    return origin.Origin(sizes.pp, sizes.tp, native.stage or 1, native.bf16_optimizer, native.has_all_frozen, layers)


def _refuse(source: DeepSpeedCheckpoint, target: Reshape) -> None:
    if target.stage_starts or target.partition_method:
        raise UsageError("A Universal checkpoint has no stages, so it takes no --stage-starts or --partition-method.")
    if source.experts.counts or source.native.model_state.get("num_experts") or (target.ep or 1) > 1:
        raise CheckpointError(
            "DeepSpeed's Universal loader looks experts up by their numbers within a rank, so every rank would load "
            f"the first rank's.\n{loader.NATIVE}"
        )
    source.require_optimizer()
    require_settings(source)
    loader.refuse_what_is_lost(source)


def _optimizer_state(
    source: DeepSpeedCheckpoint, run: origin.Origin, job: Config | None, remarks: list[str]
) -> dict[str, Any]:
    """Return the content of `optimizer_state.pt`. Without a loss scaler in it, the job keeps its own."""
    has_scaler = source.native.precision == "float16" or "loss_scaler" in source.native.optimizer_state
    config = job or source.native.config
    state = scaling_state(source, 2, has_scaler, config.values if config else None)
    groups = [{**(group.settings or {}), "params": [index]} for index, group in enumerate(source.groups)]
    stage3 = loader.stage3_state(source, remarks)
    return state | {"param_groups": groups, "optimizer_state_dict": stage3, origin.KEY: msgspec.to_builtins(run)}


def _model_state(whole: DeepSpeedCheckpoint, with_frozen: bool) -> dict[str, Any]:
    """Return a model file as ZeRO-3 saves it on one rank. The loader takes the buffers from it, and no weight."""
    state = dict(state_of_rank(whole.native.model_state, 0))
    module = joined_module(whole.native.ranks[:: whole.topology.tp] or [whole])
    frozen = whole.with_role(Role.FROZEN) if with_frozen else []
    buffers = (
        name for rank in whole.native.ranks or [whole] for name in rank.native.model_state.get("buffer_names") or ()
    )
    shapes = ([whole.tensors[Role.MASTER, name, ""] for name in group.names] for group in whole.groups)
    state |= {
        "module": filled(module, whole, [Role.BUFFER]),
        "buffer_names": list(dict.fromkeys(buffers)),
        "optimizer": None,
        "param_shapes": [OrderedDict((t.name, Record(SIZE, (t.shape,))) for t in group) for group in shapes],
        "shared_params": {**(state.get("shared_params") or {}), **whole.aliases},
        "frozen_param_shapes": OrderedDict((t.name, Record(SIZE, (t.shape,))) for t in frozen),
        "frozen_param_fragments": OrderedDict((t.name, NewStorage(t.dtype, t).tensor(t.shape)) for t in frozen),
        "mp_world_size": 1,
        "checkpoint_parallel_dimensions": {"pp_degree": 1, "tp_degree": 1},
    }
    if not frozen and not (with_frozen and whole.native.has_all_frozen):
        state["frozen_param_shapes"] = state["frozen_param_fragments"] = None
    return state


def _advise(
    source: DeepSpeedCheckpoint,
    target: Reshape,
    job: Config | None,
    stage: int | None,
    notes: list[str],
    warnings: list[str],
) -> list[str]:
    """Add notes and warnings for the resuming job. Returns those that are about its config."""
    config_advice = []
    warnings += loader.frozen_warning(source)
    if source.native.stage == 0 and not stage:
        warnings.append("The run used no ZeRO. A job without it loads nothing from Universal, and reports no error.")
    if target.dp:
        size, old = batch.recorded_batch(source), source.topology
        gpus_each = (target.pp or old.pp) * (target.tp or old.tp)
        advice = batch.advise(size, source.native.config, old.dp, target.dp, job, gpus_each)
        config_advice = advice.notes + advice.warnings
        notes += advice.notes
        warnings += advice.warnings
        if stage != 3 and not source.pipeline and (target.tp or source.topology.tp) == 1:
            warnings += loader.empty_part_warning(source, target.dp)
    own = [format_path(path) for path in per_rank_paths(source.native.model_state) if path[0] not in DEEPSPEED_KEYS]
    if own or source.differing:
        notes.append(f"These differ by rank, and every rank will load rank 0's: {some([*own, *source.differing])}.")
    if len(source.native.ranks) > 1:
        notes.append("Every rank will load the first model-parallel rank's client state, random states included.")
    return config_advice
