"""Casts between floating-point types, rounded as torch rounds them."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

_TYPES = {"float64": np.float64, "float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
#: The bits of infinity, without the sign.
_INFINITY = {"float32": 0x7F800000, "float16": 0x7C00, "bfloat16": 0x7F80}


def values_of(bits: NDArray[Any], dtype: str) -> NDArray[Any]:
    """Raw bits as numbers of a castable type, in the same memory."""
    values: NDArray[Any] = bits.view(_TYPES[dtype])
    return values


def cast_into(source: NDArray[Any], source_dtype: str, target: NDArray[Any], target_dtype: str) -> float | None:
    """Both arrays hold raw bits. Returns a finite value that became infinite, if there is one."""
    values = source.view(_TYPES[source_dtype])
    with np.errstate(over="ignore", invalid="ignore"):
        # torch goes through float32, which for float64 rounds twice.
        target.view(_TYPES[target_dtype])[...] = values.astype(np.float32, copy=False)
    if not target.size:
        return None
    infinity, sign = _INFINITY[target_dtype], 1 << (8 * target.itemsize - 1)
    signed = target.view(f"i{target.itemsize}")
    # Two maxima cost far less than a mask, and almost always settle it.
    if signed.max() < infinity and target.max() < sign + infinity:
        return None
    suspects = values[target & (sign - 1) == infinity].astype(np.float64)
    finite = suspects[np.isfinite(suspects)]
    return float(finite[0]) if finite.size else None
