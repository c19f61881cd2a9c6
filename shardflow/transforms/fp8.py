"""The arithmetic of block-scaled FP8 and of MXFP4. A value is its code times the scale of its block, in float32.

A block covers the last two axes. One at the end of an axis may be smaller than the rest. Inputs arrive as stored bits.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardflow.checkpoint.boxes import Bounds, ceil_div
from shardflow.checkpoint.casting import Rounded, cast_into, values_of
from shardflow.checkpoint.dtypes import itemsize
from shardflow.checkpoint.pieces import Derived

#: How many MXFP4 values share a scale. Two lie in a byte, the first in its low half.
MXFP4_GROUP = 32
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_EVERY_BYTE = np.arange(256, dtype=np.uint8)
_E4M3_MAX = np.float32(448)
#: A block whose largest value is below this is scaled as if it were this, since its own factor would overflow.
_LEAST_MAXIMUM = np.float32(2.0**-117)


def block_of(piece: Derived) -> tuple[int, ...]:
    """The size of a block along each axis."""
    return (1,) * (len(piece.shape) - 2) + tuple(piece.setting("block"))


def _touched(along: range, size: int) -> range:
    return range(along.start // size, ceil_div(along.stop, size))


def _spread(values: NDArray[Any], box: Bounds, block: Sequence[int]) -> NDArray[Any]:
    """From one value for each block that a box touches, an array that broadcasts to the box."""
    for axis in (-1, -2):
        along, size = box[axis], block[axis]
        if values.shape[axis] > 1 and size > 1:
            counts = np.full(values.shape[axis], size)
            counts[0] -= along.start % size
            counts[-1] -= -along.stop % size
            values = values.repeat(counts, axis)
    return values


def _scales(bits: NDArray[Any], dtype: str) -> NDArray[Any]:
    """Scales that are stored as bytes are powers of two."""
    return values_of(bits, "float8_e8m0fnu" if dtype == "uint8" else dtype).astype(np.float32, copy=False)


def dequantize_needs(piece: Derived, box: Bounds) -> list[Bounds]:
    return [box, tuple(map(_touched, box, block_of(piece)))]


def _table(scales: NDArray[Any], values: NDArray[Any], dtype: str) -> NDArray[Any]:
    """The bits of each scale times each value, scale by scale. What overflows is infinite, and refused only if used."""
    with np.errstate(all="ignore"):
        products = np.outer(scales, values).ravel()
    table = np.empty(products.shape, f"u{itemsize(dtype)}")
    cast_into(products.view(np.uint32), "float32", table, dtype)
    return table


@functools.cache
def _code_values(dtype: str) -> NDArray[Any]:
    return values_of(_EVERY_BYTE, dtype)


def dequantize(piece: Derived, box: Bounds, inputs: Sequence[NDArray[Any]]) -> Rounded | NDArray[Any]:
    """The setting `result` is its type. In a large block, each of the 256 codes is worked out only once."""
    (codes, stored), block = inputs, block_of(piece)
    scales = _scales(stored, piece.inputs[1].dtype)
    if scales.size > min(codes.size // 1024, 256):
        values = values_of(codes, piece.inputs[0].dtype)
        values *= _spread(scales, box, block)
        return values
    table = _table(scales, _code_values(piece.inputs[0].dtype), piece.setting("result"))
    starts = np.arange(0, table.size, 256).astype(np.uint16).reshape(scales.shape)
    index = codes.astype(np.uint16)
    index |= _spread(starts, box, block)
    return Rounded(table.take(index, mode="wrap"))


def _whole_blocks(blocks: Bounds, piece: Derived) -> list[Bounds]:
    edges = zip(blocks, block_of(piece), piece.inputs[0].shape, strict=True)
    return [tuple(range(along.start * size, min(along.stop * size, end)) for along, size, end in edges)]


def _magnitudes(bits: NDArray[Any]) -> NDArray[Any]:
    """Without its sign bit, a float's bits are ordered as its absolute value, with infinity and NaN on top."""
    cleared: NDArray[Any] = bits & bits.dtype.type((1 << 8 * bits.itemsize - 1) - 1)
    return cleared


def _factors(magnitudes: NDArray[Any], piece: Derived) -> NDArray[Any]:
    """What each block is multiplied by to fill E4M3's range. It is NaN for a block that is not finite."""
    high, wide = piece.setting("block")
    bands = [magnitudes[..., at : at + high, :].max(-2) for at in range(0, magnitudes.shape[-2], high)]
    bits = np.maximum.reduceat(np.stack(bands, -2), np.arange(0, magnitudes.shape[-1], wide), -1)
    largest = values_of(bits, piece.inputs[0].dtype).astype(np.float32, copy=False)
    # torch divides a number by a tensor in these two steps, and transformers' codes depend on the last bit.
    factors: NDArray[Any] = np.reciprocal(np.maximum(largest, _LEAST_MAXIMUM)) * _E4M3_MAX
    factors[largest == 0] = 1
    factors[np.isinf(largest)] = np.nan
    return factors


