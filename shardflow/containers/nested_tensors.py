"""Finds the tensors anywhere in a saved value, even inside objects that are not understood."""

from collections.abc import Iterator
from typing import Any

from shardflow.checkpoint.model import Tensor
from shardflow.checkpoint.values import Record, Storage, View, as_view
from shardflow.containers.stored import Stored

AnyTensor = Stored | View | Tensor
_BRANCHES = (dict, list, tuple, Record, Storage, Stored, Tensor)


def tensors_in(value: Any, key: str = "") -> Iterator[tuple[str, AnyTensor]]:
    """Yield each tensor with its dotted key. A sparse or quantized tensor gives the dense ones that it is made of."""
    pending, seen = [(key, value)], set()
    while pending:
        key, value = pending.pop()
        if isinstance(value, AnyTensor):
            yield key, value
        elif isinstance(value, Storage):
            yield key, View(value, "uint8", 0, (value.nbytes,), (1,))
        elif view := as_view(value):
            yield key, view
        elif id(value) not in seen:
            seen.add(id(value))
            if isinstance(value, Record):
                parts = value.args, value.kwargs, value.state, value.elements, value.items
                pending += [(key, part) for part in parts if part]
            elif isinstance(value, dict | list | tuple):
                items = value.items() if isinstance(value, dict) else enumerate(value)
                pending += [(f"{key}.{name}", item) for name, item in items if isinstance(item, _BRANCHES)][::-1]
