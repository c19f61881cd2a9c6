"""Streams pairs of tensors side by side, a window at a time."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from shardflow.checkpoint.dtypes import itemsize
from shardflow.checkpoint.layout import Layout, Slice
from shardflow.checkpoint.model import Sources, Tensor
from shardflow.storage.base import Store
from shardflow.text import MIB
from shardflow.threads import in_parallel
from shardflow.transfer.planning.reads import Buffer, plan_reads
from shardflow.transfer.progress import Progress
from shardflow.transfer.reading.checksums import Span
from shardflow.transfer.reading.filling import perform_reads

Value = TypeVar("Value")

#: Values are looked at this many at a time, so that the working space is too small to budget.
_ELEMENTS_AT_ONCE = MIB // 4
_ALIGNMENT = 16


class Side:
    """A checkpoint that is being read, and the CRCs of what was read from it."""

    def __init__(self, sources: Sources, store: Store) -> None:
        self.sources, self.store = sources, store
        self.spans: list[Span] = []


class Row(NamedTuple):
    """The first `count` elements of one tensor for each side."""

    tensors: tuple[Tensor, ...]
    count: int  # type: ignore[assignment]

    @property
    def widest(self) -> int:
        return max(itemsize(tensor.dtype) for tensor in self.tensors)


def scan(
    sides: Sequence[Side],
    rows: Sequence[Row],
    look: Callable[[int, int, list[Buffer]], Value | None],
    memory: int,
    workers: int,
    progress: Progress | None = None,
    block: int | None = None,
) -> dict[int, list[Value]]:
    """`look` gets a row's index, an element's, and each side's bytes from there. Returns what it saw, in order.

    With `block`, each call gets that many elements or a row's last ones, whatever the memory and the workers.
    """
    least = 4 * _ALIGNMENT
    if block:
        least = max([least, *(_aligned(min(block, row.count) * row.widest) for row in rows)])
        workers = max(min(workers, memory // (least * (len(sides) + 1))), 1)
    size, step = max(memory // (workers * (len(sides) + 1)), least), block or _ELEMENTS_AT_ONCE
    size = min(size, sum(_aligned(row.count * row.widest) for row in rows) + _ALIGNMENT)
    layouts = [Layout(side.sources, [row.tensors[index] for row in rows]) for index, side in enumerate(sides)]
    local = threading.local()

    def read(window: list[tuple[int, int, int, int]]) -> list[tuple[int, Value]]:
        if not hasattr(local, "buffers"):
            local.buffers = [np.empty(size, np.uint8) for _ in range(len(sides) + 1)]
        *buffers, scratch = local.buffers
        for side, layout, buffer in zip(sides, layouts, buffers, strict=True):
            slices = [Slice(at, row, start, stop, layout.tensors[row].dtype) for row, start, stop, at in window]
            reads = plan_reads(layout, slices, side.store, size)
            side.spans.extend(perform_reads(layout, reads, side.store, buffer, scratch))
        seen = []
        for row, start, stop, at in window:
            widths = [itemsize(tensor.dtype) for tensor in rows[row].tensors]
            for first in range(0, stop - start, step):
                last = min(first + step, stop - start)
                data = [buffer[at + first * w : at + last * w] for buffer, w in zip(buffers, widths, strict=True)]
                if (value := look(row, start + first, data)) is not None:
                    seen.append((row, value))
            if progress:
                progress.advance((stop - start) * sum(widths))
        return seen

    by_row: dict[int, list[Value]] = {}
    for seen in in_parallel(read, _windows(rows, size, block or 1), workers):
        for row, value in seen:
            by_row.setdefault(row, []).append(value)
    return by_row


def bytes_in(rows: Sequence[Row]) -> int:
    return sum(row.count * itemsize(tensor.dtype) for row in rows for tensor in row.tensors)


def _aligned(size: int) -> int:
    return math.ceil(size / _ALIGNMENT) * _ALIGNMENT


def _windows(rows: Sequence[Row], size: int, block: int) -> Iterator[list[tuple[int, int, int, int]]]:
    """Each piece is a row, a start and a stop in it, and its position in the buffers. Rows are cut between blocks."""
    window: list[tuple[int, int, int, int]] = []
    filled = 0
    for index, row in enumerate(rows):
        start = 0
        while start < row.count:
            if size - filled < min(block, row.count - start) * row.widest:
                yield window
                window, filled = [], 0
            room = (size - filled) // row.widest
            stop = row.count if start + room >= row.count else start + room // block * block
            window.append((index, start, stop, filled))
            start, filled = stop, filled + _aligned((stop - start) * row.widest)
    if window:
        yield window
