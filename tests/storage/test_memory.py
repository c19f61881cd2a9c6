"""A bucket's client neither copies the caller's buffer nor keeps it, so that a job stays within `--memory`."""

import asyncio
import contextlib
import gc
import os
import subprocess
import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

from shardflow import CheckpointError, StorageError
from shardflow.storage.base import release_frames
from shardflow.storage.urls import open_store
from tests.storage.test_fsspec_stores import azurite, container  # noqa: F401
from tests.support.gcs import gcs_bucket
from tests.support.proxy import proxy
from tests.support.uploads import PATH

DATA = np.random.default_rng(0).bytes(700_000)


@pytest.fixture(params=["s3", "gcs", "azure"])
def place(request, monkeypatch):
    monkeypatch.setattr("shardflow.storage.cloud.RETRY_WAITS_S", (0, 0))
    monkeypatch.setattr("shardflow.storage.s3_client._FIRST_WAIT_S", 0)
    if request.param == "s3":
        made = SimpleNamespace(url=f"s3://{request.getfixturevalue('s3').bucket}/run", fault=lambda request: None)
        with proxy(os.environ["AWS_ENDPOINT_URL"], lambda request: made.fault(request)) as (endpoint, _):
            made.options = {"endpoint_url": endpoint}
            yield made
    elif request.param == "gcs":
        with gcs_bucket() as bucket:
            bucket.url = "gs://bucket/run"
            yield bucket
    else:
        with container(request.getfixturevalue("azurite")) as made:
            yield made


@contextlib.contextmanager
def no_collections():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def test_no_buffer_outlives_its_request_even_after_a_retry(place):
    store = open_store(place.url, place.options)
    store.write("file", DATA)
    file, upload = store.stat("file"), store.begin(PATH)
    store.read(file, 0, 1)

    def copy(fault):
        """It has a frame of its own, as a work unit has."""
        window, faults = np.zeros(len(DATA) - 5, np.uint8), []
        place.fault = lambda request: faults.pop() if faults else None
        faults.append(fault)
        store.read_into(file, 5, window.data)
        assert not faults
        assert window.tobytes() == DATA[5:]
        faults.append(None if fault == "cut" else fault)
        store.put_part(PATH, upload, 0, 0, window.data)
        assert not faults
        return weakref.ref(window)

    with no_collections():
        assert [fault for fault in (None, (503, "SlowDown"), "lose", "cut") if copy(fault)() is not None] == []


def test_a_read_is_of_one_version_and_one_whole_range_or_fails(place):
    store = open_store(place.url, place.options)
    store.write("file", DATA)
    file = store.stat("file")
    with pytest.raises(CheckpointError, match="replaced or removed"):
        store.read(file, len(DATA) - 1, 2)
    place.fault = lambda request: (403, "AccessDenied")
    with pytest.raises(StorageError, match=r"Cannot read .*/run/file: .*(AccessDenied|Forbidden)"):
        store.read(file, 0, 8)
    place.fault = lambda request: None
    store.write("file", DATA[::-1])
    with pytest.raises(CheckpointError, match="replaced or removed"):
        store.read(file, 0, 8)


@pytest.mark.slow
def test_a_range_is_read_without_a_copy_of_it(place):
    """In another process, since the test's servers allocate too."""
    open_store(place.url, place.options).write("file", DATA * 24)
    code = f"""
import tracemalloc
from shardflow.storage.base import release_frames
from shardflow.storage.urls import open_store
store = open_store({place.url!r}, {place.options!r})
file = store.stat("file")
buffer = memoryview(bytearray(file.size))
store.read(file, 0, 1)
tracemalloc.start()
store.read_into(file, 0, buffer)
print(tracemalloc.get_traced_memory()[1])
"""
    assert int(subprocess.check_output([sys.executable, "-c", code])) < len(DATA) * 6


def test_a_retry_ends_no_other_request_that_met_the_same_error():
    """aiohttp raises one failed look-up of a host in every request that waits for it."""
    error = OSError("no such host")

    async def other_request():
        try:
            raise error
        except OSError:
            await asyncio.sleep(0)
        return "went on"

    (waiting := other_request()).send(None)
    release_frames(error, None)
    with pytest.raises(StopIteration, match="went on"):
        waiting.send(None)
