"""How a merge task finds its run, in the process that started it or in any other."""

import os
import socket
import threading
from dataclasses import dataclass, field

from shardflow.options.arguments import StorageOptions
from shardflow.storage.base import STATE_FOLDER, Store
from shardflow.storage.joined import JoinedStore, OtherRoot
from shardflow.storage.urls import open_store
from shardflow.transfer.running.assignments import Assignment, Assignments
from shardflow.transfer.running.lease import Guard
from shardflow.transfer.running.state import RunState
from shardflow.transfer.running.worker import Cancelled, Worker


@dataclass(frozen=True)
class Ticket:
    """Names a run and its stores, for a merge task in any process."""

    run: str
    issuer: tuple[str, int]
    destination: str
    memory: int
    workers: int
    source_options: StorageOptions = field(repr=False)
    destination_options: StorageOptions = field(repr=False)
    #: The roots of the job's other sources, and whether each is opened with `source_options`.
    other_roots: tuple[tuple[str, bool], ...] = ()


#: The runs that this process started, and its workers for the runs of other processes.
own_runs: dict[str, tuple[Worker, Assignments]] = {}
workers: dict[str, Worker] = {}
_workers_lock = threading.Lock()


def this_process() -> tuple[str, int]:
    return socket.gethostname(), os.getpid()


def _open_source(url: str, ticket: Ticket) -> Store:
    first = open_store(url, ticket.source_options)
    others = [OtherRoot(open_store(at, ticket.source_options if shares else {})) for at, shares in ticket.other_roots]
    return JoinedStore(first, others) if others else first


def run_unit(ticket: Ticket, unit: int) -> None:
    """Carry out a unit in the process that holds the plan."""
    if (found := own_runs.get(ticket.run)) is None:
        raise Cancelled("The run was stopped.")
    worker, assignments = found
    worker.carry_out(assignments.of(unit))


def join(ticket: Ticket, work: Assignment) -> Worker:
    """Return this process's worker for another process's run."""
    with _workers_lock:
        if ticket.run not in workers:
            destination = open_store(ticket.destination, ticket.destination_options)
            if RunState(destination).header() is None:
                raise Cancelled(f"{destination.url(STATE_FOLDER)} holds no run, so the run has ended.")
            stores = _open_source(work.source, ticket), Guard(destination, ticket.run).store
            workers[ticket.run] = Worker(stores, ticket.memory, work.lanes, ticket.workers)
        return workers[ticket.run]
