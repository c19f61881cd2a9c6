"""Reads a few stored values, for what a checkpoint's headers leave open."""

import numpy as np

from shardflow.checkpoint.dtypes import itemsize
from shardflow.checkpoint.model import Sources, Tensor
from shardflow.storage.base import Store
from shardflow.text import MIB

#: The most bytes that one request fetches, however far apart a view's elements lie.
SAMPLE_BYTES = 2 * MIB


def sample(sources: Sources, root: Store, tensor: Tensor, start: int, stop: int) -> bytearray:
    """Return the bytes of the elements `start:stop` of a flattened tensor that is stored, and not computed."""
    size = itemsize(tensor.dtype)
    block = bytearray((stop - start) * size)
    for extent in sources.locate(tensor, start, stop, SAMPLE_BYTES // size):
        if extent.computed is not None:
            raise ValueError(f"{tensor.name} is computed, and only stored values can be sampled.")
        shape, stored, wanted = extent.grid or ((extent.length,), (1,), (1,))
        data = root.read(sources.files[extent.file], extent.offset, extent.length * size)
        target = np.ndarray(shape, f"V{size}", block, (extent.start - start) * size, [size * by for by in wanted])
        target[...] = np.ndarray(shape, f"V{size}", data, 0, [size * by for by in stored])
    return block
