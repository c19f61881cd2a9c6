"""What a checkpoint stores beside its model and its optimizer's tensors, under keys that every format agrees on.

Formats cut nested state at different depths. Here all of it is flattened, also tuples and objects that hold tensors.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from msgspec.structs import replace

from shardflow.checkpoint.merging import PerRank
from shardflow.checkpoint.model import Checkpoint, Role, Tensor
from shardflow.checkpoint.pieces import Whole
from shardflow.checkpoint.values import Record, Storage, as_number, as_view
from shardflow.containers.stored import Stored
from shardflow.errors import CheckpointError

LOSS_SCALER = "optimizer.loss_scaler"
_MAX_DEPTH, _MAX_VALUES = 64, 2_000_000


class Saved(NamedTuple):
    """A tensor, or a value that holds none. A tensor of one element has its number as `value`, if that was read."""

    value: Any
    tensor: Tensor | None = None

    @property
    def is_tensor(self) -> bool:
        return self.tensor is not None and self.value is None


def saved_values(checkpoint: Checkpoint) -> dict[str, Saved]:
    """The training state, the model's entries that are not tensors, and the tensors that have no known role."""
    in_model = checkpoint.state_dict().keys() | checkpoint.aliases.keys()
    entries = [(key, leaf.value) for key, leaf in checkpoint.training.values.items()]
    entries += [(f"module.{name}", value) for name, value in checkpoint.module.items() if name not in in_model]
    entries += [(tensor.name, tensor) for tensor in checkpoint.with_role(Role.OPAQUE)]
    if checkpoint.training.loss_scaler is not None:
        entries.append((LOSS_SCALER, checkpoint.training.loss_scaler))
    return flattened(entries, checkpoint.url)


def flattened(entries: Iterable[tuple[str, Any]], url: str) -> dict[str, Saved]:
    found: dict[str, Saved] = {}
    for key, saved in (leaf for entry in entries for leaf in _leaves(*entry, ())):
        if len(found) > _MAX_VALUES:
            raise CheckpointError(
                f"{url} holds more than {_MAX_VALUES:,} values beside its model, too many to compare."
            )
        while key in found:  # As with the keys 1 and "1".
            key += "'"
        found[key] = saved
    return found


def _leaves(key: str, value: Any, above: tuple[int, ...]) -> Iterator[tuple[str, Saved]]:
    if tensor := _as_tensor(key, value):
        yield key, Saved(as_number(value.record if isinstance(value, Stored) else value), tensor)
    elif id(value) in above:
        yield key, Saved(f"<itself, {len(above) - above.index(id(value))} levels up>")
    elif len(above) > _MAX_DEPTH or (parts := _parts(value)) is None:
        yield key, Saved(value)
    else:
        for name, part in parts:
            yield from _leaves(f"{key}.{name}", part, (*above, id(value)))


def _as_tensor(key: str, value: Any) -> Tensor | None:
    name = f"/{key}"  # No tensor of the model has this name, so no vocabulary padding is cut from it.
    if isinstance(value, Tensor):
        return replace(value, name=name)
    if isinstance(value, Stored):
        return value.named(name, Role.OPAQUE)
    if isinstance(value, Storage):
        return Tensor(name, Role.OPAQUE, "uint8", (value.nbytes,), Whole(value.file, value.offset))
    view = as_view(value)
    return Tensor(name, Role.OPAQUE, view.dtype, view.shape, view.pieces) if view else None


def _parts(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """None for a value that is compared whole."""
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, PerRank):
        return enumerate(value.values)
    if isinstance(value, list | tuple):
        nested = any(isinstance(item, dict | list | tuple | Record | Storage | PerRank) for item in value)
        return enumerate(value) if nested else None
    if not isinstance(value, Record) or not (isinstance(value.state, dict) or _holds_storage(value)):
        return None
    attributes = value.state if isinstance(value.state, dict) else {"<state>": value.state}
    recipe = {"<class>": value.factory, "<args>": value.args, "<kwargs>": value.kwargs, "<elements>": value.elements}
    return [*((name, part) for name, part in recipe.items() if part), *attributes.items(), *value.items]


def _holds_storage(record: Record) -> bool:
    pending: list[Any] = [record]
    seen: dict[int, Any] = {}
    while pending:
        value = pending.pop()
        if isinstance(value, Storage):
            return True
        if isinstance(value, Record | dict | list | tuple) and id(value) not in seen:
            seen[id(value)] = value
            if isinstance(value, Record):
                pending += value.args, value.state, value.kwargs, value.elements, value.items
            else:
                pending += value.values() if isinstance(value, dict) else value
    return False
