"""What `reshape --dtype` does to a model before any format lays it out: it dequantizes and casts its weights."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from shardflow.checkpoint.dtypes import CASTABLE
from shardflow.checkpoint.layout import Layout, LayoutBuilder, Region
from shardflow.checkpoint.model import Checkpoint, Role
from shardflow.conversion.casts import kept_from_cast, named_tensors
from shardflow.conversion.dequantizing import dequantized, find_quantized, without_settings
from shardflow.conversion.model_config import CONFIG, saved_config, with_dtype
from shardflow.errors import UsageError
from shardflow.options.formats import Reshape
from shardflow.storage.base import Store
from shardflow.text import some
from shardflow.transforms.operations import CAST, derive


@dataclasses.dataclass
class Retyped:
    checkpoint: Checkpoint
    #: What config.json is to hold, if the source's no longer describes the model.
    config: dict[str, Any] | None = None
    notes: list[str] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)


def for_reshape(checkpoint: Checkpoint, target: Reshape, root: Store) -> Retyped:
    """Return the checkpoint in the type that a job will train. `verify` compares a reshape with this."""
    result = Retyped(checkpoint)
    # Such a checkpoint's format writes much of it back from what only that format knows.
    is_training = bool(checkpoint.groups) or checkpoint.native is not None
    if is_training and target.dtype:
        raise UsageError(
            f"--dtype is for a model's weights alone, and {checkpoint.url} is a training checkpoint. "
            "Leave --dtype out, or export the weights with it and reshape that export."
        )
    if is_training or not (target.dtype or any(t.dtype not in CASTABLE for t in checkpoint.tensors.values())):
        return result
    config = saved_config(checkpoint, root)
    weights = find_quantized(checkpoint, config)
    if not target.dtype:
        if weights:
            problem = (
                f"{checkpoint.url} is quantized, and no job can train its codes: {some((w.name for w in weights), 3)}. "
                "Pass --dtype bf16 to dequantize them on the way."
            )
            if target.format != "dcp" or target.hf:  # Plain DCP holds codes and scales under their own names.
                raise UsageError(problem)
            result.warnings.append(problem)
        return result
    changed = with_dtype(config, target.dtype)
    if weights:
        checkpoint = dequantized(checkpoint, weights, config, target.dtype, result.notes)
        changed = without_settings(changed)
    tensors = named_tensors(checkpoint)
    kept = kept_from_cast(tensors, config, target.dtype, (), result.notes, result.warnings)
    result.checkpoint = _cast(checkpoint, target.dtype, kept)
    result.config = None if changed == config else changed
    return result


def _cast(checkpoint: Checkpoint, dtype: str, kept: frozenset[str]) -> Checkpoint:
    result = dataclasses.replace(checkpoint, tensors={}, module=dict(checkpoint.module))
    for tensor in checkpoint.tensors.values():
        if tensor.dtype in CASTABLE - {dtype} and tensor.name not in kept:
            tensor = derive(CAST, [tensor], dtype, tensor.shape)
            checkpoint.account.compute([tensor.name], f"cast to {dtype}")
        result.add(tensor)
    result.module |= {name: tensor for name, tensor in result.entries().items() if tensor}
    return result


def replace_config(layout: Layout, config: Mapping[str, Any]) -> None:
    """Wherever a format has laid out a copy of the source's config.json, write this one instead."""
    builder = LayoutBuilder(layout.sources, ())
    builder.layout = layout
    for file in layout.files:
        if file.path.rpartition("/")[2] == CONFIG and len(file.segments) == 1:
            (segment,) = file.segments
            if isinstance(segment, Region) and layout.tensors[layout.runs[segment.run].tensors[0]].role is Role.OPAQUE:
                file.size, file.offsets, file.segments = 0, [], []
                builder.append(file, json.dumps(config, indent=2).encode() + b"\n")
