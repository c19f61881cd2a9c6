"""Reaching a Dask cluster, and noticing when it cannot do the work. Dask is imported only when it is used."""

import contextlib
import importlib
import ipaddress
import logging
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from typing import Any
from urllib.parse import urlsplit

from prefect.context import FlowRunContext
from prefect.settings import get_current_settings

from shardflow.errors import ShardflowError, UsageError
from shardflow.options.errors import refusal
from shardflow.tasks import merge
from shardflow.text import some
from shardflow.version import VERSION

_CONNECT_TIMEOUT_S = 15
_COUNT_EVERY_S = 5.0
#: Long enough for a cluster that scales from nothing to bring up a machine.
_LONGEST_WITHOUT_WORKERS_S = 600.0


def scheduler_address(given: str) -> str:
    address = given.strip().rstrip("/")
    address = address if "://" in address else f"tcp://{address}"
    with contextlib.suppress(ValueError):
        parts = urlsplit(address)
        if parts.scheme in ("tcp", "tls", "ws", "wss", "ucx") and parts.hostname and not parts.username:
            return address if parts.port else f"{address}:8786"
    raise refusal("{dask_scheduler} must be a scheduler's address such as tcp://10.0.0.5:8786, not its dashboard's.")


def dask_runner(address: str) -> Any:
    try:
        from prefect_dask.task_runners import DaskTaskRunner
    except ImportError:
        raise UsageError("Running on Dask needs prefect-dask. Install shardflow's `dask` extra.") from None
    return DaskTaskRunner(address=scheduler_address(address), client_kwargs={"timeout": _CONNECT_TIMEOUT_S})


def cluster_of(runner: object) -> "Cluster | None":
    module = sys.modules.get("prefect_dask")
    return Cluster(runner) if module and isinstance(runner, module.DaskTaskRunner) else None


def this_cluster() -> "Cluster | None":
    """The cluster of the flow that is running."""
    context = FlowRunContext.get()
    return cluster_of(context.task_runner) if context else None


def _is_loopback(address: str) -> bool:
    host = urlsplit(address).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Cluster:
    def __init__(self, runner: Any) -> None:
        self._runner = runner
        self._name = f"the Dask scheduler at {runner.address}" if runner.address else "the Dask scheduler"
        self._threads, self._counted = 0, -_COUNT_EVERY_S
        self._empty_since: float | None = None

    @contextlib.contextmanager
    def explained(self) -> Iterator[None]:
        import distributed

        try:
            yield
        except distributed.KilledWorker:
            raise ShardflowError(
                "Several Dask workers died while they worked on the same unit. Look at their logs, and keep --memory "
                "well below their memory limit. Start the run again to go on from here."
            ) from None
        except ShardflowError:
            raise
        except (Exception, CancelledError) as error:
            if self.is_connected():
                raise
            raise ShardflowError(
                f"Cannot reach {self._name} ({type(error).__name__}).\n"
                "Start it or correct its address, and run again. Finished work is kept."
            ) from None

    def is_connected(self) -> bool:
        return getattr(self._runner._client, "status", None) == "running"

    def is_working(self) -> bool:
        with contextlib.suppress(Exception):
            return self.is_connected() and bool(self._runner.client.nthreads())
        return False

    def check(self) -> None:
        """Before any work. Dask's own errors for these faults speak of pickles and task graphs."""

        def installed() -> str | None:  # A local function is sent by value, so it runs without shardflow.
            try:
                importlib.import_module("prefect_dask")
                return str(importlib.import_module("shardflow.version").VERSION)
            except ImportError:
                return None

        with self.explained():
            client = self._runner.client
            found = client.run(installed, on_error="ignore")
            hosts = {urlsplit(address).hostname for address in found}
            found["the scheduler"] = client.run_on_scheduler(installed)
        if wrong := [name for name, version in found.items() if version != VERSION]:
            raise ShardflowError(
                f"The Dask cluster needs shardflow {VERSION} with its `dask` extra everywhere. "
                f"It is missing, or another version, on {some(wrong)}."
            )
        if len(hosts) > 1 and _is_loopback(str(get_current_settings().api.url)):
            logging.getLogger("shardflow").warning(
                "Workers on other machines cannot reach a Prefect API on loopback. Set PREFECT_API_URL to a server "
                "that they can reach."
            )

    def threads(self) -> int:
        if (now := time.monotonic()) - self._counted >= _COUNT_EVERY_S:
            self._threads, self._counted = sum(self._runner.client.nthreads().values()), now
        return self._threads

    def places(self) -> int:
        """How many units to have submitted: one for each thread, and a few more that hide the round trip."""
        now = time.monotonic()
        if self.threads():
            self._empty_since = None
        elif self._empty_since is None:
            self._empty_since = now
            logging.getLogger("shardflow").warning(f"Waiting for workers: {self._name} has none.")
        elif now - self._empty_since > _LONGEST_WITHOUT_WORKERS_S:
            raise ShardflowError(
                f"For {_LONGEST_WITHOUT_WORKERS_S / 60:.0f} minutes {self._name} had no workers.\n"
                "Start some, and run again. Finished work is kept."
            )
        return self._threads + self._threads // 2 + 1

    def stop(self, run: str) -> None:
        self._on_every_worker(merge.stop, run)

    @contextlib.contextmanager
    def working_on(self, run: str) -> Iterator[None]:
        try:
            with self.explained():
                yield
        finally:
            self._on_every_worker(merge.forget, run)

    def _on_every_worker(self, function: Callable[[str], None], run: str) -> None:
        if self.is_connected():
            with contextlib.suppress(OSError):
                self._runner.client.run(function, run, on_error="ignore", callback_timeout=_CONNECT_TIMEOUT_S)
