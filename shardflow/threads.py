"""Running many blocking calls at once."""

import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import TypeVar

Item = TypeVar("Item")
Value = TypeVar("Value")

REQUESTS_AT_ONCE = 16


def in_parallel(
    function: Callable[[Item], Value],
    items: Iterable[Item],
    threads: int = REQUESTS_AT_ONCE,
    on_failure: Callable[[], None] | None = None,
) -> list[Value]:
    """Results in order. After an error or Ctrl-C nothing new starts, and nothing still runs on return."""
    work = list(items)
    if len(work) < 2 or threads < 2:
        return [function(item) for item in work]
    pool = ThreadPoolExecutor(threads, thread_name_prefix="shardflow")
    try:
        futures = [pool.submit(function, item) for item in work]
        finished = wait(futures, return_when=FIRST_EXCEPTION).done
        for future in futures:
            if future in finished:
                future.result()
        return [future.result() for future in futures]
    except BaseException:
        if on_failure:
            on_failure()
        raise
    finally:
        pool.shutdown(cancel_futures=True)


class SharedThreads:
    """A number of threads that several callers share, such as one for each core.

    The first to ask gets them all, and the next one waits. So the first goes on to its next step early, and callers
    with the same steps fall out of step: one computes while another writes.
    """

    def __init__(self, count: int) -> None:
        self._count, self._free = count, threading.Semaphore(count)

    def map(self, function: Callable[[Item], Value], items: Sequence[Item], most_threads: int) -> list[Value]:
        """Results in order. Each thread takes one unbroken stretch of the items."""
        step = max(-(-len(items) // min(self._count, most_threads)), 1)

        def stretch(start: int) -> list[Value]:
            with self._free:
                return [function(item) for item in items[start : start + step]]

        return [value for values in in_parallel(stretch, range(0, len(items), step), self._count) for value in values]
