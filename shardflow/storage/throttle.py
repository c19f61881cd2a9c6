"""Spaces out all of a job's requests to a service that has asked for fewer."""

import threading
import time

_FIRST_GAP_S = 0.01
_WIDEST_GAP_S = 1.0
_RECOVERY = 0.85


class Throttle:
    """The gap between two requests doubles with each refusal, and shrinks again with each success."""

    def __init__(self) -> None:
        self._gap = self._next = self._widened = 0.0
        self._lock = threading.Lock()

    def wait_for_turn(self) -> float:
        """Returns the moment at which the request was let through."""
        while True:
            with self._lock:
                now = time.monotonic()
                if now >= self._next:
                    self._next = now + self._gap
                    return now
                wait = self._next - now
            time.sleep(wait)

    def refused(self, sent: float) -> None:
        with self._lock:
            if sent >= self._widened:  # Requests that were already under way say nothing about the new pace.
                self._gap = min(max(2 * self._gap, _FIRST_GAP_S), _WIDEST_GAP_S)
                self._widened = time.monotonic()
                self._next = self._widened + self._gap

    def succeeded(self) -> None:
        with self._lock:
            self._gap = self._gap * _RECOVERY if self._gap > _FIRST_GAP_S / 100 else 0.0
