"""The migration flow: survey both sides, then merge and write one checkpoint after another."""

from pathlib import Path
from typing import Any

from shardflow import defaults
from shardflow.flows.base import shardflow_flow
from shardflow.flows.merging import merge_and_write
from shardflow.tasks.survey import survey
from shardflow.transfer.job import migrate_job
from shardflow.transfer.migration.migration import Migration, copy_all


@shardflow_flow(check=migrate_job)
def migrate(
    source: str | Path,
    destination: str | Path,
    *,
    tag: str | None = None,
    include_incomplete: bool = False,
    workers: int = defaults.WORKERS,
    memory: int | str = defaults.MEMORY,
    dry_run: bool = False,
    overwrite: bool = False,
    source_options: dict[str, Any] | None = None,
    destination_options: dict[str, Any] | None = None,
) -> Migration:
    """Copy a checkpoint, or a tree of them, byte for byte."""
    return copy_all(survey(migrate_job(**locals())), merge_and_write)
