"""Running many blocking calls at once."""

from collections.abc import Callable, Iterable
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
