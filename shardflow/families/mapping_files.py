"""Translates a mapping file, such as those in configs/hf/, into a family and its namings.

A mapping file holds one family with all its frameworks. Its parts have transformers' own names.
"""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from shardflow.families.expressions import settings_in
from shardflow.families.family import VOCABULARY, Family, Naming, Part, Rule, spelled_out
from shardflow.families.presets import apply_extends
from shardflow.families.schema import STRICT, ConfigField, Expression, Names, Requirement, StepEntry
from shardflow.settings.errors import nearest
from shardflow.settings.files import Document
from shardflow.settings.yaml_values import KeyPath

_HUB = "transformers"


class _Wanted(BaseModel):
    model_config = STRICT

    shape: list[Expression]
    when: Expression = "true"


class _Fused(BaseModel):
    model_config = STRICT

    names: Names = Field(alias="from")
    parts: list[str] = Field(min_length=1)
    groups: Expression = "1"
    when: Expression = "true"


class _Source(BaseModel):
    model_config = STRICT

    blocks: Names = []
    tensors: dict[str, Names]
    fused: list[_Fused] = []
    dropped: Names = []
    tied: Expression | None = None
    fields: dict[str, Expression] = {}
    hints: dict[str, str] = {}
    require: list[Requirement] = []


class _MappingFile(BaseModel):
    model_config = STRICT

    format_version: Literal[1] = 1
    config: dict[str, Any]
    tensors: dict[str, Annotated[_Wanted, BeforeValidator(lambda v: {"shape": v} if isinstance(v, list) else v)]]
    embedding: str
    head: str
    dropped: Names = []
    fields: dict[str, ConfigField]
    optional: list[str] = []
    require: list[Requirement] = []
    sources: dict[str, _Source] = {}


def family_of_mapping(document: Document) -> Family:
    apply_extends(document, "hf")
    file = document.validate(_MappingFile)
    document.refuse(dict(_problems(file)))
    parts = [Part(name, entry.shape, entry.when) for key, entry in file.tensors.items() for name in spelled_out(key)]
    padded = {part.template for part in parts if part.shape[:1] == [VOCABULARY]}
    # transformers 5 calls the head lm_head in every family.
    own = {name: [name] for name in file.tensors} | {file.head: [file.head, "lm_head.weight"]}
    hub = _naming(_HUB, _Source(tensors=own, dropped=file.dropped), padded, is_hub=True)
    return Family(
        parts=parts,
        embedding=file.embedding,
        head=file.head,
        hub=hub,
        in_memory=hub,
        namings=[_naming(label, source, padded, is_hub=False) for label, source in file.sources.items()],
        config=file.config,
        fields=file.fields,
        optional=file.optional,
        require=file.require,
    )


def _naming(framework: str, source: _Source, padded: set[str], is_hub: bool) -> Naming:
    def expanded(names: list[str], kind: str = "*") -> list[str]:
        prefixed = (name.replace("{block}", prefix) for name in names for prefix in _prefixes(name, source))
        return [name.replace("*", kind) for name in prefixed]

    def kinds(part: str) -> list[str]:
        return spelled_out("*") if "*" in part else ["*"]

    rules = [
        Rule(expanded(names, kind), [part], [StepEntry(pad=VOCABULARY)] if part in padded else [])
        for target, names in source.tensors.items()
        for kind in kinds(target)
        for part in [target.replace("*", kind)]
    ]
    rules += [
        Rule(expanded(fused.names, kind), parts, [StepEntry(split=0, groups=fused.groups)], fused.when)
        for fused in source.fused
        for kind in kinds(fused.parts[0])
        for parts in [[part.replace("*", kind) for part in fused.parts]]
    ]
    return Naming(
        framework,
        [rule for rule in rules if rule.stored],
        dropped={name: "" for template in expanded(source.dropped) for name in spelled_out(template)},
        carries_config=is_hub,
        pipeline=not is_hub,
        tied=source.tied,
        lists_tied_head=is_hub,
        fields=source.fields,
        hints=source.hints,
        require=source.require,
        settings_read=set(settings_in(source.model_dump_json())),
    )


def _prefixes(name: str, source: _Source) -> list[str]:
    return source.blocks if "{block}" in name else [""]


def _problems(file: _MappingFile) -> Iterator[tuple[KeyPath, str]]:
    wanted = [name for template in file.tensors for name in spelled_out(template)]
    if "model_type" not in file.config:
        yield ("config",), "config needs a model_type."
    for key, name in (("embedding", file.embedding), ("head", file.head)):
        if name not in wanted:
            yield (key,), f"{name} is not listed under tensors."
    for label, source in file.sources.items():
        mapped: list[tuple[KeyPath, list[str], list[str]]]
        mapped = [(("tensors", target), [target], names) for target, names in source.tensors.items()]
        mapped += [(("fused", index), fused.parts, fused.names) for index, fused in enumerate(source.fused)]
        for path, targets, names in mapped:
            for target in targets:
                if not set(spelled_out(target)) & set(wanted):
                    yield ("sources", label, *path), f"{target} is not listed under tensors."
                for name in names:
                    in_block = "{i}" in name or "{block}" in name
                    if ("*" in name) != ("*" in target) or in_block != ("{i}" in target):
                        yield (
                            ("sources", label, *path),
                            f"{name} and {target} must both have, or both lack, * and {{i}}.",
                        )
        for name in (*source.fields, *source.hints):
            if name not in file.fields:
                yield ("sources", label, "fields", name), f"{name} is not a field. {nearest(name, file.fields)}"
