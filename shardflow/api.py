"""The verbs as typed functions. The command line and the flows take the same parameters."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from shardflow import defaults
from shardflow.orchestration import wants_flow
from shardflow.transfer import stages
from shardflow.transfer.inspection import CheckpointInfo, describe, read_bytes
from shardflow.transfer.job import Job, Location, Source, StorageOptions, export_job, reshape_job
from shardflow.transfer.result import Result

if TYPE_CHECKING:
    import torch


def export(
    source: Location,
    destination: Location,
    *,
    format: str = "safetensors",
    dtype: str | None = None,
    max_shard_size: int | str = defaults.MAX_SHARD_SIZE,
    with_optimizer: bool = False,
    trainable_only: bool = False,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    rename: Sequence[str] = (),
    hf: Location | None = None,
    model_config: Location | None = None,
    tokenizer: Location | None = None,
    working_weights: bool = False,
    tag: str | None = None,
    param_groups: Location | None = None,
    per_rank_state: Sequence[str] = (),
    rules: Location | None = None,
    tp_replicas: str | None = None,
    vocab_size: int | None = None,
    source_model_prefix: str | None = None,
    source_optimizer_prefix: str | None = None,
    tie: Sequence[str] = (),
    frozen: Sequence[str] = (),
    buffers: Sequence[str] = (),
    workers: int = defaults.WORKERS,
    memory: int | str = defaults.MEMORY,
    dry_run: bool = False,
    overwrite: bool = False,
    source_options: StorageOptions | None = None,
    destination_options: StorageOptions | None = None,
    prefect: bool | None = None,
) -> Result:
    """Write a checkpoint's weights as plain safetensors or torch files.

    `prefect=None` runs as a flow when a Prefect API is configured; True and False decide it outright.
    """
    return _convert(export_job, **locals())


def reshape(
    source: Location,
    destination: Location,
    *,
    dp: int | None = None,
    tp: int | None = None,
    pp: int | None = None,
    ep: int | None = None,
    zero_stage: int | None = None,
    stage_starts: str | Sequence[int] | None = None,
    partition_method: str | None = None,
    format: str | None = None,
    ds_config: Location | None = None,
    model_prefix: str | None = None,
    optimizer_prefix: str | None = None,
    tag: str | None = None,
    param_groups: Location | None = None,
    per_rank_state: Sequence[str] = (),
    rules: Location | None = None,
    tp_replicas: str | None = None,
    vocab_size: int | None = None,
    source_model_prefix: str | None = None,
    source_optimizer_prefix: str | None = None,
    tie: Sequence[str] = (),
    frozen: Sequence[str] = (),
    buffers: Sequence[str] = (),
    workers: int = defaults.WORKERS,
    memory: int | str = defaults.MEMORY,
    dry_run: bool = False,
    overwrite: bool = False,
    source_options: StorageOptions | None = None,
    destination_options: StorageOptions | None = None,
    prefect: bool | None = None,
) -> Result:
    """Write a checkpoint for another topology, ZeRO stage or format. What is not given stays as it is."""
    return _convert(reshape_job, **locals())


def _convert(make_job: Callable[..., Job], prefect: bool | None, **parameters: Any) -> Result:
    job = make_job(**parameters)  # Checked here, before Prefect can record anything.
    if not wants_flow(prefect):
        return stages.convert(job)
    from shardflow.flows.base import run_flow

    result: Result = run_flow(job.verb, parameters)
    return result


def inspect(
    source: Location,
    *,
    tag: str | None = None,
    working_weights: bool = False,
    param_groups: Location | None = None,
    per_rank_state: Sequence[str] = (),
    rules: Location | None = None,
    tp_replicas: str | None = None,
    vocab_size: int | None = None,
    source_model_prefix: str | None = None,
    source_optimizer_prefix: str | None = None,
    tie: Sequence[str] = (),
    frozen: Sequence[str] = (),
    buffers: Sequence[str] = (),
    source_options: StorageOptions | None = None,
) -> CheckpointInfo:
    """Describe a checkpoint from its headers."""
    return describe(_open(**locals()))


def read_tensor(
    source: Location,
    name: str,
    *,
    role: str | None = None,
    tag: str | None = None,
    working_weights: bool = False,
    param_groups: Location | None = None,
    per_rank_state: Sequence[str] = (),
    rules: Location | None = None,
    tp_replicas: str | None = None,
    vocab_size: int | None = None,
    source_model_prefix: str | None = None,
    source_optimizer_prefix: str | None = None,
    tie: Sequence[str] = (),
    frozen: Sequence[str] = (),
    buffers: Sequence[str] = (),
    source_options: StorageOptions | None = None,
) -> "torch.Tensor":
    """Read one whole tensor: what an export would hold under `name`, or a `role` such as `exp_avg`."""
    reading = {key: value for key, value in locals().items() if key not in ("name", "role")}
    data, dtype, shape = read_bytes(_open(**reading), name, role)
    import torch

    kind = getattr(torch, dtype)
    return torch.from_numpy(data).view(kind).reshape(shape) if data.size else torch.empty(shape, dtype=kind)


def _open(**source: Any) -> stages.Validated:
    return stages.validate(stages.discover(Source.of(**source)))
