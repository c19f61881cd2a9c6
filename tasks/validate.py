"""Reads the headers, and checks that the files are one whole save."""

from prefect import task
from prefect.cache_policies import NO_CACHE

from shardflow.transfer import stages


@task(name="validate", cache_policy=NO_CACHE, persist_result=False)
def validate(discovered: stages.Discovered) -> stages.Validated:
    return stages.validate(discovered)
