"""Estimates the memory that the new job needs on each GPU, and which ZeRO stage would fit."""

from dataclasses import dataclass

from shardflow.checkpoint.dtypes import itemsize
from shardflow.checkpoint.experts import parse_expert
from shardflow.checkpoint.model import Checkpoint, Role, Tensor
from shardflow.formats.deepspeed.config import Config
from shardflow.placement.traffic.estimate import Training, on_all_ranks
from shardflow.text import GIB, format_size


@dataclass(frozen=True)
class Memory:
    """Bytes on each GPU. Activations are left out, since a checkpoint does not show them."""

    weights: int
    gradients: int
    optimizer: int

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer


def memory_on_each_gpu(checkpoint: Checkpoint, new: Training, config: Config, stage: int) -> Memory:
    """ZeRO shares out the optimizer's state from stage 1, the gradients from stage 2, and the weights at stage 3."""
    topology = new.topology

    def elements(tensor: Tensor, from_stage: int) -> float:
        holders = topology.dp if stage >= from_stage else new.ep if parse_expert(tensor.name) else 1
        return on_all_ranks(checkpoint, tensor) / (holders * topology.pp * topology.tp)

    def is_offloaded(key: str, from_stage: int) -> bool:
        return stage >= from_stage and config.get("zero_optimization", key, "device") in ("cpu", "nvme")

    model, size = list(checkpoint.state_dict().values()), itemsize(checkpoint.precision)
    trained = [tensor for tensor in model if tensor.role not in (Role.FROZEN, Role.BUFFER)]
    gradient_size = 4 if config.get("data_types", "grad_accum_dtype") == "fp32" else size
    state = sum(elements(one, 1) * itemsize(one.dtype) for one in checkpoint.with_role(Role.MASTER, Role.STATE))
    return Memory(
        0 if is_offloaded("offload_param", 3) else round(size * sum(elements(tensor, 3) for tensor in model)),
        0 if is_offloaded("offload_optimizer", 2) else round(gradient_size * sum(elements(t, 2) for t in trained)),
        0 if is_offloaded("offload_optimizer", 1) else round(state),
    )


def describe(memory: Memory, stage: int, capacity_gb: float | None) -> str:
    held = (
        f"The smallest GPU has {capacity_gb:g} GB"
        if capacity_gb
        else "Give gpu_memory_gb in the cluster file to check it"
    )
    return (
        f"At ZeRO stage {stage}, each GPU needs about {format_size(memory.total)} before activations: "
        f"{format_size(memory.weights)} of weights, {format_size(memory.gradients)} of gradients and "
        f"{format_size(memory.optimizer)} of optimizer state. {held}."
    )


def memory_warnings(checkpoint: Checkpoint, new: Training, config: Config, capacity_gb: float | None) -> list[str]:
    # DeepSpeed runs a pipeline only up to stage 1, and its MoE layer up to stage 2.
    highest = 1 if new.topology.pp > 1 else 2 if any(map(parse_expert, checkpoint.state_dict())) else 3
    stages = range(new.zero_stage, max(highest, new.zero_stage) + 1)
    needed = {stage: memory_on_each_gpu(checkpoint, new, config, stage).total for stage in stages}
    if capacity_gb is None or needed[new.zero_stage] <= capacity_gb * GIB:
        return []
    remedy = "No ZeRO stage that this job can use fits: it needs more GPUs, or offloading."
    if fitting := next((stage for stage in stages if needed[stage] <= capacity_gb * GIB), None):
        remedy = f"--zero-stage {fitting} fits, with about {format_size(needed[fitting])} before activations."
    return [
        f"The weights, the gradients and the optimizer's state alone take about {format_size(needed[new.zero_stage])} "
        f"on each GPU, and one has only {capacity_gb:g} GB. {remedy}"
    ]
