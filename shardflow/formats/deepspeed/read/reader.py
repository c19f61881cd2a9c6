"""Reads a DeepSpeed checkpoint's headers into the model, and refuses what does not add up."""

import copy
import dataclasses
from collections import OrderedDict
from typing import Any

from shardflow.checkpoint.experts import NO_EXPERTS, Experts
from shardflow.checkpoint.model import SourceFile, Sources
from shardflow.checkpoint.pipeline import Pipeline, layer_prefix
from shardflow.checkpoint.rank_files import model_file_name, parse_rank_file
from shardflow.checkpoint.topology import Topology
from shardflow.checkpoint.values import as_view, same
from shardflow.containers.read_errors import expecting
from shardflow.containers.torch_zip.reader import Archive, open_archives
from shardflow.errors import CheckpointError, IncompleteCheckpointError
from shardflow.findings import Code, Finding
from shardflow.formats.deepspeed import sequence_parallel
from shardflow.formats.deepspeed.checkpoint import DeepSpeedCheckpoint
from shardflow.formats.deepspeed.read import expert_files, rank_state
from shardflow.formats.deepspeed.read.common_fields import fill_common_fields
from shardflow.formats.deepspeed.read.discovery import Found
from shardflow.formats.deepspeed.read.join_ranks import join_ranks
from shardflow.formats.deepspeed.read.layer_files import read_pipeline
from shardflow.formats.deepspeed.read.module import entries
from shardflow.formats.deepspeed.read.mp_rank import RankOptions, check_optimizer_files, read_rank
from shardflow.formats.deepspeed.read.rank_state import RankFiles
from shardflow.formats.deepspeed.read.sizes import by_mp_rank, held_by_stage, model_parallel_topology
from shardflow.formats.deepspeed.read.stored_keys import list_keys
from shardflow.formats.deepspeed.rules.resolution import attach_rules
from shardflow.storage.base import Store


def read_checkpoint(root: Store, found: Found, options: RankOptions) -> DeepSpeedCheckpoint:
    with expecting(root.url(found.tag), "DeepSpeed 0.9.5 to 0.20.3 writes a checkpoint"):
        checkpoint = _read(root, found, options)
        fill_common_fields(checkpoint)
        return checkpoint


def _read(root: Store, found: Found, options: RankOptions) -> DeepSpeedCheckpoint:
    url, sources = root.url(found.tag), options.sources or Sources()
    if not found.model_files:
        raise IncompleteCheckpointError.of(
            Finding(
                Code.MISSING,
                f"{url} has optimizer files but no model file ({model_file_name(None)}, or {model_file_name(0)} "
                "under ZeRO-3).",
                "Only it has the parameters' names and shapes. Copy it here, or pick another tag.",
                files=(f"{url}/{model_file_name(None)}", f"{url}/{model_file_name(0)}"),
            )
        )
    archives = open_archives(root, found.model_files, sources)
    by_sequence = _has_sequence_ranks(archives[0].value, found)
    topology = model_parallel_topology(url, archives, found.layer_files, by_sequence)
    names = [file.name for file in found.optimizer_files]
    if by_sequence:
        names = list(map(sequence_parallel.without_sequence_rank, names))
        rank_state.check_one_save(url, archives)
        archives = _by_dp_rank(archives)
    count, first = topology.pp * topology.tp, archives[0].value
    optimizers: list[Archive] = []
    if _needs_optimizer_files(first, found, options.working_weights):
        check_optimizer_files(url, archives[0], names, count)
        optimizers = open_archives(root, found.optimizer_files, sources)
        rank_state.check_optimizer_contents(url, optimizers)
        optimizers = _by_dp_rank(optimizers) if by_sequence else optimizers
    elif found.optimizer_files and first.get("param_shapes") is None:
        raise CheckpointError(f"{url}/{archives[0].name} lists no parameters for ZeRO's files.\n{rank_state.DAMAGED}")
    ranks = list(map(RankFiles, by_mp_rank(archives, count), by_mp_rank(optimizers, count)))
    side_files = [SourceFile(file.path, file.size, file.version) for file in found.side_files]
    if count == 1 and first["module"] is not None and not (found.expert_files or first.get("num_experts")):
        checkpoint = read_rank(root, found.tag, sources, ranks[0], options)
        checkpoint.side_files = side_files
        checkpoint.warnings += [sequence_parallel.RENAMED] * by_sequence
        attach_rules(checkpoint, root, options.rules)
        list_keys(checkpoint, archives, optimizers, found.optimizer_files)
        return checkpoint

    pipeline, experts = _gather_modules(root, found, sources, topology, ranks, options)
    read = [read_rank(root, found.tag, sources, files, options) for files in ranks]
    native = dataclasses.replace(read[0].native, ranks=read, working_dtypes={})
    whole = dataclasses.replace(
        read[0], topology=topology, pipeline=pipeline, experts=experts, side_files=side_files, native=native
    )
    whole.tensors, whole.aliases, whole.scalars, whole.shards, whole.replicas = {}, {}, {}, {}, []
    for rank in read if experts.counts else ():
        expert_files.check_placement(rank, experts, root)
    join_ranks(whole, root, options.rules)
    list_keys(whole, archives, optimizers, found.optimizer_files)
    return whole


