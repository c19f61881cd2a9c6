"""Parses a zip's central directory.

A ZeRO-3 model file has an empty record for each parameter, and a job has such a file for each rank. `zipfile` builds an
object for every one of them, which took most of the time to plan a large job.
"""

import struct
from collections.abc import Callable
from typing import NamedTuple

from shardflow.containers.pickles.limits import MAX_DIRECTORY_BYTES, MAX_RECORDS, too_large
from shardflow.text import MIB

_END, _END_SIGNATURE = struct.Struct("<4s8x2IH"), b"PK\x05\x06"
_END64, _END64_SIGNATURE = struct.Struct("<4s36x2Q"), b"PK\x06\x06"
_LOCATOR_BYTES, _LOCATOR_SIGNATURE = 20, b"PK\x06\x07"
_LONGEST_COMMENT = 0xFFFF
#: A signature, the compression method, the size, the lengths of the name, extra field and comment, and the offset.
_ENTRY, _ENTRY_SIGNATURE = struct.Struct("<I6xH12xI3H8xI"), 0x02014B50
_FLAGS_CRC_AND_PACKED_SIZE = struct.Struct("<8xH6x2I")
_ZIP64_FIELD, _IN_ZIP64_FIELD = 1, 0xFFFFFFFF


class Listed(NamedTuple):
    """A record that holds data. `name` has one character for each of its bytes."""

    header_offset: int
    name: str
    size: int
    crc: int
    flags: int
    extra_bytes: int


class Directory(NamedTuple):
    filled: list[Listed]
    #: The names and header offsets of all records, the empty ones included.
    names: list[str]
    offsets: list[int]
    start: int
    is_compressed: bool


def parse_directory(read: Callable[[int, int], bytes], size: int) -> Directory:
    """`read` takes an offset and a length. Raises ValueError or struct.error where there is no valid directory."""
    start, length, shift = _locate(read, size)
    if length > MAX_DIRECTORY_BYTES:
        raise too_large("the size of its zip directory", f"{MAX_DIRECTORY_BYTES // MIB} MiB")
    data = read(start, length)
    text, unpack, fixed = data.decode("latin-1"), _ENTRY.unpack_from, _ENTRY.size
    filled, names, offsets, methods, at = [], [], [], 0, 0
    while at < length:
        signature, method, count, name_bytes, extra_bytes, comment_bytes, offset = unpack(data, at)
        if signature != _ENTRY_SIGNATURE:
            raise ValueError("an entry has no signature")
        extra = at + fixed + name_bytes
        name = text[at + fixed : extra]
        if count or extra_bytes:
            flags, crc, packed = _FLAGS_CRC_AND_PACKED_SIZE.unpack_from(data, at)
            count, _, offset = _widened(data[extra : extra + extra_bytes], (count, packed, offset))
            if count:
                filled.append(Listed(offset + shift, name, count, crc, flags, extra_bytes))
        names.append(name)
        offsets.append(offset + shift)
        methods |= method
        at = extra + extra_bytes + comment_bytes
    if len(names) > MAX_RECORDS:
        raise too_large("the number of its records", MAX_RECORDS)
    return Directory(filled, names, offsets, start, bool(methods))


def _locate(read: Callable[[int, int], bytes], size: int) -> tuple[int, int, int]:
    """Return the directory's start and length, and the number of bytes that were put before the archive."""
    end = max(size - _END.size, 0)
    if not read(end, _END.size).startswith(_END_SIGNATURE):
        low = max(end - _LONGEST_COMMENT, 0)
        end = low + read(low, size - low).rindex(_END_SIGNATURE)
    _, length, recorded, _ = _END.unpack(read(end, _END.size))
    end64 = end - _LOCATOR_BYTES - _END64.size
    if end64 >= 0 and read(end - _LOCATOR_BYTES, _LOCATOR_BYTES).startswith(_LOCATOR_SIGNATURE):
        signature, length, recorded = _END64.unpack(read(end64, _END64.size))
        if signature != _END64_SIGNATURE:
            raise ValueError("the zip64 end record has no signature")
        end = end64
    if length > end:
        raise ValueError("the directory begins before the file")
    return end - length, length, end - length - recorded


def _widened(extra: bytes, numbers: tuple[int, int, int]) -> list[int]:
    """Replace those of an entry's size, packed size and offset that its zip64 field holds."""
    at = 0
    while at + 4 <= len(extra):
        kind, length = struct.unpack_from("<2H", extra, at)
        if kind == _ZIP64_FIELD:
            wide = iter(struct.unpack_from(f"<{numbers.count(_IN_ZIP64_FIELD)}Q", extra[at + 4 : at + 4 + length]))
            return [next(wide) if number == _IN_ZIP64_FIELD else number for number in numbers]
        at += 4 + length
    return list(numbers)
