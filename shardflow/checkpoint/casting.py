"""Casts between floating-point types, rounded as torch rounds them. Arrays hold raw bits.

bfloat16 is the upper half of a float32, and is worked out here: torch and ml_dtypes each take seconds to import.
"""

import math
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardflow.checkpoint.dtypes import itemsize

#: The bits of infinity, without the sign. E4M3 has only NaN.
_INFINITY = {"float64": 0x7FF << 52, "float32": 0x7F800000, "float16": 0x7C00, "bfloat16": 0x7F80}
_INFINITY["float8_e4m3fn"] = 0x7F
_POWERS_OF_TWO = np.array([*(2.0**power for power in range(-127, 128)), math.nan], np.float32)
#: Four bits of exponent and three of fraction. The smallest exponent has no leading 1, and the last code is NaN.
_POSITIVE_E4M3 = [*(math.ldexp(code % 8 + 8 * (code > 7), max(code // 8, 1) - 10) for code in range(127)), math.nan]
_E4M3 = np.array([*_POSITIVE_E4M3, *(-value for value in _POSITIVE_E4M3)], np.float32)
_HALF_MAX = 65504.0
#: So few that the passes over them stay in the processor's cache, and so many that threads seldom wait for the GIL.
_ELEMENTS_AT_ONCE = 1 << 18
#: For less than one such block, as under a small --memory.
_FEW_AT_ONCE = 1 << 16
_kept = threading.local()


class Rounded(NamedTuple):
    """Values that are already the bits of their tensor's type, and how far the worst is from what it stands for."""

    bits: NDArray[Any]
    error: float = 0.0


def values_of(bits: NDArray[Any], dtype: str) -> NDArray[Any]:
    """The exact numbers, in a type that numpy has."""
    values: NDArray[Any]
    if dtype == "bfloat16":
        values = bits.view(np.uint16).astype(np.uint32)
        values <<= 16
        values = values.view(np.float32)
    elif dtype == "float8_e4m3fn":
        values = _E4M3.take(bits.view(np.uint8), mode="wrap")
    elif dtype == "float8_e8m0fnu":
        values = _POWERS_OF_TWO[bits.view(np.uint8)]
    elif dtype.startswith("float8"):
        import ml_dtypes

        values = bits.view(getattr(ml_dtypes, dtype)).astype(np.float32)
    else:
        values = bits.view(dtype)
    return values


def all_finite(bits: NDArray[Any], dtype: str) -> bool:
    """For a castable type, or E4M3. Two maxima cost far less than a mask."""
    if not bits.size:
        return True
    sign = 1 << (8 * bits.itemsize - 1)
    return bool(bits.view(f"i{bits.itemsize}").max() < _INFINITY[dtype] and bits.max() < sign + _INFINITY[dtype])


def cast_into(source: NDArray[Any], source_dtype: str, target: NDArray[Any], target_dtype: str) -> float | None:
    """Returns a finite value that became infinite, if there is one."""
    overflowed = None
    for old, new in _blocks(source, target):
        values = values_of(old, source_dtype)
        with np.errstate(over="ignore", invalid="ignore"):
            # torch goes through float32, which for float64 rounds twice.
            single = values if itemsize(target_dtype) > 2 else values.astype(np.float32, copy=False)
            if target_dtype == "bfloat16":
                _round_to_upper_half(single, new)
            elif target_dtype == "float16" and old.size and -_HALF_MAX <= single.min() <= single.max() <= _HALF_MAX:
                _round_to_half(single, new)
            else:
                new.view(target_dtype)[...] = single
            if overflowed is None and not all_finite(new, target_dtype):
                lost = values[np.isfinite(values) & np.isinf(values_of(new, target_dtype))]
                overflowed = float(lost[0]) if lost.size else None
    return overflowed


def _blocks(source: NDArray[Any], target: NDArray[Any]) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
    most = _ELEMENTS_AT_ONCE if source.size >= _ELEMENTS_AT_ONCE else _FEW_AT_ONCE
    if source.size <= most:
        yield np.atleast_1d(source), np.atleast_1d(target)
    elif (rows := most // (source.size // len(source))) > 0:
        yield from ((source[at : at + rows], target[at : at + rows]) for at in range(0, len(source), rows))
    else:
        for old, new in zip(source, target, strict=True):
            yield from _blocks(old, new)


def _spare(count: int, shape: tuple[int, ...]) -> NDArray[Any]:
    """One or two arrays of a block's shape. A thread keeps large ones, since new ones would cost more than the cast."""
    if math.prod(shape) <= _FEW_AT_ONCE:
        return np.empty((count, *shape), np.uint32)
    if not hasattr(_kept, "space"):
        _kept.space = np.empty(2 * _ELEMENTS_AT_ONCE, np.uint32)
    space: NDArray[Any] = _kept.space
    return space[: count * math.prod(shape)].reshape(count, *shape)


def _round_to_upper_half(values: NDArray[Any], target: NDArray[Any]) -> None:
    """To the nearest, and to the even one of two. A NaN becomes the quiet one of its sign."""
    bits = values.view(np.uint32)
    rounded = np.right_shift(bits, 16, out=_spare(1, bits.shape)[0])
    rounded &= 1
    rounded += 0x7FFF
    rounded += bits
    np.right_shift(rounded, 16, out=target, casting="unsafe")
    if bits.size and np.isnan(values.max()):
        nans = np.isnan(values)
        target[nans] = bits[nans] >> 16 & 0x8000 | 0x7FC0


def upper_halves(values: NDArray[Any]) -> NDArray[Any]:
    """Round float32 values to bfloat16 as a cast does, but faster: they are overwritten, and nothing is checked.

    An overflow gives infinity. A NaN stays one only if its lower half is zero, as it is where it came from a bfloat16
    or from arithmetic on numbers.
    """
    bits = values.view(np.uint32)
    odd = bits >> 16
    odd &= 1
    bits += odd
    bits += 0x7FFF
    bits >>= 16
    return bits.astype(np.uint16)


def _round_to_half(values: NDArray[Any], target: NDArray[Any]) -> None:
    """For values in float16's range, several times as fast as numpy's own cast.

    Adding 2**13 times a value's own power of two makes the processor round it to float16's last place, and leaves the
    count of those places in the sum's low bits. Below 2**-14 float16's places no longer shrink.
    """
    bits = values.view(np.uint32)
    power, half = _spare(2, bits.shape)
    np.clip(np.bitwise_and(bits, 0x7F800000, out=power), 113 << 23, 0x7F800000, out=power)
    power += 13 << 23
    places = np.abs(values, out=half.view(np.float32))
    places += power.view(np.float32)
    half &= 0xFFF  # It holds the leading 1, which counts as one step of the exponent.
    power >>= 13
    half += power
    half -= (113 + 13) << 10
    np.right_shift(bits, 16, out=power)
    power &= 0x8000
    np.bitwise_or(half, power, out=target, casting="unsafe")
