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


class Cores:
    """Leave to keep `count` processors busy, which several threads share.

    The first to ask gets them all, and the next one waits. So the first can write its result while the next computes.
    """

    def __init__(self, count: int) -> None:
        self._count, self._free = count, threading.Semaphore(count)

    def share_out(self, function: Callable[[Item], None], items: Sequence[Item], most_threads: int) -> None:
        """Each thread takes one unbroken stretch of the items."""
        step = max(-(-len(items) // min(self._count, most_threads)), 1)

        def stretch(start: int) -> None:
            with self._free:
                for item in items[start : start + step]:
                    function(item)

        in_parallel(stretch, range(0, len(items), step), self._count)
