"""Reads the optimizer of a job without ZeRO, which is saved by position, with no names."""

import itertools
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from typing import Any

from shardflow.checkpoint.experts import parse_expert
from shardflow.checkpoint.model import ParameterGroup, Role, Tensor
from shardflow.checkpoint.pieces import row_major_strides
from shardflow.checkpoint.values import Storage, View, as_view
from shardflow.errors import CheckpointError, UsageError
from shardflow.formats.deepspeed.checkpoint import DeepSpeedCheckpoint
from shardflow.formats.deepspeed.read.sampling import rounds_to
from shardflow.formats.state_dict.optimizer import BITSANDBYTES_STATE
from shardflow.formats.state_dict.param_groups import GivenGroups
from shardflow.storage.base import Store
from shardflow.text import some
from shardflow.threads import in_parallel

Shape = tuple[int, ...]

_MAX_PARTIAL_MATCHES = 20_000
_WRAPPED = ("optimizer_state_dict", "fp32_groups", "fp32_groups_flat")


class _NoNames(Exception):
    """The state cannot be matched to names without the user's help."""


def read_stage0(
    checkpoint: DeepSpeedCheckpoint,
    weights: Mapping[str, View],
    given: GivenGroups | None,
    store: Store,
    stale: Container[str],
) -> None:
    """`weights` are the module's parameters in order, and `stale` those whose masters may have other values."""
    saved = checkpoint.native.model_state.get("optimizer")
    inner = saved.get("optimizer_state_dict", saved) if isinstance(saved, dict) else None
    if not isinstance(saved, dict) or not isinstance(inner, dict) or not {"state", "param_groups"} <= inner.keys():
        checkpoint.optimizer_problem = f"{checkpoint.url} holds no optimizer state in a form that shardflow knows."
        return
    has_masters = "fp32_groups" in saved or "fp32_groups_flat" in saved
    groups = inner["param_groups"]
    states = [[_unnested(inner["state"].get(index, {})) for index in group["params"]] for group in groups]
    names = given.names(len(groups)) if given else None
    if names and (unknown := [name for group in names for name in group if name not in weights]):
        raise UsageError(f"--param-groups names {some(unknown)}, but the checkpoint has no such parameter.")
    try:
        if "fp32_groups_flat" in saved:
            flats = [_view(flat) for flat in saved["fp32_groups_flat"]]
            names = names or _names_by_storage(weights, flats)
            masters, states = _cut_flat_groups(names, weights, flats, states)
        else:
            masters = [[_view(master) for master in group] for group in saved.get("fp32_groups", ())]
            shapes = [[master.shape for master in group] for group in masters]
            patterns = shapes if has_masters else [list(map(_shape_of_state, group)) for group in states]
            names = names or _match_groups(weights, patterns, groups)
            _check_shapes(names, weights, patterns)
        by_name = dict(zip(itertools.chain(*names), itertools.chain(*masters), strict=has_masters))
        _check_values(checkpoint, {n: view for n, view in by_name.items() if n not in stale}, weights, store)
    except _NoNames as reason:
        problem = (
            f"{checkpoint.url} was saved without ZeRO, so its optimizer state has no names, and {reason}.\n"
            f"Pass --param-groups FILE, a JSON list of the {len(groups)} groups in the optimizer's order, "
            'each as {"params": ["name", ...]}.'
        )
        checkpoint.optimizer_problem = problem
        if has_masters:
            checkpoint.masters_problem = f"{problem} Or export the 16-bit weights with --working-weights."
        return

    checkpoint.native.optimizer_state = {
        key: value for key, value in saved.items() if saved is not inner and key not in _WRAPPED
    }
    for group, members in zip(groups, names, strict=True):
        checkpoint.groups.append(ParameterGroup(members, {k: v for k, v in group.items() if k != "params"}))
    for name in itertools.chain(*names):
        master = by_name.get(name, weights[name])
        checkpoint.add(Tensor(name, Role.MASTER, master.dtype, master.shape, master.pieces))
    for name, state in zip(itertools.chain(*names), itertools.chain(*states), strict=True):
        _add_state(checkpoint, name, weights[name].shape, state)


