"""A quick look at a DCP checkpoint, whose requests grow with its files and not with its chunks."""

from collections import defaultdict

from shardflow.containers.dcp.metadata import Metadata
from shardflow.containers.dcp.reader import read_metadata
from shardflow.containers.torch_zip.directory import LOCAL_SIGNATURE
from shardflow.storage.base import Entry, Store
from shardflow.text import KIB
from shardflow.threads import in_parallel

_READ_BYTES = 256 * KIB
#: The record that ends a zip file, and its size.
_END_SIGNATURE, _END_BYTES = b"PK\x05\x06", 22


def glance(root: Store, file: Entry) -> Metadata | None:
    """Return the metadata in `file` if every data file that it names is long enough, and starts and ends as it says."""
    metadata = read_metadata(root, file)
    starts: dict[str, list[int]] = defaultdict(list)
    ends: dict[str, int] = defaultdict(int)
    for item in metadata.items.values():
        for _, _, (path, offset, length) in item.chunks:
            ends[path] = max(ends[path], offset + length)
            if offset + len(LOCAL_SIGNATURE) <= _READ_BYTES:
                starts[path].append(offset)

    def is_sound(path: str) -> bool:
        data, last = root.stat(path), ends[path] - _END_BYTES
        if data is None or data.size < ends[path] or last < 0:
            return False
        start = root.read(data, 0, min(data.size, _READ_BYTES))
        end = start[last:] if ends[path] <= len(start) else root.read(data, last, _END_BYTES)
        return end.startswith(_END_SIGNATURE) and all(start.startswith(LOCAL_SIGNATURE, at) for at in starts[path])

    return metadata if ends and all(in_parallel(is_sound, list(ends))) else None
