"""How a merge task finds its run, in the process that started it or in any other."""

import os
import socket
import threading
from dataclasses import dataclass, field

from shardflow.options.arguments import StorageOptions
from shardflow.storage.base import STATE_FOLDER, Store
from shardflow.storage.joined import JoinedStore, OtherRoot
from shardflow.storage.urls import open_store
from shardflow.transfer.running.lease import Guard
from shardflow.transfer.running.state import RunState
from shardflow.transfer.running.worker import Cancelled, Worker


@dataclass(frozen=True)
class Ticket:
    """All that a merge task needs, in any process: the plan itself is in the destination."""

    run: str
    issuer: tuple[str, int]
    destination: str
    memory: int
    workers: int
    source_options: StorageOptions = field(repr=False)
    destination_options: StorageOptions = field(repr=False)
    #: The roots of the job's other sources, and whether each is opened with `source_options`.
    other_roots: tuple[tuple[str, bool], ...] = ()


#: This process's workers, by run.
workers: dict[str, Worker] = {}
_workers_lock = threading.Lock()


def this_process() -> tuple[str, int]:
    return socket.gethostname(), os.getpid()


def _open_source(url: str, ticket: Ticket) -> Store:
    first = open_store(url, ticket.source_options)
    others = [OtherRoot(open_store(at, ticket.source_options if shares else {})) for at, shares in ticket.other_roots]
    return JoinedStore(first, others) if others else first


def worker_for(ticket: Ticket) -> Worker:
    with _workers_lock:
        if ticket.run not in workers:
            if ticket.issuer == this_process():
                raise Cancelled("The run was stopped.")
            destination = open_store(ticket.destination, ticket.destination_options)
            state = RunState(destination)
            plan, uploads = state.plan(), state.uploads()
            if plan is None or uploads is None:
                raise Cancelled(f"{destination.url(STATE_FOLDER)} holds no plan, so the run has ended.")
            stores = _open_source(plan.source, ticket), Guard(destination, ticket.run).store
            workers[ticket.run] = Worker(plan, uploads, stores, ticket.memory, ticket.workers)
        return workers[ticket.run]
