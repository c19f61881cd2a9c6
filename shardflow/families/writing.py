"""Gives a model the names and tensor layouts of a naming, by running the naming's steps backwards."""

import dataclasses
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from shardflow.checkpoint import model as tensors
from shardflow.checkpoint.model import Checkpoint, Tensor
from shardflow.checkpoint.pieces import Computed
from shardflow.errors import CheckpointError, UsageError
from shardflow.families.config import check_requirements
from shardflow.families.expressions import Settings, evaluate, evaluate_size
from shardflow.families.family import TIED, Naming, filled, indexed_by
from shardflow.families.matching import folded
from shardflow.families.model import Model, Sizes, stored_tensors
from shardflow.families.reading import model_parts
from shardflow.families.schema import Role
from shardflow.transforms.arrangement import Arrangement, origins
from shardflow.transforms.renaming import renamed
from shardflow.transforms.steps import Pad

_MASTER, _BUFFER = tensors.Role.MASTER, tensors.Role.BUFFER


def framework_args(model: Model, naming: Naming, target: Mapping[str, Any], warnings: list[str]) -> dict[str, Any]:
    """Work out the settings of the run that loads the model. `target` has the user's options, such as `tp`."""
    args: dict[str, Any] = {}
    for name, formula in naming.args.items():
        if (value := evaluate(formula, _scope(model, args, target))) is not None:
            args[name] = value
    heading = f"{model.checkpoint.url} cannot be written for {naming.framework}:"
    check_requirements(naming.require_to_write, _scope(model, args, target), heading, warnings)
    return args


def _scope(model: Model, args: Mapping[str, Any], target: Mapping[str, Any]) -> dict[str, Any]:
    config = {"config": Settings(model.config), "config_json": json.dumps(model.config)}
    return {**model.sizes.scope, **config, "args": Settings(args), "target": Settings(target)}


def write_model(
    model: Model, naming: Naming, args: Mapping[str, Any], target: Mapping[str, Any] | None = None
) -> Checkpoint:
    """Return the model and its optimizer as the framework stores them. `args` are the loading run's settings."""
    sizes = dataclasses.replace(model.sizes, scope=_scope(model, args, target or {}))
    weights = _targets(naming, "weights", sizes)
    states = _targets(naming, "optimizer", sizes) if any(rule.role for rule in naming.rules) else weights
    aliases = {}
    if model.config[TIED] and naming.lists_tied_head:
        written = dataclasses.replace(model, sizes=sizes)
        aliases[stored_name(written, naming, model.family.head)] = stored_name(written, naming, model.family.embedding)

    weight_origins = origins(model.weights, weights)
    follows = states is weights and model.states is model.weights
    state_origins = weight_origins if follows else origins(model.states, _trained(model, states))
    result = renamed(model.checkpoint, weight_origins, aliases, state_origins)
    result.unpadded_rows |= {name: one.step.rows for name, one in weights.items() if isinstance(one.step, Pad)}
    if (
        model.states is not model.weights
    ):  # A reader cannot tell that a weight is trained if its moments have another name.
        trained = {part for _, arrangement in model.states for part in arrangement.parts()}
        _give_role(result, {name for name, one in weights.items() if trained.issuperset(one.parts())}, _MASTER)
    _give_role(result, _buffers(model, naming, sizes), _BUFFER)
    for tensor in _zeros(naming, sizes):
        result.add(tensor)
    return result


def in_model_order(checkpoint: Checkpoint, naming: Naming) -> None:
    """List the state dict and each group's parameters as the model does, since some optimizers load by position."""
    places = {template: index for index, template in enumerate(naming.order)}
    layers = min(index for template, index in places.items() if indexed_by(template))

    def place(name: str) -> tuple[int, int, int]:
        if number := re.search(r"(?<=\.)\d+(?=\.)", name):
            return layers, int(number[0]), places[f"{name[: number.start()]}{{i}}{name[number.end() :]}"]
        return places[name], 0, 0

    entries = checkpoint.entries()
    checkpoint.module = {name: entries[name] for name in sorted(entries, key=place)}
    if not checkpoint.order_given:
        for group in checkpoint.groups:
            group.names.sort(key=place)
    checkpoint.has_order = True


