"""A checkpoint under other names, with the optimizer's state, groups and ties following their parameters."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from shardflow.checkpoint.model import Checkpoint, ParameterGroup, Role, Tensor
from shardflow.checkpoint.tiling import narrow
from shardflow.checkpoint.values import same
from shardflow.errors import CheckpointError


class Origin(NamedTuple):
    """The stored names that a tensor comes from, and how to build it from their tensors, unless it is one of them."""

    names: tuple[str, ...]
    build: Callable[[Mapping[str, Tensor]], Tensor] | None = None


def renamed(
    source: Checkpoint,
    origins: Mapping[str, Origin],
    aliases: Mapping[str, str],
    state_origins: Mapping[str, Origin] | None = None,
) -> Checkpoint:
    """Return only the tensors in `origins`, under its keys. `aliases` is in the new names.

    The optimizer's states, groups and scalars follow `state_origins`, which by default are the same.
    """
    state_origins = origins if state_origins is None else state_origins
    _refuse_unlike(source, origins, state_origins)
    weights, states = _new_names(origins), _new_names(state_origins)

    def follow(names: list[str]) -> list[str]:
        return [new for name in names for new in states.get(name, ())]

    result = Checkpoint(
        format=source.format,
        url=source.url,
        tag=source.tag,
        topology=source.topology,
        sources=source.sources,
        native=None,
        side_files=source.side_files,
        pickle_protocol=source.pickle_protocol,
        warnings=source.warnings,
        account=source.account.renamed({new: old.names for new, old in (*state_origins.items(), *origins.items())}),
        aliases=dict(aliases),
        differing=[new for name in source.differing for new in weights.get(name, ())],
        architecture=source.architecture,
        groups=[ParameterGroup(follow(group.names), group.settings) for group in source.groups],
        has_order=source.has_order,
        scalars={new: state for name, state in source.scalars.items() for new in follow([name])},
        training=source.training,
        masters_problem=source.masters_problem,
        optimizer_problem=source.optimizer_problem,
        settings_problem=source.settings_problem,
    )
    for tensor in source.tensors.values():
        new_names, chosen = (states, state_origins) if tensor.role is Role.STATE else (weights, origins)
        for name in new_names.get(tensor.name, ()):
            names, build = chosen[name]
            inputs = {old: source.tensors[tensor.role, old, tensor.state] for old in names}
            result.add(replace(build(inputs) if build else tensor, name=name))
            if build is None and tensor.name in source.unpadded_rows:
                result.unpadded_rows[name] = source.unpadded_rows[tensor.name]
    return result


def _new_names(origins: Mapping[str, Origin]) -> dict[str, list[str]]:
    """The new names that take each stored name's place. A joined tensor takes that of its first input."""
    new_names: dict[str, list[str]] = {}
    for name, origin in origins.items():
        new_names.setdefault(origin.names[0], []).append(name)
    return new_names


def _refuse_unlike(source: Checkpoint, origins: Mapping[str, Origin], state_origins: Mapping[str, Origin]) -> None:
    """Refuse to join parameters that are trained differently, since one tensor cannot keep both ways."""
    if all(len(origin.names) == 1 for origin in (*origins.values(), *state_origins.values())):
        return
    roles: dict[str, set[str]] = {}
    states: dict[str, set[str]] = {}
    for tensor in source.tensors.values():
        (states if tensor.role is Role.STATE else roles).setdefault(tensor.name, set()).add(tensor.kind)
    groups = {name: index for index, group in enumerate(source.groups) for name in group.names}
    checks: list[tuple[Mapping[str, Origin], Mapping[str, object], str]] = [
        (origins, roles, "are not both trained, or not both frozen"),
        (state_origins, states, "have different optimizer states"),
        (state_origins, groups, "are in different parameter groups"),
        (state_origins, source.scalars, "have different step counts or other scalar states"),
    ]
    for chosen, facts, difference in checks:
        for name, ((first, *others), _) in chosen.items():
            if other := next((other for other in others if not same(facts.get(other), facts.get(first))), None):
                raise CheckpointError(f"{first} and {other} cannot be joined into {name}: they {difference}.")


def without_padding(source: Checkpoint) -> Checkpoint:
    def origin(name: str) -> Origin:
        rows = source.unpadded_rows.get(name)
        return Origin((name,), None if rows is None else lambda tensors: narrow(tensors[name], 0, 0, rows))

    origins = {name: origin(name) for name in source.state_dict()}
    trained = {name: origin(name) for group in source.groups for name in group.names}
    return renamed(source, origins, source.aliases, origins | trained)


def unpadded(source: Checkpoint, tensor: Tensor) -> Tensor:
    """Return one of the source's tensors without its vocabulary padding."""
    rows = source.unpadded_rows.get(tensor.name)
    return tensor if rows is None else narrow(tensor, 0, 0, rows)
