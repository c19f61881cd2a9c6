"""Opens `torch.save` files: the pickle is read, and tensors stay where they are."""

import posixpath
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from shardflow.checkpoint.dtypes import itemsize
from shardflow.checkpoint.model import Checksum, SourceFile, Sources
from shardflow.checkpoint.values import STORAGE_DTYPES, Global, Storage
from shardflow.containers.pickles.limits import MAX_PICKLE_BYTES, too_large
from shardflow.containers.pickles.unpickling import unpickle
from shardflow.containers.read_errors import read_all
from shardflow.containers.torch_zip.directory import HeaderReader, read_directory
from shardflow.errors import CheckpointError
from shardflow.storage.base import Entry, Store
from shardflow.text import KIB, MIB

_SCALAR_BYTES = 8
_COMPARED_BYTES = 16 * KIB


@dataclass
class Archive:
    """`saved_as` is the zip's inner folder: the file's stem when it was saved."""

    name: str
    saved_as: str
    value: Any
    protocol: int


def open_archives(store: Store, files: Sequence[Entry], sources: Sources) -> list[Archive]:
    """Open the files of one kind, all at once, and add them to `sources`. Reports every unreadable file."""
    indices = [sources.add_file(SourceFile(file.path, file.size, file.version)) for file in files]
    shared: dict[bytes, tuple[Any, int]] = {}

    def read(position: int) -> Archive:
        file, index = files[position], indices[position]
        reader = HeaderReader(store, file)
        return read_archive(reader, file.size, sources.files[index], index, first=position == 0, shared=shared)

    remedy = "If the save or copy has finished, restore from another copy, or pick another tag with --tag."
    return read_all(read, range(len(files)), lambda position: store.url(files[position].path), remedy=remedy)


def read_archive(
    reader: HeaderReader,
    size: int,
    source: SourceFile,
    index: int,
    *,
    base: int = 0,
    first: bool = True,
    shared: dict[bytes, tuple[Any, int]] | None = None,
) -> Archive:
    """One archive of `size` bytes, which begins at byte `base` of the source file with this index.

    `reader` counts from the archive's start. Archives with no data and equal pickles are parsed once in `shared`.
    """
    saved_as, records = read_directory(reader, size)
    if "data.pkl" not in records:
        raise CheckpointError("it is a zip file with no data.pkl, so torch.save did not write it")
    if records["data.pkl"].size > MAX_PICKLE_BYTES:
        raise too_large("the size of its pickle", f"{MAX_PICKLE_BYTES // MIB} MiB")
    if "byteorder" in records and reader.checked(records["byteorder"]) != b"little":
        raise CheckpointError("it was saved on a big-endian machine, which is not supported")
    data = [record for record in records.values() if record.size and record.name.startswith("data/")]
    source.checksums.extend([Checksum(base + record.offset, record.size, record.crc, record.name) for record in data])
    storages: dict[str, Storage] = {}

    def load_storage(persistent_id: Any) -> Storage:
        _, kind, key, device, numel = persistent_id
        if key not in storages:
            record = records.get(f"data/{key}")
            if record is None:
                raise CheckpointError(f"its record data/{key} is missing")
            placed = Checksum(base + record.offset, record.size, record.crc, f"data/{key}")
            storages[key] = _storage(kind, device, numel, index, placed)
            # Step counts are read from the first rank. The others compare by CRC, if they have one.
            if record.size <= (_COMPARED_BYTES if record.crc is None else _SCALAR_BYTES if first else 0):
                storages[key].data = reader.checked(record)
        return storages[key]

    pickled = reader.checked(records["data.pkl"])
    name = posixpath.basename(source.path)
    if data or shared is None:
        return Archive(name, saved_as, *unpickle(pickled, load_storage))
    # ZeRO-3's model files hold no data and are mostly identical, so a thousand of them cost one parse.
    if pickled not in shared:
        shared.setdefault(pickled, unpickle(pickled, load_storage))
    return Archive(name, saved_as, *shared[pickled])


def _storage(kind: Any, device: str, numel: int, file: int, record: Checksum) -> Storage:
    if not isinstance(kind, Global):
        raise CheckpointError(f"its record {record.name} has no storage type")
    dtype = STORAGE_DTYPES.get(kind.name)
    if dtype and numel * itemsize(dtype) != record.size:
        raise CheckpointError(f"its record {record.name} has {record.size} bytes for {numel} {dtype} values")
    return Storage(kind, device, numel, file, record.offset, record.size, record.crc)
