"""The demo's Prefect server. Starting one takes longer than all the steps, so it starts while the first ones run."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from shardflow.orchestration import quiet_defaults


@contextlib.contextmanager
def starting_server() -> Iterator[Callable[[], contextlib.AbstractContextManager[None]]]:
    """Yields a context manager that waits for the server. Flows that start inside it run on that server."""
    quiet_defaults()
    from prefect import settings
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    from shardflow.flows.runtime.local_server import local_server

    @contextlib.contextmanager
    def connected() -> Iterator[None]:
        with settings.temporary_settings({settings.PREFECT_API_URL: address.result()}):
            try:
                yield
            finally:  # Prefect would send these at exit, and wait in vain for the server that has stopped.
                APILogWorker.drain_all()
                EventsWorker.drain_all()

    with contextlib.ExitStack() as stack, ThreadPoolExecutor(1) as background:
        address = background.submit(stack.enter_context, local_server(0, ephemeral=True))
        yield connected
