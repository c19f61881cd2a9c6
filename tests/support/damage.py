"""Ways in which files get spoiled."""

import struct
import zipfile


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
