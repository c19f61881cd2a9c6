"""Checks that tensor-parallel ranks hold equal copies of what they do not split."""

import numpy as np

from shardflow.checkpoint.dtypes import itemsize
from shardflow.checkpoint.model import Checkpoint, Role, Tensor
from shardflow.errors import UnsupportedError
from shardflow.formats.deepspeed.checkpoint import DeepSpeedCheckpoint
from shardflow.storage.base import Store
from shardflow.text import MIB
from shardflow.threads import REQUESTS_AT_ONCE, in_parallel
from shardflow.transfer.reads import read_elements

#: A comparison holds four times as much, and `REQUESTS_AT_ONCE` of them run together.
_COMPARED_AT_ONCE = MIB


def differing_replicas(checkpoint: Checkpoint, store: Store, optimizer: bool = True) -> list[str]:
    """A line for each tensor whose copies differ in any bit. Without `optimizer`, only what an export holds."""
    if not isinstance(checkpoint, DeepSpeedCheckpoint):
        return []
    best = checkpoint.state_dict()
    wanted = [copies for copies in checkpoint.replicas if optimizer or best[copies[0].name].role is copies[0].role]
    pieces = []
    for copies in wanted:
        step = _COMPARED_AT_ONCE // itemsize(copies[0].dtype)
        pieces += [(copies, start, min(start + step, copies[0].numel)) for start in range(0, copies[0].numel, step)]

    def differing_ranks(piece: tuple[list[Tensor], int, int]) -> list[int]:
        copies, start, stop = piece
        values = (read_elements(checkpoint.sources, copy, start, stop, store)[0] for copy in copies)
        first = next(values)
        return [rank for rank, other in enumerate(values, 1) if not np.array_equal(first, other)]

    found: dict[str, tuple[dict[str, None], set[int]]] = {}
    outcomes = in_parallel(differing_ranks, pieces, REQUESTS_AT_ONCE if store.remote else 1)
    for (copies, _, _), ranks in zip(pieces, outcomes, strict=True):
        if ranks:
            kinds, all_ranks = found.setdefault(copies[0].name, ({}, set()))
            kinds["working weight" if copies[0].role is Role.WEIGHT else copies[0].kind] = None
            all_ranks.update(ranks)
    return [
        f"{name} ({', '.join(kinds)}) differs between TP rank 0 and {', '.join(map(str, sorted(ranks)))}."
        for name, (kinds, ranks) in found.items()
    ]


def check_replicas(checkpoint: Checkpoint, store: Store, optimizer: bool = True) -> None:
    if lines := differing_replicas(checkpoint, store, optimizer):
        raise UnsupportedError(
            "\n  ".join([f"In {checkpoint.url}, tensors that every tensor-parallel rank holds whole differ:", *lines])
            + "\nIf they drifted apart in training, pass --tp-replicas first or --tp-replicas mean. "
            "If they are split, say so with --rules. `validate --deep` shows whether a file is damaged."
        )
