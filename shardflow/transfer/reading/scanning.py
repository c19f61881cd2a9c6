"""Streams pairs of tensors side by side, a window at a time."""

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from shardflow.checkpoint.dtypes import itemsize
from shardflow.checkpoint.layout import Layout, Slice
from shardflow.checkpoint.model import SourceFile, Sources, Tensor
from shardflow.storage.base import Store
from shardflow.text import MIB
from shardflow.threads import in_parallel
from shardflow.transfer.planning.reads import Buffer, plan_reads
from shardflow.transfer.progress import Progress
from shardflow.transfer.reading.checksums import Span
from shardflow.transfer.reading.filling import perform_reads
from shardflow.transfer.reading.sharing import Share, readers_for, share_bytes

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
    #: In a comparison, the sides that may be cast to the other's type.
    originals: tuple[int, ...] = (0,)

    @property
    def widest(self) -> int:
        return max(itemsize(tensor.dtype) for tensor in self.tensors)

    @property
    def bytes_per_element(self) -> int:
        return sum(itemsize(tensor.dtype) for tensor in self.tensors)


class _Range(NamedTuple):
    """A row's elements `start:stop`, and their position in a window's buffers."""

    row: int
    start: int
    stop: int
    at: int = 0


@dataclass(frozen=True)
class Looking(Generic[Value]):
    """What a scan does with the values. It may be sent to other processes, so its functions must be picklable."""

    #: It gets a row, an element's index, and each side's bytes from there. It returns what it saw, or None.
    look: Callable[[Row, int, list[Buffer]], Value | None]
    #: If given, each call gets this many elements or a row's last ones, whatever the memory and the workers.
    block: int | None = None
    #: If given, it adds a later value of a row to an earlier one, so that fewer values are kept.
    add: Callable[[Value, Value], None] | None = None


def scan(
    sides: Sequence[Side],
    rows: Sequence[Row],
    looking: Looking[Value],
    memory: int,
    workers: int,
    progress: Progress | None = None,
) -> dict[int, list[Value]]:
    """Return what was seen in each row, in the order of its elements. On a cluster, the workers do the reading."""
    whole, by_row = [_Range(index, 0, row.count) for index, row in enumerate(rows)], dict[int, list[Value]]()
    if others := readers_for(total := bytes_in(rows)):
        size = max(share_bytes(total, others) // len(sides), _least_window(rows, looking))
        shares = _shares(sides, rows, _windows(rows, whole, size, looking.block or 1), looking)
        seen = []
        for values, spans in others.results(shares, [side.store for side in sides], memory, workers, progress):
            seen += values
            for side, own in zip(sides, spans, strict=True):
                side.spans += own
    else:
        seen = _scan_here(sides, rows, whole, looking, memory, workers, progress)
    for row, value in _added(seen, looking):
        by_row.setdefault(row, []).append(value)
    return by_row


def bytes_in(rows: Sequence[Row]) -> int:
    return sum(row.count * row.bytes_per_element for row in rows)


def _shares(
    sides: Sequence[Side], rows: Sequence[Row], groups: Iterable[list[_Range]], looking: Looking[Value]
) -> Iterator[Share[tuple[list[tuple[int, Value]], list[list[Span]]]]]:
    """A share describes only its own tensors. It needs no saved checksums, since its CRCs are compared here."""
    sources = [
        Sources([SourceFile(file.path, file.size, file.version) for file in side.sources.files], side.sources.stripes)
        for side in sides
    ]
    for ranges in groups:
        own = [rows[one.row] for one in ranges]
        size = sum((one.stop - one.start) * row.bytes_per_element for one, row in zip(ranges, own, strict=True))
        yield Share(partial(_scan_share, sources, own, ranges, looking), size)


def _scan_share(
    sources: list[Sources],
    rows: list[Row],
    ranges: list[_Range],
    looking: Looking[Value],
    stores: Sequence[Store],
    memory: int,
) -> tuple[list[tuple[int, Value]], list[list[Span]]]:
    """`rows` has one entry for each of `ranges`, which number their rows as the whole scan does."""
    sides = [Side(*side) for side in zip(sources, stores, strict=True)]
    own = [one._replace(row=index) for index, one in enumerate(ranges)]
    seen = _added(_scan_here(sides, rows, own, looking, memory, 1, None), looking)
    return [(ranges[index].row, value) for index, value in seen], [side.spans for side in sides]


def _scan_here(
    sides: Sequence[Side],
    rows: Sequence[Row],
    ranges: Sequence[_Range],
    looking: Looking[Value],
    memory: int,
    workers: int,
    progress: Progress | None,
) -> list[tuple[int, Value]]:
    least, step = _least_window(rows, looking), looking.block or _ELEMENTS_AT_ONCE
    if looking.block:
        workers = max(min(workers, memory // (least * (len(sides) + 1))), 1)
    size = max(memory // (workers * (len(sides) + 1)), least)
    size = min(size, sum(_aligned((one.stop - one.start) * rows[one.row].widest) for one in ranges) + _ALIGNMENT)
    layouts = [Layout(side.sources, [row.tensors[index] for row in rows]) for index, side in enumerate(sides)]
    local = threading.local()

    def read(window: list[_Range]) -> list[tuple[int, Value]]:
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
                if (value := looking.look(rows[row], start + first, data)) is not None:
                    seen.append((row, value))
            if progress:
                progress.advance((stop - start) * sum(widths))
        return _added(seen, looking)

    windows = _windows(rows, ranges, size, looking.block or 1)
    return [one for seen in in_parallel(read, windows, workers) for one in seen]


def _added(seen: list[tuple[int, Value]], looking: Looking[Value]) -> list[tuple[int, Value]]:
    if looking.add is None:
        return seen
    totals: dict[int, Value] = {}
    for row, value in seen:
        if row in totals:
            looking.add(totals[row], value)
        else:
            totals[row] = value
    return list(totals.items())


def _least_window(rows: Sequence[Row], looking: Looking[Value]) -> int:
    return max([4 * _ALIGNMENT, *(_aligned(min(looking.block or 0, row.count) * row.widest) for row in rows)])


def _aligned(size: int) -> int:
    return math.ceil(size / _ALIGNMENT) * _ALIGNMENT


def _windows(rows: Sequence[Row], ranges: Iterable[_Range], size: int, block: int) -> Iterator[list[_Range]]:
    """Gather ranges into windows of `size` bytes. A range is cut only between blocks."""
    window: list[_Range] = []
    filled = 0
    for row, start, end, _ in ranges:
        widest = rows[row].widest
        while start < end:
            if size - filled < min(block, end - start) * widest:
                yield window
                window, filled = [], 0
            room = (size - filled) // widest
            stop = end if start + room >= end else start + room // block * block
            window.append(_Range(row, start, stop, filled))
            start, filled = stop, filled + _aligned((stop - start) * widest)
    if window:
        yield window