def _has_sequence_ranks(state: Any, found: Found) -> bool:
    if not isinstance(state, dict) or state.get("mp_world_size") != 1 or found.layer_files or found.expert_files:
        return False
    names = (file.name for file in (*found.model_files, *found.optimizer_files))
    return sequence_parallel.has_sequence_ranks(names, sequence_parallel.declares_sequence_ranks(state))


def _by_dp_rank(archives: list[Archive]) -> list[Archive]:
    """Return one file for each data-parallel rank. Model files without such a rank are copies of the first."""
    ranks = {file.dp_rank or 0: one for one in reversed(archives) if (file := parse_rank_file(one.name))}
    return [ranks[rank] for rank in sorted(ranks)]


def _needs_optimizer_files(state: dict[str, Any], found: Found, working_weights: bool) -> bool:
    if state.get("param_shapes") is not None:
        return not working_weights
    # A stage-0 pipeline under BF16_Optimizer keeps even its parameters' names only in those files.
    partitioned = isinstance(state.get("optimizer"), dict) and "single_partition_of_fp32_groups" in state["optimizer"]
    return state["module"] is None and bool(found.optimizer_files or (partitioned and not working_weights))


def _gather_modules(
    root: Store, found: Found, sources: Sources, topology: Topology, ranks: list[RankFiles], options: RankOptions
) -> tuple[Pipeline | None, Experts]:
    """Give each rank's model files the whole of its `module`, so that it reads like a job of its own."""
    url, tp = root.url(found.tag), topology.tp
    states = [dict(rank.models[0].value) for rank in ranks]
    archives = open_archives(root, [*found.layer_files, *found.expert_files], sources)
    rank_state.check_names(url, archives)
    layers, experts = archives[: len(found.layer_files)], NO_EXPERTS
    if found.expert_files or any(state.get("num_experts") for state in states):
        experts = expert_files.gather_experts(url, topology, states, ranks, archives[len(layers) :], options.rules)
    pipeline = None
    in_layers = bool(experts.counts) and all(map(layer_prefix, states[0]["module"] or ()))
    if topology.pp > 1 or states[0]["module"] is None or in_layers:
        stages = [states[start : start + tp] for start in range(0, len(states), tp)]
        held = held_by_stage(states[::tp], [rank.optimizers for rank in ranks[::tp]])
        ties = options.rules.file.pipeline.tied if options.rules.file else {}
        pipeline = read_pipeline(url, stages, held, layers, ties)
        _deal_layers(pipeline, tp, states, ranks)
    elif layers:
        raise CheckpointError(f"{url} is no pipeline, but holds {layers[0].name}.\n{rank_state.STALE}")
    for state, rank in zip(states, ranks, strict=True):
        if len(rank.models) == 1 and (pipeline or experts.counts):
            _restore_ties(state, states[0])
            rank.models = [dataclasses.replace(rank.models[0], value=state)]
    return pipeline, experts


def _deal_layers(pipeline: Pipeline, tp: int, states: list[dict[str, Any]], ranks: list[RankFiles]) -> None:
    buffers = [name for state in states[::tp] for name in state.get("buffer_names") or ()]
    for index, (state, rank) in enumerate(zip(states, ranks, strict=True)):
        stage, tp_rank = divmod(index, tp)
        module = state["module"] = OrderedDict(
            (prefix + key, value)
            for prefix in pipeline.prefixes(stage)
            for key, value in pipeline.modules[prefix][tp_rank].items()
            if pipeline.is_on(prefix + key, stage)
        )
        state["buffer_names"] = [name for name in dict.fromkeys(buffers) if name in module]
        earlier = {prefix for before in range(stage) for prefix in pipeline.prefixes(before)}
        rank.stale = {name for name in module if layer_prefix(name) in earlier}
        if rank.optimizers and state.get("param_shapes") is None:
            shapes = {name: view.shape for name, value in entries(module) if (view := as_view(value))}
            groups = rank_state.mapped_groups(rank.optimizers)
            state["param_shapes"] = [{name: shapes[name] for name in group} for group in groups]
            state["optimizer"] = None  # A copy of what the first optimizer file holds.


def _restore_ties(state: dict[str, Any], first: dict[str, Any]) -> None:
    """These files are saved with every tensor cloned, so a tie shows only in the record of it."""
    module = state["module"] = copy.copy(state["module"])
    for alias, name in {**(first.get("shared_params") or {}), **(state.get("shared_params") or {})}.items():
        if alias in module and name in module and same(module[alias], module[name]):
            module[alias] = module[name]
