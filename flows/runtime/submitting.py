"""Submits tasks a few at a time, so that little is left to stop after a failure."""

import contextlib
import itertools
import queue
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

from prefect.futures import PrefectFuture

from shardflow.transfer.progress import raise_if_stopped

Item = TypeVar("Item")
Value = TypeVar("Value")

_LOOK_EVERY_S = 1.0


class Submissions(Generic[Item, Value]):
    """`places` says how many tasks may be submitted and unfinished now."""

    def __init__(self, submit: Callable[[Item], PrefectFuture[Value]], places: Callable[[], int]) -> None:
        self._submit, self._places, self._numbers = submit, places, itertools.count()
        self._running: dict[int, tuple[Item, PrefectFuture[Value]]] = {}
        self._ended: queue.SimpleQueue[int] = queue.SimpleQueue()

    def results(self, items: Iterable[Item]) -> Iterator[tuple[Item, Value]]:
        """Yield each item with its task's result, as the tasks end."""
        waiting = iter(items)
        while True:
            raise_if_stopped()
            for item in itertools.islice(waiting, max(self._places() - len(self._running), 0)):
                self._start(item)
            if not self._running:
                return
            with contextlib.suppress(queue.Empty):
                item, future = self._running.pop(self._ended.get(timeout=_LOOK_EVERY_S))
                yield item, future.result()

    def wait_while(self, worth_waiting: Callable[[], bool]) -> None:
        """Wait for the tasks that still run."""
        while self._running and worth_waiting():
            with contextlib.suppress(queue.Empty):
                del self._running[self._ended.get(timeout=_LOOK_EVERY_S)]

    def _start(self, item: Item) -> None:
        number, future = next(self._numbers), self._submit(item)
        self._running[number] = item, future
        # Prefect's own callback would ask a lost Dask future for its result, and then never be called.
        getattr(future, "wrapped_future", future).add_done_callback(lambda _: self._ended.put(number))
