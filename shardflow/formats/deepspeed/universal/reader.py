"""Reads a Universal checkpoint, shardflow's or `ds_to_universal`'s, as a model of whole tensors."""

import dataclasses
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from shardflow.checkpoint import splits
from shardflow.checkpoint.merging import state_of_rank
from shardflow.checkpoint.model import Checkpoint, ParameterGroup, Role, SourceFile, Sources
from shardflow.checkpoint.topology import Topology
from shardflow.checkpoint.values import same
from shardflow.containers.torch_zip.reader import Archive, open_archives
from shardflow.errors import CheckpointError, UsageError
from shardflow.formats.deepspeed.checkpoint import DeepSpeedCheckpoint, DeepSpeedState
from shardflow.formats.deepspeed.param_groups import apply_given
from shardflow.formats.deepspeed.read import mp_rank
from shardflow.formats.deepspeed.read.common_fields import fill_common_fields
from shardflow.formats.deepspeed.read.module import module_views, read_module, read_shapes
from shardflow.formats.deepspeed.read.mp_rank import RankOptions
from shardflow.formats.deepspeed.read.partitions import Shapes
from shardflow.formats.deepspeed.read.rank_state import DAMAGED
from shardflow.formats.deepspeed.read.sizes import by_mp_rank, model_parallel_topology
from shardflow.formats.deepspeed.read.stored_keys import list_keys
from shardflow.formats.deepspeed.rules.architecture import saved_args
from shardflow.formats.deepspeed.rules.recorded_rules import Recorded
from shardflow.formats.deepspeed.rules.resolution import find_rules, mark_padding
from shardflow.formats.deepspeed.universal import conversion, cutting
from shardflow.formats.deepspeed.universal.discovery import OPTIMIZER_STATE, Found
from shardflow.formats.deepspeed.universal.layers import infer_layers
from shardflow.formats.deepspeed.universal.origin import KEY, Origin
from shardflow.formats.deepspeed.universal.parameters import read_parameters
from shardflow.formats.deepspeed.universal.state_dict import filled, joined_module
from shardflow.storage.base import Store
from shardflow.text import some


def read_checkpoint(root: Store, found: Found, options: RankOptions) -> DeepSpeedCheckpoint:
    url, sources = root.url(found.tag), options.sources or Sources()
    if options.working_weights:
        raise UsageError(f"{url} is a Universal checkpoint. Leave --working-weights out, and cast with --dtype.")
    optimizers = open_archives(root, [found.optimizer_file], sources)
    saved = optimizers[0].value
    if not isinstance(saved, dict) or not isinstance(saved.get("param_groups"), list):
        raise CheckpointError(f"{root.url(found.optimizer_file.path)} lists no param_groups.\n{DAMAGED}")
    archives = open_archives(root, found.model_files, sources)
    sizes, is_ours = model_parallel_topology(url, archives), KEY in saved
    ranks = [
        _read_rank(url, found.tag, sources, files, is_ours, options)
        for files in by_mp_rank(archives, sizes.pp * sizes.tp)
    ]
    stages = [ranks[start : start + sizes.tp] for start in range(0, len(ranks), sizes.tp)]
    origin = _origin(ranks[0], saved, sizes, root.url(found.optimizer_file.path))
    whole = _start(ranks[0], saved, origin, sizes.dp)
    whole.side_files = [SourceFile(file.path, file.size, file.version) for file in found.side_files]

    shards: dict[str, list[tuple[int, ...]]] = {}
    for stage in stages:
        local = [{name: shape for buffer in _buffers(rank) for name, shape in buffer.items()} for rank in stage]
        shards |= {name: [shapes[name] for shapes in local] for name in local[0] if name not in shards}
    tensors, steps = read_parameters(root, found, sources, shards)
    for tensor in tensors:
        whole.add(tensor)
    _read_groups(whole, [stage[0] for stage in stages], saved, steps)
    _join_models(whole, origin, stages, shards, root, options)

    is_pipeline = ranks[0].native.model_state["module"] is None
    module = joined_module([stage[0] for stage in stages]) if not is_pipeline else OrderedDict()
    if is_pipeline:
        module.update(dict.fromkeys(infer_layers(whole, origin, [stage[0] for stage in stages], options)))
        conversion.warn_of_pipeline(whole, sizes.pp)
    if not is_ours:
        weights = {tensor.name: tensor for tensor in ranks[0].with_role(Role.WEIGHT) if len(ranks) == 1}
        conversion.check_order(whole, weights, root)
    if options.param_groups:
        apply_given(whole, options.param_groups)
    _restore_padding(whole, shards)
    mark_padding(whole, options.rules)
    _rebuild_model_state(whole, origin, module)
    fill_common_fields(whole)
    list_keys(whole, archives, optimizers)
    return whole


