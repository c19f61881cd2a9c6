"""Assembles and stores work units. Another process is sent only those units' excerpts of the plan."""

import dataclasses
import socket

import msgspec

from shardflow.conversion import stages
from shardflow.errors import StorageError
from shardflow.tasks.base import shardflow_task
from shardflow.tasks.blocks import with_blocks_read
from shardflow.transfer.running import tickets
from shardflow.transfer.running.assignments import Assignment
from shardflow.transfer.running.tickets import Ticket
from shardflow.transfer.running.worker import Cancelled, Worker


@shardflow_task("merge unit {unit}")
def merge(ticket: Ticket, unit: int, excerpts: bytes = b"") -> bool:
    """With `excerpts`, it carries out all of their units, of which `unit` is the first.

    It returns whether it ran in another process than the flow, which then has not seen its progress.
    """
    batch = msgspec.msgpack.decode(excerpts, type=list[Assignment]) if excerpts else []
    if ticket.issuer == tickets.this_process():
        for number in [work.unit for work in batch] or [unit]:
            stages.merge(ticket, number)
        return False
    worker = tickets.workers.get(ticket.run) or _join(ticket, batch[0])
    for work in batch:
        worker.carry_out(work)
    return True


def _join(ticket: Ticket, work: Assignment) -> Worker:
    """A worker reads the credentials that the ticket names once for a run."""
    reading, writing = with_blocks_read(ticket.source_options), with_blocks_read(ticket.destination_options)
    try:
        return tickets.join(dataclasses.replace(ticket, source_options=reading, destination_options=writing), work)
    except Cancelled:
        raise StorageError(
            f"The worker on {socket.gethostname()} does not find this run's state in {ticket.destination}.\n"
            "Every worker must reach the same source and destination: use a bucket or a shared file system, "
            "and give the workers the same endpoint."
        ) from None


def stop(run: str) -> None:
    """Called on each worker, where the units of this run then end after their current window."""
    if worker := tickets.workers.get(run):
        worker.cancel()


def forget(run: str) -> None:
    """Called on each worker, which would otherwise keep its connections for every run that it has seen."""
    if worker := tickets.workers.pop(run, None):
        worker.close()
