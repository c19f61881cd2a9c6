"""Works out config.json. Each field is known from the tensors, the run or the user, or the export is refused."""

import contextlib
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from shardflow.errors import CheckpointError, UsageError
from shardflow.families.expressions import Settings, evaluate, settings_in
from shardflow.families.family import TOKEN_IDS, Family, Naming
from shardflow.families.schema import ConfigField, Requirement
from shardflow.families.settings import Recorded, with_flat_rope, with_underscores
from shardflow.settings.files import Document
from shardflow.text import some

_KINDS = {
    "int": "a whole number above 0",
    "count": "a whole number",
    "int or null": "a whole number or null",
    "float": "a number above 0",
    "bool": "true or false",
    "str": "a name",
    "numbers": "a list of whole numbers",
}
#: These describe the files that a config came with, and not the model.
_NOT_CARRIED = ("_name_or_path", "transformers_version", "quantization_config", "dtype", "torch_dtype")
#: What a null in a config stands for, where it does not mean that the field is unknown.
_NULLS: dict[str, Any] = {"int or null": 0, "numbers": ()}
_GIVEN, _RUN, _TENSORS = "--model-config", "the run's settings", "the tensors"


class UnknownFieldsError(CheckpointError):
    """The tensors fit the family as far as is known, but nothing gives some fields of its config.json."""


@dataclass
class Evidence:
    """What is said about the model. `given` is --model-config, with the names of config.json or of the framework."""

    url: str
    run: Recorded
    given: dict[str, Any]
    given_name: str

    @classmethod
    def of(cls, url: str, run: Recorded, given: Document | None) -> "Evidence":
        values = with_flat_rope(with_underscores(given.data)) if given else {}
        run = replace(run, config=with_flat_rope(run.config))
        return cls(url, run, values, given.name if given else "")

    def scope(self) -> dict[str, Any]:
        args = Settings(self.run.args | {key: value for key, value in self.given.items() if value is not None})
        known = {"has_configs": self.run.has_configs, "has_whole_config": self.stated("model_type") is not None}
        return {"args": args, "given": list(self.given), **known}

    def stated(self, name: str) -> Any:
        return self.given.get(name, self.run.config.get(name))


def check_model_type(family: Family, evidence: Evidence) -> None:
    wanted = family.config["model_type"]
    if (found := evidence.stated("model_type")) in (None, wanted):
        return
    if "model_type" in evidence.given:
        raise UsageError(f"--model-config: {evidence.given_name} describes a {found} model, but --hf writes {wanted}.")
    raise CheckpointError(
        f"The config.json beside {evidence.url} describes a {found} model, but --hf writes {wanted}.\n"
        "Pass --hf auto, which takes the family from it."
    )


def resolve_fields(
    family: Family, naming: Naming, evidence: Evidence, scope: dict[str, Any], warnings: list[str]
) -> dict[str, Any]:
    """Work out each field and check the requirements. A field is added to `scope`, so that later ones can use it."""
    fields: dict[str, Any] = {}
    problems, unknown = [], []
    for name, field in family.fields.items():
        claims = dict(_claims(name, field, naming, evidence, scope))
        for formula in (scope["has_whole_config"] and field.default, field.fallback):
            if not claims and formula and (value := evaluate(formula, scope)) is not None:
                claims = {"its default": value}
        typed = {origin: typed_as(value, field.type) for origin, value in claims.items()}
        if wrong := [origin for origin, value in typed.items() if value is None]:
            problem = f"{name} must be {_KINDS[field.type]}, but is {claims[wrong[0]]!r} according to {wrong[0]}."
            if wrong[0] == _GIVEN:
                raise UsageError(f"{evidence.given_name}: {problem}")
            problems.append(problem + " The number of heads may be wrong." * (wrong[0] == _TENSORS))
        elif typed:
            scope[name] = fields[name] = next(iter(typed.values()))
            if len(set(typed.values())) > 1:
                said = " but ".join(f"{json.dumps(value)} according to {origin}" for origin, value in typed.items())
                if field.may_differ and _GIVEN in typed:
                    warnings.append(f"{name} is {said}. config.json has the first.")
                else:
                    problems.append(f"{name} is {said}.")
        elif not field.from_tensors:  # One that has a formula lacks only another field.
            unknown.append(name)
    if problems:
        raise CheckpointError(
            "\n  ".join([f"What is known about the model in {evidence.url} does not agree:", *problems])
        )
    recorded = _optional_entries(family, naming, evidence, scope, warnings)
    add_implied(family, scope)
    heading = f"{evidence.url} cannot be exported as {family.model_type}:"
    check_requirements([*family.require, *naming.require], scope, heading, warnings)
    if unknown := unknown or [name for name in family.fields if name not in fields]:
        hints = naming.hints
        lines = [f"  {name}: ..." + (f"  # {hints[name]}" if name in hints else "") for name in unknown]
        nor = f", nor does {evidence.given_name} give them" if evidence.given_name else ""
        raise UnknownFieldsError(
            f"{evidence.url} does not record {some(unknown, 20)}{nor}. A wrong value would load and give wrong logits, "
            "so none is assumed.\nGive --model-config the model's config.json, or a YAML file with:\n"
            + "\n".join(lines)
        )
    nulls = [name for name, field in family.fields.items() if field.type == "int or null" and not fields[name]]
    lists = {name: list(value) for name, value in fields.items() if isinstance(value, tuple)}
    return fields | dict.fromkeys(nulls) | lists | recorded


