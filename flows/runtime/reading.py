"""Has the workers of a Dask cluster do the reading of `validate --deep`, `verify` and `diff`."""

import contextlib
import pickle
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from prefect.futures import PrefectFuture

from shardflow.flows.runtime.dask_cluster import Cluster, this_cluster
from shardflow.flows.runtime.submitting import Submissions
from shardflow.storage.base import Store
from shardflow.storage.reopening import StoreAddress
from shardflow.tasks.blocks import as_given
from shardflow.tasks.read_share import read_share
from shardflow.transfer.progress import Progress
from shardflow.transfer.reading.sharing import Share, readers

Value = TypeVar("Value")


@contextlib.contextmanager
def reading_on_the_cluster() -> Iterator[None]:
    """Without a cluster, the flow's own process reads."""
    cluster = this_cluster()
    token = readers.set(_Workers(cluster) if cluster else None)
    try:
        yield
    finally:
        readers.reset(token)


class _Workers:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    def threads(self) -> int:
        with self._cluster.explained():
            return self._cluster.threads()

    def results(
        self,
        shares: Iterable[Share[Value]],
        stores: Sequence[Store],
        memory: int,
        workers: int,
        progress: Progress | None,
    ) -> list[Value]:
        addresses = [StoreAddress.of(store).with_options(as_given) for store in stores]

        def submit(numbered: tuple[int, Share[Value]]) -> PrefectFuture[bytes]:
            return read_share.submit(numbered[0], pickle.dumps(numbered[1].work), addresses, memory, workers)

        found: dict[int, Value] = {}
        with self._cluster.explained():
            for (number, share), result in Submissions(submit, self._cluster.places).results(enumerate(shares)):
                found[number] = pickle.loads(result)
                if progress:
                    progress.advance(share.size)
        return [found[number] for number in sorted(found)]
