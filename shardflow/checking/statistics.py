"""Norms, ranges and counts of tensors and of their changes, computed while the tensors stream.

The arithmetic is float64's, except that the changes in a whole block of 16-bit values are worked out in float32.

A tensor is always cut into the same blocks, and the blocks' sums are added exactly. So no result depends on the
memory, on the number of workers, or on the order in which the blocks arrive.
"""

import functools
import math
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Protocol, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardflow.checkpoint.casting import values_of
from shardflow.options import defaults
from shardflow.text import MIB
from shardflow.transfer.planning.reads import Buffer
from shardflow.transfer.progress import Progress
from shardflow.transfer.reading.allocator import keep_temporaries
from shardflow.transfer.reading.checksums import check_sources
from shardflow.transfer.reading.scanning import Looking, Row, Side, bytes_in, scan

#: So few elements that a block stays in the processor's cache, and so many that threads seldom wait for the GIL.
_BLOCK = 1 << 17
_ROW = 2048
#: From a disk, larger windows only cost page faults and cache misses.
_LOCAL_WINDOW_BYTES = 4 * MIB
_kept = threading.local()

Values = NDArray[Any]


@dataclass
class Spread:
    """Of some values. The sum of squares and the range are those of the finite ones."""

    squares: Fraction = Fraction(0)
    least: float = math.inf
    most: float = -math.inf
    zeros: int = 0
    non_finite: int = 0

    def add(self, other: Self) -> None:
        self.squares += other.squares
        self.least, self.most = min(self.least, other.least), max(self.most, other.most)
        self.zeros += other.zeros
        self.non_finite += other.non_finite


@dataclass
class Movement:
    """From some values to others. `non_finite` counts the changes from or to NaN or Inf, which the sums leave out."""

    squares: Fraction = Fraction(0)
    change_squares: Fraction = Fraction(0)
    largest: float = 0.0
    changed: int = 0
    non_finite: int = 0

    def add(self, other: Self) -> None:
        self.squares += other.squares
        self.change_squares += other.change_squares
        self.largest = max(self.largest, other.largest)
        self.changed += other.changed
        self.non_finite += other.non_finite


class _Additive(Protocol):
    def add(self, other: Self) -> None: ...


Total = TypeVar("Total", bound=_Additive)


def square_root(value: Fraction) -> float | None:
    """None if it is beyond float64. `value` itself may be."""
    halved = (value.numerator.bit_length() - value.denominator.bit_length()) // 2
    try:
        return math.ldexp(math.sqrt(value / Fraction(4) ** halved), halved)
    except OverflowError:
        return None


def spreads(side: Side, rows: Sequence[Row], memory: int, workers: int | None) -> list[Spread]:
    return _totals([side], rows, Spread, _spread_of, memory, workers)


def movements(sides: Sequence[Side], rows: Sequence[Row], memory: int, workers: int | None) -> list[Movement]:
    return _totals(sides, rows, Movement, _movement_of, memory, workers)


def _totals(
    sides: Sequence[Side],
    rows: Sequence[Row],
    empty: type[Total],
    of_block: Callable[[list[Buffer], list[str]], Total],
    memory: int,
    workers: int | None,
) -> list[Total]:
    keep_temporaries()
    workers = workers or max(os.cpu_count() or 1, defaults.WORKERS)
    if not any(side.store.remote for side in sides):
        memory = min(memory, workers * (len(sides) + 1) * _LOCAL_WINDOW_BYTES)
    # A worker holds a window for each side, one for reading, and about as much again to compute in.
    memory = memory * (len(sides) + 1) // (len(sides) + 2)
    looking = Looking(functools.partial(_of_bytes, of_block), _BLOCK, empty.add)
    totals = scan(sides, rows, looking, memory, workers, Progress(0, bytes_in(rows)))
    for side in sides:
        check_sources(side.sources, side.spans, side.store)
    return [totals[index][0] if index in totals else empty() for index in range(len(rows))]


