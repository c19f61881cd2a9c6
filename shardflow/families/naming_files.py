"""Checks a naming file against one family, and takes from it the rules for that family's blocks."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from shardflow.families.expressions import settings_in, unknown_variable
from shardflow.families.family import PLACEHOLDERS, Naming, Rule, Zeros, indexed_by, spelled_out
from shardflow.families.presets import apply_extends
from shardflow.families.schema import (
    BlockEntry,
    Blocks,
    ConfigField,
    FamilyEntry,
    NamingFile,
    PartEntry,
    RuleEntry,
    RunSettings,
    StackedEntry,
    StepEntry,
)
from shardflow.settings.errors import nearest
from shardflow.settings.files import Document
from shardflow.settings.yaml_values import KeyPath

_NUMBERS = {"model": "", "layer": ".{i}", "expert": ".{i}.{e}"}
#: What formulas that are used only for writing can use too.
_WRITING = ("config", "config_json", "target", "i")
_Problems = Iterator[tuple[KeyPath, str]]


class Terms(NamedTuple):
    """The names that a naming may use for one family."""

    family: str
    blocks: Blocks
    fields: Mapping[str, ConfigField]
    optional: list[str]
    variables: list[str]
    #: A shipped family's formulas are checked by the tests, and not each time that it is loaded.
    is_built_in: bool = False

    def field_names(self) -> dict[str, str]:
        """Every name of a field, with the one that config.json has."""
        names = {other: name for name, field in self.fields.items() for other in (*field.also, name)}
        return names | {name: name for name in self.optional}

    def for_writing(self) -> "Terms":
        return self._replace(variables=[*self.variables, *_WRITING])


def template_of(part: str, entry: PartEntry, kind: str) -> str:
    return f"{part}{_NUMBERS[entry.per]}.{kind}"


def naming_file(document: Document, context: str | None = None) -> tuple[Document, NamingFile]:
    apply_extends(document, "namings")
    return document, document.validate(NamingFile, context)


def load_naming(document: Document, file: NamingFile, terms: Terms, is_hub: bool, name: str = "") -> Naming:
    special = file.families.get(terms.family, FamilyEntry())
    prefixes = special.layer or file.layer
    problems = dict(_settings_problems((), file, terms))
    problems |= _formula_problems(("tied",), [file.tied], terms)
    problems |= _formula_problems(("stacked",), [file.stacked.written] if file.stacked else [], terms.for_writing())
    problems |= _formula_problems(("spelling",), [file.spelling], terms.for_writing())
    entries = {}
    for block, parts in terms.blocks.items():
        path: KeyPath = ("families", terms.family) * (block in special.blocks) + ("blocks", block)
        entry = special.blocks.get(block, file.blocks.get(block))
        # Even a block without tensors must be listed, since a framework's settings could contradict it.
        if entry is None and (parts or not is_hub):
            problems[path] = f"{terms.family} has the block {block}, which this naming does not describe."
        elif entry:
            entries[block] = entry
            problems |= _settings_problems(path, entry, terms)
            problems |= _block_problems(path, entry, parts, prefixes, terms, is_hub)
    document.refuse(problems)

    rules = [
        rule
        for block, entry in entries.items()
        for one in entry.tensors
        for variant, layer in _variants(one, prefixes, file.stacked)
        for rule in _rules(variant, terms.blocks[block], layer)
    ]
    zeros = [
        one for block, entry in entries.items() for one in _zeros(entry, terms.blocks[block], prefixes, file.stacked)
    ]
    dropped = {one: entry.reason for entry in entries.values() for one in _with_prefixes(entry.dropped, prefixes)}
    marks = {one: entry.reason for entry in entries.values() for one in _with_prefixes(entry.dropped_layers, prefixes)}
    sections, names = [file, *entries.values()], terms.field_names()
    fields = {names[name]: formula for section in sections for name, formula in section.fields.items()}
    require = [requirement for section in sections for requirement in section.require]
    formulas = [file.tied, *fields.values(), *(one.that for one in require), *(rule.when for rule in rules)]
    formulas += [formula for rule in rules for step in rule.steps for formula in (step.groups, step.unpair_rotary)]
    return Naming(
        file.framework,
        rules,
        dropped={one: reason for template, reason in dropped.items() for one in spelled_out(template)},
        name=name,
        dropped_layers=marks,
        zeros=zeros,
        order=[one for entry in _with_prefixes(special.order or file.order, prefixes) for one in spelled_out(entry)],
        carries_config=file.carries_config,
        args={key: formula for section in sections for key, formula in section.args.items()},
        require_to_write=[requirement for section in sections for requirement in section.require_to_write],
        pipeline=file.pipeline,
        first_layer=file.first_layer,
        tied=file.tied,
        lists_tied_head=file.lists_tied_head,
        spelling=file.spelling,
        fields=fields,
        hints={names[name]: hint for section in sections for name, hint in section.hints.items()},
        require=require,
        settings_read={name for formula in formulas for name in settings_in(formula or "")},
    )


def _with_prefixes(names: list[str], prefixes: list[str]) -> list[str]:
    return [name.replace("{layer}", prefix) for name in names for prefix in (prefixes if "{layer}" in name else [""])]


def _variants(
    entry: RuleEntry, prefixes: list[str], stacked: StackedEntry | None
) -> Iterator[tuple[RuleEntry, list[str]]]:
    """The rule for a tensor that holds every layer, if the framework has such, and the rule as it is given."""
    if stacked and all("{layer}" in name for name in entry.stored):
        steps, written = [StepEntry(unstack="layer"), *entry.steps], f"({stacked.written}) and ({entry.written})"
        yield entry.model_copy(update={"steps": steps, "written": written}), stacked.layer
    yield entry, prefixes


def _zeros(
    entry: BlockEntry, parts: Mapping[str, PartEntry], prefixes: list[str], stacked: StackedEntry | None
) -> Iterator[Zeros]:
    for one in entry.zeros:
        beside, written = template_of(*next(iter(parts.items())), "weight"), one.written
        if stacked:
            names = _with_prefixes(one.stored, stacked.layer)
            yield Zeros(names, one.size, f"({stacked.written}) and ({written})", beside, is_stacked=True)
            written = f"not ({stacked.written}) and ({written})"
        yield Zeros(_with_prefixes(one.stored, prefixes), one.size, written, beside, is_stacked=False)


def _rules(entry: RuleEntry, parts: Mapping[str, PartEntry], prefixes: list[str]) -> Iterator[Rule]:
    """One rule for the weight, and one for the bias if the stored name has a `*`."""
    for kind in ("weight", "bias") if "*" in entry.stored[0] else (entry.kind,):
        templates = {name: template_of(name, parts[name], kind) for name in entry.parts}
        steps = [step.model_copy(update={"only": [templates[name] for name in step.only]}) for step in entry.steps]
        stored = [name.replace("*", kind) for name in _with_prefixes(entry.stored, prefixes)]
        yield Rule(stored, list(templates.values()), steps, entry.when, entry.role, entry.number, entry.written)


def _formula_problems(path: KeyPath, formulas: list[str | None], terms: Terms) -> _Problems:
    for formula in () if terms.is_built_in else formulas:
        if problem := formula and unknown_variable(formula, terms.variables):
            yield path, problem


def _settings_problems(path: KeyPath, section: RunSettings, terms: Terms) -> _Problems:
    names = terms.field_names()
    for key, entries in (("fields", section.fields), ("hints", section.hints)):
        for name in (name for name in entries if name not in names):
            yield (*path, key, name), f"{name} is not a field of {terms.family}. {nearest(name, names)}"
    for name, formula in section.fields.items():
        yield from _formula_problems((*path, "fields", name), [formula], terms)
    for index, requirement in enumerate(section.require):
        yield from _formula_problems((*path, "require", index), [requirement.that], terms)
    for name, formula in section.args.items():
        yield from _formula_problems((*path, "args", name), [formula], terms.for_writing())
    for index, requirement in enumerate(section.require_to_write):
        yield from _formula_problems((*path, "require_to_write", index), [requirement.that], terms.for_writing())


def _block_problems(
    path: KeyPath,
    entry: BlockEntry,
    parts: Mapping[str, PartEntry],
    prefixes: list[str],
    terms: Terms,
    is_hub: bool,
) -> _Problems:
    for index, rule in enumerate(entry.tensors):
        place = (*path, "tensors", index)
        formulas = [formula for step in rule.steps for formula in (step.groups, step.unpair_rotary, step.pad)]
        yield from _formula_problems(place, [rule.when, rule.number, *formulas], terms)
        yield from _formula_problems(place, [rule.written], terms.for_writing())
        if unknown := [name for name in rule.parts if name not in parts]:
            yield place, f"{path[-1]} has no part {unknown[0]!r}. {nearest(unknown[0], parts)}"
        elif problem := _steps_problem(rule, parts) or _names_problem(rule, parts, prefixes):
            yield place, problem
    for index, zeros in enumerate(entry.zeros):
        yield from _formula_problems((*path, "zeros", index), [zeros.size, zeros.written], terms.for_writing())
        if not parts:
            yield (*path, "zeros", index), "zeros belong to a block that has parts."
    # A framework that always ties the head has no name for it.
    placed = {name for rule in entry.tensors for name in rule.parts} | (set() if is_hub else {"head"})
    if lacking := [name for name in parts if name not in placed]:
        yield path, f"no rule of {path[-1]} stores {' or '.join(lacking)}."


def _steps_problem(rule: RuleEntry, parts: Mapping[str, PartEntry]) -> str | None:
    stacked = [step.unstack for step in rule.steps if step.unstack]
    splits = [index for index, step in enumerate(rule.steps) if step.split is not None]
    is_bias = "*" in rule.stored[0] or rule.kind == "bias"
    if len(set(rule.parts)) < len(rule.parts) or len(set(stacked)) < len(stacked):
        return "a part or an unstack step is repeated."
    if len(splits) != (len(rule.parts) > 1):
        return "a rule needs one split step if it has several parts, and none if it has one."
    if not all(step.unstack for step in rule.steps[: len(stacked)]):
        return "unstack steps must come first."
    if len(rule.steps) > 1 and any(step.pad for step in rule.steps):
        return "pad cannot be combined with other steps."
    for index, step in enumerate(rule.steps):
        if step.only and not (splits and splits[0] < index and set(step.only) <= set(rule.parts)):
            return "`only` must name parts of the rule, in a step after the split."
        if step.transpose and (is_bias or any(len(parts[name].shape) < 2 for name in rule.parts)):
            return "only matrices can be transposed."
        if step.split is not None:
            shapes = [parts[name].shape for name in rule.parts]
            if step.split >= (1 if is_bias else min(map(len, shapes))):
                return f"the parts have no axis {step.split} to split."
            if len({(*shape[: step.split], *shape[step.split + 1 :]) for shape in shapes}) > 1:
                return f"the parts must have the same sizes on every axis but {step.split}."
    return None


def _names_problem(rule: RuleEntry, parts: Mapping[str, PartEntry], prefixes: list[str]) -> str | None:
    if not prefixes and any("{layer}" in name for name in rule.stored):
        return "{layer} is used, but the key `layer` does not say what it stands for."
    if len({"*" in name for name in rule.stored}) > 1:
        return "all of a rule's stored names must have a *, or none."
    stacked = [step.unstack for step in rule.steps if step.unstack]
    for name in _with_prefixes(rule.stored, prefixes):
        found = re.findall(r"\{.*?\}", name)
        if len(set(found)) < len(found) or not set(found) <= {"{n}", *PLACEHOLDERS.values()}:
            return f"{name} may have each of {{layer}}, {{i}}, {{e}} and {{n}} once, and nothing else in braces."
        for part in rule.parts:
            if sorted([*indexed_by(name), *stacked]) != sorted(indexed_by(_NUMBERS[parts[part].per])):
                return (
                    f"there is one {part} per {parts[part].per}, which does not fit {name}. Each of a part's layer "
                    "and expert comes either from the name ({i}, {e}) or from an unstack step."
                )
    if ("{n}" in _with_prefixes(rule.stored, prefixes)[0]) != (rule.number is not None):
        return "`number` must be given exactly if the first stored name has {n}."
    return None
