"""Finds which naming a checkpoint has, and which of its tensors holds each of a family's parts."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardflow.checkpoint.model import Tensor
from shardflow.families.expressions import evaluate
from shardflow.families.family import PLACEHOLDERS, Indices, Naming, Rule
from shardflow.families.schema import Role
from shardflow.families.signs import unwrapped
from shardflow.text import natural_key, some

_EXTRA_STATE = re.compile(r".*\._extra_state")


class Hit(NamedTuple):
    """A name of the checkpoint that a rule matches, with the layer and expert that the name gives."""

    name: str
    tensor: Tensor
    rule: Rule
    indices: Indices

    @property
    def stacked(self) -> Indices:
        """How many layers and experts the tensor's leading axes hold."""
        return dict.fromkeys(self.rule.stacked, 1) | dict(zip(self.rule.stacked, self.tensor.shape, strict=False))


@dataclass
class Match:
    naming: Naming
    #: The number that the first layer has in the checkpoint's names.
    first_layer: int
    counts: dict[str, int] = field(default_factory=lambda: dict.fromkeys(PLACEHOLDERS, 0))
    #: By part.
    hits: dict[str, Hit] = field(default_factory=dict)
    #: The names to leave out, each with the naming's reason, and those that must be zeros to be left out.
    dropped: dict[str, str] = field(default_factory=dict)
    zeros: list[str] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)
    #: Two names with different data, and the part that both would be.
    clashes: list[tuple[str, str, str]] = field(default_factory=list)


def match_names(
    naming: Naming, tensors: Mapping[str, Tensor], role: Role, scope: Mapping[str, Any], first_layer: int | None = None
) -> Match:
    """Give each name the first rule that fits it. A tied tensor is in `tensors` under each of its names."""
    rules = [rule for rule in naming.rules if rule.role in (None, role) and evaluate(rule.when, scope)]
    patterns = [(_pattern(name), rule) for rule in rules for name in rule.stored]
    droppable = {_pattern(name): reason for name, reason in naming.dropped.items()} | {_EXTRA_STATE: ""}
    extra_layers = _dropped_layers(naming, tensors)
    only_zeros = [_pattern(name) for entry in naming.zeros for name in entry.stored]
    found: dict[str, Hit] = {}
    dropped, zeros, unknown = {}, [], []
    for name, tensor in tensors.items():
        bare = unwrapped(name)
        hits = (
            Hit(name, tensor, rule, {index: int(number) for index, number in numbers.groupdict().items()})
            for pattern, rule in patterns
            if (numbers := pattern.fullmatch(bare))
        )
        if layer := next(filter(bare.startswith, extra_layers), None):
            dropped[name] = extra_layers[layer]
        elif hit := next(hits, None):
            found[name] = hit
        elif pattern := next((pattern for pattern in droppable if pattern.fullmatch(bare)), None):
            dropped[name] = droppable[pattern]
        elif any(pattern.fullmatch(bare) for pattern in only_zeros):
            zeros.append(name)
        elif tensor.name not in found:  # A second name adds nothing to a tensor that has its place.
            unknown.append(name)

    if first_layer is None:
        layers = (hit.indices["layer"] for hit in found.values() if "layer" in hit.indices)
        first_layer = min(layers, default=0) if naming.pipeline else naming.first_layer
    match = Match(naming, first_layer, dropped=dropped, zeros=zeros, unknown=unknown)
    for hit in found.values():
        indices = {index: number - first_layer * (index == "layer") for index, number in hit.indices.items()}
        _add(match, hit._replace(indices=indices))
    return match


def _dropped_layers(naming: Naming, names: Iterable[str]) -> dict[str, str]:
    """The prefixes of the layers that are left out whole, each with the reason."""
    prefixes = {}
    for mark, reason in naming.dropped_layers.items():
        for found in filter(None, map(_pattern(mark).fullmatch, map(unwrapped, names))):
            prefixes[found.string[: found.end("layer") + 1]] = reason
    return prefixes


def _pattern(name: str) -> re.Pattern[str]:
    pattern = re.escape(name).replace(r"\{n\}", r"\d+").replace(r"\{any\}", ".+")
    for index, placeholder in PLACEHOLDERS.items():
        pattern = pattern.replace(re.escape(placeholder), rf"(?P<{index}>\d+)", 1)
    return re.compile(pattern)


def _add(match: Match, hit: Hit) -> None:
    for index, count in ({index: number + 1 for index, number in hit.indices.items()} | dict(hit.stacked)).items():
        match.counts[index] = max(match.counts[index], count)
    for part in hit.rule.parts_at(hit.indices, hit.stacked):
        rival = match.hits.setdefault(part, hit)
        if rival.tensor.name != hit.tensor.name:
            match.clashes.append((rival.name, hit.name, part))


def folded(names: Iterable[str]) -> str:
    """All the names, with those that differ only in their first number as one: `layers.{0..31}.mlp`."""
    by_form: dict[tuple[str, str], list[int]] = {}
    for name in sorted(names, key=natural_key):
        hit = re.search(r"(?<![^.])\d+(?=\.)", name)
        numbers = by_form.setdefault((name[: hit.start()], name[hit.end() :]) if hit else (name, ""), [])
        numbers += [int(hit[0])] if hit else []

    def fold(numbers: list[int]) -> str:
        if len(numbers) > 2 and numbers[-1] - numbers[0] == len(numbers) - 1:
            return f"{{{numbers[0]}..{numbers[-1]}}}"
        return ",".join(map(str, numbers)).join("{}" if len(numbers) > 1 else ("", ""))

    return some((before + fold(numbers) + after for (before, after), numbers in by_form.items()), 40)
