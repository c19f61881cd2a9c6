"""The arithmetic of a LoRA merge: a weight plus the product of two thin matrices, which DoRA then rescales.

The order in which BLAS adds depends on the shapes and on the processor. So each factor is first rounded to a grid on
which every product and partial sum is exact in float64, and the order cannot matter. The grid keeps 24 bits of a
vector's largest value at rank 32, as float32 does, and 21 at rank 1024.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardflow.checkpoint.boxes import Bounds
from shardflow.checkpoint.pieces import Derived

#: Boxes are at least this high, so that rounding the right factor is a small part of the work.
_ROWS = 128
_DORA_ROWS = 32
_COLUMNS_AT_ONCE = 2048
_FLOAT64_BITS = 53


class _OneBlasThread:
    """The job's workers already use every core. The caller's own limit is back whenever none of them multiplies."""

    def __init__(self) -> None:
        self._lock, self._users, self._limit = threading.Lock(), 0, contextlib.ExitStack()

    @functools.cached_property
    def _libraries(self) -> Any:
        from threadpoolctl import ThreadpoolController

        return ThreadpoolController().select(user_api="blas")

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._limit.enter_context(self._libraries.limit(limits=1))
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._limit.close()


_blas = _OneBlasThread()


def _on_grid(factor: NDArray[Any], axis: int, scale: float = 1.0) -> NDArray[Any]:
    """Round each vector along `axis` to so few bits below its largest value that a dot product of two is exact."""
    bits = (_FLOAT64_BITS - (factor.shape[axis] - 1).bit_length()) // 2
    values = factor.astype(np.float64)
    if scale != 1:
        values *= scale
    _, exponents = np.frexp(np.abs(factor).max(axis, keepdims=True).astype(np.float64) * scale)
    shift = np.ldexp(1.5, exponents + (_FLOAT64_BITS - 1 - bits))  # Adding it drops the bits below the grid.
    values += shift
    values -= shift
    return values


def _sum(piece: Derived, weight: NDArray[Any], left: NDArray[Any], right: NDArray[Any]) -> NDArray[Any]:
    total = np.empty(weight.shape, np.promote_types(weight.dtype, np.float32))
    left = _on_grid(left, 1, piece.setting("scale"))
    with _blas.held():
        for start in range(0, weight.shape[1], _COLUMNS_AT_ONCE):
            columns = slice(start, start + _COLUMNS_AT_ONCE)
            total[:, columns] = left @ _on_grid(right[:, columns], 0)
    total += 0  # The sign of a zero is all that the order could still change.
    total += weight
    return total


def merge_block(piece: Derived) -> tuple[int, ...]:
    return _ROWS, 1


def merge_needs(piece: Derived, box: Bounds) -> list[Bounds]:
    (rows, columns), rank = box, range(piece.inputs[1].shape[1])
    return [box, (rows, rank), (rank, columns), (columns,)][: len(piece.inputs)]


def merge(piece: Derived, box: Bounds, inputs: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """The first input, plus the setting `scale` times the product of the next two. A fourth multiplies each column."""
    total = _sum(piece, *inputs[:3])
    for factors in inputs[3:]:
        total *= factors
    return total


def squares_along_rows(values: NDArray[Any]) -> NDArray[Any]:
    """Sum each row's squares in float64, by adding halves, so that the order depends only on the row's length."""
    squares: NDArray[Any] = np.square(values, dtype=np.float64)
    while (count := squares.shape[1]) > 1:
        squares[:, : count // 2] += squares[:, count - count // 2 :]
        squares = squares[:, : count - count // 2]
    return squares[:, 0]


def dora_block(piece: Derived) -> tuple[int, ...]:
    return _DORA_ROWS, piece.shape[1]


def dora_needs(piece: Derived, box: Bounds) -> list[Bounds]:
    return [*merge_needs(piece, (box[0], range(piece.shape[1])))[:3], (box[0],)]


def dora(piece: Derived, box: Bounds, inputs: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Merge as `merge` does, and then give each row the length that the fourth input states."""
    total = _sum(piece, *inputs[:3])
    factors = inputs[3] / np.sqrt(squares_along_rows(total))
    wanted = total[:, box[1].start : box[1].stop]
    wanted *= factors.astype(total.dtype)[:, None]
    return wanted


def over_norms(piece: Derived, box: Bounds, inputs: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Divide a vector by the setting `norms`, which holds the bits of a float32 for each element."""
    norms = np.array(piece.setting("norms")[box[0].start : box[0].stop], np.uint32).view(np.float32)
    return np.asarray(inputs[0].astype(np.float64) / norms)


def add_scaled(piece: Derived, box: Bounds, inputs: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """The first input, plus the setting `scale` times the second."""
    return np.asarray(inputs[0] + piece.setting("scale") * inputs[1].astype(np.float64))
