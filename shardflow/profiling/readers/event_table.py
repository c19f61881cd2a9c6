"""A compact table of events, at about a dozen bytes each. Analyses read it one stretch of time after another."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardflow.profiling.analysis.intervals import Ints, Mask, Spans, zeros

#: The largest time in a table. It is small enough that the difference of two times fits in 64 bits.
FOREVER = (1 << 62) - 1
ROWS_AT_ONCE = 500_000
_SAMPLE_EVERY = 64
_BLOCK_ROWS = 16_384


class Rows(NamedTuple):
    """Events as columns. `name` and `thread` index the trace's lists. `link` is the correlation id, or -1.

    For a kernel, `thread` is its stream, or -1. The `detail` of one that computes is the id of its operator.
    """

    start: Ints
    end: Ints
    name: Ints
    thread: Ints
    link: Ints
    detail: Ints

    @property
    def spans(self) -> Spans:
        return Spans(self.start, self.end)

    @property
    def size(self) -> int:
        return len(self.start)

    def only(self, chosen: Ints | Mask | slice) -> "Rows":
        return Rows(*(column[chosen] for column in self))


def joined(parts: Sequence[Rows]) -> Rows:
    if not parts:
        return Rows(*(zeros(0) for _ in Rows._fields))
    return Rows(*(np.concatenate(columns) for columns in zip(*parts, strict=True)))


class _Block:
    """A batch of rows. Each column is stored as its minimum, and offsets in the narrowest integer type."""

    def __init__(self, rows: Rows) -> None:
        self.size, self.first, self.last = rows.size, int(rows.start.min()), int(rows.end.max())
        self.longest = int((rows.end - rows.start).max())
        self._columns = [self._packed(column) for column in rows._replace(end=rows.end - rows.start)]

    @staticmethod
    def _packed(column: Ints) -> tuple[int, NDArray[Any] | None]:
        least, most = int(column.min()), int(column.max())
        return least, None if least == most else (column - least).astype(np.min_scalar_type(most - least))

    def rows(self, every: int = 1) -> Rows:
        count = len(range(0, self.size, every))
        start, duration, *rest = (
            (zeros(count) if offsets is None else offsets[::every].astype(np.int64)) + least
            for least, offsets in self._columns
        )
        return Rows(start, start + duration, *rest)


class Table:
    def __init__(self) -> None:
        self._packed: list[_Block] = []
        self._pending: list[Rows] = []
        self.size = 0

    def add(self, rows: Rows) -> None:
        if rows.size:
            self._pending.append(rows)
            self.size += rows.size
        if sum(part.size for part in self._pending) >= _BLOCK_ROWS:
            self._pack()

    def _pack(self) -> None:
        if self._pending:
            self._packed.append(_Block(joined(self._pending)))
            self._pending = []

    @property
    def _blocks(self) -> list[_Block]:
        self._pack()
        return self._packed

    def blocks(self) -> Iterator[Rows]:
        return (block.rows() for block in self._blocks)

    def rewrite(self, change: Callable[[Rows], Rows]) -> None:
        old, self._packed, self.size = self._blocks, [], 0
        for block in old:
            self.add(change(block.rows()))

    def at_least(self, length: int) -> Rows:
        """The events that last this long."""
        near = (block.rows() for block in self._blocks if block.longest >= length)
        return joined([rows.only(rows.end - rows.start >= length) for rows in near])

    def whole(self, every: int = 1) -> Rows:
        return joined([block.rows(every) for block in self._blocks])

    def touching(self, low: int, high: int) -> Rows:
        near = (block.rows() for block in self._blocks if block.first < high and block.last >= low)
        return joined([rows.only((rows.start < high) & (rows.end >= low)) for rows in near])

    def extent(self) -> list[int]:
        """Some times of events, which include the earliest and the latest."""
        return [moment for block in self._blocks for moment in (block.first, block.last)]


def stretches(*tables: Table) -> list[tuple[int, int]]:
    """Divide the time axis into stretches, in each of which about `ROWS_AT_ONCE` rows of these tables start."""
    if sum(table.size for table in tables) <= ROWS_AT_ONCE:
        return [(-FOREVER, FOREVER)]
    starts = np.sort(np.concatenate([table.whole(_SAMPLE_EVERY).start for table in tables]))
    cuts = sorted(set(starts[:: max(ROWS_AT_ONCE // _SAMPLE_EVERY, 1)].tolist()))
    return list(itertools.pairwise([-FOREVER, *cuts, FOREVER]))
