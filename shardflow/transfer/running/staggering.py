"""Keeps some lanes uploading while others download, so that a network link is used in both directions."""

import threading
import time
from collections.abc import Callable

#: Turns are taken while reading has cost at most this many times as much as uploading. Beyond that they would hold the
#: job back, as when it computes much or reads twice what it writes.
_BALANCED = 1.2
#: A lane waits for as long as this many usual reads take, so that a stalled request holds up no other lane.
_PATIENCE = 2


class Stagger:
    """Lets half of the busy lanes read at a time.

    Lanes that once read together would go on reading together and uploading together, since they slow each other alike.
    """

    def __init__(self, busy_lanes: Callable[[], int]) -> None:
        self._busy_lanes, self._changed = busy_lanes, threading.Condition()
        self._readers, self._windows, self._reading_s, self._uploading_s = 0, 0, 0.0, 0.0

    def pass_on(self, read: Callable[[], None], upload: Callable[[], None]) -> None:
        """Read a window when it is this lane's turn, and then upload it."""
        with self._changed:
            patience = _PATIENCE * self._reading_s / self._windows if self._windows else None
            self._changed.wait_for(self._may_read, patience)
            self._readers += 1
        began = time.monotonic()
        try:
            read()
        finally:
            with self._changed:
                self._readers -= 1
                self._changed.notify_all()
        was_read = time.monotonic()
        upload()
        with self._changed:
            self._windows += 1
            self._reading_s += was_read - began
            self._uploading_s += time.monotonic() - was_read

    def _may_read(self) -> bool:
        return 2 * self._readers < self._busy_lanes() or self._reading_s > _BALANCED * self._uploading_s
