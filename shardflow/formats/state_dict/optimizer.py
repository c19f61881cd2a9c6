"""Reads an optimizer's state dict: by name as `get_state_dict` gives it, flattened, or by position."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from shardflow.checkpoint.model import Checkpoint, ParameterGroup, Role, Tensor
from shardflow.checkpoint.values import same
from shardflow.containers.stored import Stored
from shardflow.errors import UsageError
from shardflow.formats.state_dict.fused import shape_of
from shardflow.formats.state_dict.param_groups import GivenGroups
from shardflow.text import some

Settings = dict[str, Any]
#: bitsandbytes nests a parameter's moments under this key. It loads them with or without it.
BITSANDBYTES_STATE = "__bnb_optimizer_quant_state__"


class _Unreadable(Exception):
    """Why the optimizer cannot be used. The weights still can."""


def read_optimizer(
    checkpoint: Checkpoint, saved: Mapping[str, Any], given: GivenGroups | None, with_fused: bool = True
) -> bool:
    """Add an optimizer to the checkpoint, and return whether it could be read. `saved` has its dotted keys."""
    try:
        groups, names = _groups(checkpoint, saved, given)
        if not with_fused and not checkpoint.module.keys() >= set(names.values()):
            raise _Unreadable("it holds the query, key and value as one parameter. An export needs --with-optimizer.")
        states, scalars = _states(checkpoint, saved, names)
    except _Unreadable as reason:
        checkpoint.optimizer_problem = f"The optimizer in {checkpoint.url} cannot be read: {reason}"
        return False
    checkpoint.groups, checkpoint.scalars = groups, scalars
    for tensor in states:
        checkpoint.add(tensor)
    return True


def _groups(
    checkpoint: Checkpoint, saved: Mapping[str, Any], given: GivenGroups | None
) -> tuple[list[ParameterGroup], dict[str, str]]:
    """The groups, and each parameter's name by the key that its state has."""
    by_owner: dict[str, Settings] = {}
    for key, value in saved.items():
        if key.startswith("param_groups."):
            owner, _, setting = key.removeprefix("param_groups.").rpartition(".")
            by_owner.setdefault(owner, {})[setting] = _inert(value, key)
    if not by_owner:
        raise _Unreadable("it has no param_groups, so it is not laid out as torch's optimizers are.")
    if by_owner.keys() == set(map(str, range(len(by_owner)))) and all("params" in g for g in by_owner.values()):
        listed = [by_owner[str(index)] for index in range(len(by_owner))]
    else:
        listed = _regroup(by_owner)
        checkpoint.has_order = False
    keys = [settings.pop("params") for settings in listed]
    if not all(isinstance(group, list | tuple) and all(type(key) in (str, int) for key in group) for group in keys):
        raise _Unreadable("a group's params is not a list of names or numbers.")
    names = keys
    if any(type(key) is int for group in keys for key in group):
        names = _names_of_positions(keys, [settings.pop("param_names", None) for settings in listed], given)
    everyone = [name for group in names for name in group]
    if unknown := [name for name in everyone if shape_of(name, checkpoint.module) is None]:
        raise _Unreadable(
            f"it names parameters that the model lacks: {some(unknown, 3)}. "
            "If the model is under another key, name that with --source-model-prefix."
        )
    if repeated := [name for name, count in Counter(everyone).items() if count > 1]:
        raise _Unreadable(f"it lists {some(repeated, 3)} more than once.")
    groups = [ParameterGroup(list(group), settings) for group, settings in zip(names, listed, strict=True)]
    return groups, dict(zip((str(key) for group in keys for key in group), everyone, strict=True))


def _regroup(by_name: Mapping[str, Settings]) -> list[Settings]:
    """Rebuild the groups from `flatten_optimizer_state_dict`, which repeats a group's settings for each parameter."""
    groups: list[tuple[Settings, list[str]]] = []
    for name, saved in by_name.items():
        settings = dict(sorted(saved.items()))
        members = next((names for known, names in groups if same(known, settings)), None)
        if members is None:
            groups.append((settings, [name]))
        else:
            members.append(name)
    return [settings | {"params": names} for settings, names in groups]


def _names_of_positions(positions: list[Any], recorded: list[Any], given: GivenGroups | None) -> list[Any]:
    names = (given.names(len(positions)) if given else None) or recorded
    if not all(isinstance(group, list) and all(isinstance(name, str) for name in group) for group in names):
        raise _Unreadable(
            f"its state is saved by position, with no names.\nPass --param-groups FILE, a JSON list of its "
            f'{len(positions)} groups in order, each as {{"params": ["name", ...]}}.'
        )
    for index, (group, wanted) in enumerate(zip(names, positions, strict=True)):
        if len(group) != len(wanted):
            found = f"{len(group)} parameters for group {index}, which has {len(wanted)}."
            raise _Unreadable(f"it names {found}") if names is recorded else UsageError(f"--param-groups names {found}")
    return names


def _states(
    checkpoint: Checkpoint, saved: Mapping[str, Any], names: Mapping[str, str]
) -> tuple[list[Tensor], dict[str, Settings]]:
    states = []
    scalars: dict[str, Settings] = {name: {} for name in names.values()}
    for key, value in saved.items():
        if key.startswith("param_groups."):
            continue
        owner, _, state = key.removeprefix("state.").replace(f".{BITSANDBYTES_STATE}.", ".").rpartition(".")
        if not key.startswith("state.") or owner not in names:
            raise _Unreadable(f"{key} is not the state of one of its parameters. The weights alone can be exported.")
        name = names[owner]
        if isinstance(value, Stored) and value.shape == shape_of(name, checkpoint.module) and state != "step":
            states.append(value.named(name, Role.STATE, state))
        else:
            scalars[name][state] = _inert(value, f"the {state} of {name}")
    return states, scalars


def _inert(value: Any, what: str) -> Any:
    if not isinstance(value, Stored):
        return value
    if value.record is None or any(size != 1 for size in value.shape):
        raise _Unreadable(
            f"{what} has shape {list(value.shape)}, which is neither its parameter's nor a single value "
            "(8-bit and factored optimizers keep such state). The weights alone can be exported."
        )
    return value.record
