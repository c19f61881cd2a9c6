"""Joins the ranks' optimizer states, and puts them under the names of their parameters."""

import enum
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from shardflow.checkpoint.boxes import ceil_div
from shardflow.checkpoint.model import Role, Tensor
from shardflow.checkpoint.tiling import concatenate, narrow, view
from shardflow.checkpoint.values import View, as_view, same
from shardflow.containers.distributed_tensors.reader import Shape
from shardflow.containers.stored import Stored, add_leaves
from shardflow.errors import UnsupportedError
from shardflow.formats.state_dict.param_groups import GivenGroups
from shardflow.formats.verl.joining import are_different, as_tensor, join, refuse_mixed, shares_of
from shardflow.formats.verl.positions import NoSingleFit, fit
from shardflow.formats.verl.units import units_of

#: The parameters that one position of the optimizer stands for. It is empty for one that the model's files lack.
Slot = tuple[str, ...]


class Cut(enum.Enum):
    """How the ranks share out an optimizer's state."""

    #: FSDP2: each state is a DTensor like its parameter.
    LIKE_PARAMETERS = enum.auto()
    #: FSDP1: a position is a unit, and each rank has an equal piece of its flat tensor.
    FLAT = enum.auto()
    #: FSDP1 with `use_orig_params`: a position is a parameter, and each rank has the piece that lies in its shard.
    ORIGINAL = enum.auto()


@dataclass
class Named:
    #: The optimizer's state dict by name, under dotted keys.
    saved: dict[str, Any]
    cut: Cut
    #: Each group's positions. It is empty if the state was saved by name.
    slots: list[list[Slot]] = field(default_factory=list)
    #: Under `Cut.ORIGINAL`, how many elements of each parameter the first shard held.
    first_shard: dict[str, int] = field(default_factory=dict)


@dataclass
class Model:
    """What the model's files say that the optimizer's do not."""

    #: The parameters' shapes in the model's order, with a tied parameter once.
    shapes: dict[str, Shape]
    #: The modules that FSDP1 wrapped, or None under FSDP2.
    modules: list[str] | None
    #: The shard that each rank holds.
    shard_of: list[int]

    @property
    def shards(self) -> int:
        return max(self.shard_of) + 1


class _States:
    """Each position's states, joined over the ranks: a whole tensor, the flat pieces of FSDP1, or a single value."""

    def __init__(self, ranks: Sequence[Mapping[Any, Any]], urls: Sequence[str], model: Model) -> None:
        self._urls, self._model = urls, model
        self.values: dict[Any, dict[str, Any]] = {}
        #: For each position with flat pieces, their lengths by shard.
        self.lengths: dict[Any, list[int]] = {}
        flat = [{f"{at}.{key}": v for at, state in rank.items() for key, v in state.items()} for rank in ranks]
        shares = shares_of(urls, flat)
        for at, key in dict.fromkeys((at, key) for rank in ranks for at, state in rank.items() for key in state):
            both, what = f"{at}.{key}", f"the {key} of the optimizer's parameter {at}"
            held = {rank: values[both] for rank, values in enumerate(flat) if both in values}
            if any(both in own for own in shares):
                value = join(what, [own.get(both) for own in shares], urls)
            elif key != "step" and all((one := as_view(v)) and one.shape for v in held.values()):
                value = self._plain(at, what, {rank: one for rank, v in held.items() if (one := as_view(v))})
            else:
                (first, value), *others = held.items()
                if other := next((urls[rank] for rank, v in others if not _same_value(value, v)), None):
                    refuse_mixed(f"{urls[first]} and {other} disagree on {what}.", other)
            self.values.setdefault(at, {})[key] = value

    def _plain(self, at: Any, what: str, held: Mapping[int, View]) -> Stored:
        is_flat = self._model.modules is not None and all(len(one.shape) == 1 for one in held.values())
        by_shard: dict[int, int] = {}
        for rank, one in held.items():
            first = by_shard.setdefault(self._model.shard_of[rank] if is_flat else 0, rank)
            if are_different(held[first], one):
                if not is_flat:
                    raise UnsupportedError(f"{what} differs from rank to rank, and does not say how it is cut.")
                message = f"{self._urls[first]} and {self._urls[rank]} are replicas, but disagree on {what}."
                refuse_mixed(message, self._urls[rank])
        if is_flat:
            lengths = [held[by_shard[s]].numel if s in by_shard else 0 for s in range(self._model.shards)]
            if self.lengths.setdefault(at, lengths) != lengths:
                raise UnsupportedError(f"{what} is not cut like its other states, as with a quantized optimizer.")
        return _stored(concatenate([as_tensor(what, held[by_shard[shard]]) for shard in sorted(by_shard)]))

    def shape(self, at: Any) -> Shape | None:
        shapes = [value.shape for value in self.values.get(at, {}).values() if isinstance(value, Stored)]
        return max(shapes, key=math.prod, default=None)


def _same_value(left: Any, right: Any) -> bool:
    views = as_view(left), as_view(right)
    return same(views[0].storage, views[1].storage) if views[0] and views[1] else same(left, right)


def _stored(tensor: Tensor) -> Stored:
    return Stored(tensor.dtype, tensor.shape, tensor.pieces, tensor.pieces, sharded=True)