def _buffers(rank: DeepSpeedCheckpoint) -> list[Shapes]:
    """The trained parameters of each group or, from ZeRO-3, sub-group."""
    return [read_shapes(group, "param_shapes", rank.url) for group in rank.native.model_state["param_shapes"]]


def _read_rank(
    url: str, tag: str, sources: Sources, files: Sequence[Archive], is_ours: bool, options: RankOptions
) -> DeepSpeedCheckpoint:
    """Read one rank's buffers, frozen weights and ties from its model files.

    The converter's copies of them in `zero/` are not used, because they are cast and are only one rank's.
    """
    rank = mp_rank.start(url, tag, sources, files, options.per_rank_state)
    if rank.native.model_state.get("param_shapes") is None:
        raise CheckpointError(f"{url}/{files[0].name} lists no parameters.\n{DAMAGED}")
    declared = rank.native.config.stage if rank.native.config else None
    rank.native.stage = 3 if is_ours else rank.native.stage or min(declared or 1, 2)
    if rank.native.model_state["module"] is not None:
        trained = {name: shape for buffer in _buffers(rank) for name, shape in buffer.items()}
        read_module(rank, files, module_views(rank), trained)
    return rank


def _origin(first: DeepSpeedCheckpoint, saved: dict[str, Any], sizes: Topology, url: str) -> Origin:
    if KEY in saved:
        return Origin.parse(saved[KEY], url)
    stage = mp_rank.stage_number(saved.get("zero_stage", 1))
    return Origin(sizes.pp, sizes.tp, stage, "zero_stage" not in saved, first.native.has_all_frozen)


def _start(first: DeepSpeedCheckpoint, saved: dict[str, Any], origin: Origin, dp: int) -> DeepSpeedCheckpoint:
    """Return a checkpoint with the run's topology and state, and no tensors yet."""
    not_carried = {*mp_rank.OPTIMIZER_LAYOUT_KEYS, "param_groups", KEY}
    native = DeepSpeedState(
        model_state=dict(first.native.model_state),
        config=first.native.config,
        origin=origin,
        stage=origin.stage,
        bf16_optimizer=origin.bf16_optimizer,
        has_all_frozen=origin.has_all_frozen,
        optimizer_state={key: value for key, value in saved.items() if key not in not_carried},
        parameter_alignment=any(map(any, saved.get("param_alignment_paddings") or ())) or None,
    )
    return Checkpoint(
        format="universal",
        url=first.url,
        tag=first.tag,
        topology=Topology(origin.pp, origin.tp, dp),
        sources=first.sources,
        pickle_protocol=first.pickle_protocol,
        architecture=first.architecture,
        training=first.training,
        native=native,
    )


def _read_groups(
    whole: DeepSpeedCheckpoint, stages: Sequence[DeepSpeedCheckpoint], saved: dict[str, Any], steps: dict[str, Any]
) -> None:
    """Fill in the groups and step counts. From ZeRO-3 those are in `optimizer_state.pt`, and not in step files."""
    groups, listed = saved["param_groups"], [_buffers(stage) for stage in stages]
    count = sum(len(group["params"]) for group in groups)
    if len(listed[0]) != count:
        raise CheckpointError(
            f"In {whole.url}, {OPTIMIZER_STATE} has {count} flat buffers, but the model file lists parameters for "
            f"{len(listed[0])}.\n{DAMAGED}"
        )
    if any(len(buffers) != count for buffers in listed):
        whole.optimizer_problem = (
            f"The stages of {whole.url} have different parameter groups, and ds_to_universal keeps only the first "
            f"stage's settings.\n{conversion.NATIVE_SOURCE}"
        )
        names = [name for buffers in listed for buffer in buffers for name in buffer]
        whole.groups = [ParameterGroup(list(dict.fromkeys(names)), None)]
        return
    by_buffer = saved.get("optimizer_state_dict", {}).get("state", {})
    if KEY in saved and all("step" in group for group in groups if group["params"]):
        by_buffer = {}  # Its one count is there only for the stage-3 loader.
    for index, group in enumerate(groups):
        own = {
            name: steps[name] if steps else by_buffer.get(at, {}).get("step")
            for buffers in listed
            for at in group["params"]
            for name in buffers[at]
        }
        whole.groups.append(ParameterGroup(list(own), {key: v for key, v in group.items() if key != "params"}))
        whole.scalars |= {name: {} if step is None else {"step": step} for name, step in own.items()}
        first = next(iter(own), "")
        if steps and (odd := [name for name, step in own.items() if not same(step, own[first])]):
            raise CheckpointError(
                f"In {whole.url}, {some(odd, 3)} and {first} of group {index} differ in their step count.\n{DAMAGED}"
            )


