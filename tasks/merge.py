"""Assembles and stores one work unit. The plan is in the destination, so the arguments stay small."""

from prefect import task
from prefect.cache_policies import NO_CACHE

from shardflow.transfer import stages
from shardflow.transfer.tickets import Ticket


@task(name="merge", task_run_name="merge unit {unit}", cache_policy=NO_CACHE, persist_result=False)
def merge(ticket: Ticket, unit: int) -> None:
    stages.merge(ticket, unit)
