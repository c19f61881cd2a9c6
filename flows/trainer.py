"""The flow that writes a Paddle trainer descriptor."""

import dataclasses
from pathlib import Path
from typing import Any

from prefect import flow
from prefect.runtime import flow_run

from shardflow.tasks.trainer import write_descriptor
from shardflow.trainer.files import TrainerResult
from shardflow.transfer.job import address


@flow(name="shardflow-trainer", persist_result=False)
def trainer(
    source: str | Path | dict[str, Any],
    destination: str | Path,
    *,
    dry_run: bool = False,
    overwrite: bool = False,
    source_options: dict[str, Any] | None = None,
    destination_options: dict[str, Any] | None = None,
) -> TrainerResult:
    """Write a trainer descriptor as bytes and as text. `source` is a file of settings, or the settings."""
    settings = source if isinstance(source, dict) else address(source, "The settings file")
    url = address(destination, "The destination")
    result = write_descriptor(settings, url, dry_run, overwrite, source_options, destination_options)
    return dataclasses.replace(result, flow_run=flow_run.get_name())
