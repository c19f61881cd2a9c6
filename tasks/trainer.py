"""Checks a trainer's settings and writes its descriptor."""

from typing import Any

from prefect import task
from prefect.cache_policies import NO_CACHE

from shardflow.trainer import files
from shardflow.transfer.job import StorageOptions


@task(name="write-descriptor", cache_policy=NO_CACHE, persist_result=False)
def write_descriptor(
    source: str | dict[str, Any],
    destination: str,
    dry_run: bool,
    overwrite: bool,
    source_options: StorageOptions | None,
    destination_options: StorageOptions | None,
) -> files.TrainerResult:
    trainer = files.load(source, source_options)
    return files.save(trainer, destination, destination_options, overwrite=overwrite, dry_run=dry_run)
