"""Which format a job writes, and whether the job's other options fit that format."""

import dataclasses
from typing import Any

import msgspec

from shardflow.checkpoint.model import Checkpoint
from shardflow.errors import UsageError
from shardflow.formats import registry
from shardflow.formats.protocol import WritableFormat
from shardflow.options.errors import flag_for, refusal
from shardflow.options.formats import Export, Reshape
from shardflow.text import some

_EXPORT_OPTIONS = ("with_optimizer", "tokenizer")
_LAYOUT_OPTIONS = ("zero_stage", "ds_config", "stage_starts", "partition_method")
_SIZES = ("pp", "tp", "ep")
_PREFIXES = ("model_prefix", "optimizer_prefix")


def target_format(source: Checkpoint, target: Export | Reshape) -> WritableFormat:
    """Return the format to write. An option that it does not declare is refused, so that none is silently ignored."""
    if isinstance(target, Export):
        format, given = _named("export", target.format), [name for name in _EXPORT_OPTIONS if getattr(target, name)]
    else:
        format, given = (
            _for_reshape(source, target),
            [name for name in ("dp", "replicas", "layer_spec") if getattr(target, name)],
        )
        given += _parallel_options(target)
    if unused := [flag_for(name) for name in given if name not in format.options]:
        raise UsageError(f"The {format.name} format has no use for {some(unused)}. Leave it out, or change --format.")
    return format


def _named(verb: str, name: str) -> WritableFormat:
    known = registry.writable(verb)
    if name not in known:
        raise UsageError(f"--format must be one of {', '.join(known)}, not {name!r}.")
    return known[name]


def _parallel_options(target: Reshape) -> list[str]:
    """Return the given options that ask for more than data parallelism."""
    sizes = [name for name in _SIZES if (getattr(target, name) or 1) > 1]
    return [name for name in _LAYOUT_OPTIONS if getattr(target, name)] + sizes


def _for_reshape(source: Checkpoint, target: Reshape) -> WritableFormat:
    """Return the source's own format, unless --format or an option that only DeepSpeed has says otherwise."""
    takers = (name for name, format in registry.writable("reshape").items() if format.takes_over(source, target))
    own, parallel = next(takers, source.format), _parallel_options(target)
    names_deepspeed = target.zero_stage or target.ds_config or (own == "universal" and (parallel or target.dp))
    if not (target.format or names_deepspeed or own in registry.writable("reshape")):
        raise UsageError(
            f"{source.url} is in the {own} format, which reshape does not write. "
            f"Pass --format ({', '.join(registry.writable('reshape'))}), or use `export` to re-shard or cast it."
        )
    format = _named("reshape", target.format or ("deepspeed" if names_deepspeed else own))
    if format.name == "dcp" and parallel:
        raise UsageError(
            f"A DCP checkpoint loads under any parallel layout, so {some(map(flag_for, parallel))} has no "
            "meaning for it. Leave it out, or pass --format deepspeed."
        )
    if unused := [
        flag_for(name) for name in _PREFIXES if getattr(target, name) is not None and name not in format.options
    ]:
        raise UsageError(f"{some(unused)} names a key of a DCP checkpoint. Leave it out, or pass --format dcp.")
    return format


def settings_of(format: WritableFormat, target: Export | Reshape) -> Any:
    """Return the user's `format_settings` as an instance of the format's own dataclass."""
    given, known = dict(target.format_settings), [field.name for field in dataclasses.fields(format.settings)]
    if unknown := [key for key in given if key not in known]:
        remedy = f"Its settings are {', '.join(known)}." if known else "It has none of its own."
        text = f"The {format.name} format has no setting {some(unknown)}. {remedy}"
        raise refusal("{text}", "format_settings", text=text)
    try:  # A value from the command line is text, so the conversion is not strict.
        return msgspec.convert(given, format.settings, strict=False)
    except msgspec.ValidationError as error:
        text = f"The settings of the {format.name} format are not valid: {error}."
        raise refusal("{text}", "format_settings", text=text) from error