def _of_bytes(of_block: Callable[[list[Buffer], list[str]], Total], row: Row, start: int, data: list[Buffer]) -> Total:
    with np.errstate(all="ignore"):
        return of_block(data, [tensor.dtype for tensor in row.tensors])


def _widened(values: Values) -> Values:
    """A float64 copy, or the magnitudes of complex numbers. The thread's next call reuses its memory."""
    if not hasattr(_kept, "space"):
        _kept.space = np.empty(_BLOCK, np.float64)
    wide: Values = _kept.space[: values.size]
    wide[...] = np.abs(values.astype(np.complex128)) if values.dtype.kind == "c" else values
    return wide


def _dot(wide: Values) -> float:
    """BLAS is several times as fast as numpy here. It gets short rows, since it shares long ones among its threads."""
    whole = wide.size - wide.size % _ROW
    rows, rest = wide[:whole].reshape(-1, 1, _ROW), wide[whole:]
    return float((rows @ rows.swapaxes(1, 2)).sum(dtype=np.float64)) + float(rest @ rest)


def _sum_of_squares(wide: Values) -> Fraction | None:
    """None if a value is not finite."""
    total = _dot(wide)
    if 1e-280 < total < math.inf or not wide.any():
        return Fraction(total)
    if not math.isfinite(largest := float(np.abs(wide).max())):
        return None
    scaled = wide / largest  # The squares of float64 values can leave float64's range.
    return Fraction(_dot(scaled)) * Fraction(largest) ** 2


def _spread_of(data: list[Buffer], dtypes: list[str]) -> Spread:
    return _spread(values_of(data[0], dtypes[0]))


def _spread(values: Values) -> Spread:
    if not values.size:
        return Spread()
    wide = _widened(values)
    if (squares := _sum_of_squares(wide)) is None:
        finite = np.isfinite(wide)
        spread = _spread(values[finite])
        spread.non_finite = values.size - int(finite.sum())
        return spread
    exact = values if values.dtype.kind in "iu" or values.dtype == np.float32 else wide
    # Adding zero turns -0.0 into 0.0, either of which may be a block's extreme.
    return Spread(squares, exact.min().item() + 0, exact.max().item() + 0, int(np.count_nonzero(wide == 0)))


def _movement_of(data: list[Buffer], dtypes: list[str]) -> Movement:
    """16-bit values take half the time in float32, unless their squares leave its range."""
    if data[0].size == 2 * _BLOCK and all(dtype in ("bfloat16", "float16") for dtype in dtypes):
        old, new = (values.astype(np.float32, copy=False) for values in map(values_of, data, dtypes))
        squares, changed = _dot(old), int(np.count_nonzero(old != new))
        change = np.subtract(new, old, out=new)
        change_squares = _dot(change)
        if 1e-25 < squares < math.inf and (1e-25 < change_squares < math.inf or not changed):
            largest = max(float(change.max()), -float(change.min()))
            return Movement(Fraction(squares), Fraction(change_squares), largest, changed)
    return _movement(*map(values_of, data, dtypes))


def _movement(old: Values, new: Values) -> Movement:
    if not old.size:
        return Movement()
    wide = _widened(old)
    squares, changed = _sum_of_squares(wide), int(np.count_nonzero(old != new))
    if squares is not None and not changed:
        return Movement(squares)
    if "c" in (old.dtype.kind, new.dtype.kind):
        change = _widened(new.astype(np.complex128) - old)
    elif old.dtype == new.dtype and old.dtype.kind in "iu":  # float64 cannot tell large neighbours apart.
        change = _widened(np.maximum(old, new).astype(np.uint64) - np.minimum(old, new).astype(np.uint64))
    else:
        change = np.subtract(new, wide, out=wide)
    change_squares = _sum_of_squares(change)
    if squares is not None and change_squares is not None:
        return Movement(squares, change_squares, max(float(change.max()), -float(change.min())), changed)
    finite = np.isfinite(change)
    odd = int(np.count_nonzero(~finite & (old != new) & ((old == old) | (new == new))))
    movement = _movement(old[finite], new[finite])
    movement.changed, movement.non_finite = movement.changed + odd, odd
    return movement
