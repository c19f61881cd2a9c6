"""Lays out any checkpoint as DCP, under the keys that `get_state_dict` and `set_state_dict` use."""

import functools
import posixpath
from dataclasses import replace
from typing import Any, cast

from shardflow.checkpoint.layout import LayoutBuilder
from shardflow.checkpoint.leaves import Leaf, Leaves, dotted
from shardflow.checkpoint.merging import KeyPath
from shardflow.checkpoint.model import Checkpoint, Role, Sources
from shardflow.checkpoint.output import Output, Superseded
from shardflow.containers.dcp.metadata import METADATA, pickle_metadata
from shardflow.containers.dcp.writer import add_data
from shardflow.containers.stored import add_leaves
from shardflow.errors import CheckpointError, UsageError
from shardflow.formats.state_dict.data_loader import SKIP_LOADER, loader_ranks
from shardflow.formats.state_dict.state import step_in
from shardflow.formats.state_dict.training_state import settings_for_torch, step_as_tensor, step_of
from shardflow.options.formats import Reading, Reshape
from shardflow.text import counted, format_path, some
from shardflow.transforms.renaming import unpadded
from shardflow.transforms.schedule_free import in_eval_mode


def lay_out_dcp(source: Checkpoint, target: Reshape, reading: Reading) -> Output:
    """Each parameter gets its group's step count, if only that was counted, because torch's Adam needs its own."""
    counted_by_group = {
        name: source.scalars.get(name, {}) | {"step": step}
        for group in source.groups
        for name in group.names
        if (step := step_of(source, group, name)) is not source.scalars.get(name, {}).get("step")
    }
    if not counted_by_group:
        return _lay_out(source, target, reading)
    untouched = replace(source, sources=Sources(list(source.sources.files), source.sources.stripes))
    output = _lay_out(replace(source, scalars=source.scalars | counted_by_group), target, reading)
    output.superseded = Superseded(
        functools.cache(lambda: _lay_out(untouched, target, reading).layout),
        "An earlier release laid out this result, whose step counts are only in the groups.",
    )
    return output


def _lay_out(source: Checkpoint, target: Reshape, reading: Reading) -> Output:
    builder = LayoutBuilder(source.sources, source.tensors.values())
    output = Output(builder.layout, "", "")
    prefixes = (
        target.model_prefix,
        target.optimizer_prefix,
        reading.source_model_prefix,
        reading.source_optimizer_prefix,
    )
    changes = (*prefixes, reading.param_groups, reading.tie or None)
    if source.format == "dcp" and all(value is None for value in changes):
        leaves = cast(Leaves, source.native)
        output.notes.append("The keys are the source's own.")
    else:
        leaves = _leaves(source, target, output)
    ranks = target.dp or source.topology.dp
    metadata = add_data(builder, source, leaves, ranks, output)
    if target.dp and (saved := loader_ranks(source)) not in (None, target.dp):
        output.warnings.append(
            f"torchtitan's data loader stays as it was saved, for DP {saved}. At another size the job needs "
            f"{SKIP_LOADER}, and reads its data from the start. --format torchtitan writes a loader for the new size."
        )
    side_files = {file.path.removeprefix(f"{source.tag}/"): file for file in source.side_files}
    for path, file in side_files.items():
        if not posixpath.basename(path).startswith("zero_to_"):  # DeepSpeed's scripts for its own layout.
            builder.copy_file(path, file)
    builder.add_file(METADATA, pickle_metadata(metadata), entry_point=True)
    output.summary = f"a DCP checkpoint in chunks for {counted(ranks, 'rank')}"
    return output


def _path(given: str | None, default: str) -> KeyPath:
    return tuple(part for part in (default if given is None else given).strip().split(".") if part)


