"""Lays out a native checkpoint for another number of ranks or another ZeRO stage."""

import re

from shardflow.checkpoint.layout import LayoutBuilder
from shardflow.checkpoint.merging import format_path, per_rank_paths
from shardflow.checkpoint.rank_files import model_file_name, optimizer_file_name
from shardflow.errors import UnsupportedError
from shardflow.formats.deepspeed.checkpoint import DeepSpeedCheckpoint
from shardflow.formats.deepspeed.discovery import LATEST
from shardflow.formats.deepspeed.group_settings import require_settings
from shardflow.formats.deepspeed.model_files import ModelFiles
from shardflow.formats.deepspeed.optimizer_files import OptimizerFiles
from shardflow.formats.deepspeed.rank_state import MODEL_LAYOUT_KEYS
from shardflow.formats.deepspeed.target import ReshapeOptions, Target, choose_target
from shardflow.formats.outline import Outline
from shardflow.formats.side_files import RANDOM_STATE_PATTERN, deal_random_states
from shardflow.formats.torch_archive.writer import add_archive, pickle_archive
from shardflow.text import some


def lay_out_reshape(source: DeepSpeedCheckpoint, options: ReshapeOptions) -> Outline:
    if source.ranks:
        raise UnsupportedError("Writing pipeline, tensor-parallel and MoE checkpoints is not supported yet.")
    target = choose_target(source, options)
    builder = LayoutBuilder(source.sources, source.tensors.values())
    # A checkpoint at the top of a bucket has no tag.
    tag = source.tag or f"global_step{source.step or 0}"
    shapes = None
    if target.partitioned:
        source.require_optimizer()
        require_settings(source)
        optimizer = OptimizerFiles(source, target, builder)
        shapes = optimizer.param_shapes()
        prefix = "bf16_" if source.precision == "bfloat16" else ""
        for rank in range(target.ranks):
            pickled = pickle_archive(builder, optimizer.of_rank(rank), source.pickle_protocol)
            add_archive(builder, f"{tag}/{optimizer_file_name(rank, prefix)}", pickled)
    model = ModelFiles(source, target, builder, shapes)
    for rank in range(target.ranks if target.stage == 3 else 1):
        add_archive(builder, f"{tag}/{model_file_name(rank if target.stage == 3 else None)}", model.of_rank(rank))

    side_files = {file.path if source.tag else f"{tag}/{file.path}": file for file in source.side_files}
    dealt, has_random_states = deal_random_states(side_files, target.ranks)
    for path, file in dealt.items():
        builder.copy_file(path, file)
    builder.add_file(LATEST, tag.encode(), entry_point=True)

    own_paths = rf"{re.escape(tag)}/[^/]*(model|optim)_states\.pt|({re.escape(tag)}/)?({RANDOM_STATE_PATTERN})"
    summary = f"ZeRO stage {target.stage} at DP {target.ranks}"
    notes = [*target.notes, *_per_rank_notes(source, target, has_random_states)]
    return Outline(builder.layout, summary, tag, own_paths, notes=notes, warnings=target.warnings)


def _per_rank_notes(source: DeepSpeedCheckpoint, target: Target, has_random_states: bool) -> list[str]:
    old = source.topology.dp
    rule = f"rank r takes that of source rank r mod {old}" if target.ranks > old else "each rank keeps its own"
    if target.ranks < old:
        rule += f", and that of ranks {target.ranks} and up is dropped"
    paths = [path for path in per_rank_paths(source.model_state) if path[0] not in (*MODEL_LAYOUT_KEYS, "ds_config")]
    notes = []
    if paths:
        applied = rule if target.stage == 3 else "this stage has one model file, so every rank takes rank 0's"
        notes.append(f"State that differs by rank ({some(map(format_path, paths))}): {applied}.")
    if has_random_states:
        notes.append(f"Random state files: {rule}.")
    if notes and target.ranks > old:
        notes[-1] += " Ranks that share a random state draw the same numbers."
    return notes
