import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardflow.transfer.running.staggering import Stagger


def after_one_window(monkeypatch, lanes, reading_s, uploading_s):
    stagger, times = Stagger(lambda: lanes), [0, reading_s, reading_s + uploading_s]
    with monkeypatch.context() as patch:
        patch.setattr(
            "shardflow.transfer.running.staggering.time", type("Clock", (), {"monotonic": iter(times).__next__})
        )
        stagger.pass_on(lambda: None, lambda: None)
    return stagger


@pytest.mark.parametrize(
    ("lanes", "reading_s", "uploading_s", "at_once"),
    [(1, 1, 1, 1), (2, 1, 1, 1), (3, 1, 1, 2), (4, 1, 3, 2), (2, 2, 1, 2), (4, 2, 1, 4)],
)
def test_half_the_lanes_read_unless_reading_is_most_of_the_work(monkeypatch, lanes, reading_s, uploading_s, at_once):
    stagger = after_one_window(monkeypatch, lanes, 100 * reading_s, 100 * uploading_s)
    began, go_on, uploaded = threading.Semaphore(0), threading.Event(), []

    def read():
        began.release()
        go_on.wait()

    with ThreadPoolExecutor(lanes) as pool:
        try:
            for _ in range(lanes):
                pool.submit(stagger.pass_on, read, lambda: uploaded.append(True))
            assert all(began.acquire(timeout=30) for _ in range(at_once))
            assert not began.acquire(timeout=0.2)
        finally:
            go_on.set()
    assert len(uploaded) == lanes


def test_a_failed_read_gives_up_its_turn_and_uploads_nothing():
    stagger, done = Stagger(lambda: 2), []
    with pytest.raises(ZeroDivisionError):
        stagger.pass_on(lambda: 1 / 0, lambda: done.append("failed"))
    other = threading.Thread(target=stagger.pass_on, args=(lambda: None, lambda: done.append("other")), daemon=True)
    other.start()
    other.join(30)
    assert done == ["other"]


def test_a_stalled_read_does_not_hold_up_the_other_lane(monkeypatch):
    stagger, other_is_done, waited = after_one_window(monkeypatch, 2, 0.01, 0.01), threading.Event(), []

    def stall():
        threading.Thread(target=stagger.pass_on, args=(lambda: None, other_is_done.set), daemon=True).start()
        waited.append(other_is_done.wait(30))

    stagger.pass_on(stall, lambda: None)
    assert waited == [True]
