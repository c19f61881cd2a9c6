"""Finds the parameters in the distributed optimizer's flat buffers, which hold no names.

A buffer has a rank's parameters in reverse order, each at a multiple of 64 elements from the start of its bucket.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from shardflow.checkpoint.model import Role, Tensor
from shardflow.checkpoint.values import as_view
from shardflow.formats.megatron.keys import Box
from shardflow.formats.megatron.module_order import Parameter, Ranks
from shardflow.formats.megatron.proof import OptimizerError, Prover
from shardflow.formats.megatron.slicing import Flat
from shardflow.text import some

MASTER = "param"
_ALIGNMENT = 64
_MAX_READINGS = 64

#: A flat tensor for the masters and one for each moment.
Bucket = dict[str, Flat]
#: For the masters and each moment, the stored tensor of each box.
States = dict[str, dict[Box, Tensor]]


class Buffer(NamedTuple):
    buckets: list[Bucket]
    #: Whether its one bucket is several that were joined end to end, so that their ends are not known.
    joined: bool = False


class Placed(NamedTuple):
    parameter: Parameter
    bucket: Bucket
    start: int


def tensor_in(value: Any, name: str) -> Tensor | None:
    view = as_view(value)
    return Tensor(name, Role.OPAQUE, view.dtype, view.shape, view.pieces) if view else None


def joined_buffers(saved: Mapping[Any, Any]) -> list[Buffer]:
    """Return the buffers in a `distrib_optim.pt`, or in the same value inside `dp_zero_gather_scatter`."""
    if not saved.get("buckets_coalesced"):
        raise OptimizerError("its buffers have the layout of a release older than 0.7")
    by_type = (
        states for number in sorted(key for key in saved if type(key) is int) for states in saved[number].values()
    )
    found = (
        {kind: Flat.of(t) for kind, value in states.items() if (t := tensor_in(value, kind))} for states in by_type
    )
    return [Buffer([bucket], joined=True) for bucket in found]


def decode(buffers: Mapping[tuple[int, int, int], Buffer], ranks: Ranks, prover: Prover) -> States:
    """Try the order of each layer spec, and return the states if the weights bear out exactly one."""
    proved: list[States] = []
    reasons = []
    for spec in ranks.specs():
        expected = ranks.buffers(spec)
        if expected.keys() != buffers.keys():
            raise OptimizerError(f"it has {len(buffers)} buffers, where its parallel sizes make {len(expected)}")
        try:
            states = states_of(one for at, held in expected.items() for one in place(held, buffers[at], prover))
            require_proof(states, prover)
        except OptimizerError as error:
            reasons.append(str(error))
        else:
            proved += [states] * (states not in proved)
    if len(proved) > 1:
        raise OptimizerError("its buckets hold no names, and the weights are too alike to prove their order")
    if not proved:
        raise OptimizerError(f"no known order of parameters fits its buckets ({'; or '.join(dict.fromkeys(reasons))})")
    return proved[0]


def require_proof(states: States, prover: Prover) -> None:
    if keys := prover.mismatches(states[MASTER]):
        raise OptimizerError(f"the masters of {some(keys, 3)} do not cast to the saved weights")


def states_of(placed: Iterable[Placed]) -> States:
    """Of a parameter that several ranks hold, such as a norm, the first rank's copy is taken."""
    states: States = {MASTER: {}}
    for parameter, bucket, start in placed:
        if parameter[0] not in states[MASTER]:
            for kind, flat in bucket.items():
                states.setdefault(kind, {}).update(flat.boxes(start, parameter))
    return states


def place(parameters: Sequence[Parameter], buffer: Buffer, prover: Prover) -> list[Placed]:
    """`parameters` are in the model's order."""
    if any(MASTER not in bucket for bucket in buffer.buckets):
        raise OptimizerError("a bucket holds no masters")
    if buffer.joined:
        return _place_in_joined(parameters[::-1], buffer.buckets[0], prover)
    placed, waiting = [], list(parameters)
    for bucket in buffer.buckets:
        masters, end = bucket[MASTER], 0
        while waiting and (start := _aligned(end)) < masters.size:
            end = start + _numel(waiting[-1])
            # Megatron saves each parameter as a chunk of its own, or as several where DP ranks share it.
            if end > masters.size or not masters.starts_chunk(start):
                raise _misfit()
            placed.append(Placed(waiting.pop(), bucket, start))
        if masters.size not in (end, _aligned(end)):
            raise _misfit()
    if waiting:
        raise _misfit()
    return placed


def _place_in_joined(parameters: Sequence[Parameter], bucket: Bucket, prover: Prover) -> list[Placed]:
    """Where a bucket ended, the next parameter follows with no padding. Only the values show where that is."""
    masters = bucket[MASTER]
    readings: list[tuple[int, ...]] = [()]
    last = 0
    for parameter in parameters:
        size = _numel(parameter)
        starts = [
            (so_far, (so_far[-1] if so_far else 0) + gap) for so_far in readings for gap in {last, _aligned(last)}
        ]
        fitting = {start for _, start in starts if start + size <= masters.size}
        if len(starts) > 1:
            fitting = {start for start in fitting if not prover.mismatches(masters.boxes(start, parameter))}
        readings, last = [(*so_far, start) for so_far, start in starts if start in fitting], size
        if len(readings) > _MAX_READINGS:
            break
    else:
        readings = [starts for starts in readings if starts[-1] + last == masters.size]
    if not readings:
        raise _misfit()
    if len(readings) > 1:
        raise OptimizerError("the weights are too alike to prove where its buckets end")
    return [Placed(parameter, bucket, start) for parameter, start in zip(parameters, readings[0], strict=True)]


def _numel(parameter: Parameter) -> int:
    return sum(math.prod(box.sizes) for box in parameter)


def _aligned(position: int) -> int:
    return position + -position % _ALIGNMENT


def _misfit() -> OptimizerError:
    return OptimizerError("the parameters do not fill the buckets, as when some were frozen")
