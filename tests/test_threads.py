import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardflow.threads import SharedThreads


@pytest.mark.parametrize("count", [0, 1, 2, 7])
def test_shared_threads_return_results_in_order(count):
    assert SharedThreads(3).map(lambda item: -item, range(count), 8) == [-item for item in range(count)]


def test_callers_together_get_no_more_threads_than_they_share():
    shared, began, go_on = SharedThreads(2), threading.Semaphore(0), threading.Event()

    def work(item):
        began.release()
        return go_on.wait()

    with ThreadPoolExecutor(3) as pool:
        try:
            calls = [pool.submit(shared.map, work, range(4), 2) for _ in range(3)]
            assert began.acquire(timeout=30)
            assert began.acquire(timeout=30)
            assert not began.acquire(timeout=0.2)
        finally:
            go_on.set()
    assert [call.result() for call in calls] == [[True] * 4] * 3


def test_a_failure_frees_the_shared_threads():
    shared = SharedThreads(1)
    with pytest.raises(ZeroDivisionError):
        shared.map(lambda item: 1 / item, [1, 0], 1)
    assert shared.map(str, [1], 1) == ["1"]
