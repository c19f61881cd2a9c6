"""What an export holds, before it is cut into files. `verify` compares a checkpoint's export with this."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from shardflow.checkpoint.model import Checkpoint
from shardflow.conversion.casts import kept_from_cast, kept_in_fp32, named_tensors
from shardflow.conversion.dequantizing import (
    SETTINGS,
    dequantized,
    find_quantized,
    is_dequantized,
    quantization_of,
    without_settings,
)
from shardflow.conversion.lora_adapters import find_adapters
from shardflow.conversion.model_config import CONFIG, fitted, parts_with_dtype, saved_config
from shardflow.conversion.quantizing import quantized
from shardflow.conversion.translation import given_config, translated, warn_of_other_names
from shardflow.errors import UsageError
from shardflow.formats.adapter_files import WEIGHTS, Adapter
from shardflow.options.formats import Export
from shardflow.settings.files import Document
from shardflow.storage.base import Store
from shardflow.text import some
from shardflow.transforms.renaming import without_padding
from shardflow.transforms.schedule_free import for_evaluation
from shardflow.transforms.selection import all_names, matching, rename, select
from shardflow.transforms.wrappers import COMPILED, HIDDEN, without_wrapper


@dataclass
class Exported:
    #: Under the exported names, without padding, and not yet cast. Its state dict and aliases are the weights.
    model: Checkpoint
    adapters: list[Adapter] = field(default_factory=list)
    #: What config.json is to hold, in place of one that lies beside the checkpoint.
    config: dict[str, Any] | None = None
    #: The names of the tensors that --dtype leaves alone.
    kept: frozenset[str] = frozenset()
    #: The config that describes the model, whether it is written anew or copied. It is empty if there is none.
    described_by: Mapping[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def exported(checkpoint: Checkpoint, options: Export, root: Store, storage_options: Mapping[str, Any]) -> Exported:
    """The source is dequantized first. Filters see its own names, renames and --hf follow, and quantizing is last.

    `root` is the store that the checkpoint was read from. `storage_options` are for the files that `options` names.
    """
    checkpoint.require_masters()
    given, saved, notes = given_config(options, storage_options), saved_config(checkpoint, root), list[str]()
    warnings: list[str] = []
    if options.merge_lora and given and "peft_type" in given.data:  # It describes the adapter, which is merged by now.
        given = None
    if checkpoint.config_changes:
        given = Document(given.name if given else CONFIG, (given.data if given else saved) | checkpoint.config_changes)
    checkpoint = for_evaluation(checkpoint, options.with_optimizer, notes, warnings)
    stated = given.data if given and not quantization_of(saved) else saved
    weights = find_quantized(checkpoint, stated) if options.dtype else []
    source = dequantized(checkpoint, weights, stated, options.dtype, notes) if weights and options.dtype else checkpoint
    patterns = (*options.include, *options.exclude, *(pattern for pattern, _ in options.rename))
    if not any("_wrapped_module" in pattern for pattern in patterns):
        source = _unwrapped(source, HIDDEN, notes)
    result = _mapped(checkpoint, source, options, root, given, storage_options, saved_adapters=True)
    result.notes[:0], result.warnings[:0] = notes, warnings

    config = saved if result.config is None else result.config
    if not options.hf:
        _mend_names(result, has_config=bool(config))
        result.warnings += warn_of_other_names(result.model, config)
    if result.adapters and result.config is None:  # The config beside an adapter is its base's, and is not written.
        changed = config = {}
    else:
        is_whole = not (options.trainable_only or options.include or options.exclude)
        changed = without_settings(config) if weights else config
        changed = changed if options.hf else fitted(changed, result.model, is_whole, result.notes, result.warnings)
    changed = with_types(result, changed, options, bool(weights))
    result.described_by = changed
    result.config = result.config if changed == config else changed
    return result


def as_first_released(
    checkpoint: Checkpoint, options: Export, root: Store, storage_options: Mapping[str, Any]
) -> Exported:
    """What the first release exported: every float is cast, and wrappers and config.json stay as they are."""
    given = given_config(options, storage_options)
    return _mapped(checkpoint, checkpoint, options, root, given, storage_options, saved_adapters=False)


def expected_in(
    result: Checkpoint, checkpoint: Checkpoint, options: Export, root: Store, storage_options: Mapping[str, Any]
) -> Exported:
    """What `result`, an export of the checkpoint, should hold. Wrappers that the first release left are no fault."""
    expected = exported(checkpoint, options, root, storage_options)
    names, wanted = all_names(result), all_names(expected.model)
    if any(name not in wanted and (HIDDEN.search(name) or COMPILED.search(name)) for name in names):
        earlier = as_first_released(checkpoint, options, root, storage_options)
        earlier.kept = frozenset(n for n in names if COMPILED.sub("", HIDDEN.sub("", n)) in expected.kept)
        return earlier
    return expected


def _unwrapped(source: Checkpoint, wrapper: re.Pattern[str], notes: list[str]) -> Checkpoint:
    if parts := {match[0] for name in all_names(source) for match in wrapper.finditer(name)}:
        notes.append(f"The wrapper {some(sorted(part[:-1] for part in parts))} is removed from the names.")
    return without_wrapper(source, wrapper)


def _mend_names(result: Exported, has_config: bool) -> None:
    """A config.json describes the bare model. Without one, the user may well load into a compiled model again."""
    if has_config:
        result.model = _unwrapped(result.model, COMPILED, result.notes)
    names = all_names(result.model)
    wrappers = ["_orig_mod."] * any(map(COMPILED.search, names))
    if has_config:
        wrappers += [first for first in ("module.", "_forward_module.") if all(n.startswith(first) for n in names)]
    result.warnings += [
        f"The names hold the wrapper {part[:-1]}, so the bare model will not load them. To remove it, pass "
        f"--rename {part}="
        for part in wrappers
    ]


def with_types(result: Exported, config: dict[str, Any], options: Export, was_quantized: bool) -> dict[str, Any]:
    """Settle which tensors are cast and which are quantized, and return the config that says so."""
    if not (options.dtype or options.quantize):
        result.warnings += ["--keep-dtype has no effect without --dtype or --quantize."] * bool(options.keep_dtype)
        return config
    tensors = named_tensors(result.model)
    spared = {tensors[name].name for name in matching("--keep-dtype", options.keep_dtype, tensors)}
    if was_quantized and not options.quantize and (codes := [n for n in spared if is_dequantized(tensors[n])]):
        raise UsageError(
            f"--keep-dtype matches quantized weights, and --dtype dequantizes them all: {some(sorted(codes), 3)}. "
            "Narrow the pattern, or leave --dtype out."
        )
    if options.dtype:
        said = result.notes, result.warnings
        result.kept = kept_from_cast(tensors, config, options.dtype, options.keep_dtype, *said)
        # An adapter's tensors go by the source's names, which a rename may have changed.
        kept = {tensors[name].pieces for name in result.kept}
        result.kept |= {t.name for adapter in result.adapters for t in adapter.tensors.values() if t.pieces in kept}
        config = parts_with_dtype(config, options.dtype)
    if options.quantize:
        wide = (name for name in tensors if any(re.search(glob, name) for glob in kept_in_fp32(config, "bfloat16")))
        result.model, settings = quantized(result.model, {*spared, *wide}, result.notes, result.warnings)
        result.kept |= result.model.state_dict().keys() - tensors.keys()
        if not config:
            lacking = "The result has no config.json to hold the quantization_config that loaders need."
            result.warnings.append(f"{lacking} Give the model's with --model-config.")
        config = config and config | {SETTINGS: settings}
    return config


def _mapped(
    checkpoint: Checkpoint,
    source: Checkpoint,
    options: Export,
    root: Store,
    given: Document | None,
    storage_options: Mapping[str, Any],
    saved_adapters: bool,
) -> Exported:
    """Apply filters, renames and --hf. `source` has the checkpoint's tensors, as earlier steps have left them."""
    selected = select(source, options.trainable_only, options.include, options.exclude)
    result = Exported(selected)
    result.model = rename(selected, options.rename, result.warnings)
    if options.hf:
        hub = translated(result.model, checkpoint, root, "hub", options, given, storage_options)
        result.model, result.config, result.notes = hub.checkpoint, hub.config, hub.notes
        result.warnings += hub.warnings
    else:
        _add_adapters(result, source, selected, root, given, saved_adapters)
    if padded := list(result.model.unpadded_rows):
        result.notes.append(f"Vocabulary padding is removed from {some(padded)}.")
        result.model = without_padding(result.model)
    if result.model.differing:
        result.notes.append(f"These differ by rank, and rank 0's are exported: {some(result.model.differing)}.")
    return result


def _add_adapters(
    result: Exported, whole: Checkpoint, selected: Checkpoint, root: Store, given: Document | None, as_saved: bool
) -> None:
    config = None
    if given and "peft_type" in given.data:
        config = json.dumps(given.data, indent=2).encode()
    elif given and "model_type" in given.data:
        result.config = given.data
    elif given:
        raise given.error((), "without --hf, --model-config must be a whole config.json or adapter_config.json.")
    adapters = find_adapters(whole, root, result.warnings, config or whole.adapter_config, as_saved)
    if given and config and not adapters:
        why = result.warnings[-1] if result.warnings else f"{whole.url} holds no LoRA tensors."
        raise UsageError(f"--model-config {given.name} does not fit the checkpoint. {why}")
    stored = all_names(whole)
    removed = set(stored.values()) - {stored[name] for name in selected.state_dict()}
    trained = {name for group in whole.groups for name in group.names}
    for adapter in adapters:
        needed = (tensor.name for key, tensor in adapter.tensors.items() if tensor.name in trained or ".lora_" in key)
        if lacking := [name for name in needed if name in removed]:
            result.warnings.append(f"No {WEIGHTS} is written, since part of the adapter is left out: {some(lacking)}.")
        else:
            result.adapters.append(adapter)