def scales_needs(piece: Derived, box: Bounds) -> list[Bounds]:
    return _whole_blocks(box, piece)


def scales(piece: Derived, box: Bounds, inputs: Sequence[NDArray[Any]]) -> NDArray[Any]:
    inverse: NDArray[Any] = np.reciprocal(_factors(_magnitudes(inputs[0]), piece))
    return inverse


def codes_needs(piece: Derived, box: Bounds) -> list[Bounds]:
    return _whole_blocks(tuple(map(_touched, box, block_of(piece))), piece)


def codes(piece: Derived, box: Bounds, inputs: Sequence[NDArray[Any]]) -> Rounded | NDArray[Any]:
    """Round to E4M3, to the nearest and to the even one of two, several times as fast as ml_dtypes does.

    Adding 2**20 times a value's own power of two makes the processor round it to E4M3's last place, and leaves the
    count of those places in the sum's low bits. Below 2**-6 the places no longer shrink.
    """
    block, magnitudes = block_of(piece), _magnitudes(inputs[0])
    factors = _factors(magnitudes, piece)
    if np.isnan(factors).any():
        return np.full(tuple(map(len, box)), np.nan, np.float32)
    own = tuple(
        slice(along.start % size, along.start % size + len(along)) for along, size in zip(box, block, strict=True)
    )
    bits, exact = inputs[0][own], values_of(magnitudes[own], piece.inputs[0].dtype).astype(np.float32, copy=False)
    factors = _spread(factors, box, block)
    scaled = exact * factors
    power = scaled.view(np.uint32) >> 23
    np.clip(power, np.uint32(121), np.uint32(255), out=power)
    power *= (1 << 23) + 8  # The code's exponent goes into the low bits, where the count of places is added to it.
    power += (20 << 23) - 121 * 8
    scaled += power.view(np.float32)
    result = scaled.view(np.uint32).astype(np.uint8)
    scaled -= power.view(np.float32)
    result |= (bits.view(f"i{bits.itemsize}") < 0).view(np.uint8) * np.uint8(0x80)
    scaled *= np.reciprocal(factors)
    scaled -= exact
    return Rounded(result, float(max(scaled.max(), -scaled.min())))


def _as_stored(piece: Derived, box: Bounds) -> Bounds:
    return (*box[:-2], box[-1], box[-2]) if piece.setting("transposed") else box


def mxfp4_block(piece: Derived) -> tuple[int, ...]:
    return (1,) * (len(piece.shape) - 2) + ((MXFP4_GROUP, 1) if piece.setting("transposed") else (1, MXFP4_GROUP))


def mxfp4_needs(piece: Derived, box: Bounds) -> list[Bounds]:
    *rows, columns = _as_stored(piece, box)
    groups, size = _touched(columns, MXFP4_GROUP), MXFP4_GROUP // 2
    return [(*rows, range(groups.start * size, groups.stop * size)), (*rows, groups)]


@functools.cache
def _mxfp4_pairs(dtype: str) -> NDArray[Any]:
    """The bits of a byte's two values as one integer, at 256 times the scale's byte plus that byte."""
    values = np.array([*_E2M1, *(-value for value in _E2M1)], np.float32)
    pairs = values[np.stack([_EVERY_BYTE & 15, _EVERY_BYTE >> 4], -1)]
    return _table(_scales(_EVERY_BYTE, "uint8"), pairs, dtype).view(f"u{2 * itemsize(dtype)}")


def mxfp4(piece: Derived, box: Bounds, inputs: Sequence[NDArray[Any]]) -> Rounded:
    """The setting `result` is its type. With `transposed`, the last two axes change places, as in gpt-oss."""
    (packed, exponents), dtype, columns = inputs, piece.setting("result"), _as_stored(piece, box)[-1]
    index = np.left_shift(exponents, 8, dtype=np.uint16).repeat(MXFP4_GROUP // 2, -1)
    index |= packed
    bits = _mxfp4_pairs(dtype).take(index, mode="wrap").view(f"u{itemsize(dtype)}")
    bits = bits[..., columns.start % MXFP4_GROUP :][..., : len(columns)]
    return Rounded(bits.swapaxes(-1, -2) if piece.setting("transposed") else bits)
