"""The traffic of one optimizer step, estimated from a checkpoint's topology and tensor sizes.

Ranks are numbered with TP fastest, then DP, then PP. The traffic on each axis is:

- DP: ZeRO stage 0 all-reduces the gradients. Stage 1 reduce-scatters them and all-gathers the weights. Stage 2
  reduce-scatters for each micro-batch. Stage 3, and DCP, also all-gather twice for each micro-batch.
- TP: four all-reduces of the activations in each layer.
- PP: the activations forward, and their gradients back.
- EP: four all-to-alls of the activations in each expert layer. An expert's gradients go only to its copies.

The activations are samples x sequence length x hidden size. The length is `--sequence-length`, or else the run's
`seq_length`, or else 2,048.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from shardflow.checkpoint.dtypes import itemsize
from shardflow.checkpoint.experts import parse_expert
from shardflow.checkpoint.model import Checkpoint, Role, Tensor
from shardflow.checkpoint.topology import Topology
from shardflow.conversion.stages import Validated
from shardflow.families.settings import recorded
from shardflow.placement.traffic.ops import Kind, Op
from shardflow.placement.traffic.volumes import Traffic, add_up
from shardflow.text import counted

SEQUENCE_LENGTH = 2048
_LAYER = re.compile(r"(?:[^.]+\.)*?[0-9]+\.")
_DATA_PARALLEL = {
    0: "all-reduces the gradients once a step",
    1: "reduce-scatters the gradients and all-gathers the weights once a step",
    2: "reduce-scatters the gradients for each micro-batch, and all-gathers the weights once a step",
    3: "all-gathers the weights twice, and reduce-scatters the gradients, for each micro-batch",
}


@dataclass(frozen=True)
class Model:
    """Sizes are in elements. Experts are counted apart from the trained and the frozen parameters."""

    trained: int
    frozen: int
    experts: int
    hidden: int
    layers: int
    expert_layers: int
    precision: str
    sequence_length: int | None


@dataclass(frozen=True)
class Training:
    """How a job is spread over its ranks."""

    topology: Topology
    zero_stage: int
    global_batch: int | None
    micro_steps: int = 1
    ep: int = 1
    #: Whether neighbouring data-parallel ranks hold the same experts.
    data_before_experts: bool = False
    #: Whether experts stay whole under TP, and are shared out over its ranks too.
    whole_experts: bool = False


def on_all_ranks(checkpoint: Checkpoint, tensor: Tensor) -> int:
    """A tensor's elements. One that no rule joins stands in the checkpoint as its first tensor-parallel shard."""
    if tensor.name in checkpoint.unjoined:
        return sum(shard.numel for shard in checkpoint.shards.get((tensor.role, tensor.name, tensor.state), [tensor]))
    return tensor.numel


def model_of(validated: Validated) -> Model:
    checkpoint = validated.checkpoint
    tensors = [tensor for tensor in checkpoint.state_dict().values() if tensor.role is not Role.BUFFER]
    matrices = [tensor for tensor in tensors if len(tensor.shape) > 1]
    # Nearly every matrix of a transformer has the hidden size on one side.
    sides = Counter(side for tensor in matrices for side in set(tensor.shape))
    layers = Counter(match[0] for tensor in matrices if (match := _LAYER.match(tensor.name)))
    dense = [tensor for tensor in tensors if not parse_expert(tensor.name)]
    length = recorded(checkpoint, validated.discovered.root).args.get("seq_length")
    return Model(
        trained=sum(on_all_ranks(checkpoint, tensor) for tensor in dense if tensor.role is not Role.FROZEN),
        frozen=sum(on_all_ranks(checkpoint, tensor) for tensor in dense if tensor.role is Role.FROZEN),
        experts=sum(on_all_ranks(checkpoint, tensor) for tensor in tensors if parse_expert(tensor.name)),
        hidden=max(sorted(sides), key=sides.__getitem__, default=1),
        layers=sum(count > 2 for count in layers.values()) or max(len(layers), 1),
        expert_layers=len({expert.layer for tensor in tensors if (expert := parse_expert(tensor.name))}),
        precision=checkpoint.precision,
        sequence_length=length if type(length) is int and length > 0 else None,
    )


