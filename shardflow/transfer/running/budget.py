"""A budget of bytes, which lends buffers to the work that runs within it."""

import contextlib
import threading
from collections.abc import Iterator

import numpy as np

from shardflow.transfer.planning.reads import Buffer


class Budget:
    """A buffer goes on to the next holder, because the system would clear every page of a new one.

    Spare buffers are dropped before a new one is made, so those in use and the spare ones stay within the budget.
    """

    def __init__(self, size: int, holders: int) -> None:
        self._free, self._most, self._places = size, holders, holders
        self._spare: list[tuple[int, Buffer]] = []
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def lend(self, share: int, size: int) -> Iterator[Buffer]:
        """Wait until `share` bytes are free, and yield at least `size` bytes, whose content is arbitrary."""
        with self._changed:
            self._changed.wait_for(lambda: self._places and share <= self._free)
            buffer = self._take(share, size)
            self._free, self._places = self._free - share, self._places - 1
        try:
            yield buffer
        finally:
            with self._changed:
                self._free, self._places = self._free + share, self._places + 1
                self._spare = [*self._spare, (share, buffer)] if self._places < self._most else []
                del buffer
                self._changed.notify_all()

    def _take(self, share: int, size: int) -> Buffer:
        if self._spare and self._spare[-1][0] == share and len(self._spare[-1][1]) >= size:
            return self._spare.pop()[1]
        self._spare.clear()
        return np.empty(size, np.uint8)

    def holders(self) -> int:
        return self._most - self._places

    def wait_until_idle(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._places == self._most)