def name_states(ranks: Sequence[Any], urls: Sequence[str], model: Model, given: GivenGroups | None) -> Named:
    """Raise UnsupportedError, with a clause that says why, if the states cannot be given to the parameters."""
    if not all(isinstance(rank, dict) and isinstance(rank.get("state"), dict) for rank in ranks):
        raise UnsupportedError("it is not laid out as torch's optimizers are.")
    groups = ranks[0].get("param_groups") or []
    for rank, url in zip(ranks, urls, strict=True):
        if not same(rank.get("param_groups"), ranks[0].get("param_groups")):
            refuse_mixed(f"{urls[0]} and {url} disagree on the optimizer's groups, such as on the learning rate.", url)
    states = _States([rank["state"] for rank in ranks], urls, model)
    positions = [list(group["params"]) for group in groups]
    if unknown := states.values.keys() - {at for group in positions for at in group}:
        raise UnsupportedError(f"it has state for {min(map(str, unknown))}, which is in none of its groups.")
    by_name = any(isinstance(at, str) for group in positions for at in group)
    if by_name:
        cut, slots = Cut.LIKE_PARAMETERS, [[Slot([name]) for name in group] for group in positions]
    else:
        cut, slots = _slots(groups, states, model, given)
    named = Named({}, cut, [] if by_name else slots)
    for number, (group, members) in enumerate(zip(groups, slots, strict=True)):
        settings = {key: value for key, value in group.items() if key != "param_names"}
        leaves: dict[str, Any] = {}
        add_leaves(leaves, ("param_groups", number), settings | {"params": [name for slot in members for name in slot]})
        named.saved |= {key: leaf.value for key, leaf in leaves.items()}
        for at, slot in zip(group["params"], members, strict=True):
            for key, value in states.values.get(at, {}).items():
                is_flat = isinstance(value, Stored) and at in states.lengths and not by_name
                parts = _unflattened(value, slot, model) if is_flat else dict.fromkeys(slot, value)
                named.saved |= {f"state.{name}.{key}": part for name, part in parts.items()}
            if cut is Cut.ORIGINAL and at in states.lengths:
                named.first_shard[slot[0]] = states.lengths[at][0]
    return named


def _unflattened(flat: Stored, slot: Slot, model: Model) -> dict[str, Stored]:
    whole, start, parts = flat.named(slot[0], Role.STATE), 0, {}
    for name in slot:
        stop = start + math.prod(model.shapes[name])
        parts[name] = _stored(view(narrow(whole, 0, start, stop), model.shapes[name]))
        start = stop
    return parts


def _slots(
    groups: Sequence[Mapping[str, Any]], states: _States, model: Model, given: GivenGroups | None
) -> tuple[Cut, list[list[Slot]]]:
    positions = [list(group["params"]) for group in groups]
    count, shapes = sum(map(len, positions)), model.shapes
    candidates: Mapping[Slot, Hashable] = {(name,): shape for name, shape in shapes.items()}
    cut = Cut.LIKE_PARAMETERS
    is_flat = states.lengths and all(len(states.shape(at) or ()) < 2 for at in states.values)
    if model.modules is not None and (is_flat or not states.values):
        units = units_of(shapes, model.modules)
        widths = {unit: ceil_div(sum(math.prod(shapes[name]) for name in unit), model.shards) for unit in units}
        is_even = all(len(set(lengths)) == 1 for lengths in states.lengths.values())
        if is_even and (count != len(shapes) or count == len(units)):
            cut, candidates = Cut.FLAT, {unit: (width * model.shards,) for unit, width in widths.items()}
        else:
            cut, candidates = Cut.ORIGINAL, {(name,): (math.prod(shape),) for name, shape in shapes.items()}
    elif model.modules is not None:  # With one shard, FSDP1 leaves original parameters in their shapes.
        cut = Cut.ORIGINAL
    listed: Sequence[Any] = [group.get("param_names") for group in groups]
    if cut is not Cut.FLAT and given and len(given.groups) == len(groups):
        listed = given.names(len(groups)) or listed
    if cut is not Cut.FLAT and all(listed) and [len(names or ()) for names in listed] == list(map(len, positions)):
        slots = [[Slot([name]) for name in names or ()] for names in listed]
        for at, slot in (pair for both in zip(positions, slots, strict=True) for pair in zip(*both, strict=True)):
            if slot not in candidates or states.shape(at) not in (None, candidates[slot]):
                raise UnsupportedError(f"its position {at} is said to be {slot[0]}, which the model's shapes rule out.")
        return cut, slots
    # Unless the counts agree, a position with no state could be any parameter, or one that was not saved.
    placed = [[at for at in group if count == len(candidates) or states.shape(at) is not None] for group in positions]
    try:
        indices = fit([[states.shape(at) for at in group] for group in placed], list(candidates.values()))
    except NoSingleFit as reason:
        remedy = (
            "FSDP1's flat parameters do not fit the wrapped modules that the model's files show."
            if cut is Cut.FLAT
            else 'Pass --param-groups FILE, a JSON list of its groups in order, each as {"params": ["name", ...]}.'
        )
        raise UnsupportedError(f"its states are saved by position, with no names, and {reason}.\n{remedy}") from None
    order = list(candidates)
    found = {at: order[i] for both in zip(placed, indices, strict=True) for at, i in zip(*both, strict=True)}
    if unplaced := states.values.keys() - found.keys():
        raise UnsupportedError(f"its position {min(unplaced)} has no state whose shape shows its parameter.")
    return cut, [[found.get(at, ()) for at in group] for group in positions]
