"""Finds PP × TP × DP from the model files, and checks that they are one whole save."""

import math
from collections.abc import Sequence
from typing import Any

from shardflow.checkpoint.rank_files import model_file_name, parse_rank_file
from shardflow.checkpoint.topology import Topology
from shardflow.containers.torch_zip.reader import Archive
from shardflow.errors import CheckpointError
from shardflow.formats.deepspeed.read import rank_state
from shardflow.formats.deepspeed.read.module import entries, read_shapes
from shardflow.formats.deepspeed.sequence_parallel import without_sequence_rank
from shardflow.storage.base import Entry


def by_mp_rank(archives: Sequence[Archive], count: int) -> list[list[Archive]]:
    ranks: list[list[Archive]] = [[] for _ in range(count)]
    for archive in archives:
        ranks[_mp_rank(archive.name) if count > 1 else 0].append(archive)
    return ranks


def _mp_rank(name: str) -> int:
    file = parse_rank_file(name)
    assert file is not None
    return file.mp_rank


def model_parallel_topology(
    url: str, archives: Sequence[Archive], layer_files: Sequence[Entry] = (), by_sequence: bool = False
) -> Topology:
    """`archives` are all the model files, in rank order. `by_sequence` says that their names carry sequence ranks."""
    for archive in archives:
        if not isinstance(archive.value, dict) or not {"module", "dp_world_size"} <= archive.value.keys():
            raise rank_state.wrong_kind(url, archive, "a DeepSpeed model file: it has no module or dp_world_size")
    first = archives[0].value
    dp, count = first["dp_world_size"], first.get("mp_world_size", 1)
    for key, size in (("dp_world_size", dp), ("mp_world_size", count)):
        if type(size) is not int or size < 1:
            raise rank_state.mixed(url, [archives[0].name], f"{url}/{archives[0].name} gives {size!r} as {key}.")
    names, zero3 = [archive.name for archive in archives], not archives[0].name.startswith("mp_rank")
    names = list(map(without_sequence_rank, names)) if by_sequence else names
    rank_state.check_ranks(url, names, dp if zero3 else 1, count, model_file_name(0 if zero3 else None))
    rank_state.check_names(url, archives)
    leading = [ranks[0] for ranks in by_mp_rank(archives, count)]
    rank_state.check_one_save(url, leading)

    recorded = first.get("checkpoint_parallel_dimensions") or {}
    if recorded.get("pp_degree", 0) * recorded.get("tp_degree", 0) == count:
        tp = recorded["tp_degree"]
    else:  # The ranks of a stage hold the same names.
        held = [_names(archive.value) for archive in leading]
        from_files = max((_mp_rank(file.name) + 1 for file in layer_files), default=count)
        tp = next((index for index, own in enumerate(held) if own != held[0]), count) if held[0] else from_files
    if count % tp:
        raise CheckpointError(f"{url} has {count} model-parallel ranks in stages of {tp}.\n{rank_state.DAMAGED}")
    return Topology(count // tp, tp, dp)


def _names(state: dict[str, Any]) -> set[str]:
    trained = {name for group in state.get("param_shapes") or () for name in group}
    return trained or {name for name, _ in entries(state["module"] or {})}


def held_by_stage(
    states: Sequence[dict[str, Any]], optimizers: Sequence[Sequence[Archive]]
) -> list[dict[str, int]] | None:
    """The element counts of each stage's trained parameters. None for a job without ZeRO, which has no names."""
    held = []
    for state, archives in zip(states, optimizers, strict=True):
        if state.get("param_shapes") is not None:
            groups = [read_shapes(group, "param_shapes", "A model file") for group in state["param_shapes"]]
            held.append({name: math.prod(shape) for group in groups for name, shape in group.items()})
        elif archives or state["module"] is not None:
            held.append({name: count for group in rank_state.mapped_groups(archives) for name, count in group.items()})
        else:
            return None
    return held
