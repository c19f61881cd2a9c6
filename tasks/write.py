"""Checks every receipt, completes the files, and publishes."""

from prefect import task
from prefect.cache_policies import NO_CACHE

from shardflow.transfer import stages
from shardflow.transfer.result import Result
from shardflow.transfer.run import Run


@task(name="write", cache_policy=NO_CACHE, persist_result=False)
def write(run: Run) -> Result:
    return stages.write(run)
