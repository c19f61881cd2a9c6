"""torchtitan trains the query, key and value as one parameter, and saves its weight in three parts."""

import re
from collections.abc import Mapping
from typing import Any

from shardflow.checkpoint.model import Checkpoint
from shardflow.containers.stored import Stored

_FUSED = re.compile(r"(.*\.)wqkv(\.weight|\.bias)")


def weights_of(name: str, module: Mapping[str, Any]) -> list[str]:
    """Return the names under which the model's state dict has one of the optimizer's parameters."""
    match = None if name in module else _FUSED.fullmatch(name)
    return [f"{match[1]}{part}{match[2]}" for part in ("wq", "wk", "wv")] if match else [name]


def shape_of(name: str, module: Mapping[str, Any]) -> tuple[int, ...] | None:
    """Return a parameter's shape, or None if the state dict lacks it or its parts cannot be joined by rows."""
    parts = [module.get(part) for part in weights_of(name, module)]
    shapes = [part.shape for part in parts if isinstance(part, Stored)]
    if len(shapes) < len(parts) or len({shape[1:] for shape in shapes}) > 1:
        return None
    return shapes[0] if len(shapes) == 1 else (sum(sum(shape[:1]) for shape in shapes), *shapes[0][1:])


def fused_names(checkpoint: Checkpoint) -> list[str]:
    """Return the optimizer's parameters whose weights are saved in parts."""
    names = (name for group in checkpoint.groups for name in group.names if _FUSED.fullmatch(name))
    weights = checkpoint.state_dict()
    return [name for name in names if name not in weights]