def _buffers(model: Model, naming: Naming, sizes: Sizes) -> set[str]:
    """The names under which the model's buffers are written."""
    family = dataclasses.replace(model.family, parts=[part for part in model.family.parts if part.is_buffer])
    parts = model_parts(family, sizes.counts, sizes.scope, tied=False)
    templates = {part.template for part in family.parts}
    rules = [rule for rule in naming.rules if templates.intersection(rule.parts)]
    stored = stored_tensors(dataclasses.replace(naming, rules=rules), "weights", sizes.counts, sizes.scope)
    return {tensor.name for tensor in stored if parts.keys() >= set(tensor.parts)}


def _give_role(checkpoint: Checkpoint, names: set[str], role: tensors.Role) -> None:
    """A name that has a master keeps its roles."""
    names = {name for name in names if not checkpoint.find(_MASTER, name)}
    if names:
        listed, checkpoint.tensors = checkpoint.tensors.values(), {}
        for tensor in listed:
            checkpoint.add(replace(tensor, role=role) if tensor.name in names and not tensor.state else tensor)


def _zeros(naming: Naming, sizes: Sizes) -> Iterator[Tensor]:
    """The buffers that the framework's loader asks for, and that change nothing while they are zeros."""
    for entry in naming.zeros:
        layers = [i for i in range(sizes.counts["layer"]) if filled(entry.beside, {"layer": i}) in sizes.shapes]
        for i in layers[:1] if entry.is_stacked else layers:
            if evaluate(entry.written, {**sizes.scope, "i": i}):
                shape = (len(layers),) * entry.is_stacked + (evaluate_size(entry.size, sizes.scope),)
                name = filled(naming.written_name(entry.stored, sizes.scope), {"layer": i + naming.first_layer})
                yield Tensor(name, _BUFFER, "float32", shape, Computed())


def stored_name(model: Model, naming: Naming, part: str) -> str:
    holders = dataclasses.replace(naming, rules=[rule for rule in naming.rules if part in rule.parts])
    stored = stored_tensors(holders, "weights", model.sizes.counts, model.sizes.scope)
    if name := next((tensor.name for tensor in stored if part in tensor.parts), None):
        return name
    raise CheckpointError(f"{naming.framework} has no place for {part}.")


def _targets(naming: Naming, role: Role, sizes: Sizes) -> dict[str, Arrangement]:
    """The tensors to write. Each part goes into the first one that can hold it."""
    targets = {}
    unplaced = set(sizes.shapes)
    for tensor in stored_tensors(naming, role, sizes.counts, sizes.scope):
        if not unplaced.issuperset(tensor.parts):
            continue
        unplaced.difference_update(tensor.parts)
        if tensor.name in targets:
            raise UsageError(f"Two rules of {naming.framework}'s naming both write {tensor.name}. Rename one of them.")
        targets[tensor.name] = sizes.arrange(tensor.rule, tensor.indices)
        if problem := targets[tensor.name].problem():
            raise CheckpointError(f"The model does not fit {naming.framework}'s layout: {tensor.name} {problem}.")
    if unplaced:
        raise CheckpointError(f"{naming.framework} has no place for {folded(unplaced)}.")
    return targets


def _trained(model: Model, targets: Mapping[str, Arrangement]) -> dict[str, Arrangement]:
    """Those of the targets whose parts the optimizer has."""
    held = {part for _, arrangement in model.states for part in arrangement.parts()}
    trained = {name: target for name, target in targets.items() if held.intersection(target.parts())}
    if mixed := [name for name, target in trained.items() if not held.issuperset(target.parts())]:
        raise CheckpointError(f"{folded(mixed)} cannot be written, since only some of the parts have optimizer state.")
    return trained
