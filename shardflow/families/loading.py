"""Loads what `--hf` names: a built-in family, a family file or a mapping file."""

import functools
import posixpath
import re
from collections.abc import Iterator, Mapping
from typing import Any

from shardflow.errors import UsageError
from shardflow.families.expressions import unknown_variable
from shardflow.families.family import TOKEN_IDS, VOCABULARY, Family, Naming, Part
from shardflow.families.mapping_files import family_of_mapping
from shardflow.families.naming_files import Terms, load_naming, naming_file, template_of
from shardflow.families.presets import apply_extends, preset, preset_names, preset_with_bases
from shardflow.families.schema import BUILT_IN, Blocks, FamilyFile, NamingFile
from shardflow.settings.errors import nearest
from shardflow.settings.files import Document, read_document
from shardflow.settings.yaml_values import KeyPath

_PRESET = re.compile(r"[\w-]+")
#: What every formula can use, besides the family's own fields.
_VARIABLES = (
    *("args", "given", "has_configs", "has_whole_config", "tp", "layers", "experts"),
    *("shape", "has", "fused", "layers_with", "range", VOCABULARY),
)


@functools.cache
def family_files() -> dict[str, FamilyFile]:
    """The built-in families' files, by name."""
    names = preset_names("families")
    return {name: preset_with_bases("families", name).validate(FamilyFile, BUILT_IN) for name in names}


@functools.cache
def _built_in_family(name: str) -> Family:
    return _family(preset("families", name), {}, BUILT_IN)


@functools.cache
def _built_in_naming(name: str) -> tuple[Document, NamingFile]:
    return naming_file(preset("namings", name), BUILT_IN)


@functools.cache
def _shared_blocks() -> Blocks:
    return preset("families/shared", "blocks").validate(Blocks, BUILT_IN)


def load_family(choice: str, storage_options: Mapping[str, Any]) -> Family:
    """`choice` is a built-in family's name, or the address of a file."""
    names = preset_names("families")
    if choice.lower() in names:
        return _built_in_family(choice.lower())
    if _PRESET.fullmatch(choice):
        raise UsageError(
            f"--hf must be one of auto, {', '.join(names)} or a mapping file, not {choice!r}. "
            "For a checkpoint of any other transformers model, pass --hf auto."
        )
    document = read_document(choice, "--hf", storage_options)
    if isinstance(document.data, dict) and document.data.keys() & {"blocks", "namings"}:
        return _family(document, storage_options)
    return family_of_mapping(document)


def _family(document: Document, storage_options: Mapping[str, Any], context: str | None = None) -> Family:
    apply_extends(document, "families")
    file = document.validate(FamilyFile, context)
    known = _shared_blocks() | file.own_blocks
    variables = [*_VARIABLES, *file.fields, *file.implied, *file.optional]
    if context != BUILT_IN:
        document.refuse(dict(_problems(file, known, variables)))
    blocks = {name: known[name] for name in file.blocks}
    terms = Terms(file.name, blocks, file.fields, [*file.optional, *TOKEN_IDS], variables, context == BUILT_IN)

    def naming(choice: str, key: str) -> Naming:
        if not _PRESET.fullmatch(choice):
            address = choice if "://" in choice else posixpath.join(posixpath.dirname(document.name), choice)
            loaded = naming_file(read_document(address, document.where((key,)), storage_options))
            return load_naming(*loaded, terms, is_hub=key != "namings")
        if choice not in (names := preset_names("namings")):
            raise document.error((key,), f"there is no naming {choice!r}. {nearest(choice, names)}")
        return load_naming(*_built_in_naming(choice), terms, is_hub=key != "namings", name=choice)

    parts = []
    for block, entries in blocks.items():
        in_layer = file.only_in_layers.get(block)
        for name, entry in entries.items():
            parts.append(Part(template_of(name, entry, "weight"), entry.shape, entry.when, in_layer, entry.buffer))
            if entry.bias:
                when = f"({entry.when}) and ({entry.bias})"
                parts.append(Part(template_of(name, entry, "bias"), entry.shape[:1], when, in_layer))
    return Family(
        parts=parts,
        embedding="embedding.weight",
        head="head.weight",
        hub=naming(file.hub, "hub"),
        in_memory=naming(file.in_memory, "in_memory"),
        namings=[naming(one, "namings") for one in file.namings],
        yields_to=file.yields_to,
        keeps_stored_head=file.keeps_stored_head,
        config=file.config,
        fields=file.fields,
        optional=file.optional,
        require=file.require,
        implied=file.implied,
    )


def _problems(file: FamilyFile, known: Blocks, variables: list[str]) -> Iterator[tuple[KeyPath, str]]:
    if "model_type" not in file.config:
        yield ("config",), "config needs a model_type."
    formulas: list[tuple[KeyPath, str | None]] = []
    owners: dict[str, str] = {}
    for index, block in enumerate(file.blocks):
        if block not in known:
            yield ("blocks", index), f"there is no block {block!r}. {nearest(block, known)}"
        for name, entry in known.get(block, {}).items():
            if name in owners:
                yield ("blocks", index), f"{owners[name]} and {block} both have the part {name}. Keep one of them."
            owners[name] = block
            formulas += [(("blocks", index), formula) for formula in (*entry.shape, entry.bias, entry.when)]
    for name in ("embedding", "head"):
        if name not in owners or known[owners[name]][name].per != "model":
            yield ("blocks",), f"blocks must include {name}."
    formulas += [(("fields", name), field.from_tensors) for name, field in file.fields.items()]
    formulas += [(("fields", name), field.default) for name, field in file.fields.items()]
    formulas += [(("fields", name), field.fallback) for name, field in file.fields.items()]
    for block, condition in file.only_in_layers.items():
        if block not in file.blocks:
            yield ("only_in_layers", block), f"{block} is not one of the blocks. {nearest(block, file.blocks)}"
        elif mistake := unknown_variable(condition, [*variables, "i"]):
            yield ("only_in_layers", block), mistake
    formulas += [(("implied", name), formula) for name, formula in file.implied.items()]
    formulas += [(("require", index), requirement.that) for index, requirement in enumerate(file.require)]
    for path, formula in formulas:
        if problem := formula and unknown_variable(formula, variables):
            yield path, problem
