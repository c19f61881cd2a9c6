"""Settles which checkpoints an average is taken of."""

from shardflow.conversion.average_sources import with_sources_chosen
from shardflow.options.averaging import Averaging
from shardflow.tasks.base import shardflow_task


@shardflow_task()
def choose_sources(job: Averaging) -> Averaging:
    return with_sources_chosen(job)
