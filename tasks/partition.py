"""Lays out the target files and cuts the job into work units."""

from shardflow.tasks.base import shardflow_task
from shardflow.transfer import stages
from shardflow.transfer.job import Job
from shardflow.transfer.partitioned import Partitioned


@shardflow_task()
def partition(job: Job, validated: stages.Validated) -> Partitioned:
    return stages.partition(job, validated)
