"""Copies between arrays, with a faster way for a transposed matrix of one- or two-byte elements."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardflow.text import KIB

_WORD = np.dtype("<u8")
#: A strip of this size stays in the processor's cache while it is taken apart.
_STRIP_BYTES = 512 * KIB
#: In a smaller matrix, the extra pass costs more than it saves.
_LEAST_SIDE, _LEAST_ELEMENTS = 64, 2**16


def copy_bits(source: NDArray[Any], target: NDArray[Any]) -> None:
    """Both arrays hold unsigned integers or raw bytes of one size, and have the same shape."""
    size = source.itemsize
    if source.ndim == 2 and size <= 2 and min(source.shape) >= _LEAST_SIDE and source.size >= _LEAST_ELEMENTS:
        if source.strides[1] == target.strides[0] == size:
            return _transpose(source, target.T)
        if source.strides[0] == target.strides[1] == size:
            return _transpose(source.T, target)
    target[...] = source


def _transpose(rows: NDArray[Any], columns: NDArray[Any]) -> None:
    """Do `columns[...] = rows.T`, where the last axis of each is contiguous.

    numpy transposes one element at a time, whatever its size. So whole words are transposed, and each word's elements
    are then dealt out to their columns by casts that keep a word's first bytes, which numpy vectorizes. That
    matters most where a width is a power of two, since single elements of its rows evict each other from the cache.
    """
    size, (height, width) = rows.itemsize, rows.shape
    per_word = _WORD.itemsize // size
    whole, step = width - width % per_word, max(_STRIP_BYTES // (height * _WORD.itemsize), 1) * per_word
    strip = np.empty(height * step * size + _WORD.itemsize, np.uint8)  # The shifted views reach into one more word.
    for start in range(0, whole, step):
        stop = min(start + step, whole)
        words = rows[:, start:stop].view(_WORD).T
        np.ndarray(words.shape, _WORD, strip)[...] = words
        shape = len(words), per_word, height
        shifted = np.ndarray(shape, _WORD, strip, strides=(height * _WORD.itemsize, size, _WORD.itemsize))
        np.copyto(columns[start:stop].reshape(shape).view(f"<u{size}"), shifted, casting="unsafe")
    columns[whole:] = rows[:, whole:].T
