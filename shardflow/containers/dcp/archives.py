"""Finds each chunk's bytes in a data file, which is many `torch.save` archives end to end.

Only the two ends of an archive are read, and one's end together with the next one's start. Chunks of one type and
shape are saved alike but for their data and its CRC, so only the first of them is parsed.
"""

import bisect
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from shardflow.checkpoint.model import Checksum, SourceFile
from shardflow.checkpoint.pieces import Whole
from shardflow.checkpoint.values import as_view
from shardflow.containers.dcp.chunks import Shape
from shardflow.containers.torch_zip.directory import CENTRAL_CRC_OFFSET, LOCAL_SIGNATURE, HeaderReader
from shardflow.containers.torch_zip.reader import read_archive
from shardflow.errors import CheckpointError, UnsupportedError
from shardflow.storage.base import Entry, Store
from shardflow.text import KIB

_EDGE_BYTES = KIB
_LARGEST_GAP_BYTES = 64 * KIB
_CENTRAL_SIGNATURE, _END_SIGNATURE = b"PK\x01\x02", b"PK\x05\x06"
_CENTRAL_HEADER_BYTES, _END_BYTES = 46, 22


class Content(msgspec.Struct, frozen=True, gc=False):
    """What the metadata says is in an archive: a chunk of the tensor `key`, or without a `dtype` any value."""

    key: str
    dtype: str | None
    sizes: Shape
    #: Whether its value is needed, as for a step count, and not only where its bytes lie.
    by_value: bool


class Wanted(msgspec.Struct, gc=False):
    offset: int
    length: int
    content: Content


class Opened(msgspec.Struct):
    """`value` is as torch saved it, or `FOREIGN`. It is None for most chunks, whose `pieces` say enough."""

    pieces: Whole | None = None
    #: Of the chunk's storage, or 0 if it was saved without one.
    crc: int = 0
    #: Equal for two chunks that lie alike in their storages.
    view: bytes = b""
    value: Any = None
    protocol: int = 2


#: Stands for a value that a planner of the job's own saved in another form than `torch.save`'s.
FOREIGN = object()


class _Model(NamedTuple):
    """A parsed chunk, and the bytes that another must share with it. Offsets count from the archive's start."""

    #: Everything before the storage.
    head: bytes
    storage_bytes: int
    pieces: Whole
    view: bytes
    #: The storage's entry in the zip's directory, which lies `entry_from_end` before the end, around its CRC.
    entry_from_end: int
    before_crc: bytes
    after_crc: bytes
    end: bytes


class _Edges(HeaderReader):
    """One archive, served from the blocks that were read ahead where possible."""

    def __init__(self, store: Store, file: Entry, where: Wanted, starts: list[int], blocks: list[bytes]) -> None:
        super().__init__(store, Entry(file.path, where.length, file.version))
        self._source, self._where, self._starts, self._ahead = (store, file), where, starts, blocks

    def at(self, offset: int, size: int) -> bytes:
        size = min(size, self._where.length - offset)
        if size <= 0 or offset < 0:
            return b""
        offset += self._where.offset
        block = bisect.bisect_right(self._starts, offset) - 1
        within = offset - self._starts[block]
        data = self._ahead[block][within : within + size] if block >= 0 else b""
        return data if len(data) == size else self._source[0].read(self._source[1], offset, size)


