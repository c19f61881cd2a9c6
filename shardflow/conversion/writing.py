"""Prepares a checkpoint as the user asked, and hands it to the target's format to lay out."""

import functools
from dataclasses import replace

from shardflow.checkpoint.account import Account
from shardflow.checkpoint.layout import Layout
from shardflow.checkpoint.model import Checkpoint, Sources
from shardflow.checkpoint.output import Output, Superseded
from shardflow.containers.read_errors import expecting
from shardflow.conversion.exported import Exported, as_first_released, exported
from shardflow.conversion.lora_adapters import take_adapters, with_adapters
from shardflow.conversion.omitted_head import note_omitted_head
from shardflow.conversion.reading import warn_of_unused
from shardflow.conversion.retyping import for_reshape, replace_config
from shardflow.conversion.target_format import settings_of, target_format
from shardflow.conversion.translation import lay_out_translated, needs_translation, regroup_late
from shardflow.errors import CheckpointError, UsageError
from shardflow.formats.library_files import is_diffusers, library_files, with_chat_templates
from shardflow.formats.options import WriteOptions
from shardflow.formats.protocol import Found, WritableFormat
from shardflow.options.formats import Export, Reshape
from shardflow.options.jobs import Source

#: The fields of `Reading` that say how tensors are split, which the source's format or the target's may act on.
_SPLIT_OPTIONS = ("rules", "vocab_size")


def lay_out(
    checkpoint: Checkpoint, found: Found, source: Source, target: Export | Reshape, export: Exported | None = None
) -> Output:
    """`export` is what an export holds, if that is settled already."""
    with expecting(checkpoint.url, "its format prescribes"):
        format = target_format(checkpoint, target)
        settings = settings_of(format, target)
        unused = (name for name in _SPLIT_OPTIONS if name not in found.format.options | format.options)
        warn_of_unused(checkpoint, source.reading, unused, "whose tensors are written as they are")
        given = settings, source.reading, found.root, source.options
        if isinstance(target, Export):
            return _export(checkpoint, format, WriteOptions(target, *given), export)
        is_taken_over = not target.format and format.takes_over(checkpoint, target)
        earlier = _in_own_format(checkpoint, found, source, target) if is_taken_over else None
        retyped = for_reshape(checkpoint, target, found.root)
        checkpoint = retyped.checkpoint
        adapters = take_adapters(checkpoint, found.root)
        options = WriteOptions(replace(target, format=format.name), *given)
        is_translated = needs_translation(checkpoint, format, target)
        if "tie" in found.format.options and not is_translated:
            note_omitted_head(checkpoint, found.root)
        if is_translated:
            output = lay_out_translated(checkpoint, format, replace(options, config=retyped.config))
        else:
            regroup_late(checkpoint, checkpoint.format, options)
            output = format.lay_out(checkpoint, options)
        output = with_adapters(output, adapters)
        output.superseded = output.superseded or earlier
        output.notes[:0], output.warnings[:0] = retyped.notes, retyped.warnings
        if retyped.config and not is_translated:
            replace_config(output.layout, retyped.config)
        return output


def _in_own_format(checkpoint: Checkpoint, found: Found, source: Source, target: Reshape) -> Superseded:
    """The first release kept the source's format where another now takes the reshape over."""
    sources = Sources(list(checkpoint.sources.files), list(checkpoint.sources.stripes))
    untouched = replace(checkpoint, sources=sources, warnings=[], account=Account())
    return Superseded(
        functools.cache(lambda: lay_out(untouched, found, source, replace(target, format=checkpoint.format)).layout),
        "An earlier release laid out this result, whose data loader's state is for the source's number of ranks.",
    )


def _export(
    checkpoint: Checkpoint, format: WritableFormat, options: WriteOptions[Export], export: Exported | None
) -> Output:
    if options.target.with_optimizer:
        checkpoint.require_optimizer()
        if not checkpoint.groups:
            raise CheckpointError(f"{checkpoint.url} holds no optimizer. Leave --with-optimizer out.")
    target, earlier = options.target, None if export else _as_first_released(checkpoint, format, options)
    export = export or exported(checkpoint, target, options.root, options.storage_options)
    files = library_files(checkpoint, options.root, export.described_by)
    options = replace(
        options,
        config=export.config,
        adapters=export.adapters,
        kept=export.kept,
        library_files=with_chat_templates(files, target.tokenizer, options.storage_options)
        if target.tokenizer
        else files,
        is_diffusers=is_diffusers(checkpoint, export.described_by),
    )
    output = format.lay_out(export.model, options)
    if not (target.keep_dtype or target.quantize or target.merge_lora):
        output.superseded = output.superseded or earlier
    output.notes[:0], output.warnings[:0] = export.notes, export.warnings
    if options.target.dtype and _lacks_casts(output.layout, export.model, options):
        raise UsageError(f"The {format.name} format cannot write {options.target.dtype}. Leave --dtype out.")
    return output


def _as_first_released(checkpoint: Checkpoint, format: WritableFormat, options: WriteOptions[Export]) -> Superseded:
    """Laying out adds to a checkpoint's sources, so they are copied now, for a layout that is seldom needed."""
    sources = Sources(list(checkpoint.sources.files), list(checkpoint.sources.stripes))

    @functools.cache
    def lay_out() -> Layout:
        source = replace(checkpoint, sources=sources, warnings=[], account=Account())
        try:
            export = as_first_released(source, options.target, options.root, options.storage_options)
            return format.lay_out(export.model, replace(options, config=export.config, adapters=export.adapters)).layout
        except (CheckpointError, UsageError):  # That release refused the job, so it left no result.
            return Layout(sources)

    return Superseded(
        lay_out,
        "An earlier release began this export, and its result may lack files that the model's library needs, have "
        "wrappers in its names, or have tensors cast that should keep their type.",
    )


def _lacks_casts(layout: Layout, model: Checkpoint, options: WriteOptions[Export]) -> bool:
    """Return whether a format has laid out some of the model's tensors in another type than the user asked for."""
    wanted = {tensor: options.dtype_of(tensor) for tensor in model.state_dict().values()}
    return any(wanted.get(layout.tensors[at], run.dtype) != run.dtype for run in layout.runs for at in run.tensors)
