"""Does one share of a check's reading, on a worker of a cluster."""

import functools
import pickle
import threading
from typing import Any

from shardflow.storage.reopening import StoreAddress
from shardflow.tasks.base import shardflow_task
from shardflow.tasks.blocks import with_blocks_read


@functools.cache
def _turns(workers: int) -> threading.Semaphore:
    return threading.Semaphore(workers)


@shardflow_task("read share {number}")
def read_share(number: int, work: bytes, stores: list[StoreAddress], memory: int, workers: int) -> bytes:
    """The work and its result travel as pickles, because Prefect would walk through every tensor's description."""
    with _turns(workers):
        opened = [store.with_options(with_blocks_read).open() for store in stores]
        result: Any = pickle.loads(work)(opened, memory // workers)
    return pickle.dumps(result)
