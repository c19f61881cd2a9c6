"""Lays out the target files and cuts the job into work units."""

from prefect import task
from prefect.cache_policies import NO_CACHE

from shardflow.transfer import stages
from shardflow.transfer.job import Job
from shardflow.transfer.partitioned import Partitioned


@task(name="partition", cache_policy=NO_CACHE, persist_result=False)
def partition(job: Job, validated: stages.Validated) -> Partitioned:
    return stages.partition(job, validated)
