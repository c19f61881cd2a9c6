"""Turns wanted slices of tensors into few ranged reads, and carries them out into a buffer."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from zlib_ng import zlib_ng

from shardflow.checkpoint.casting import cast_into
from shardflow.checkpoint.dtypes import itemsize
from shardflow.checkpoint.layout import Layout, Slice
from shardflow.checkpoint.model import Tensor
from shardflow.checkpoint.pieces import Grid
from shardflow.errors import CheckpointError
from shardflow.storage.base import Store
from shardflow.threads import REQUESTS_AT_ONCE, in_parallel
from shardflow.transfer.checksums import Span

Buffer = NDArray[np.uint8]


class Move(NamedTuple):
    """`size` bytes at `offset` of a source file go to `position` in the buffer, as `dtype`."""

    file: int
    offset: int
    size: int
    position: int
    tensor: Tensor
    dtype: str
    grid: Grid | None


class Read(NamedTuple):
    file: int
    start: int
    stop: int
    moves: list[Move]


def plan_reads(layout: Layout, slices: Iterable[Slice], store: Store, limit: int) -> list[Read]:
    """A slice's offset is its position in the buffer. No read is larger than `limit` bytes."""
    limit = min(limit, store.max_read_bytes)
    reads: list[Read] = []
    for move in sorted(_moves(layout, slices, limit), key=lambda move: move[:2]):
        last, stop = reads[-1] if reads else None, move.offset + move.size
        near = last and last.file == move.file and move.offset - last.stop <= store.request_cost_bytes
        if last and near and stop - last.start <= limit:
            last.moves.append(move)
            reads[-1] = Read(last.file, last.start, max(stop, last.stop), last.moves)
        else:
            reads.append(Read(move.file, move.offset, stop, [move]))
    return reads


def _moves(layout: Layout, slices: Iterable[Slice], limit: int) -> Iterator[Move]:
    for wanted in slices:
        tensor = layout.tensors[wanted.tensor]
        size, new_size = itemsize(tensor.dtype), itemsize(wanted.dtype)
        most = max(limit // size, 1)
        for extent in layout.sources.locate(tensor, wanted.start, wanted.stop, most):
            for done in range(0, extent.length, most):
                position = wanted.offset + (extent.start + done - wanted.start) * new_size
                length = min(most, extent.length - done) * size
                yield Move(
                    extent.file,
                    extent.offset + done * size,
                    length,
                    position,
                    tensor,
                    wanted.dtype,
                    extent.grid,
                )


def perform_reads(layout: Layout, reads: list[Read], store: Store, buffer: Buffer, scratch: Buffer) -> list[Span]:
    """Fill the buffer, and return the CRCs of what was read. `scratch` must hold the largest read.

    Reads take turns at the scratch space, because allocating for each would leave freed memory with every thread.
    """
    largest = max((read.stop - read.start for read in reads), default=1)
    threads = min(REQUESTS_AT_ONCE, len(scratch) // largest) if store.remote else 1
    free = [scratch[index * largest :][:largest] for index in range(threads)]

    def perform(read: Read) -> list[Span]:
        first, file = read.moves[0], layout.sources.files[read.file]
        if len(read.moves) == 1 and first.grid is None and first.dtype == first.tensor.dtype:
            data = buffer[first.position :][: first.size]
            store.read_into(file, read.start, data.data)
            return _spans(read, data)
        space = free.pop()
        try:
            data = space[: read.stop - read.start]
            store.read_into(file, read.start, data.data)
            for move in read.moves:
                _place(move, data[move.offset - read.start :][: move.size], buffer)
            return _spans(read, data)
        finally:
            free.append(space)

    return [span for spans in in_parallel(perform, reads, threads) for span in spans]


def _spans(read: Read, data: Buffer) -> list[Span]:
    """Cut wherever wanted bytes begin or end, so that other reads' spans meet these exactly."""
    edges: Counter[int] = Counter()
    for move in read.moves:
        edges[move.offset] += 1
        edges[move.offset + move.size] -= 1
    cuts = sorted(offset for offset, change in edges.items() if change)
    return [
        Span(read.file, start, stop, zlib_ng.crc32(data[start - read.start : stop - read.start].data))
        for start, stop in itertools.pairwise(cuts)
    ]


def _place(move: Move, data: Buffer, buffer: Buffer) -> None:
    if move.grid is None:
        converted = buffer[move.position :][: move.size // itemsize(move.tensor.dtype) * itemsize(move.dtype)]
        _convert(move, data, converted)
        return
    shape, source_strides, target_strides = move.grid
    gathered = np.ascontiguousarray(_strided(data, move.tensor.dtype, shape, source_strides))
    converted = np.empty(gathered.size * itemsize(move.dtype), np.uint8)
    _convert(move, gathered.reshape(-1).view(np.uint8), converted)
    target = _strided(buffer[move.position :], move.dtype, shape, target_strides)
    target[...] = converted.view(target.dtype).reshape(shape)


def _strided(data: Buffer, dtype: str, shape: tuple[int, ...], strides: tuple[int, ...]) -> NDArray[Any]:
    size = itemsize(dtype)
    return np.ndarray(shape, f"u{size}" if size <= 8 else f"V{size}", data.data, 0, [step * size for step in strides])


def _convert(move: Move, source: Buffer, target: Buffer) -> None:
    old, new = move.tensor.dtype, move.dtype
    if old == new:
        target[:] = source
    elif (value := cast_into(source.view(f"u{itemsize(old)}"), old, target.view(f"u{itemsize(new)}"), new)) is not None:
        raise CheckpointError(
            f"{move.tensor.name} holds {value:g}, which would become infinite in {new}. Choose a type with more range."
        )
