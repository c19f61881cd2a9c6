"""Ways in which files get spoiled."""

import contextlib
import io
import itertools
import json
import re
import struct
import zipfile
import zlib


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 4
    path.write_bytes(data)


def records_of(path):
    """Each non-empty record's name, and the offset of its middle byte."""
    data = path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        infos = [info for info in archive.infolist() if info.file_size]
    starts = [info.header_offset + 30 + sum(struct.unpack_from("<HH", data, info.header_offset + 26)) for info in infos]
    return {
        info.filename.partition("/")[2]: (start + info.file_size // 2, info.file_size)
        for info, start in zip(infos, starts, strict=True)
    }


def flip_largest_record(path):
    flip(path, max((size, middle) for name, (middle, size) in records_of(path).items() if name.startswith("data/"))[1])


def swap(first, second):
    data = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(data)


def cut(path):
    path.write_bytes(path.read_bytes()[:-100])


def stored_values(root):
    """Where each tensor's bytes lie in the files under a folder, as arguments for `changed_value`."""
    for path in sorted(path for path in root.rglob("*") if path.suffix in (".pt", ".distcp", ".safetensors")):
        data = path.read_bytes()
        if path.suffix == ".safetensors":
            start = 8 + int.from_bytes(data[:8], "little")
            spans = (entry.get("data_offsets", (0, 0)) for entry in json.loads(data[8:start]).values())
            yield from ((path, range(start + low, start + high), range(0)) for low, high in spans if high > low)
            continue
        ends = [match.end() for match in re.finditer(rb"(?s)PK\x05\x06\0{4}.{12}\0\0", data)]
        for low, high in itertools.pairwise([0, *ends]):  # A .distcp file is many archives, one after another.
            for info in zipfile.ZipFile(io.BytesIO(data[low:high])).infolist():
                if info.file_size and "/data/" in info.filename:
                    at = low + info.header_offset + 30
                    at += sum(struct.unpack_from("<HH", data, at - 4))
                    yield path, range(at, at + info.file_size), range(low, high)


@contextlib.contextmanager
def changed_value(path, record, archive):
    """Change a record's first value, with a CRC to match, as if the job had saved another."""
    original = path.read_bytes()
    data = bytearray(original)
    data[record.start] ^= 1
    old, new = (struct.pack("<I", zlib.crc32(both[record.start : record.stop])) for both in (original, data))
    if archive:
        data[record.stop : record.stop + 8] = data[record.stop : record.stop + 8].replace(old, new)
        infos = zipfile.ZipFile(io.BytesIO(original[archive.start : archive.stop])).infolist()
        own = [info for info in infos if archive.start + info.header_offset < record.start][-1]
        entry = data.rindex(b"PK\x01\x02", 0, _name_in_directory(data, archive, own.filename))
        data[entry + 16 : entry + 20] = new
    path.write_bytes(data)
    try:
        yield
    finally:
        path.write_bytes(original)


def _name_in_directory(data, archive, name):
    found = re.finditer(re.escape(name.encode()) + b"(?![0-9])", bytes(data[archive.start : archive.stop]))
    return archive.start + [match.start() for match in found][-1]
