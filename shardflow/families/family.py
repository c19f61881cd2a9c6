"""A family and its namings once they are loaded, whichever kind of file they came from.

A part is one of the model's tensors, under a name that no framework uses, such as `query.3.weight`. In the templates
of parts and of stored names, `{i}` is a layer's number and `{e}` an expert's.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardflow.families.expressions import evaluate
from shardflow.families.schema import ConfigField, Requirement, Role, StepEntry

TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
VOCABULARY, TIED = "vocab_size", "tie_word_embeddings"
PLACEHOLDERS = {"layer": "{i}", "expert": "{e}"}
#: A number for `layer`, for `expert` or for both: which one is meant, or how many there are.
Indices = Mapping[str, int]


class Part(NamedTuple):
    """`shape` and `when` are formulas. The model has the part only where `when` holds, in the layers `i` for which
    `in_layer` holds.
    """

    template: str
    shape: list[str]
    when: str = "true"
    in_layer: str | None = None
    is_buffer: bool = False


class Zeros(NamedTuple):
    """A vector of `size` that a framework keeps in each layer that has the part `beside`, and the model lacks."""

    stored: list[str]
    size: str
    written: str
    beside: str
    #: Whether one tensor holds those of all layers.
    is_stacked: bool


@dataclass(frozen=True)
class Rule:
    """One stored tensor. Any of the `stored` names is read, and the first is written, with `number` for its `{n}`."""

    stored: list[str]
    parts: list[str]
    steps: list[StepEntry] = field(default_factory=list)
    when: str = "true"
    role: Role | None = None
    number: str | None = None
    #: Every rule is read. This formula says whether it is written, for the layer `i`.
    written: str = "true"

    @property
    def stacked(self) -> list[str]:
        """What each of the stored tensor's leading axes counts."""
        return [step.unstack for step in self.steps if step.unstack]

    @property
    def is_fused(self) -> bool:
        return any(step.split is not None for step in self.steps)

    @property
    def is_transposed(self) -> bool:
        return any(step.transpose for step in self.steps)

    def parts_at(self, indices: Indices, stacked: Indices) -> list[str]:
        """The parts in the tensor whose name has these `indices`. `stacked` counts the layers and experts inside it."""
        inside = every_index(self.stacked, stacked)
        return [filled(part, {**indices, **more}) for more in inside for part in self.parts]


@dataclass
class Naming:
    """How one framework stores one family."""

    framework: str
    rules: list[Rule]
    #: The names to leave out, each with the reason if it is a trained tensor.
    dropped: dict[str, str]
    #: The name of a built-in naming, such as `megatron`.
    name: str = ""
    dropped_layers: dict[str, str] = field(default_factory=dict)
    zeros: list[Zeros] = field(default_factory=list)
    order: list[str] = field(default_factory=list)
    #: Whether all of a config.json that lies beside the checkpoint describes its model.
    carries_config: bool = False
    #: Whether the layers' numbers can start anywhere, since a pipeline also counts what comes before them.
    pipeline: bool = False
    first_layer: int = 0
    tied: str | None = None
    lists_tied_head: bool = False
    #: A formula for which of a rule's stored names is written. A rule with fewer writes its last.
    spelling: str = "0"
    fields: dict[str, str] = field(default_factory=dict)
    hints: dict[str, str] = field(default_factory=dict)
    require: list[Requirement] = field(default_factory=list)
    #: Formulas for the settings of the run that loads what is written, and the models that it cannot be.
    args: dict[str, str] = field(default_factory=dict)
    require_to_write: list[Requirement] = field(default_factory=list)
    #: The run's settings that reading uses.
    settings_read: set[str] = field(default_factory=set)

    def written_name(self, stored: list[str], scope: Mapping[str, Any]) -> str:
        return stored[min(int(evaluate(self.spelling, scope) or 0), len(stored) - 1)]


@dataclass
class Family:
    parts: list[Part]
    #: The two parts that may be tied.
    embedding: str
    head: str
    #: transformers' names on the hub and in memory, and those of the frameworks that train the family.
    hub: Naming
    in_memory: Naming
    namings: list[Naming]
    config: dict[str, Any]
    fields: dict[str, ConfigField]
    optional: list[str]
    require: list[Requirement]
    #: Formulas for the sizes that the blocks use and config.json lacks.
    implied: dict[str, str] = field(default_factory=dict)
    #: The families that `--hf auto` prefers where they fit too, since they then compute the same.
    yields_to: list[str] = field(default_factory=list)
    #: Whether a stored head is kept without comparing it with the embedding that the config ties it to.
    keeps_stored_head: bool = True

    @property
    def model_type(self) -> str:
        return str(self.config["model_type"])

    @property
    def every_naming(self) -> list[Naming]:
        return [*self.namings, self.hub, self.in_memory]


def spelled_out(name: str) -> list[str]:
    """Replace `*` with `weight`, and with `bias`."""
    return [name.replace("*", kind) for kind in ("weight", "bias")] if "*" in name else [name]


def indexed_by(template: str) -> list[str]:
    return [index for index, placeholder in PLACEHOLDERS.items() if placeholder in template]


def every_index(names: Iterable[str], counts: Indices) -> Iterator[Indices]:
    """Every combination of the named indices. A count below 1 is taken as 1, so that the first is reported missing."""
    names = list(names)
    for numbers in itertools.product(*(range(max(counts[name], 1)) for name in names)):
        yield dict(zip(names, numbers, strict=True))


def filled(template: str, indices: Indices) -> str:
    for index, number in indices.items():
        template = template.replace(PLACEHOLDERS[index], str(number))
    return template
