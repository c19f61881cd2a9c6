"""Finds the records of a stored zip with a few ranged reads."""

import bisect
import itertools
import struct
from collections.abc import Iterable

from zlib_ng import zlib_ng

from shardflow.checkpoint.model import Checksum
from shardflow.containers.read_errors import refuse_lfs_pointer
from shardflow.containers.torch_zip.central_directory import Listed, parse_directory
from shardflow.errors import CheckpointError, IncompleteCheckpointError, UnsupportedError
from shardflow.storage.base import Entry, Store
from shardflow.text import KIB, format_size

ALIGNMENT = 64
LOCAL_HEADER = struct.Struct("<4s5H3I2H")
LOCAL_SIGNATURE = b"PK\x03\x04"
CENTRAL_CRC_OFFSET = 16
HAS_DESCRIPTOR = 0x08
_BLOCK_BYTES = 64 * KIB
_EMPTY = Checksum(0, 0, 0, "")
_SAVE_AGAIN = "load it and save it again with torch.save(torch.load(OLD, weights_only=True), NEW)"
_LEGACY_MAGIC = b"\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"


class HeaderReader:
    """Reads ahead in a file, and keeps what it has read."""

    def __init__(self, store: Store, file: Entry) -> None:
        self._store, self._file = store, file
        self._blocks: list[tuple[int, bytes]] = []

    def at(self, offset: int, size: int) -> bytes:
        stop = min(offset + size, self._file.size)
        if offset >= stop:
            return b""
        for start, block in reversed(self._blocks):
            if start <= offset and stop <= start + len(block):
                return block[offset - start : stop - start]
        # Near the end, reach backwards: the directory lies before the record that points to it.
        start = max(min(offset, self._file.size - _BLOCK_BYTES), 0)
        ahead = min(max(stop, start + _BLOCK_BYTES), self._file.size)
        self._blocks = [*self._blocks[-7:], (start, self._store.read(self._file, start, ahead - start))]
        return self.at(offset, size)

    def checked(self, record: Checksum) -> bytes:
        data = self.at(record.offset, record.size)
        if record.crc is not None and zlib_ng.crc32(data) != record.crc:
            raise CheckpointError(f"its record {record.name} does not match its CRC32")
        return data


def read_directory(reader: HeaderReader, size: int) -> tuple[str, dict[str, Checksum]]:
    """The archive's inner folder, and its records by their names within it."""
    try:
        directory = parse_directory(reader.at, size)
    except (ValueError, struct.error):
        if _LEGACY_MAGIC in reader.at(0, 64):
            raise UnsupportedError(f"it is in torch's old non-zip format; {_SAVE_AGAIN}") from None
        raise _not_a_zip(reader.at(0, 64), size) from None
    if directory.is_compressed:
        raise UnsupportedError(f"it was compressed after it was saved; {_SAVE_AGAIN}")
    starts = sorted(directory.offsets)
    if not starts or starts[0] < 0 or starts[-1] >= directory.start or len(set(starts)) < len(starts):
        raise CheckpointError("its zip directory does not match its content")
    folder = directory.names[directory.offsets.index(starts[0])].partition("/")[0]
    # ZeRO-3's model files hold an empty record for each parameter. Those need no place.
    records = dict.fromkeys([name.partition("/")[2] for name in directory.names], _EMPTY)
    infos, ends = sorted(directory.filled), [*starts, directory.start]
    limits = [ends[bisect.bisect_right(starts, info.header_offset)] for info in infos]
    for info, offset, limit in zip(infos, _data_offsets(reader, infos, limits), limits, strict=True):
        name = info.name.partition("/")[2]
        if offset + info.size > limit:
            raise CheckpointError(f"its record {name} overlaps the next one")
        # torch writes zeros when it is told not to compute CRCs.
        records[name] = Checksum(offset, info.size, info.crc or None, name)
    return folder.encode("latin-1").decode(errors="replace"), records


def _not_a_zip(start: bytes, size: int) -> CheckpointError:
    if not size:
        return IncompleteCheckpointError("it is empty")
    refuse_lfs_pointer(start)
    if start.startswith(LOCAL_SIGNATURE):
        return IncompleteCheckpointError(
            f"it is cut short or damaged: it ends after {format_size(size)} with no valid zip directory"
        )
    return CheckpointError("it was not written by torch.save")


def _data_offsets(reader: HeaderReader, infos: list[Listed], limits: list[int]) -> Iterable[int]:
    """Only a record's own header tells where its data begins, and reading each costs a request.

    torch's layout fixes the place twice: forwards from the header by alignment, and backwards from
    the next header. Where the two agree, and real headers confirm the rule, the rest are not read.
    """
    predicted = list(itertools.starmap(_as_torch_places, zip(infos, limits, strict=True)))
    samples = [(info, offset) for info, offset in zip(infos, predicted, strict=True) if offset is not None]
    confirmed = all(_from_header(reader, info) == offset for info, offset in samples[:1] + samples[-1:])
    for info, offset in zip(infos, predicted, strict=True):
        yield offset if confirmed and offset is not None else _from_header(reader, info)


def _as_torch_places(info: Listed, limit: int) -> int | None:
    zip64 = max(info.size, info.header_offset) >= 0xFFFFFFFF
    descriptor = (24 if zip64 else 16) if info.flags & HAS_DESCRIPTOR else 0
    backwards = limit - descriptor - info.size
    padding = backwards - (info.header_offset + LOCAL_HEADER.size + len(info.name) + info.extra_bytes + 4)
    return backwards if backwards % ALIGNMENT == 0 and 0 <= padding < ALIGNMENT else None


def _from_header(reader: HeaderReader, info: Listed) -> int:
    header = reader.at(info.header_offset, LOCAL_HEADER.size)
    if len(header) < LOCAL_HEADER.size or not header.startswith(LOCAL_SIGNATURE):
        raise CheckpointError(f"its record {info.name} has no header")
    name_length, extra_length = LOCAL_HEADER.unpack(header)[-2:]
    return int(info.header_offset + LOCAL_HEADER.size + name_length + extra_length)
