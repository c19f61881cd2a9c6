"""How a front end follows a run and stops it, whether the stages are called directly or by Prefect."""

import threading
from collections.abc import Callable
from contextvars import ContextVar

from shardflow.errors import ShardflowError

Listener = Callable[[int, int], None]

#: Called from any thread with the bytes written so far and their total.
listener: ContextVar[Listener | None] = ContextVar("listener", default=None)
#: The work stops when any of these is set: one for the flow run, and one for each run above it.
stop_requests: ContextVar[tuple[threading.Event, ...]] = ContextVar("stop_requests", default=())


class Stopped(ShardflowError):
    """Somebody cancelled the run."""


def raise_if_stopped(requests: tuple[threading.Event, ...] | None = None) -> None:
    if any(request.is_set() for request in (stop_requests.get() if requests is None else requests)):
        raise Stopped("The run was cancelled. Start it again to go on from here.")


class Progress:
    def __init__(self, done: int, total: int) -> None:
        self._done, self._total = done, total
        self._listener, self._stop_requests = listener.get(), stop_requests.get()
        self._lock = threading.Lock()
        self.advance(0)

    def advance(self, size: int) -> None:
        with self._lock:
            self._done += size
            if self._listener:
                self._listener(self._done, self._total)
        raise_if_stopped(self._stop_requests)
