"""How many bytes an op makes a rank send, and to whom.

For an input of B bytes in a group of n ranks, each rank sends:

    Op              --volumes ring                          --volumes paddle
    all-reduce      2B(n-1)/n to the next rank              2B to each other rank
    all-gather      B(n-1) to the next rank                 B to each other rank
    reduce-scatter  B(n-1)/n to the next rank               nothing
    all-to-all      B/n to each other rank                  nothing
    broadcast       B to the next rank, unless it is root   the root: B to each other rank
    reduce          all but the root: B to the next rank    all but the root: B to each other rank
    gather          B to the root                           nothing
    scatter         the root: B/n to each other rank        nothing
    send            B to the peer                           B to the peer

Receives and barriers send nothing. Paddle's mapper also counts nothing for the names in `_UNKNOWN_TO_PADDLE`.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from shardflow.errors import PlacementError
from shardflow.placement.inputs import MAX_DEVICES
from shardflow.placement.traffic.ops import Kind, Op
from shardflow.text import some

Sends = tuple[Sequence[int], float | NDArray[np.float64]]
_NOTHING: Sends = ((), 0)
_SILENT = (Kind.RECV, Kind.BARRIER)
_PADDLE_KINDS = (Kind.ALL_REDUCE, Kind.ALL_GATHER, Kind.BROADCAST, Kind.REDUCE, Kind.SEND)
_UNKNOWN_TO_PADDLE = re.compile(r"pd_op\..*|mp_allreduce_sum|partial_.*|p_send|c_concat")


@dataclass(eq=False)
class Traffic:
    """`sent[from, to]` is in whole bytes."""

    sent: NDArray[np.float64]
    assumptions: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def ranks(self) -> int:
        return len(self.sent)

    def volumes(self) -> list[tuple[int, int, int]]:
        sources, targets = np.nonzero(self.sent)
        sizes = map(int, self.sent[sources, targets].tolist())
        return list(zip(sources.tolist(), targets.tolist(), sizes, strict=True))


def ring_sends(rank: int, op: Op) -> Sends:
    """The ring runs in the order of the group. All-to-all, gather and scatter have none, and send directly."""
    if op.kind in _SILENT:
        return _NOTHING
    if op.kind in (Kind.SEND, Kind.GATHER):
        assert op.peer is not None
        return [op.peer], op.size
    members = len(op.group)
    following = op.group[(op.group.index(rank) + 1) % members]
    match op.kind:
        case Kind.ALL_REDUCE:
            return [following], 2 * op.size * (members - 1) / members
        case Kind.REDUCE_SCATTER:
            return [following], op.size * (members - 1) / members
        case Kind.ALL_GATHER:
            return [following], op.size * (members - 1)
        case Kind.BROADCAST if following != op.peer:
            return [following], op.size
        case Kind.REDUCE if rank != op.peer:
            return [following], op.size
        case Kind.ALL_TO_ALL:
            return op.group, np.array(op.splits, float) if op.splits else op.size / members
        case Kind.SCATTER if rank == op.peer:
            return op.group, op.size / members
    return _NOTHING


def paddle_sends(rank: int, op: Op) -> Sends:
    """What Paddle's mapper counts, for the ops that it knows."""
    match op.kind:
        case Kind.ALL_REDUCE:
            return op.group, 2 * op.size
        case Kind.ALL_GATHER:
            return op.group, op.size
        case Kind.BROADCAST if rank == op.peer:
            return op.group, op.size
        case Kind.REDUCE if rank != op.peer:
            return op.group, op.size
        case Kind.SEND if op.peer is not None:
            return [op.peer], op.size
    return _NOTHING


def add_up(ranks: int, ops: Iterable[tuple[int, Op]], volumes: str) -> Traffic:
    """`ops` has each op with the rank that makes it."""
    if ranks > MAX_DEVICES:
        raise PlacementError(f"The job has {ranks:,} ranks, and at most {MAX_DEVICES:,} can be placed.")
    sent, uncounted = np.zeros((ranks, ranks)), set()
    for rank, op in ops:
        known = op.kind in _SILENT or (op.kind in _PADDLE_KINDS and not _UNKNOWN_TO_PADDLE.fullmatch(op.name))
        if volumes == "paddle" and not known:
            uncounted.add(op.name or op.kind.value)
            continue
        targets, size = (paddle_sends if volumes == "paddle" else ring_sends)(rank, op)
        sent[rank, list(targets)] += size * op.count
    np.fill_diagonal(sent, 0)
    traffic = Traffic(np.rint(sent))
    if uncounted:
        traffic.warnings.append(f"Paddle counts no traffic for {some(sorted(uncounted))}. --volumes ring does.")
    return traffic
