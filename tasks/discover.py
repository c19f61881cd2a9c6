"""Finds the checkpoint under a URL and lists its files in rank order."""

from shardflow.tasks.base import shardflow_task
from shardflow.transfer import stages
from shardflow.transfer.job import Source


@shardflow_task()
def discover(source: Source) -> stages.Discovered:
    return stages.discover(source)
