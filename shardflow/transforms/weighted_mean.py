"""The arithmetic of an average: each input times its weight, added in order, and divided by the sum of the weights."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardflow.checkpoint.boxes import Bounds
from shardflow.checkpoint.casting import Rounded, upper_halves, values_of
from shardflow.checkpoint.dtypes import itemsize
from shardflow.checkpoint.pieces import Derived

#: A 16-bit float times a whole number up to this one is exact in float32.
_LARGEST_NARROW_TOTAL = 256


def _working_type(piece: Derived) -> type[np.floating[Any]]:
    """float32 serves where it holds every product exactly, and has many more digits than the result."""
    types = piece.setting("result"), *(one.dtype for one in piece.inputs)
    is_narrow = all(itemsize(dtype) == 2 for dtype in types) and sum(piece.setting("weights")) <= _LARGEST_NARROW_TOTAL
    return np.float32 if is_narrow else np.float64


def mean(piece: Derived, box: Bounds, inputs: Sequence[NDArray[Any]]) -> NDArray[Any] | Rounded:
    """The setting `weights` has a whole number for each input, and `result` is the type that the mean is rounded to.

    The weights are first divided by a power of two, which changes no digit and keeps the sum from overflowing.
    """
    weights, working = piece.setting("weights"), _working_type(piece)
    scale = 1 << (sum(weights) - 1).bit_length()
    terms = (
        _term(np.atleast_1d(bits), one.dtype, weight / scale, working)
        for bits, one, weight in zip(inputs, piece.inputs, weights, strict=True)
    )
    total = functools.reduce(lambda total, term: np.add(total, term, out=total), terms)
    if sum(weights) != scale:
        total /= sum(weights) / scale
    if working is np.float32 and {piece.setting("result"), *(one.dtype for one in piece.inputs)} == {"bfloat16"}:
        return Rounded(upper_halves(total).reshape(inputs[0].shape))
    return total.reshape(inputs[0].shape)


def _term(bits: NDArray[Any], dtype: str, factor: float, working: type[np.floating[Any]]) -> NDArray[Any]:
    values = values_of(bits, dtype).astype(working, copy=dtype != "bfloat16")  # bfloat16's values are a copy already.
    values *= factor
    return values


def has_same_infinities(piece: Derived, inputs: Sequence[NDArray[Any]]) -> bool:
    """Whether the inputs hold no NaN, and the same infinities in the same places, as an attention mask does."""
    first, *others = (values_of(np.atleast_1d(bits), one.dtype) for bits, one in zip(inputs, piece.inputs, strict=True))
    agree = all(((one == first) | (np.isfinite(one) & np.isfinite(first))).all() for one in others)
    return agree and all(piece.setting("weights")) and not np.isnan(first).any()
