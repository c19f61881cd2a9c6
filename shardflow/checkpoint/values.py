"""Training state as inert values: what a pickle describes, without importing or calling any of it."""

import math
import struct
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardflow.checkpoint.dtypes import DTYPES, itemsize
from shardflow.checkpoint.pieces import Whole, row_major_strides, span
from shardflow.errors import CheckpointError


@dataclass(frozen=True, slots=True)
class Global:
    """A class, function or constant, by name."""

    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


@dataclass(eq=False, slots=True)
class Record:
    """An object as its recipe: call `factory(*args)` (or its `__new__`), add the items, set the state."""

    factory: Any
    args: tuple[Any, ...] = ()
    state: Any = None
    new: bool = False
    kwargs: dict[str, Any] | None = None
    elements: list[Any] = field(default_factory=list)
    items: list[tuple[Any, Any]] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class Storage:
    """A torch storage in a source file. `data` is filled in for the tiny ones whose value is needed."""

    kind: Global
    device: str
    numel: int
    file: int
    offset: int
    nbytes: int
    crc: int | None
    data: bytes | None = None


class View(NamedTuple):
    """A torch tensor: `offset` and `strides` count elements of its storage."""

    storage: Storage
    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def byte_offset(self) -> int:
        return self.storage.offset + self.offset * itemsize(self.dtype)

    @property
    def pieces(self) -> Whole:
        axes = zip(self.shape, self.strides, row_major_strides(self.shape), strict=True)
        in_order = self.numel == 0 or all(size == 1 or actual == plain for size, actual, plain in axes)
        return Whole(self.storage.file, self.byte_offset, None if in_order else self.strides)


SIZE = Global("torch", "Size")
REBUILD_TYPED = Global("torch._utils", "_rebuild_tensor_v2")
REBUILD_UNTYPED = Global("torch._utils", "_rebuild_tensor_v3")
STORAGE_DTYPES = {dtype.storage: dtype.name for dtype in DTYPES.values() if dtype.storage}
_WITH_ATTRIBUTES = Global("torch._tensor", "_rebuild_from_type_v2")
_PARAMETERS = (
    Global("torch._utils", "_rebuild_parameter"),
    Global("torch._utils", "_rebuild_parameter_with_state"),
)
_SETS = {Global(module, name) for module in ("__builtin__", "builtins") for name in ("set", "frozenset")}
_NUMBER_FORMATS = {"float32": "<f", "float64": "<d", "float16": "<e", "int64": "<q", "int32": "<i"}


def as_view(value: Any) -> View | None:
    """The dense tensor that a value describes, if it is one."""
    if not isinstance(value, Record) or not value.args:
        return None
    factory, args = value.factory, value.args
    if factory in _PARAMETERS:
        return as_view(args[0])
    if factory == _WITH_ATTRIBUTES and len(args) == 4 and isinstance(args[2], tuple):
        factory, args = args[0], args[2]
    if factory not in (REBUILD_TYPED, REBUILD_UNTYPED) or len(args) < 6 or not isinstance(args[0], Storage):
        return None
    storage, offset, shape, strides = args[0], args[1], as_shape(args[2]), as_shape(args[3])
    if factory == REBUILD_TYPED:
        dtype, flags = STORAGE_DTYPES.get(storage.kind.name), args[6:]
    else:
        dtype, flags = getattr(args[6], "name", None) if args[6:] else None, args[7:]
    if dtype not in DTYPES or any(flags):  # A flag marks a lazily negated or conjugated view.
        return None
    if shape is None or strides is None or len(shape) != len(strides) or type(offset) is not int or offset < 0:
        raise CheckpointError("a tensor has a malformed shape, stride or offset")
    if 0 not in shape and (offset + span(shape, strides)) * itemsize(dtype) > storage.nbytes:
        raise CheckpointError(f"a tensor of shape {list(shape)} runs past the end of its storage")
    return View(storage, dtype, offset, shape, strides)


def as_shape(value: Any) -> tuple[int, ...] | None:
    """A `torch.Size` or a plain tuple of sizes."""
    if isinstance(value, Record) and value.factory == SIZE and len(value.args) == 1:
        value = value.args[0]
    if isinstance(value, tuple | list) and all(type(size) is int and size >= 0 for size in value):
        return tuple(value)
    return None


def as_number(value: Any) -> int | float | None:
    """A number, or the one element of a tensor whose bytes were read."""
    if isinstance(value, int | float):
        return value
    view = as_view(value)
    if view and view.numel == 1 and view.storage.data and view.dtype in _NUMBER_FORMATS:
        at = view.offset * itemsize(view.dtype)
        number: float = struct.unpack_from(_NUMBER_FORMATS[view.dtype], view.storage.data, at)[0]
        return number
    return None


def as_json(value: Any) -> Any:
    """Settings as plain data. What JSON has no form for becomes its type's name in angle brackets."""
    if isinstance(value, dict):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if value is None or isinstance(value, str):
        return value
    number = as_number(value)
    if number is None:
        return f"<{type_name(value)}>"
    return number if math.isfinite(number) else str(number)


def type_name(value: Any) -> str:
    if isinstance(value, Record):
        return "tensor" if as_view(value) else str(value.factory) if isinstance(value.factory, Global) else "object"
    return "dict" if isinstance(value, dict) else "None" if value is None else type(value).__name__


def same(left: Any, right: Any, seen: set[tuple[int, int]] | None = None) -> bool:
    """Equality of two ranks' values. Tensors compare by checksum; without one they count as different."""
    if left is right:
        return True
    if type(left) is not type(right):
        return False
    if isinstance(left, Storage):
        if left.data is not None and right.data is not None:
            return bool(left.kind == right.kind and left.data == right.data)
        known = left.crc is not None
        return known and (left.kind, left.nbytes, left.crc) == (right.kind, right.nbytes, right.crc)
    if not isinstance(left, Record | dict | list | tuple):
        return bool(left == right) or (left != left and right != right)
    seen = set() if seen is None else seen
    if not isinstance(left, tuple):  # Only a mutable value can hold itself.
        if (id(left), id(right)) in seen:
            return True
        seen.add((id(left), id(right)))
    if isinstance(left, Record):
        return same(_recipe(left), _recipe(right), seen)
    if isinstance(left, dict):
        return same(tuple(left.items()), tuple(right.items()), seen)
    return len(left) == len(right) and all(same(a, b, seen) for a, b in zip(left, right, strict=True))


def _recipe(record: Record) -> tuple[Any, ...]:
    args = record.args
    if isinstance(record.factory, Global) and record.factory in _SETS and args and isinstance(args[0], list):
        args = tuple(sorted(args[0], key=repr))  # A set's order differs from process to process.
    return record.factory, args, record.state, record.kwargs, record.elements, record.items
