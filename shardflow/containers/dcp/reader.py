"""Opens the chunks that a `.metadata` lists, and joins them into tensors. No tensor data is read."""

import hashlib
import io
import math
import posixpath
from array import array
from collections import defaultdict
from collections.abc import Sequence

import msgspec

from shardflow.checkpoint.model import Role, SourceFile, Sources, Tensor
from shardflow.checkpoint.pieces import Computed, Whole
from shardflow.checkpoint.tiling import assemble_pieces
from shardflow.containers.dcp.archives import ArchiveOpener, Content, Opened, Wanted
from shardflow.containers.dcp.chunks import Chunks, Shape
from shardflow.containers.dcp.metadata import Metadata, parse_metadata
from shardflow.containers.pickles.limits import too_large
from shardflow.containers.read_errors import read_all
from shardflow.containers.stored import Stored
from shardflow.storage.base import Entry, Listing, Store
from shardflow.text import GIB, format_size, natural_key, some
from shardflow.threads import REQUESTS_AT_ONCE

_MAX_METADATA_BYTES = 4 * GIB
_ARCHIVES_PER_TASK = 32


def read_metadata(root: Store, file: Entry) -> Metadata:
    if file.size > _MAX_METADATA_BYTES:
        raise too_large("its size", format_size(_MAX_METADATA_BYTES))
    data = io.BytesIO(bytes(file.size))  # Unlike a bytearray, it becomes bytes without a copy.
    if file.size:
        root.read_into(file, 0, data.getbuffer())
    return parse_metadata(data.getvalue(), posixpath.dirname(file.path))


class Archives:
    """What the archives of a checkpoint's chunks hold, by key. Each chunk is a row in a few columns."""

    def __init__(self, root: Store, listing: Listing, metadata: Metadata, sources: Sources) -> None:
        """Read the archives' headers, and add their files and CRCs to `sources`."""
        self._items = metadata.items
        self._chunks = {key: Chunks.of(item.chunks) for key, item in metadata.items.items()}
        self._rows: dict[str, range] = {}
        self._contents: list[Content] = []
        self._offsets, self._lengths = array("q"), array("q")
        by_file: dict[str, array[int]] = defaultdict(lambda: array("q"))
        for key, item in metadata.items.items():
            chunks, first = self._chunks[key], len(self._contents)
            self._rows[key] = range(first, first + len(chunks))
            by_value = item.dtype is None or math.prod(item.shape) == 1
            contents = {sizes: Content(key, item.dtype, sizes, by_value) for sizes in set(chunks.sizes)}
            self._contents += map(contents.__getitem__, chunks.sizes)
            self._offsets += chunks.offsets
            self._lengths += chunks.lengths
            for row, path in enumerate(chunks.paths, first):
                by_file[path].append(row)
        self._pieces: list[Whole] = [Whole(0, 0)] * len(self._contents)
        #: A CRC of 0 stands for none, as in torch's files.
        self._crcs = array("I", [0]) * len(self._contents)
        self._views: list[bytes] = [b""] * len(self._contents)
        self._values: dict[int, Opened] = {}
        self._open(root, listing, by_file, sources)

    def value(self, key: str) -> Opened:
        """Return what was saved under a key that is no tensor."""
        return self._values[self._rows[key].start]

    def chunks(self, key: str) -> list[tuple[Shape, Tensor]]:
        """Return each of a tensor's chunks with its corner. They need not fill the tensor."""
        item, chunks, rows = self._items[key], self._chunks[key], self._rows[key]
        placed = zip(chunks.corners, chunks.sizes, self._pieces[rows.start : rows.stop], strict=True)
        return [(at, Tensor(key, Role.OPAQUE, item.dtype, sizes, one)) for at, sizes, one in placed if item.dtype]

    def stored(self, key: str) -> Stored:
        """Return the tensor that a key's chunks fill. A gap or an overlap raises CheckpointError."""
        item, chunks, first = self._items[key], self._chunks[key], self._rows[key].start
        assert item.dtype
        order = sorted(range(len(chunks)), key=chunks.corners.__getitem__)
        corners, sizes = (tuple([column[at] for at in order]) for column in (chunks.corners, chunks.sizes))
        rows = [first + at for at in order]
        pieces = [self._pieces[row] for row in rows]
        crcs, views = [self._crcs[row] for row in rows], [self._views[row] for row in rows]
        whole = assemble_pieces(key, item.shape, corners, sizes, pieces) if order or 0 not in item.shape else Computed()
        digest = hashlib.sha256(msgspec.msgpack.encode((item.dtype, corners, crcs, views))).digest()
        return Stored(
            item.dtype,
            item.shape,
            whole,
            place=(item.dtype, item.shape, whole),
            digest=digest if all(crcs) else None,
            sharded=item.sharded,
            record=self._values[first].value if math.prod(item.shape) == 1 else None,
        )

    def _open(self, root: Store, listing: Listing, by_file: dict[str, "array[int]"], sources: Sources) -> None:
        findings: list[str] = []
        tasks: list[tuple[Entry, int, Sequence[int]]] = []
        copies: dict[int, int] = {}
        for path in sorted(by_file, key=natural_key):
            rows = self._distinct(by_file.pop(path), copies)
            file = listing.files.get(path) or root.stat(path)
            end = max(self._offsets[row] + self._lengths[row] for row in rows)
            if file is None:
                keys = (self._contents[row].key for row in rows)
                findings.append(f"{root.url(path)} is missing. It holds pieces of {some(keys, 2)}.")
            elif file.size < end:
                findings.append(f"{root.url(path)} is cut short: it has {file.size:,} of its {end:,} bytes.")
            else:
                index = sources.add_file(SourceFile(file.path, file.size, file.version))
                starts = range(0, len(rows), _ARCHIVES_PER_TASK)
                tasks += [(file, index, rows[at : at + _ARCHIVES_PER_TASK]) for at in starts]
        opener = ArchiveOpener(root)

        def read(task: tuple[Entry, int, Sequence[int]]) -> None:
            file, index, rows = task
            batch = [Wanted(self._offsets[row], self._lengths[row], self._contents[row]) for row in rows]
            for row, opened in zip(rows, opener.open(file, sources.files[index], index, batch), strict=True):
                if opened.pieces is not None:
                    self._pieces[row], self._crcs[row], self._views[row] = opened.pieces, opened.crc, opened.view
                if self._contents[row].by_value:
                    self._values[row] = opened

        threads = REQUESTS_AT_ONCE if root.remote else 1
        read_all(read, tasks, lambda task: root.url(task[0].path), findings, threads=threads)
        for source in sources.files:
            source.checksums.sort(key=lambda record: (record.offset, record.size))
        for row, first in copies.items():
            self._pieces[row] = self._pieces[first]
            self._crcs[row], self._views[row] = self._crcs[first], self._views[first]
            if first in self._values:
                self._values[row] = self._values[first]

    def _distinct(self, rows: Sequence[int], copies: dict[int, int]) -> Sequence[int]:
        """Return one file's rows in its order. A row that names an earlier row's archive goes to `copies` instead."""
        ordered = sorted(rows, key=self._offsets.__getitem__)
        if len(set(map(self._offsets.__getitem__, ordered))) == len(ordered):
            return array("q", ordered)
        firsts: dict[tuple[object, ...], int] = {}
        for row in ordered:
            content = self._contents[row]
            first = firsts.setdefault((self._offsets[row], self._lengths[row], content.dtype, content.sizes), row)
            if first != row:
                copies[row] = first
                if content.by_value:
                    self._contents[first] = msgspec.structs.replace(self._contents[first], by_value=True)
        return array("q", firsts.values())
