"""DCP's `.metadata`, a pickle of torch's dataclasses, as plain records and back."""

import math
import pickle
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

from shardflow.checkpoint.dtypes import DTYPES, itemsize
from shardflow.checkpoint.leaves import dotted
from shardflow.checkpoint.merging import KeyPath
from shardflow.checkpoint.model import Role
from shardflow.checkpoint.values import SIZE, Global, Record
from shardflow.containers.dcp.chunks import Chunk, Chunks, Range, Shape
from shardflow.containers.dcp.columns import Columns, TensorEntry
from shardflow.containers.pickles.pickling import Stream, pickle_value
from shardflow.containers.pickles.unpickling import CutShort, unpickle
from shardflow.containers.read_errors import refuse_lfs_pointer
from shardflow.containers.stored import check_name, check_tensor
from shardflow.errors import CheckpointError, IncompleteCheckpointError, UnsupportedError

__all__ = ["METADATA", "Chunk", "Item", "Metadata", "Range", "parse_metadata", "pickle_metadata"]

METADATA = ".metadata"

_MODULE = "torch.distributed.checkpoint.metadata"
_STORAGE_INFO = Global("torch.distributed.checkpoint.filesystem", "_StorageInfo")
#: An attribute that torch ignores, for what a state dict cannot say.
_OWN_ATTRIBUTE = "shardflow"
_OWN_VERSION = 1


@dataclass
class Item:
    """A tensor and its chunks. Without a `dtype` it is any other value, saved as one chunk with no shape."""

    path: KeyPath
    dtype: str | None
    shape: Shape
    chunks: Chunks | list[Chunk]
    #: Whether it was saved in several chunks, even if all but one are empty.
    sharded: bool = False


@dataclass
class Metadata:
    items: dict[str, Item] = field(default_factory=dict)
    #: Which of the model's names are frozen weights or buffers. Only shardflow records this.
    roles: dict[str, Role] = field(default_factory=dict)


def parse_metadata(data: bytes, folder: str) -> Metadata:
    """`folder` is where it lies. Empty chunks are left out, since several can share a corner and so an address."""
    if not data:
        raise IncompleteCheckpointError("it is empty")
    refuse_lfs_pointer(data)
    columns = Columns(folder)
    try:
        saved, _ = unpickle(data, _no_storage, columns.folding())
    except CheckpointError as error:
        if isinstance(error.__cause__, CutShort) and data.startswith(pickle.PROTO):
            raise IncompleteCheckpointError(f"it is cut short or damaged: it ends after {len(data):,} bytes") from None
        raise
    if not isinstance(saved, Record) or not isinstance(saved.state, dict) or "state_dict_metadata" not in saved.state:
        raise CheckpointError("it is not the metadata of a DCP checkpoint")
    paths = saved.state.get("planner_data")
    paths = paths if isinstance(paths, dict) else {}
    metadata = Metadata()
    entries = saved.state["state_dict_metadata"]
    # The entries are in the order of the ranks that saved them. Only the paths have the state dict's own.
    for key in dict.fromkeys([*(key for key in paths if key in entries), *entries]):
        path, entry = paths.get(key), entries[key]
        if not (isinstance(path, tuple) and path and all(type(p) in (str, int) for p in path) and dotted(path) == key):
            path = (key,)
        metadata.items[check_name(key)] = _item(key, path, entry, columns)
    own = saved.state.get(_OWN_ATTRIBUTE)
    if own and own["format_version"] > _OWN_VERSION:
        raise UnsupportedError(f"it has format version {own['format_version']}; upgrade shardflow to read it")
    if own:
        metadata.roles = {name: role for role in (Role.FROZEN, Role.BUFFER) for name in own[role.value]}
    return metadata


def _item(key: str, path: KeyPath, entry: TensorEntry | Record, columns: Columns) -> Item:
    if not isinstance(entry, TensorEntry):
        if entry.factory.name != "BytesStorageMetadata":
            raise CheckpointError(f"it describes {key} as neither a tensor nor another value")
        return Item(path, None, (), columns.chunks(key, None, [()]))
    if entry.dtype not in DTYPES:
        raise UnsupportedError(f"{key} has the type {entry.dtype}, which is not supported")
    check_tensor(key, entry.shape)
    boxes = dict.fromkeys(zip(entry.corners, entry.sizes, strict=True))
    filled = [box for box in boxes if 0 not in box[1]]
    chunks = columns.chunks(key, [corner for corner, _ in filled], [sizes for _, sizes in filled])
    data_bytes = (math.prod(sizes) * itemsize(entry.dtype) for sizes in chunks.sizes)
    if chunks and all(map(int.__eq__, chunks.lengths, data_bytes)):
        raise UnsupportedError(
            f"{key} was not stored by torch.save, as when FileSystemWriter is given SerializationFormat.SAFETENSORS, "
            "which torch's own reader cannot load either; save with the default format"
        )
    return Item(path, entry.dtype, entry.shape, chunks, len(boxes) > 1)


def _no_storage(persistent_id: Any) -> NoReturn:
    raise CheckpointError("it refers to a tensor's storage, which DCP's metadata never does")


def pickle_metadata(metadata: Metadata) -> bytes:
    sizes: dict[Shape, Record] = {}

    def size(shape: Shape) -> Record:
        return sizes.get(shape) or sizes.setdefault(shape, Record(SIZE, (shape,)))

    def made(name: str, state: Any) -> Record:
        return Record(Global(_MODULE, name), state=state, new=True)

    def places() -> Iterator[Record]:
        for key, item in metadata.items.items():
            for number, (corner, _, (path, offset, length)) in enumerate(item.chunks):
                index = {"index": number, "offset": size(corner)} if item.dtype else {"index": None}
                yield made("MetadataIndex", {"fqn": key, **index})
                yield Record(_STORAGE_INFO, state={"relative_path": path, "offset": offset, "length": length}, new=True)

    strided = Record(Global("torch.serialization", "_get_layout"), ("torch.strided",))
    contiguous = Record(Global(_MODULE, "_MEM_FORMAT_ENCODING"), (0,))
    entries = {}
    for key, item in metadata.items.items():
        if item.dtype is None:
            entries[key] = made("BytesStorageMetadata", None)
            continue
        properties = made("TensorProperties", (Global("torch", item.dtype), strided, False, contiguous, False))
        boxes = (made("ChunkStorageMetadata", {"offsets": size(c.corner), "sizes": size(c.sizes)}) for c in item.chunks)
        entries[key] = made(
            "TensorStorageMetadata", {"properties": properties, "size": size(item.shape), "chunks": Stream(list, boxes)}
        )
    own: dict[str, Any] = {"format_version": _OWN_VERSION}
    for role in (Role.FROZEN, Role.BUFFER):
        own[role.value] = [name for name, found in metadata.roles.items() if found is role]
    state = {
        "state_dict_metadata": entries,
        "planner_data": {key: item.path for key, item in metadata.items.items()},
        "storage_data": Stream(dict, places()),
        "storage_meta": None,
        "version": "1.0.0",
        _OWN_ATTRIBUTE: own,
    }
    return pickle_value(made("Metadata", state), 4, _no_storage)
