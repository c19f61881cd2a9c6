"""Finds the checkpoint under a URL and lists its files in rank order."""

from prefect import task
from prefect.cache_policies import NO_CACHE

from shardflow.transfer import stages
from shardflow.transfer.job import Source


@task(name="discover", cache_policy=NO_CACHE, persist_result=False)
def discover(source: Source) -> stages.Discovered:
    return stages.discover(source)
