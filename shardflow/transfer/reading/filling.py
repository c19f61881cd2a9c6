"""Carries out planned reads and computations, which fill a buffer with slices of tensors."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from zlib_ng import zlib_ng

from shardflow.checkpoint.dtypes import itemsize
from shardflow.checkpoint.layout import Layout, Slice
from shardflow.checkpoint.model import Sources, Tensor
from shardflow.storage.base import Store
from shardflow.threads import REQUESTS_AT_ONCE, SharedThreads, in_parallel
from shardflow.transfer.planning.moves import Computation, Move
from shardflow.transfer.planning.reads import LEAST_COMPUTING_BYTES, Buffer, Read, Round, plan_reads
from shardflow.transfer.reading.checksums import Span
from shardflow.transfer.reading.computing import compute, copy_as


def perform_reads(
    layout: Layout,
    rounds: list[Round],
    store: Store,
    buffer: Buffer,
    scratch: Buffer,
    errors: dict[str, float] | None = None,
    cores: SharedThreads | None = None,
) -> list[Span]:
    """Fill the buffer, and return the CRCs of what was read. `scratch` must have the size that was planned for.

    `errors` is given the largest error of quantization so far, for each tensor that has one. `cores` share the
    work of transposing what is read from a disk.
    """
    errors = {} if errors is None else errors
    done = (_perform_round(layout.sources, one, store, buffer, scratch, errors, cores) for one in rounds)
    return list(itertools.chain.from_iterable(done))


def read_elements(sources: Sources, tensor: Tensor, start: int, stop: int, store: Store) -> tuple[Buffer, list[Span]]:
    """The bytes of a tensor's elements `start:stop`, and the CRCs of what was read. It takes twice their size."""
    layout = Layout(sources, [tensor])
    buffer, scratch = np.empty((2, (stop - start) * itemsize(tensor.dtype)), np.uint8)
    rounds = plan_reads(layout, [Slice(0, 0, start, stop, tensor.dtype)], store, len(scratch))
    return buffer, perform_reads(layout, rounds, store, buffer, scratch)


def _perform_round(
    sources: Sources,
    planned: Round,
    store: Store,
    buffer: Buffer,
    scratch: Buffer,
    errors: dict[str, float],
    cores: SharedThreads | None,
) -> list[Span]:
    reads, batch = planned
    if batch.computations and len(scratch) < LEAST_COMPUTING_BYTES:
        scratch = np.empty(LEAST_COMPUTING_BYTES, np.uint8)
    operands = {operand: scratch[offset:][: operand.nbytes] for operand, offset in batch.operands.items()}

    def target_of(step: Move | Computation) -> Buffer:
        return (buffer if step.into is None else operands[step.into])[step.position :]

    spans = _read(sources, reads, store, target_of, scratch[batch.size :], cores)
    for move in batch.zeros:
        shape, _, strides = _grid_of(move)
        target = _strided(target_of(move), move.dtype, shape, strides)
        target[...] = np.zeros((), target.dtype)
    for step in batch.computations:
        first, steps = step.box.positions[0]
        target = _strided(target_of(step)[first * itemsize(step.dtype) :], step.dtype, step.box.sizes, steps)
        if error := compute(step, [(one, operands[one]) for one in step.operands()], target):
            errors[step.tensor.name] = max(error, errors.get(step.tensor.name, 0))
    return spans


def _read(
    sources: Sources,
    reads: list[Read],
    store: Store,
    target_of: Callable[[Move], Buffer],
    scratch: Buffer,
    cores: SharedThreads | None,
) -> list[Span]:
    """Reads take turns at the scratch space, because allocating for each would leave freed memory with every thread."""
    largest = max((read.stop - read.start for read in reads), default=1)
    threads = min(REQUESTS_AT_ONCE, len(scratch) // largest)
    free = [scratch[index * largest :][:largest] for index in range(threads)]
    spans: list[Span] = []

    def perform(read: Read) -> None:
        first, file = read.moves[0], sources.files[read.file]
        if len(read.moves) == 1 and first.grid is None and first.dtype == first.tensor.dtype:
            data = target_of(first)[: first.size]
            store.read_into(file, read.start, data.data)
            spans.extend(_spans(read, data))
            return
        space = free.pop()
        try:
            data = space[: read.stop - read.start]
            store.read_into(file, read.start, data.data)
            for move in read.moves:
                shape, stored, wanted = _grid_of(move)
                source = _strided(data[move.offset - read.start :][: move.size], move.tensor.dtype, shape, stored)
                copy_as(source, move.tensor, _strided(target_of(move), move.dtype, shape, wanted), move.dtype)
            spans.extend(_spans(read, data))
        finally:
            free.append(space)

    if cores and not store.remote and _mostly_transposed(reads):
        cores.map(perform, reads, threads)  # Neighbours fill the same cache lines, and so stay with one thread.
    else:
        in_parallel(perform, reads, threads if store.remote else 1)
    return spans


def _mostly_transposed(reads: list[Read]) -> bool:
    transposed = sum(read.stop - read.start for read in reads if (grid := read.moves[0].grid) and grid.transposes)
    return 2 * transposed > sum(read.stop - read.start for read in reads)


def _spans(read: Read, data: Buffer) -> list[Span]:
    """Cut wherever wanted bytes begin or end, so that other reads' spans meet these exactly."""
    if len(read.moves) == 1 and not (read.moves[0].grid or read.moves[0].widened):
        return [Span(read.file, read.start, read.stop, zlib_ng.crc32(data.data))]
    edges: Counter[int] = Counter()
    for move in read.moves:
        edges[move.offset] += 1
        edges[move.offset + move.size] -= 1
    cuts = sorted(offset for offset, change in edges.items() if change)
    if any(
        move.widened or (move.grid and math.prod(move.grid.shape) * itemsize(move.tensor.dtype) < move.size)
        for move in read.moves
    ):
        cuts = sorted({*cuts, *_round_offsets(read.start, read.stop)})
    return [
        Span(read.file, start, stop, zlib_ng.crc32(data[start - read.start : stop - read.start].data))
        for start, stop in itertools.pairwise(cuts)
    ]


def _round_offsets(start: int, stop: int) -> Iterator[int]:
    """The first and last multiple of each power of two in a range.

    Reads of different columns, or of widened operands, overlap and have no edge in common. But any two ranges that
    overlap both have the roundest offset of their overlap among these, so their CRCs still form a chain.
    """
    for bits in range((stop - start).bit_length() + 1):
        for offset in (-(-start >> bits) << bits, stop >> bits << bits):
            if start <= offset <= stop:
                yield offset


def _grid_of(move: Move) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]:
    return move.grid or ((move.size // itemsize(move.tensor.dtype),), (1,), (1,))


def _strided(data: Buffer, dtype: str, shape: Sequence[int], strides: Sequence[int]) -> NDArray[Any]:
    size = itemsize(dtype)
    return np.ndarray(shape, f"u{size}" if size <= 8 else f"V{size}", data.data, 0, [step * size for step in strides])
