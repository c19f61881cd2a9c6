"""Checks every receipt, completes the files, and publishes."""

from shardflow.tasks.base import shardflow_task
from shardflow.transfer import stages
from shardflow.transfer.result import Result
from shardflow.transfer.run import Run


@shardflow_task()
def write(run: Run) -> Result:
    return stages.write(run)
