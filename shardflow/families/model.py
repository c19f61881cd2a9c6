"""A checkpoint that is understood as a model of a family, and the rules of a naming worked out for its sizes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardflow.checkpoint.model import Checkpoint
from shardflow.checkpoint.tiling import Shape
from shardflow.errors import UsageError
from shardflow.families.expressions import evaluate, evaluate_size
from shardflow.families.family import Family, Indices, Naming, Rule, every_index, filled, indexed_by
from shardflow.families.schema import Role, StepEntry
from shardflow.transforms.arrangement import Arrangement
from shardflow.transforms.steps import Pad, Split, Transpose, UnpairRotary, Unstack


@dataclass(frozen=True)
class Sizes:
    """Each part's shape, the numbers of layers and experts, and the variables that formulas see."""

    shapes: Mapping[str, Shape]
    counts: Indices
    scope: Mapping[str, Any]
    #: The steps' formulas that are worked out so far, since each expert asks for the same.
    _known: dict[str, int] = field(default_factory=dict, init=False)

    def _size(self, formula: str) -> int:
        if formula not in self._known:
            self._known[formula] = evaluate_size(formula, self.scope)
        return self._known[formula]

    def arrange(self, rule: Rule, indices: Indices, found: Shape | None = None) -> Arrangement:
        """How one stored tensor holds its parts. When reading, `found` is its shape, which shows any padding."""
        return self._arrange(rule.steps, rule.parts, indices, found)

    def _arrange(
        self, steps: Sequence[StepEntry], parts: Sequence[str], indices: Indices, found: Shape | None
    ) -> Arrangement:
        if not steps:
            name = filled(parts[0], indices)
            return Arrangement(self.shapes[name], name)
        step, rest = steps[0], steps[1:]
        if step.unstack:
            each = ({**indices, **more} for more in every_index([step.unstack], self.counts))
            return Arrangement.of(Unstack(), [self._arrange(rest, parts, one, found) for one in each])
        if step.split is not None:
            inner = [self._arrange(rest, [part], indices, found) for part in parts]
            if any(step.split >= len(one.shape) for one in inner):
                raise UsageError(f"--hf: {', '.join(parts)} cannot be split on axis {step.split}.")
            lengths = tuple(one.shape[step.split] for one in inner)
            return Arrangement.of(Split(step.split, lengths, self._size(step.groups)), inner)
        only = self._arrange(rest, parts, indices, found)
        if step.transpose:
            return Arrangement.of(Transpose(), [only])
        if step.pad:
            return self._padded(only, step.pad, found)
        if step.unpair_rotary and (not step.only or parts[0] in step.only):
            return Arrangement.of(UnpairRotary(self._size(step.unpair_rotary)), [only])
        return only

    def _padded(self, real: Arrangement, formula: str, found: Shape | None) -> Arrangement:
        rows = real.shape[0]
        if found is None:
            padded = self._size(formula)
            return real if padded == rows else Arrangement.of(Pad(rows, padded), [real])
        fits = found[1:] == real.shape[1:] and found >= real.shape
        return Arrangement.of(Pad(rows, found[0] if fits else rows), [real])


@dataclass
class Model:
    checkpoint: Checkpoint
    family: Family
    #: The naming that the checkpoint has.
    naming: Naming
    #: What config.json is to hold, but for the type of the weights.
    config: dict[str, Any]
    sizes: Sizes
    #: The checkpoint's names for its weights and for their optimizer states, each with the parts that it holds.
    weights: list[tuple[str, Arrangement]]
    states: list[tuple[str, Arrangement]]
    #: The checkpoint's names that are no part of the model, each with the reason.
    dropped: dict[str, str]
    #: Those of them that hold trained values, which nothing else in the model has.
    lost: dict[str, str]


class StoredTensor(NamedTuple):
    name: str
    rule: Rule
    indices: Indices
    parts: list[str]


def stored_tensors(naming: Naming, role: Role, counts: Indices, scope: Mapping[str, Any]) -> Iterator[StoredTensor]:
    """Every tensor that the naming could write, rule by rule. Several may hold the same part."""
    for rule in naming.rules:
        if rule.role in (None, role) and evaluate(rule.when, scope):
            template = naming.written_name(rule.stored, scope)
            if rule.number:
                template = template.replace("{n}", str(evaluate_size(rule.number, scope, least=0)))
            layers = range(max(counts["layer"], 1))
            written = [rule.written == "true" or evaluate(rule.written, {**scope, "i": i}) for i in layers]
            for indices in every_index(indexed_by(template), counts):
                if not written[indices.get("layer", 0)]:
                    continue
                numbers = {index: number + naming.first_layer * (index == "layer") for index, number in indices.items()}
                yield StoredTensor(filled(template, numbers), rule, indices, rule.parts_at(indices, counts))
