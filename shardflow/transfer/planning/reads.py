"""Turns wanted slices of tensors into few ranged reads, including those that computed tensors need."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from shardflow.checkpoint.dtypes import itemsize
from shardflow.checkpoint.extents import NO_FILE, Locator
from shardflow.checkpoint.layout import Layout, Slice
from shardflow.storage.base import Store
from shardflow.text import KIB, MIB
from shardflow.transfer.planning.batching import Batch, Batcher
from shardflow.transfer.planning.moves import Move, Steps

Buffer = NDArray[np.uint8]

#: The least scratch space for computed tensors. A caller that has less, as for a sample, is lent this much.
LEAST_COMPUTING_BYTES = 512 * KIB
_LARGEST_READ_BYTES = 64 * MIB
#: A read of a transposed tensor gives each wanted row a short run, and copying is slow unless it has many stored rows.
_TRANSPOSED_READ_BYTES = 4 * MIB
_UNWANTED_SHARE = 0.03
#: A request's own headers are as long as a gap of this size.
_HEADER_BYTES = KIB


class Read(msgspec.Struct, frozen=True, gc=False):
    """One request for the bytes `start:stop` of a source file, and the moves that it serves."""

    file: int
    start: int
    stop: int
    moves: list[Move]


class Round(NamedTuple):
    """The reads that serve a batch's moves. They are all made before its computations run."""

    reads: list[Read]
    batch: Batch


def plan_reads(layout: Layout, slices: Iterable[Slice], store: Store, scratch_bytes: int) -> list[Round]:
    """Plan how to fill a buffer, in which each slice's offset is its position.

    Copies take one round. Computed tensors keep their operands in one half of the scratch space, and take as many
    rounds as that requires. The first round also holds the copies, so that neighbours in a file are read together.
    """
    slices = list(slices)
    limit = _largest_read(store, scratch_bytes)
    transposed = min(_TRANSPOSED_READ_BYTES, scratch_bytes // 8)
    steps, room = _steps(layout, slices, limit, transposed), max(scratch_bytes, LEAST_COMPUTING_BYTES) // 2
    if steps.computations and limit != _largest_read(store, room):
        limit = _largest_read(store, room)
        steps = _steps(layout, slices, limit, transposed)
    batches = list(Batcher(layout.sources, room, limit).batches(steps.computations))
    batches[0].moves += steps.moves
    batches[0].zeros += steps.zeros
    return [Round(_merged(batch.moves, store, limit), batch) for batch in batches]


def _largest_read(store: Store, scratch_bytes: int) -> int:
    return min(scratch_bytes, max(store.max_read_bytes, min(scratch_bytes // 32, _LARGEST_READ_BYTES)))


def _steps(layout: Layout, slices: Sequence[Slice], limit: int, transposed_limit: int) -> Steps:
    steps = Steps()
    for position, index, start, stop, dtype in _joined(slices):
        tensor = layout.tensors[index]
        size = itemsize(tensor.dtype)
        most = max(limit // size, 1)
        locator = Locator(layout.sources.stripes, size, most, transposed_limit // size)
        extents = locator.locate(tensor.pieces, tensor.shape, start, stop)
        steps.add(extents, tensor, dtype, position - start * itemsize(dtype), most)
    return steps


def _joined(slices: Sequence[Slice]) -> list[Slice]:
    """Join a tensor's neighbouring slices.

    Apart, each slice of a transposed tensor would read all its stored rows, and two slices of a derived one would both
    work out the blocks on their border.
    """
    joined: list[Slice] = []
    for one in slices:
        last = joined[-1] if joined else None
        end = last and last.offset + (last.stop - last.start) * itemsize(last.dtype)
        if last and (end, last.tensor, last.stop, last.dtype) == (one.offset, one.tensor, one.start, one.dtype):
            joined[-1] = last._replace(stop=one.stop)
        else:
            joined.append(one)
    return joined


def _merged(moves: list[Move], store: Store, limit: int) -> list[Read]:
    """Serve neighbouring moves with one read, of at most `limit` bytes."""
    reads: list[Read] = []
    moves = sorted(moves, key=lambda move: move.offset)
    moves.sort(key=lambda move: move.file)  # Two passes need no tuple for each move.
    bridged = _gaps_to_read(moves, store.request_cost_bytes)
    for index, move in enumerate(moves):
        last, stop = reads[-1] if reads else None, move.offset + move.size
        near = last and last.file == move.file and (move.offset <= last.stop or index in bridged)
        if last and near and stop - last.start <= limit:
            last.moves.append(move)
            reads[-1] = Read(last.file, last.start, max(stop, last.stop), last.moves)
        else:
            reads.append(Read(move.file, move.offset, stop, [move]))
    return reads


def _gaps_to_read(moves: list[Move], request_cost: int) -> set[int]:
    """The moves with unwanted bytes before them that are read to save a request: the smallest gaps, up to a share."""
    gaps, file, reached = [], NO_FILE, 0
    for index, move in enumerate(moves):
        if move.file != file:
            file, reached = move.file, move.offset
        if 0 < move.offset - reached <= request_cost:
            gaps.append((move.offset - reached, index))
        reached = max(reached, move.offset + move.size)
    allowed, bridged = _UNWANTED_SHARE * sum(move.size for move in moves), set()
    for size, index in sorted(gaps):
        allowed -= size
        if allowed < 0 and size > _HEADER_BYTES:
            break
        bridged.add(index)
    return bridged