def _unnested(state: dict[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = state.get(BITSANDBYTES_STATE, {})
    return {key: value for key, value in state.items() if key != BITSANDBYTES_STATE} | nested


def _view(value: Any) -> View:
    view = as_view(value)
    if view is None:
        raise CheckpointError("The optimizer's master weights are not dense tensors, which is not supported.")
    return view


def _add_state(checkpoint: DeepSpeedCheckpoint, name: str, shape: Shape, state: Mapping[str, Any]) -> None:
    scalars = checkpoint.scalars[name] = {}
    for key, value in state.items():
        view = value if isinstance(value, View) else as_view(value)
        if view and view.shape == shape and key != "step":
            checkpoint.add(Tensor(name, Role.STATE, view.dtype, shape, view.pieces, str(key)))
        elif (view is None and not isinstance(value, dict | list)) or (view and view.numel == 1):
            scalars[key] = value
        else:
            checkpoint.optimizer_problem = (
                f"{checkpoint.url}: the optimizer's {key} for {name} has neither its parameter's shape nor a "
                "single value, which is not supported. The weights alone can be exported."
            )


def _shape_of_state(state: Mapping[str, Any]) -> Shape | None:
    """None, which matches any shape, for a parameter that has no state."""
    shapes = {view.shape for key, value in state.items() if key != "step" and (view := as_view(value))}
    return shapes.pop() if len(shapes) == 1 else None


def _match_groups(
    weights: Mapping[str, View], patterns: Sequence[Sequence[Shape | None]], groups: Sequence[Mapping[str, Any]]
) -> list[list[str]]:
    """Where the job set experts apart, they fit only its groups of experts. An extra axis marks both."""
    marks = [(-1,) if group.get("moe") else () for group in groups]
    shapes = {name: view.shape + (max(marks) if parse_expert(name) else ()) for name, view in weights.items()}
    marked = [[None if one is None else one + mark for one in row] for row, mark in zip(patterns, marks, strict=True)]
    return match_by_order(shapes, marked)


def match_by_order(weights: Mapping[str, Shape], patterns: Sequence[Sequence[Shape | None]]) -> list[list[str]]:
    """The one way to find each group's shapes among the weights, in order. Weights may be frozen and in none."""
    # For each count of parameters taken per group: how many ways lead there, and the last one's choices.
    matches: dict[tuple[int, ...], tuple[int, Any]] = {(0,) * len(patterns): (1, None)}
    spare = len(weights) - sum(map(len, patterns))
    for seen, (name, shape) in enumerate(weights.items()):
        following: dict[tuple[int, ...], tuple[int, Any]] = {}
        for taken, (ways, choices) in matches.items():
            steps = [(taken, choices)] if seen - sum(taken) < spare else []
            for group, (count, pattern) in enumerate(zip(taken, patterns, strict=True)):
                if count < len(pattern) and pattern[count] in (None, shape):
                    steps.append(((*taken[:group], count + 1, *taken[group + 1 :]), (choices, group, name)))
            for key, chosen in steps:
                following[key] = min(ways + following.get(key, (0,))[0], 2), chosen
        matches = following
        if len(matches) > _MAX_PARTIAL_MATCHES:
            raise _NoNames("its shapes fit the parameters in too many ways to try")
    ways, choices = matches.get(tuple(map(len, patterns)), (0, None))
    if ways != 1:
        raise _NoNames(f"its shapes fit the parameters in {'more than one' if ways else 'no'} way")
    names: list[list[str]] = [[] for _ in patterns]
    while choices:
        choices, group, name = choices
        names[group].append(name)
    return [group[::-1] for group in names]


def _check_shapes(
    names: list[list[str]], weights: Mapping[str, View], patterns: Sequence[Sequence[Shape | None]]
) -> None:
    for index, (group, pattern) in enumerate(zip(names, patterns, strict=True)):
        if len(group) != len(pattern):
            raise UsageError(
                f"--param-groups names {len(group)} parameters for group {index}, which has {len(pattern)}."
            )
        for name, shape in zip(group, pattern, strict=True):
            if shape is not None and shape != weights[name].shape:
                raise UsageError(
                    f"--param-groups puts {name}, of shape {list(weights[name].shape)}, "
                    f"where group {index} has one of shape {list(shape)}."
                )


def _names_by_storage(weights: Mapping[str, View], flats: list[View]) -> list[list[str]]:
    """The fused wrapper makes a group's weights views of one storage, which gives their order."""
    by_storage: dict[Storage, list[str]] = defaultdict(list)
    for name in sorted(weights, key=lambda name: weights[name].offset):
        by_storage[weights[name].storage].append(name)
    names = []
    for flat in flats:
        fitting = [group for group in by_storage.values() if sum(weights[n].numel for n in group) == flat.numel]
        if len(fitting) != 1:
            raise _NoNames(f"{len(fitting)} sets of parameters fit its group of {flat.numel:,} elements")
        names.append(fitting[0])
    return names


def _cut_flat_groups(
    names: list[list[str]], weights: Mapping[str, View], flats: list[View], states: list[list[dict[str, Any]]]
) -> tuple[list[list[View]], list[list[dict[str, Any]]]]:
    def cut(value: Any, flat: View, start: int, shape: Shape) -> Any:
        view = value if isinstance(value, View) else as_view(value)
        if view is None or view.shape != flat.shape:
            return value
        return View(view.storage, view.dtype, view.offset + start, shape, row_major_strides(shape))

    masters, cut_states = [], []
    for index, (group, flat, (state,)) in enumerate(zip(names, flats, states, strict=True)):
        *starts, total = itertools.accumulate((weights[name].numel for name in group), initial=0)
        if total != flat.numel:
            raise UsageError(f"--param-groups names {total:,} elements for group {index}, which has {flat.numel:,}.")
        places = [(start, weights[name].shape) for start, name in zip(starts, group, strict=True)]
        masters.append([cut(flat, flat, *place) for place in places])
        cut_states.append([{key: cut(value, flat, *place) for key, value in state.items()} for place in places])
    return masters, cut_states


def _check_values(
    checkpoint: DeepSpeedCheckpoint, masters: Mapping[str, View], weights: Mapping[str, View], store: Store
) -> None:
    """A group need not follow the model's order, and the values show that."""

    def agrees(name: str) -> bool:
        master, weight = (Tensor(name, Role.MASTER, v.dtype, v.shape, v.pieces) for v in (masters[name], weights[name]))
        return rounds_to(master, weight, checkpoint.sources, store)

    if wrong := [name for name, found in zip(masters, in_parallel(agrees, masters), strict=True) if not found]:
        raise _NoNames(f"the masters in the places of {some(wrong, 3)} hold other values than those weights")
