"""How a front end follows a run, whether the stages are called directly or by Prefect."""

import threading
from collections.abc import Callable
from contextvars import ContextVar

#: Called from any thread with the bytes written so far and their total.
listener: ContextVar[Callable[[int, int], None] | None] = ContextVar("listener", default=None)


class Progress:
    def __init__(self, done: int, total: int) -> None:
        self._done, self._total = done, total
        self._listener = listener.get()
        self._lock = threading.Lock()
        self.advance(0)

    def advance(self, size: int) -> None:
        with self._lock:
            self._done += size
            if self._listener:
                self._listener(self._done, self._total)
