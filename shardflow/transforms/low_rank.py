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
from shardflow.checkpoint.casting import Rounded, all_finite, cast_into, upper_halves, values_of
from shardflow.checkpoint.dtypes import itemsize
from shardflow.checkpoint.pieces import Derived

#: A box is so large that rounding its factors is a small part of the work. A tile stays in the processor's cache, and
#: its width fixes the order in which DoRA adds a row's squares, so a change would change results.
_BOX, _TILE = (256, 2048), (64, 1024)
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


def _sums(piece: Derived, inputs: Sequence[NDArray[Any]]) -> Iterator[tuple[tuple[slice, slice], NDArray[Any]]]:
    """Yield the first input plus the scaled product of the next two, tile by tile, each tile with its place."""
    weight, (left, right) = inputs[0], (_values(piece, inputs, at) for at in (1, 2))
    left = _on_grid(left, 1, piece.setting("scale"))
    for columns in _slices(weight.shape[1], _TILE[1]):
        band = _on_grid(right[:, columns], 0)
        has_zeros = not (left.all() and band.all())
        for rows in _slices(weight.shape[0], _TILE[0]):
            total = (left[rows] @ band).astype(_working_type(piece), copy=False)
            if has_zeros:  # The sign of a sum of zeros is all that could still depend on the library.
                total += 0
            total += values_of(weight[rows, columns], piece.inputs[0].dtype)
            yield (rows, columns), total


def _slices(size: int, step: int) -> Iterator[slice]:
    return (slice(start, start + step) for start in range(0, size, step))


def _values(piece: Derived, inputs: Sequence[NDArray[Any]], index: int) -> NDArray[Any]:
    return values_of(inputs[index], piece.inputs[index].dtype)


def _working_type(piece: Derived) -> str:
    return "float64" if piece.inputs[0].dtype == "float64" else "float32"


def merge_block(piece: Derived) -> tuple[int, ...]:
    return _BOX


def merge_needs(piece: Derived, box: Bounds) -> list[Bounds]:
    (rows, columns), rank = box, range(piece.inputs[1].shape[1])
    return [box, (rows, rank), (rank, columns), (columns,)][: len(piece.inputs)]


def merge(piece: Derived, box: Bounds, inputs: Sequence[NDArray[Any]]) -> Rounded:
    """The first input, plus the setting `scale` times the product of the next two. A fourth multiplies each column.

    The setting `result` is the type to round to. Inputs arrive as their stored bits.
    """
    dtype = piece.setting("result")
    result = np.empty(inputs[0].shape, f"u{itemsize(dtype)}")
    is_narrow = dtype == piece.inputs[0].dtype == "bfloat16"
    is_narrow &= all(all_finite(bits, one.dtype) for bits, one in zip(inputs[1:], piece.inputs[1:], strict=True))
    with _blas.held():
        for place, total in _sums(piece, inputs):
            if len(inputs) > 3:
                total *= _values(piece, inputs, 3)[place[1]]
            if is_narrow:
                result[place] = upper_halves(total)
            else:
                cast_into(total, _working_type(piece), result[place], dtype)
    return Rounded(result)


def squares_along_rows(values: NDArray[Any]) -> NDArray[Any]:
    """Sum each row's squares by adding halves, so that the order depends only on the row's length."""
    squares: NDArray[Any] = np.square(values)
    while (count := squares.shape[1]) > 1:
        squares[:, : count // 2] += squares[:, count - count // 2 :]
        squares = squares[:, : count - count // 2]
    return squares[:, 0]


def dora_block(piece: Derived) -> tuple[int, ...]:
    return _TILE[0], piece.shape[1]


def dora_needs(piece: Derived, box: Bounds) -> list[Bounds]:
    return [*merge_needs(piece, (box[0], range(piece.shape[1])))[:3], (box[0],)]


def dora(piece: Derived, box: Bounds, inputs: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Add as `merge` does, and then give each row the length that the fourth input states."""
    merged, squares = np.empty(inputs[0].shape, _working_type(piece)), np.zeros(len(box[0]))
    with _blas.held():
        for place, total in _sums(piece, inputs):
            merged[place] = total
            squares[place[0]] += squares_along_rows(total)
    wanted = merged[:, box[1].start : box[1].stop]
    wanted *= (_values(piece, inputs, 3) / np.sqrt(squares)).astype(merged.dtype)[:, None]
    return wanted


def over_norms(piece: Derived, box: Bounds, inputs: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Divide a vector by the setting `norms`, which holds the bits of a float32 for each element."""
    norms = np.array(piece.setting("norms")[box[0].start : box[0].stop], np.uint32).view(np.float32)
    return np.asarray(inputs[0].astype(np.float64) / norms)


def add_scaled(piece: Derived, box: Bounds, inputs: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """The first input, plus the setting `scale` times the second."""
    return np.asarray(inputs[0] + piece.setting("scale") * inputs[1].astype(np.float64))