def _join_models(
    whole: DeepSpeedCheckpoint,
    origin: Origin,
    stages: Sequence[Sequence[DeepSpeedCheckpoint]],
    shards: dict[str, list[tuple[int, ...]]],
    root: Store,
    options: RankOptions,
) -> None:
    """Add what only the model files hold, and find the split rules."""
    tp, others = len(stages[0]), {}
    for stage in stages:
        for tensor in stage[0].with_role(Role.FROZEN, Role.BUFFER):
            others[tensor.name] = [rank.tensors[tensor.role, tensor.name, ""] for rank in stage]
        whole.aliases |= stage[0].aliases
        whole.native.working_dtypes |= stage[0].native.working_dtypes
        whole.native.missing += stage[0].native.missing
        whole.differing += stage[0].differing
        whole.warnings += stage[0].warnings
    whole.native.working_dtypes = dict.fromkeys(shards, whole.native.precision) | whole.native.working_dtypes
    shapes = {name: own[0] for name, own in shards.items()} | {name: own[0].shape for name, own in others.items()}
    whole.native.rules, whole.native.tp_replicas = (
        find_rules(whole, shapes, tp, root, options.rules),
        options.rules.tp_replicas,
    )
    whole.native.rules.vocabularies = whole.native.rules.vocabularies or origin.vocabularies
    whole.native.rules.vocab_size = whole.native.rules.vocab_size or origin.vocab_size
    if tp > 1:
        conversion.correct_joins(whole, shards)
    for name, own in others.items():
        split = whole.native.rules.splits.get(name)
        whole.add(splits.join(own, split) if split else own[0])
        if tp > 1 and split and split.is_copied(own[0]) and whole.native.tp_replicas is None:
            whole.replicas.append(own)
    if whole.native.model_state.get("num_experts"):
        whole.native.native_problem = (
            f"ds_to_universal does not copy the expert files that the native layout needs.\n{conversion.NATIVE_SOURCE}"
        )


def _restore_padding(whole: DeepSpeedCheckpoint, shards: dict[str, list[tuple[int, ...]]]) -> None:
    """Pad each vocabulary to the number of rows that it had in the run."""
    records = saved_args(whole.native.model_state)[1], Recorded(whole.native.model_state, whole.url).info
    saved = next((rows for record in records if type(rows := record.get("padded_vocab_size")) is int), 0)
    for key, tensor in whole.tensors.items():
        if tensor.name in whole.native.rules.vocabularies and tensor.shape and whole.native.rules.vocab_size:
            rows = max(saved, sum(shape[0] for shape in shards.get(tensor.name, [tensor.shape])))
            whole.tensors[key] = cutting.with_vocabulary_rows(tensor, whole.native.rules, rows)


def _rebuild_model_state(whole: DeepSpeedCheckpoint, origin: Origin, module: dict[str, Any]) -> None:
    """Rebuild the state dict with working weights that are cast from the masters, as DeepSpeed's loader does."""
    roles = [Role.BUFFER] if whole.native.stage == 3 else [Role.MASTER, Role.FROZEN, Role.BUFFER]
    module = filled(module, whole, roles)
    whole.native.model_state |= {"module": module, "mp_world_size": 1}
    if "checkpoint_parallel_dimensions" in whole.native.model_state:
        whole.native.model_state["checkpoint_parallel_dimensions"] = {"pp_degree": 1, "tp_degree": 1}
    if origin.layers:
        whole.pipeline = origin.layers.around(state_of_rank(module, 0))
        rank = dataclasses.replace(whole, topology=Topology(dp=whole.topology.dp), pipeline=None)
        whole.native = dataclasses.replace(whole.native, ranks=[rank])