def _optional_entries(
    family: Family, naming: Naming, evidence: Evidence, scope: dict[str, Any], warnings: list[str]
) -> dict[str, Any]:
    """Add the optional entries that are known to `scope`, and return those that only the run's settings give."""
    recorded = {}
    for name in (*family.optional, *TOKEN_IDS):
        stated, run = evidence.stated(name), evaluate(naming.fields.get(name, "none"), scope)
        if run is None and evidence.run.dump:
            run = evidence.run.config.get(name)
        if stated is None and run is not None:
            scope[name] = recorded[name] = run
        elif stated is not None:
            scope[name] = stated
            if run is not None and not _agree(run, stated):
                said = f"{json.dumps(stated)} according to the config but {json.dumps(run)} according to {_RUN}"
                warnings.append(f"{name} is {said}. config.json has the first.")
    return recorded


def _agree(one: Any, other: Any) -> bool:
    """Mappings are compared by the keys that both have, since either may leave defaults out."""
    if isinstance(one, dict) and isinstance(other, dict):
        return all(one[key] == other[key] for key in one.keys() & other.keys())
    return bool(one == other)


def add_implied(family: Family, scope: dict[str, Any]) -> None:
    """Add to `scope` those of the family's implied sizes that can be worked out so far."""
    for name, expression in family.implied.items():
        if (value := evaluate(expression, scope)) is not None:
            scope[name] = value


def _claims(
    name: str, field: ConfigField, naming: Naming, evidence: Evidence, scope: Mapping[str, Any]
) -> Iterator[tuple[str, Any]]:
    """Yield each value that is stated for a field, with who states it. The user's comes first."""

    def under_any_name(config: Mapping[str, Any]) -> Any:
        null = _NULLS.get(field.type) if name in config else None
        return next((config[key] for key in (name, *field.also) if config.get(key) is not None), null)

    run = given = None
    if expression := naming.fields.get(name):
        run, given = evaluate(expression, {**scope, "args": Settings(evidence.run.args)}), evaluate(expression, scope)
    direct = under_any_name(evidence.given)
    claims = {
        _GIVEN: direct if direct is not None else given if given != run else None,
        _RUN: run,
        evidence.run.dump or "config.json": under_any_name(evidence.run.config),
        _TENSORS: field.from_tensors and evaluate(field.from_tensors, scope),
    }
    return ((origin, value) for origin, value in claims.items() if value is not None)


def typed_as(value: Any, kind: str) -> Any:
    """Convert a value to this kind, or return None. Text may be a number, because YAML 1.1 reads `1e-5` as text."""
    if kind in ("bool", "str"):
        return value if type(value).__name__ == kind and value != "" else None
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if kind == "numbers":
            return tuple(sorted(value)) if all(type(number) is int for number in value) else None
        number = float(value)
        if kind in ("count", "int or null") and number == 0 and not isinstance(value, bool):
            return 0
        if not isinstance(value, bool) and 0 < number < math.inf and (kind == "float" or number.is_integer()):
            return number if kind == "float" else int(number)
    return None


def check_requirements(
    requirements: list[Requirement], scope: Mapping[str, Any], heading: str, warnings: list[str]
) -> None:
    """A requirement about a setting that the run does not have is passed over."""
    unmet = []
    for requirement in requirements:
        met = evaluate(requirement.that, scope)
        if met is None or met:
            continue
        if requirement.warn:
            warnings.append(f"{requirement.otherwise[0].upper()}{requirement.otherwise[1:]}.")
        else:
            named = settings_in(requirement.that)
            values = [f"{key} is {value}" for key in named if (value := getattr(scope["args"], key, None)) is not None]
            unmet.append(f"{requirement.otherwise} ({', '.join(values)})." if values else f"{requirement.otherwise}.")
    if unmet:
        raise CheckpointError("\n  ".join([heading, *dict.fromkeys(unmet)]))


def whole_config(
    family: Family, naming: Naming, evidence: Evidence, fields: Mapping[str, Any], warnings: list[str]
) -> dict[str, Any]:
    """Return all of config.json. If the user gave a whole one, its other keys are kept.

    Token ids are null unless they are given, so that transformers does not assume its own defaults.
    """
    known = {key for name, field in family.fields.items() for key in (name, *field.also)} | {*fields, *_NOT_CARRIED}
    optional = {*family.optional, *TOKEN_IDS}
    if "model_type" not in evidence.given:
        known |= naming.settings_read | set(family.config)
        if ignored := [key for key in evidence.given if key not in known | optional]:
            warnings.append(
                f"--model-config has keys that {family.config['model_type']} does not use: {some(ignored)}."
            )
            known |= set(ignored)
    carried = {key: value for key, value in evidence.run.config.items() if naming.carries_config or key in optional}
    carried = {key: value for key, value in (carried | evidence.given).items() if key not in known}
    carried.pop("qkv_order", None)
    return dict(sorted((dict.fromkeys(TOKEN_IDS) | carried | family.config | dict(fields)).items()))
