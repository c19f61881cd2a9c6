"""`inspect`: a checkpoint's description from its headers, and the statistics of its tensors."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

from shardflow.checking.statistics import spreads, square_root
from shardflow.checkpoint.model import Role
from shardflow.checkpoint.topology import Topology
from shardflow.checkpoint.values import as_json, as_number
from shardflow.conversion.stages import Validated
from shardflow.formats.state_dict.fused import weights_of
from shardflow.transfer.reading.scanning import Row, Side


@dataclass(frozen=True)
class TensorInfo:
    """`role` is `master`, `weight`, `frozen`, `buffer`, or an optimizer state's name such as `exp_avg`.

    The fields from `norm` on are None without `stats`. They leave out vocabulary padding, and the first three are those
    of the finite values.
    """

    name: str
    role: str
    dtype: str
    shape: tuple[int, ...]
    size: int
    norm: float | None = None
    min: float | None = None
    max: float | None = None
    zeros: int | None = None
    non_finite: int | None = None


@dataclass(frozen=True)
class CheckpointInfo:
    """What a checkpoint's headers say. Sizes are in bytes.

    `format` is a name such as `deepspeed`, `dcp`, `megatron` or `safetensors`. Only the first has a `zero_stage`.
    """

    url: str
    format: str
    tag: str
    deepspeed_version: str | None
    topology: Topology
    zero_stage: int | None
    #: None without experts, and without a pipeline.
    expert_parallel_size: int | None
    stage_starts: tuple[int, ...] | None
    precision: str
    step: int | None
    optimizer_steps: tuple[int, ...]
    global_batch_size: int | None
    parameters: int
    trainable_parameters: int | None
    files: int
    size: int
    size_by_role: dict[str, int]
    param_groups: tuple[dict[str, Any], ...]
    aliases: dict[str, str]
    tensors: tuple[TensorInfo, ...]
    warnings: tuple[str, ...]
    #: What the run recorded about its model, such as Megatron's `args`.
    architecture: dict[str, Any] = field(default_factory=dict)


def describe(validated: Validated) -> CheckpointInfo:
    checkpoint = validated.checkpoint
    tensors = [TensorInfo(t.name, t.kind, t.dtype, t.shape, t.nbytes) for t in checkpoint.tensors.values()]
    sizes: Counter[str] = Counter()
    for tensor in tensors:
        sizes[tensor.role] += tensor.size
    parameters = {name: t.numel for name, t in checkpoint.state_dict().items() if t.role is not Role.BUFFER}
    listed = (name for group in checkpoint.groups for name in group.names)
    trained = [part for name in listed for part in weights_of(name, parameters)]
    steps = {as_number(scalars.get("step")) for scalars in checkpoint.scalars.values()}
    problem = checkpoint.masters_problem or checkpoint.optimizer_problem
    return CheckpointInfo(
        url=checkpoint.url,
        format=checkpoint.format,
        tag=checkpoint.tag,
        deepspeed_version=checkpoint.training.versions.get("deepspeed"),
        topology=checkpoint.topology,
        zero_stage=checkpoint.zero_stage,
        expert_parallel_size=checkpoint.experts.ep if checkpoint.experts.counts else None,
        stage_starts=tuple(checkpoint.pipeline.starts) if checkpoint.pipeline else None,
        precision=checkpoint.precision,
        step=checkpoint.training.step,
        optimizer_steps=tuple(sorted(int(step) for step in steps if step is not None and math.isfinite(step))),
        global_batch_size=checkpoint.training.global_batch,
        parameters=sum(parameters.values()),
        trainable_parameters=sum(parameters.get(name, 0) for name in trained) if checkpoint.groups else None,
        files=len(checkpoint.sources.files),
        size=sum(file.size for file in checkpoint.sources.files),
        size_by_role=dict(sizes),
        param_groups=tuple(as_json({**(g.settings or {}), "params": g.names}) for g in checkpoint.groups),
        aliases=checkpoint.aliases,
        tensors=tuple(tensors),
        warnings=(*checkpoint.warnings, *([problem] if problem else [])),
        architecture=as_json(checkpoint.architecture),
    )


def with_stats(info: CheckpointInfo, validated: Validated, memory: int, workers: int | None) -> CheckpointInfo:
    """Read every tensor once, and add its statistics to the checkpoint's description."""
    checkpoint = validated.checkpoint
    checkpoint.require_masters()
    rows = [Row((tensor,), math.prod(checkpoint.unpadded_shape(tensor))) for tensor in checkpoint.tensors.values()]
    found = spreads(Side(checkpoint.sources, validated.discovered.root), rows, memory, workers)
    tensors = (
        replace(
            tensor,
            norm=square_root(spread.squares),
            min=spread.least if spread.least <= spread.most else None,
            max=spread.most if spread.least <= spread.most else None,
            zeros=spread.zeros,
            non_finite=spread.non_finite,
        )
        for tensor, spread in zip(info.tensors, found, strict=True)
    )
    return replace(info, tensors=tuple(tensors))