class ArchiveOpener:
    """Safe to share among threads."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._models: dict[tuple[int, str | None, Shape], _Model] = {}

    def open(self, file: Entry, source: SourceFile, index: int, batch: Sequence[Wanted]) -> list[Opened]:
        """`batch` is in the file's order. The archives' CRCs are added to `source`."""
        starts, stops = self._spans(batch)
        blocks = [self._store.read(file, start, stop - start) for start, stop in zip(starts, stops, strict=True)]
        opened = []
        for wanted in batch:
            try:
                opened.append(
                    self._like_model(starts, blocks, source, index, wanted)
                    or self._parse(_Edges(self._store, file, wanted, starts, blocks), source, index, wanted)
                )
            except CheckpointError as error:
                # The file is long enough, so a broken archive within it is damage.
                kind = UnsupportedError if isinstance(error, UnsupportedError) else CheckpointError
                raise kind(f"for {wanted.content.key} at byte {wanted.offset:,}, {error}") from None
        return opened

    def _spans(self, batch: Sequence[Wanted]) -> tuple[list[int], list[int]]:
        """The starts and stops of the blocks to read. Each end of each archive lies within one."""
        gap = min(self._store.request_cost_bytes, _LARGEST_GAP_BYTES)
        edges = []
        for wanted in batch:
            start, stop = wanted.offset, wanted.offset + wanted.length
            if wanted.length <= 2 * _EDGE_BYTES + gap:
                edges.append((start, stop))
            else:
                edges += (start, start + _EDGE_BYTES), (stop - _EDGE_BYTES, stop)
        edges.sort()
        starts, stops = [edges[0][0]], [edges[0][1]]
        for start, stop in edges:
            if start > stops[-1] + gap:
                starts.append(start)
                stops.append(stop)
            elif stop > stops[-1]:
                stops[-1] = stop
        return starts, stops

    def _like_model(
        self, starts: list[int], blocks: list[bytes], source: SourceFile, index: int, wanted: Wanted
    ) -> Opened | None:
        base, content = wanted.offset, wanted.content
        model = self._models.get((wanted.length, content.dtype, content.sizes))
        if model is None or content.by_value:
            return None
        head, storage_bytes, pieces, view, entry_from_end, before_crc, after_crc, end = model
        first, last = bisect.bisect_right(starts, base) - 1, bisect.bisect_left(starts, base + wanted.length) - 1
        tail, stop = blocks[last], base + wanted.length - starts[last]
        at = stop - entry_from_end + CENTRAL_CRC_OFFSET
        if not (
            blocks[first].startswith(head, base - starts[first])
            and tail.startswith(before_crc, stop - entry_from_end)
            and tail.startswith(after_crc, at + 4)
            and tail.startswith(end, stop - _END_BYTES)
        ):
            return None
        crc, offset = int.from_bytes(tail[at : at + 4], "little"), base + len(head)
        source.checksums.append(Checksum(offset, storage_bytes, crc or None, content.key))
        # Sharing the number with the checksum saves 32 bytes for each chunk.
        offset = offset if pieces.offset == len(head) else base + pieces.offset
        return Opened(Whole(index, offset, pieces.strides), crc, view)

    def _parse(self, reader: _Edges, source: SourceFile, index: int, wanted: Wanted) -> Opened:
        base, length, content = wanted.offset, wanted.length, wanted.content
        end = reader.at(length - _END_BYTES, _END_BYTES)
        if not content.dtype and not end.startswith(_END_SIGNATURE) and reader.at(0, 4) != LOCAL_SIGNATURE:
            return Opened(value=FOREIGN)
        own = SourceFile(source.path, source.size, source.version)
        archive = read_archive(reader, length, own, index, base=base)
        source.checksums.extend([msgspec.structs.replace(record, name=content.key) for record in own.checksums])
        if content.dtype is None:
            return Opened(value=archive.value, protocol=archive.protocol)
        view = as_view(archive.value)
        if view is None or (view.dtype, view.shape) != (content.dtype, content.sizes):
            found = f"{view.dtype} of shape {list(view.shape)}" if view else "no dense tensor"
            raise CheckpointError(
                f"it holds {found}, where .metadata says {content.dtype} of shape {list(content.sizes)}"
            )
        storage, pieces, crc = view.storage, view.pieces, view.storage.crc or 0
        placing = repr((*view[2:], storage.nbytes)).encode()
        if len(own.checksums) == 1 and storage.offset - base <= _EDGE_BYTES:
            tail = reader.at(max(length - _EDGE_BYTES, 0), _EDGE_BYTES)
            name = tail.rfind(f"/{own.checksums[0].name}".encode())
            start = tail.rfind(_CENTRAL_SIGNATURE, 0, max(name - _CENTRAL_HEADER_BYTES + 4, 0))
            entry = tail[start : name + 1 + len(own.checksums[0].name)]
            if start >= 0 and struct.unpack_from("<I", entry, CENTRAL_CRC_OFFSET)[0] == crc:
                self._models[length, content.dtype, content.sizes] = _Model(
                    head=reader.at(0, storage.offset - base),
                    storage_bytes=storage.nbytes,
                    pieces=Whole(index, pieces.offset - base, pieces.strides),
                    view=placing,
                    entry_from_end=len(tail) - start,
                    before_crc=entry[:CENTRAL_CRC_OFFSET],
                    after_crc=entry[CENTRAL_CRC_OFFSET + 4 :],
                    end=end,
                )
        return Opened(pieces, crc, placing, archive.value)
