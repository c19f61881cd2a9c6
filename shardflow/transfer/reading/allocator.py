"""Keeps the temporary arrays of arithmetic from costing a page fault for each of their pages."""

import functools

import numpy as np

from shardflow.text import MIB


@functools.cache
def keep_temporaries() -> None:
    """Free one large block, which makes glibc reuse smaller ones and not hand them back to the kernel each time.

    mallopt(3) calls this the dynamic mmap threshold. A thread then keeps at most twice the block's size.
    """
    np.empty(4 * MIB, np.uint8)
