"""The conversion flows: discover, validate, partition, merge in parallel, write.

Prefect stores a flow's parameters. Give a secret in `source_options` or `destination_options` as
`env:NAME`, which each worker reads from its own environment.
"""

import dataclasses
from pathlib import Path
from typing import Any

from prefect import flow, unmapped
from prefect.futures import as_completed
from prefect.runtime import flow_run
from prefect.task_runners import ThreadPoolTaskRunner

from shardflow import defaults
from shardflow.flows.server import connected
from shardflow.tasks.discover import discover
from shardflow.tasks.merge import merge
from shardflow.tasks.partition import partition
from shardflow.tasks.validate import validate
from shardflow.tasks.write import write
from shardflow.transfer.job import Job, export_job, reshape_job
from shardflow.transfer.result import Result
from shardflow.transfer.run import Run
from shardflow.transfer.stages import preview


def _convert(job: Job) -> Result:
    return dataclasses.replace(_chain(job), flow_run=flow_run.get_name())


def _chain(job: Job) -> Result:
    partitioned = partition(job, validate(discover(job.source)))
    if job.dry_run:
        return preview(partitioned)
    with Run(partitioned) as run:
        if run.pending:
            # The first failure leaves the block, which stops the other units.
            for future in as_completed(merge.map(unmapped(run.ticket), run.pending)):
                future.result()
        return write(run)


@flow(name="shardflow-export", persist_result=False)
def export(
    source: str | Path,
    destination: str | Path,
    *,
    format: str = "safetensors",
    dtype: str | None = None,
    max_shard_size: int | str = defaults.MAX_SHARD_SIZE,
    with_optimizer: bool = False,
    trainable_only: bool = False,
    include: tuple[str, ...] = (),
    exclude: tuple[str, ...] = (),
    rename: tuple[str, ...] = (),
    hf: str | Path | None = None,
    model_config: str | Path | None = None,
    tokenizer: str | Path | None = None,
    working_weights: bool = False,
    tag: str | None = None,
    param_groups: str | Path | None = None,
    per_rank_state: tuple[str, ...] = (),
    rules: str | Path | None = None,
    tp_replicas: str | None = None,
    source_model_prefix: str | None = None,
    source_optimizer_prefix: str | None = None,
    tie: tuple[str, ...] = (),
    frozen: tuple[str, ...] = (),
    buffers: tuple[str, ...] = (),
    workers: int = defaults.WORKERS,
    memory: int | str = defaults.MEMORY,
    dry_run: bool = False,
    overwrite: bool = False,
    source_options: dict[str, Any] | None = None,
    destination_options: dict[str, Any] | None = None,
) -> Result:
    """Write a checkpoint's weights as plain safetensors or torch files."""
    return _convert(export_job(**locals()))


@flow(name="shardflow-reshape", persist_result=False)
def reshape(
    source: str | Path,
    destination: str | Path,
    *,
    dp: int | None = None,
    tp: int | None = None,
    pp: int | None = None,
    ep: int | None = None,
    zero_stage: int | None = None,
    stage_starts: str | tuple[int, ...] | None = None,
    partition_method: str | None = None,
    format: str | None = None,
    ds_config: str | Path | None = None,
    model_prefix: str | None = None,
    optimizer_prefix: str | None = None,
    tag: str | None = None,
    param_groups: str | Path | None = None,
    per_rank_state: tuple[str, ...] = (),
    rules: str | Path | None = None,
    tp_replicas: str | None = None,
    source_model_prefix: str | None = None,
    source_optimizer_prefix: str | None = None,
    tie: tuple[str, ...] = (),
    frozen: tuple[str, ...] = (),
    buffers: tuple[str, ...] = (),
    workers: int = defaults.WORKERS,
    memory: int | str = defaults.MEMORY,
    dry_run: bool = False,
    overwrite: bool = False,
    source_options: dict[str, Any] | None = None,
    destination_options: dict[str, Any] | None = None,
) -> Result:
    """Write a checkpoint for another topology, ZeRO stage or format."""
    return _convert(reshape_job(**locals()))


def run_flow(verb: str, parameters: dict[str, Any]) -> Result:
    """How the package's functions and commands start a flow."""
    runner: Any = ThreadPoolTaskRunner(max_workers=parameters["workers"])
    chosen: Any = export if verb == "export" else reshape
    with connected():
        result: Result = chosen.with_options(task_runner=runner)(**parameters)
    return result
