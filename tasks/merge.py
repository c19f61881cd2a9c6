"""Assembles and stores one work unit. The plan is in the destination, so the arguments stay small."""

from shardflow.tasks.base import shardflow_task
from shardflow.transfer import stages
from shardflow.transfer.tickets import Ticket


@shardflow_task("merge unit {unit}")
def merge(ticket: Ticket, unit: int) -> None:
    stages.merge(ticket, unit)