def _leaves(source: Checkpoint, target: Reshape, output: Output) -> Leaves:
    model, optimizer = _path(target.model_prefix, "model"), _path(target.optimizer_prefix, "optimizer")
    if not optimizer or (model and optimizer[: len(model)] == model[: len(optimizer)]):
        raise UsageError("--optimizer-prefix must be a key of its own, outside --model-prefix and not around it.")
    leaves: Leaves = {}
    for name, tensor in source.entries().items():
        add_leaves(leaves, (*model, name), source.module[name] if tensor is None else unpadded(source, tensor))
    source.require_masters()
    if not source.optimizer_is_optional:
        source.require_optimizer()
    if source.zero_stage == 3 and in_eval_mode(source):
        output.warnings.append(
            "Under ZeRO-3 a schedule-free optimizer's eval() changed only its flag, so these are train-mode weights. "
            "After loading, set train_mode to True in each group, before calling train() or eval()."
        )
    if source.settings_problem:
        raise CheckpointError(source.settings_problem)
    if source.optimizer_problem:
        carried = any(".param_groups" in key for key in source.training.values)
        fate = "Its entries are carried under their own keys." if carried else "No job can resume from the result."
        output.warnings.append(f"{source.optimizer_problem}\n{fate}")
    if source.groups:
        add_leaves(leaves, optimizer, _optimizer(source))
    described = [f"the model is under {dotted(model)!r}" if model else "the model's names have no prefix"]
    described += [f"the optimizer under {dotted(optimizer)!r}"] * bool(source.groups)
    if others := _add_other_state(source, leaves, output):
        described.append(f"beside them are {some(others, 12)}")
    output.notes.append(f"In the state dict, {'; '.join(described)}.")
    if source.unpadded_rows:
        output.notes.append(f"Vocabulary padding is removed from {some(source.unpadded_rows)}.")
    if source.differing:
        output.notes.append(f"These differ by rank, and rank 0's are written: {some(source.differing)}.")
    if any((group.settings or {}).get("bias_correction") is False for group in source.groups):
        output.warnings.append("The source's Adam ran without bias correction, which torch's Adam always applies.")
    return leaves


def _optimizer(source: Checkpoint) -> dict[str, Any]:
    state: dict[str, dict[str, Any]] = {}
    for name in (name for group in source.groups for name in group.names):
        scalars = source.scalars.get(name, {})
        state[name] = {key: step_as_tensor(value) if key == "step" else value for key, value in scalars.items()}
    for tensor in source.with_role(Role.STATE):
        state[tensor.name][tensor.state] = unpadded(source, tensor)
    groups = [settings_for_torch(source, group) | {"params": list(group.names)} for group in source.groups]
    return {"state": state, "param_groups": groups}


def _add_other_state(source: Checkpoint, leaves: Leaves, output: Output) -> list[str]:
    """Add the schedulers, counters and the like, and return their top keys."""
    training, others = source.training, Leaves()
    for key, leaf in training.values.items():
        others |= _flattened(key, leaf)
    if source.groups and training.step is not None and step_in(others) is None:  # verl has it only in its scheduler.
        others.setdefault("step", Leaf(("step",), training.step))
    if paths := training.differing:
        output.notes.append(f"These differ by rank, and rank 0's are written: {some(map(format_path, paths))}.")
    output.notes += [f"{state} has no place in DCP, and is left out." for state in training.not_portable]
    branches = {leaf.path[:depth] for leaf in leaves.values() for depth in range(1, len(leaf.path))}
    if taken := [key for key, leaf in others.items() if key in leaves or leaf.path in branches]:
        raise UsageError(
            f"The source also has {some(taken, 3)}, where the model or the optimizer would go. "
            "Choose another --model-prefix or --optimizer-prefix."
        )
    leaves |= others
    return list(dict.fromkeys(str(leaf.path[0]) for leaf in others.values()))


def _flattened(key: str, leaf: Leaf) -> Leaves:
    """Flatten a value that its reader left nested. One that cannot be flattened is pickled whole."""
    flat: Leaves = {}
    try:
        add_leaves(flat, leaf.path, leaf.value)
    except CheckpointError:
        return {key: leaf}
    return {key: flat[dotted(leaf.path)]} if dotted(leaf.path) in flat else flat
