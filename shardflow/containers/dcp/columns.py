"""Gathers the chunks of a `.metadata` into columns while it is unpickled.

torch pickles a dozen objects for each chunk, and a large job has millions of chunks. In columns one takes 50 bytes.
"""

from array import array
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import msgspec

from shardflow.checkpoint.values import Record, as_shape
from shardflow.containers.dcp.chunks import Chunks, Shape
from shardflow.containers.pickles.folding import Folding
from shardflow.containers.pickles.limits import too_large
from shardflow.errors import CheckpointError, UnsupportedError
from shardflow.storage.base import is_inside

MAX_CHUNKS = 16_000_000
MAX_KEYS = 2_000_000
#: Ranks cut tensors at the same places, so a job has far fewer different corners and sizes than chunks.
_MAX_NUMBERS_IN_SHAPES = 16_000_000
_MAX_AXES = 32


class _Box(msgspec.Struct, gc=False):
    corner: Shape
    sizes: Shape


class _Index(msgspec.Struct, frozen=True, gc=False):
    key: str
    corner: Shape | None


class _Info(msgspec.Struct, gc=False):
    path: str
    offset: int
    length: int
    transforms: str


class TensorEntry(msgspec.Struct):
    """`corners` and `sizes` include those of empty chunks."""

    dtype: str
    shape: Shape
    corners: list[Shape]
    sizes: list[Shape]


@dataclass(slots=True)
class _Places:
    """Where one key's archives lie. A value that is no tensor has the corner None."""

    corners: list[Shape | None] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)
    offsets: "array[int]" = field(default_factory=lambda: array("q"))
    lengths: "array[int]" = field(default_factory=lambda: array("q"))


class Columns:
    """Pass `folding` to the unpickler. It leaves a `TensorEntry` for each tensor, and takes `storage_data`'s items."""

    def __init__(self, folder: str) -> None:
        """The paths in the metadata are relative to `folder`."""
        self._folder = folder
        self._shapes: dict[Shape, Shape] = {}
        self._paths: dict[str, str] = {}
        self._places: dict[str, _Places] = defaultdict(_Places)
        self._numbers = self._listed = self._placed = 0

    def folding(self) -> Folding:
        states = {
            "ChunkStorageMetadata": lambda state: _Box(self._shape(state["offsets"]), self._shape(state["sizes"])),
            "TensorStorageMetadata": self._entry,
            "MetadataIndex": self._index,
            "_StorageInfo": _info,
            # Megatron also saves each rank's plan, which describes every chunk once more.
            "WriteItem": lambda state: None,
            "SavePlan": lambda state: None,
        }
        return Folding({"Size": lambda args: args[0]}, states, self._take_places)

    def chunks(self, key: str, corners: list[Shape] | None, sizes: list[Shape]) -> Chunks:
        """Return a key's chunks at these corners, or without corners its one value. This frees its places."""
        places = self._places.pop(key, None) or _Places()
        if corners == places.corners and len(set(corners)) == len(corners):
            return Chunks(corners, sizes, places.paths, places.offsets, places.lengths)
        known = {corner: row for row, corner in enumerate(places.corners)}
        try:
            rows = [known[None]] if corners is None else [known[corner] for corner in corners]
        except KeyError as error:
            at = "" if corners is None else f" at {list(error.args[0])}"
            raise CheckpointError(f"it gives no file for {key}{at}") from None
        offsets, lengths = (array("q", [column[row] for row in rows]) for column in (places.offsets, places.lengths))
        return Chunks([()] if corners is None else corners, sizes, [places.paths[r] for r in rows], offsets, lengths)

    def _shape(self, value: Any) -> Shape:
        try:
            if len(value) <= _MAX_AXES:
                sum(value)  # It fails for nested tuples, which are not safe to hash.
                return self._shapes[value]
        except (TypeError, KeyError):
            pass
        shape = as_shape(value)
        if shape is None:
            raise CheckpointError("it has a size or an offset that is not a list of whole numbers")
        self._numbers += len(shape)
        if self._numbers > _MAX_NUMBERS_IN_SHAPES:
            raise too_large("the number of values in its shapes", _MAX_NUMBERS_IN_SHAPES)
        return self._shapes.setdefault(shape, shape)

    def _entry(self, state: dict[str, Any]) -> TensorEntry:
        properties, boxes = state["properties"].state, state["chunks"]
        self._listed += len(boxes) + 1
        if self._listed > MAX_CHUNKS:
            raise too_large("the number of its chunks", MAX_CHUNKS)
        dtype = (properties["dtype"] if isinstance(properties, dict) else properties[0]).name
        if not all(type(box) is _Box for box in boxes):
            raise CheckpointError("it lists something other than chunks for a tensor")
        shared = self._shape(state["size"])
        # A tensor keeps its own tuple: a pickle that is written from it depends on which shapes are one object.
        return TensorEntry(
            dtype, as_shape(state["size"]) or shared, [b.corner for b in boxes], [b.sizes for b in boxes]
        )

    def _index(self, state: dict[str, Any]) -> _Index:
        key, corner = state["fqn"], state.get("offset")
        if type(key) is not str:
            raise CheckpointError("it has a key that is not text")
        return _Index(key, None if corner is None else self._shape(corner))

    def _take_places(self, items: list[Any]) -> list[Any]:
        if not items or type(items[0]) is not _Index:
            return items
        self._placed += len(items) // 2
        if self._placed > MAX_CHUNKS:
            raise too_large("the number of its chunks", MAX_CHUNKS)
        for index, info in zip(items[::2], items[1::2], strict=True):
            if type(info) is Record:  # A storage writer of the job's own may have its own class.
                info = _info(info.state)
            if type(index) is not _Index or type(info) is not _Info:
                raise CheckpointError("its storage_data holds something other than the places of chunks")
            if info.transforms:
                raise UnsupportedError(
                    f"{index.key} was saved through {info.transforms}, so it cannot be read by byte range; "
                    "load the checkpoint and save it again without extensions"
                )
            if info.offset < 0 or info.length < 0:
                raise CheckpointError(f"it gives {index.key} an offset or a length that is not a whole number")
            places = self._places[index.key]
            places.corners.append(index.corner)
            places.paths.append(self._paths.get(info.path) or self._new_path(index.key, info.path))
            places.offsets.append(info.offset)
            places.lengths.append(info.length)
        if len(self._places) + len(self._paths) > MAX_KEYS:
            raise too_large("the number of its keys and files", MAX_KEYS)
        return []

    def _new_path(self, key: str, path: str) -> str:
        if not is_inside(path) or not path.isprintable():
            raise CheckpointError(f"it puts {key} in {path!a}, outside its folder")
        return self._paths.setdefault(path, f"{self._folder}/{path}" if self._folder else path)


def _info(state: dict[str, Any]) -> _Info:
    path, offset, length = state["relative_path"], state["offset"], state["length"]
    if type(path) is not str:
        raise CheckpointError("it has a path that is not text")
    if not type(offset) is type(length) is int:
        offset = length = -1
    transforms = state.get("transform_descriptors")
    return _Info(path, offset, length, "".join(transforms[:1]) if transforms else "")