def training_of(validated: Validated) -> Training:
    """The job that saved the checkpoint."""
    checkpoint = validated.checkpoint
    training, experts = checkpoint.training, checkpoint.experts
    return Training(
        checkpoint.topology,
        training.sharding_stage,
        training.global_batch,
        training.micro_steps,
        experts.ep,
        bool(experts.data_first),
        experts.sliced is False,
    )


def estimated_traffic(model: Model, training: Training, sequence_length: int | None, volumes: str) -> Traffic:
    topology = training.topology
    length = sequence_length or model.sequence_length or SEQUENCE_LENGTH
    samples = training.global_batch or topology.dp
    activations = samples / topology.dp * length * model.hidden * itemsize(model.precision)
    ops = ((rank, op) for rank in range(topology.world_size) for op in _ops_of(rank, model, training, activations))
    traffic = add_up(topology.world_size, ops, volumes)
    said = traffic.assumptions
    said.append(f"The traffic is an estimate for one step at {topology}. Ranks count TP fastest, then DP, then PP.")
    if topology.dp > 1:
        said.append(
            f"ZeRO stage {training.zero_stage} {_DATA_PARALLEL[training.zero_stage]}: "
            f"{model.trained + model.experts:,} trained parameters in {model.precision}, split evenly over TP and PP, "
            f"with {training.micro_steps:,} micro-batch{'es' * (training.micro_steps > 1)} a step."
        )
    if max(topology.tp, topology.pp, training.ep) > 1:
        origin = "" if sequence_length or model.sequence_length else " (a guess: give --sequence-length)"
        said.append(
            f"Activations: {counted(samples, 'sample')} a step{' (a guess)' * (not training.global_batch)}, "
            f"of {length:,} tokens{origin}, at a hidden size of {model.hidden:,}, which is the commonest matrix side."
        )
    if topology.tp > 1:
        said.append(f"TP all-reduces the activations four times in each of {counted(model.layers, 'layer')}.")
    if topology.pp > 1:
        said.append("Each pipeline stage sends the activations forward and their gradients back.")
    if training.ep > 1:
        said.append(
            f"At EP {training.ep}, each of {counted(model.expert_layers, 'expert layer')} makes four all-to-alls of "
            "the activations, with one expert for each token."
        )
    return traffic


def _ops_of(rank: int, model: Model, training: Training, activations: float) -> Iterator[Op]:
    """`activations` is the bytes that pass between two layers, on one data-parallel rank, in a whole step."""
    topology, ep = training.topology, training.ep
    pp, tp, dp = topology.indices(rank)
    share = itemsize(model.precision) / (topology.pp * topology.tp)
    replicas = tuple(range(topology.rank(pp, tp, 0), topology.rank(pp, tp, topology.dp - 1) + 1, topology.tp))
    yield from _data_parallel(replicas, model.trained * share, model.frozen * share, training)
    shards = tuple(range(rank - tp, rank - tp + topology.tp))
    yield Op(Kind.ALL_REDUCE, activations, shards, count=4 * model.layers / topology.pp)
    for stage in (pp - 1, pp + 1):
        if 0 <= stage < topology.pp:
            yield Op(Kind.SEND, activations, peer=topology.rank(stage, tp, dp))
    if model.experts:
        holders, index = replicas, dp
        if training.whole_experts:  # Each TP rank then routes its own part of the tokens.
            first, count = topology.rank(pp), topology.dp * topology.tp
            holders, index = tuple(range(first, first + count)), rank - first
            share, activations = share * topology.tp, activations / topology.tp
        width = max(len(holders) // ep, 1) if training.data_before_experts else ep
        near, far = holders[index - index % width :][:width], holders[index % width :: width]
        exchanging, copies = (far, near) if training.data_before_experts else (near, far)
        yield Op(Kind.ALL_TO_ALL, activations, exchanging, count=4 * model.expert_layers / topology.pp)
        yield from _data_parallel(copies, model.experts * share / ep, 0, training)


def _data_parallel(group: tuple[int, ...], trained: float, frozen: float, training: Training) -> Iterator[Op]:
    stage, steps = training.zero_stage, training.micro_steps
    if stage == 0:
        yield Op(Kind.ALL_REDUCE, trained, group)
        return
    yield Op(Kind.REDUCE_SCATTER, trained, group, count=steps if stage > 1 else 1)
    gathered, times = (trained + frozen, 2 * steps) if stage == 3 else (trained, 1)
    yield Op(Kind.ALL_GATHER, gathered / len(group), group, count=times)
