"""The weighted mean of several checkpoints of one model.

Each source is first made into what an export of it would hold, so that formats, topologies, vocabulary padding and
filters are dealt with as usual. The mean is then cast or quantized as one export is.
"""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from shardflow.checkpoint.dtypes import CASTABLE
from shardflow.checkpoint.model import Role, Tensor
from shardflow.checkpoint.pieces import Derived, Whole
from shardflow.conversion.casts import named_tensors, quantized_tensors
from shardflow.conversion.counterparts import counterparts, refuse_unlike
from shardflow.conversion.exported import Exported, exported, with_types
from shardflow.conversion.joining import Joined, Member
from shardflow.conversion.model_config import CONFIG
from shardflow.conversion.translation import naming_of
from shardflow.errors import CheckpointError
from shardflow.families.model_types import differing_names
from shardflow.families.settings import config_beside
from shardflow.formats.adapter_files import Adapter
from shardflow.options.averaging import Average
from shardflow.text import json_object, some
from shardflow.transforms.operations import MEAN, derive
from shardflow.transforms.selection import all_names, passes

#: These fields of a config say how it was saved, and not what the model computes.
_INCIDENTAL = ("dtype", "torch_dtype", "transformers_version", "_name_or_path", "use_cache", "quantization_config")
_ADAPTER_SCALING = ("lora_alpha", "alpha_pattern", "use_rslora", "use_dora", "fan_in_fan_out")
_EXPORT_EACH = "Export each source first, and then average the exports."


class _Term(NamedTuple):
    """A source, and what an export of it would hold."""

    url: str
    export: Exported


def averaged(joined: Joined, options: Average) -> Exported:
    """Return what the average holds. Its tensors are read through `joined.root`."""
    members, notes = joined.members, list[str]()
    if not (options.hf or options.rename) and _have_other_namings(members):
        options = dataclasses.replace(options, hf="auto")
        notes.append("The sources name their tensors in different ways, so all get the hub's names, as with --hf auto.")
    terms = [_term(joined, index, options) for index in range(len(members))]
    total = sum(options.weights)
    shares = (f"{term.url} (weight {weight / total:.6g})" for term, weight in zip(terms, options.weights, strict=True))
    notes.insert(0, f"This is the mean of {', '.join(shares)}.")

    # The first source that has a config gives the result its config and its tokenizer.
    lead = min(range(len(terms)), key=lambda at: not members[at].checkpoint.side_file(CONFIG))
    described = terms[lead].export
    model = dataclasses.replace(terms[0].export.model, side_files=joined.models[lead].side_files, groups=[], scalars={})
    model.described_in = members[lead].root.url() if lead else ""
    result = Exported(model, config=described.config, notes=notes)
    result.notes += dict.fromkeys(note for term in terms for note in term.export.notes)
    result.warnings += dict.fromkeys(warning for term in terms for warning in term.export.warnings)
    result.warnings += _warn_of_other_configs(terms[lead], terms)
    _average_model(result, terms, options.weights)
    result.adapters = _averaged_adapters(terms, options.weights, result.warnings)

    config = with_types(result, dict(described.described_by), options, was_quantized=False)
    result.described_by, result.config = config, result.config if config == described.described_by else config
    if options.dtype:
        _round_to(result, options.dtype)
    return result


def _have_other_namings(members: Sequence[Member]) -> bool:
    """Whether the names differ, and the sources' formats or their config say why."""
    checkpoints = [member.checkpoint for member in members]
    if len({frozenset(all_names(one)) for one in checkpoints}) == 1:
        return False
    configs = (config_beside(member.checkpoint, member.root) for member in members)
    config: dict[str, Any] = next((config for config in configs if "model_type" in config), {})
    kinds = {(naming_of(one) or "transformers", bool(config and differing_names(one, config))) for one in checkpoints}
    return len(kinds) > 1


def _term(joined: Joined, index: int, options: Average) -> _Term:
    """Quantized weights become float32, which is wide enough to compute the mean from."""
    source, _, root, checkpoint = joined.members[index]
    storage_options, known_files = joined.members[0].source.options, len(checkpoint.sources.files)
    options = dataclasses.replace(options, dtype=options.dtype and "float32", keep_dtype=(), quantize=None)
    names = [all_names(member.checkpoint) for member in joined.members]
    include, exclude = (_patterns_for(names[index], names, given) for given in (options.include, options.exclude))
    options = dataclasses.replace(options, include=include or options.include, exclude=exclude)
    if options.hf and not (options.model_config or checkpoint.architecture or config_beside(checkpoint, root)):
        for other in reversed(joined.members):
            if file := other.checkpoint.side_file(CONFIG):
                options = dataclasses.replace(options, model_config=other.root.url(file.path))
                storage_options = other.source.options
    export = exported(checkpoint, options, root, storage_options)

    tensors = named_tensors(export.model)
    if codes := quantized_tensors(tensors) or [name for name, one in tensors.items() if "float8" in one.dtype]:
        raise CheckpointError(
            f"{checkpoint.url} is quantized, and codes cannot be averaged: {some(codes, 3)}. "
            + ("Dequantize it with its own library." if options.dtype else "Pass --dtype to dequantize FP8 or MXFP4.")
        )
    for adapter in export.adapters:
        for key, one in adapter.tensors.items():
            if isinstance(one.pieces, Whole) and one.pieces.file >= known_files:
                raise CheckpointError(f"{source.url} keeps {key} only in its saved adapter file. {_EXPORT_EACH}")
        adapter.tensors = {key: joined.adopted(index, one) for key, one in adapter.tensors.items()}
    adopted = {key: joined.adopted(index, one) for key, one in export.model.tensors.items() if not one.state}
    export.model = dataclasses.replace(export.model, tensors=adopted)
    return _Term(checkpoint.url, export)


