"""Reads `module`, the model's own state dict: working weights, frozen weights, buffers and ties."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shardflow.checkpoint.boxes import ceil_div
from shardflow.checkpoint.merging import PerRank, state_of_rank
from shardflow.checkpoint.model import Role, Tensor
from shardflow.checkpoint.pieces import Striped
from shardflow.checkpoint.values import View, as_shape, as_view
from shardflow.containers.torch_zip.reader import Archive
from shardflow.errors import CheckpointError
from shardflow.formats.deepspeed.checkpoint import DeepSpeedCheckpoint
from shardflow.text import some
from shardflow.transforms.wrappers import HIDDEN

_LORA = re.compile(r"(.+)\.lora_(?:embedding_)?A\.[^.]+(?:\.weight)?")


def entries(module: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Megatron nests its state dict; its keys are joined with dots."""
    for key, value in module.items():
        if isinstance(value, dict) and not str(key).endswith("_extra_state"):
            yield from entries(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def module_views(checkpoint: DeepSpeedCheckpoint) -> dict[str, View]:
    """Rank 0's tensors, in the model's order."""
    module = state_of_rank(checkpoint.native.model_state["module"], 0)
    return {name: view for name, value in entries(module) if (view := as_view(value))}


def read_shapes(shapes: Any, key: str, file: str) -> dict[str, tuple[int, ...]]:
    read = {name: as_shape(shape) for name, shape in shapes.items()} if isinstance(shapes, dict) else {None: None}
    valid = {name: shape for name, shape in read.items() if isinstance(name, str) and shape is not None}
    if len(valid) < len(read):
        raise CheckpointError(f"{file}: {key} does not map names to shapes, so the file is damaged or was edited.")
    return valid


def shared_views(views: Mapping[str, View], preferred: Mapping[str, Any]) -> dict[str, str]:
    """Ties that show as one tensor under two names. 0.9.5 and stage 0 record them in no other way."""
    owners: dict[View, str] = {}
    for name in sorted(views, key=lambda name: name not in preferred):
        if views[name].numel:
            owners.setdefault(views[name], name)
    return {
        name: owners[view] for name, view in views.items() if owners.get(view, name) != name and name not in preferred
    }


def parameter_views(checkpoint: DeepSpeedCheckpoint, views: Mapping[str, View]) -> dict[str, View]:
    """Whole working weights: neither buffers nor second names."""
    buffers = set(checkpoint.native.model_state.get("buffer_names") or ())
    kept = {name: view for name, view in views.items() if name not in buffers and not name.endswith("_extra_state")}
    aliases = shared_views(kept, {})
    return {name: view for name, view in kept.items() if name not in aliases}


def read_module(
    checkpoint: DeepSpeedCheckpoint,
    archives: Sequence[Archive],
    views: Mapping[str, View],
    trained: Mapping[str, tuple[int, ...]],
) -> None:
    """`trained` gives the shapes of the parameters that the optimizer holds."""
    state, file = archives[0].value, f"{checkpoint.url}/{archives[0].name}"
    frozen_shapes = state.get("frozen_param_shapes")
    frozen = read_shapes(frozen_shapes or {}, "frozen_param_shapes", file)
    buffers = set(state.get("buffer_names") or ())
    recorded = dict(state.get("shared_params") or {})
    partitioned = checkpoint.native.stage == 3
    if partitioned:
        aliases = {alias: name for alias, name in recorded.items() if alias not in trained and alias not in frozen}
    else:
        parameters = {name: view for name, view in views.items() if name not in buffers}
        aliases = shared_views(parameters, {**trained, **frozen})

    for name, view in views.items():
        if name in trained:
            checkpoint.native.working_dtypes[name] = view.dtype
            if partitioned:
                continue
            if view.shape != trained[name]:
                raise CheckpointError(
                    f"{file}: {name} has shape {list(view.shape)} in the module but {list(trained[name])} "
                    "in the optimizer, so the file is damaged or was edited."
                )
            role = Role.WEIGHT
        elif name in aliases or (partitioned and name in frozen):
            continue
        elif name in buffers or name.endswith("_extra_state"):
            role = Role.BUFFER
        elif partitioned and not view.numel:
            checkpoint.native.missing.append(name)
            continue
        else:
            is_frozen = name in frozen or (frozen_shapes is None and not partitioned)
            role = Role.FROZEN if is_frozen else Role.BUFFER
        checkpoint.add(Tensor(name, role, view.dtype, view.shape, view.pieces))
    for name, shape in frozen.items():
        if not checkpoint.find(Role.FROZEN, name):
            checkpoint.add(_frozen_from_fragments(checkpoint, archives, name, shape, views.get(name)))

    stored = {*trained, *(tensor.name for tensor in checkpoint.tensors.values())}
    checkpoint.aliases = {alias: name for alias, name in aliases.items() if name in stored}
    # With frozen weights left out, a tie is dropped under its first name and may survive under its second.
    for alias, name in recorded.items():
        if name not in stored and name not in views and alias in stored and not partitioned and views[alias].numel:
            checkpoint.aliases[name] = alias
        elif name not in stored and name not in checkpoint.aliases and partitioned:
            checkpoint.native.missing += [name, alias]
    checkpoint.differing = [
        name for name, value in entries(checkpoint.native.model_state["module"]) if isinstance(value, PerRank)
    ]
    _report_gaps(checkpoint, views, trained, stored | checkpoint.aliases.keys())
    left_out = checkpoint.native.stage >= 2 or checkpoint.native.missing or checkpoint.aliases.keys() - views.keys()
    checkpoint.native.has_all_frozen = frozen_shapes is not None or not left_out
    if not checkpoint.native.has_all_frozen and not checkpoint.native.missing and "frozen_param_shapes" in state:
        checkpoint.warnings.append(
            "The checkpoint was saved with exclude_frozen_parameters, and does not name what it left out. "
            "The result lacks those frozen weights too: load them from the base model."
        )


def _frozen_from_fragments(
    checkpoint: DeepSpeedCheckpoint,
    archives: Sequence[Archive],
    name: str,
    shape: tuple[int, ...],
    placeholder: View | None,
) -> Tensor:
    width = ceil_div(math.prod(shape), len(archives))
    fragments = []
    for archive in archives:
        view = as_view((archive.value.get("frozen_param_fragments") or {}).get(name))
        if view and archive is archives[0] and view.shape == shape:
            return Tensor(name, Role.FROZEN, view.dtype, shape, view.pieces)
        if view is None or view.shape != (width,) or view.pieces.strides:
            found = f"shape {list(view.shape)}" if view else "nothing"
            raise CheckpointError(
                f"{checkpoint.url}/{archive.name} should hold {width:,} elements of the frozen weight {name}, "
                f"but holds {found}. The file is damaged, or comes from another run."
            )
        fragments.append(view)
    dtypes = {view.dtype for view in fragments}
    if len(dtypes) > 1 or (dtypes == {"int8"} and placeholder and placeholder.dtype != "int8"):
        raise CheckpointError(
            f"{checkpoint.url}: the frozen weight {name} is stored as {some(sorted(dtypes))}, not in the model's type. "
            "Quantized weights (zero_quantized_nontrainable_weights) lack their scales, and cannot be read."
        )
    stripes = checkpoint.sources.add_stripes([(view.storage.file, view.byte_offset) for view in fragments])
    return Tensor(name, Role.FROZEN, dtypes.pop(), shape, Striped(stripes, width))


def _report_gaps(
    checkpoint: DeepSpeedCheckpoint, views: Mapping[str, View], trained: Mapping[str, Any], stored: set[str]
) -> None:
    bases = [f"{match[1]}.base_layer.weight" for name in trained if (match := _LORA.fullmatch(name))]
    # Older PEFT keeps the base under the layer's own name.
    checkpoint.native.missing += [name for name in bases if not {name, name.replace(".base_layer.", ".")} & stored]
    # The optimizer's names keep the wrapper of activation checkpointing, which the state dict's leave out.
    unwrapped = {HIDDEN.sub("", name) for name in stored}
    missing = checkpoint.native.missing = list(dict.fromkeys(checkpoint.native.missing))
    missing = [name for name in missing if name not in unwrapped]
    if missing:
        checkpoint.warnings.append(
            f"The checkpoint never stored these weights: {some(missing, 12)}. "
            "Any other frozen weight, such as the rest of a LoRA base, is absent too. The base model has it."
        )
    if unlisted := [name for name in trained if name not in views and HIDDEN.sub("", name) not in views]:
        checkpoint.warnings.append(
            f"The optimizer names parameters that the state dict does not: {some(unlisted, 3)}. "
            "Their masters keep the optimizer's names."
        )
    module = state_of_rank(checkpoint.native.model_state["module"], 0)
    if others := [name for name, value in entries(module) if name not in views and value is not None]:
        checkpoint.warnings.append(
            f"These entries of the state dict are not dense tensors: {some(others)}. "
            "A reshape carries them; an export leaves them out."
        )