def _patterns_for(own: Iterable[str], names: Sequence[Iterable[str]], patterns: Sequence[str]) -> tuple[str, ...]:
    """Leave out the patterns that only find other sources' names. An export refuses a pattern that finds nothing."""

    def finds(pattern: str, among: Iterable[str]) -> bool:
        return any(passes(name, [pattern], ()) for name in among)

    return tuple(one for one in patterns if finds(one, own) or not any(finds(one, other) for other in names))


def _average_model(result: Exported, terms: Sequence[_Term], weights: tuple[int, ...]) -> None:
    """Two names stay tied if they are the same tensors in every source."""
    model, last = result.model, terms[-1].url
    model.tensors, model.aliases, model.module = {}, {}, {}
    holders: dict[tuple[str, ...], str] = {}
    copied = []
    for name, tensors in counterparts([(term.url, term.export) for term in terms]).items():
        holder = holders.setdefault(tuple(tensor.name for tensor in tensors), name)
        if holder != name:
            model.aliases[name] = holder
            continue
        model.add(replace(_mean(tensors, weights), name=name))
        copied += [name] * (tensors[0].dtype not in CASTABLE)
        for term, tensor in zip(terms, tensors, strict=True):
            if tensor.dtype in CASTABLE:
                term.export.model.account.compute([tensor.name], "it is averaged")
            else:
                term.export.model.account.drop([tensor.name], f"it cannot be averaged, and is taken from {last}")
    if copied:
        kinds = "Integer tensors" + " and complex buffers" * any("complex" in t.dtype for t in model.tensors.values())
        result.notes.append(f"{kinds} are not averaged. These are taken from {last}: {some(copied)}.")


def _mean(tensors: Sequence[Tensor], weights: tuple[int, ...]) -> Tensor:
    """The mean has a type that holds the values of every source. Of integers, the last source's are returned."""
    first, types = tensors[0], {tensor.dtype for tensor in tensors}
    if "complex" in first.dtype and all(tensor.role is not Role.BUFFER for tensor in tensors):
        raise CheckpointError(f"{first.name} is {first.dtype}, which is not averaged. Leave it out with --exclude.")
    if first.dtype not in CASTABLE:
        return tensors[-1]
    dtype = first.dtype if len(types) == 1 else "float64" if "float64" in types else "float32"
    return derive(MEAN, tensors, dtype, first.shape, weights=weights, result=dtype)


def _round_to(result: Exported, dtype: str) -> None:
    """Compute each mean for the type that it is written in, so that it is not rounded to the sources' type first."""

    def retyped(tensor: Tensor) -> Tensor:
        piece = tensor.pieces
        if tensor.name in result.kept or not isinstance(piece, Derived) or piece.operation != MEAN:
            return tensor
        settings = tuple((dict(piece.settings) | {"result": dtype}).items())
        return replace(tensor, dtype=dtype, pieces=replace(piece, settings=settings))

    result.model.tensors = {key: retyped(tensor) for key, tensor in result.model.tensors.items()}
    for adapter in result.adapters:
        adapter.tensors = {key: retyped(tensor) for key, tensor in adapter.tensors.items()}


def _averaged_adapters(terms: Sequence[_Term], weights: tuple[int, ...], warnings: list[str]) -> list[Adapter]:
    if any(".lora_" in name for name in terms[0].export.model.state_dict()):
        warnings.append(
            "LoRA's A and B are averaged one by one. That is near the mean of the merged models only for checkpoints "
            "of one run. For the exact mean, merge each adapter first."
        )
    urls, adapters = [term.url for term in terms], []
    for folder in dict.fromkeys(adapter.folder for term in terms for adapter in term.export.adapters):
        own = [one for term in terms for one in term.export.adapters if one.folder == folder]
        if len(own) < len(terms):
            raise CheckpointError(f"Only some of {some(urls)} have the settings of their LoRA adapter. {_EXPORT_EACH}")
        settings = [json_object(one.config) for one in own]
        if fields := [key for key in _ADAPTER_SCALING if _differ([one.get(key) or None for one in settings])]:
            raise CheckpointError(f"The LoRA adapters of {some(urls)} differ in {some(fields)}. Merge each one first.")
        rows = {key: [one.tensors.get(key) for one in own] for other in own for key in other.tensors}
        tensors = {key: _mean(row, weights) for key, row in refuse_unlike(urls, rows).items()}
        adapters.append(Adapter(folder, own[0].config, tensors))
    return adapters


def _differ(values: Sequence[object]) -> bool:
    return any(value != values[0] for value in values)


def _essential(config: Mapping[str, Any]) -> dict[str, Any]:
    return {k: _essential(v) if isinstance(v, dict) else v for k, v in config.items() if k not in _INCIDENTAL}


def _warn_of_other_configs(lead: _Term, terms: Sequence[_Term]) -> list[str]:
    configs = [_essential(term.export.described_by) for term in terms]
    own = _essential(lead.export.described_by)
    if fields := [key for key in own if _differ([one[key] for one in configs if key in one])]:
        return [f"The sources' configs differ in {some(fields)}. The result has the config of {lead.url}."]
    return []
