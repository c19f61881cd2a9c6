"""DCP's data files with torch's own headers, and holes where the tensors' data would be."""

import functools
import io
import struct
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch._subclasses import FakeTensorMode


@functools.cache
def _around_data(dtype: torch.dtype, shape: tuple[int, ...]) -> tuple[bytes, int, bytes]:
    """Return what `torch.save` writes before a tensor's data, the data's size, and what it writes after."""
    with FakeTensorMode():
        tensor = torch.empty(shape, dtype=dtype)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "archive")
        with torch.serialization.skip_data(materialize_fake_tensors=True):
            torch.save(tensor, path)
        with path.open("rb") as file:
            record = zipfile.ZipFile(file).getinfo("archive/data/0")
            file.seek(record.header_offset)
            start = record.header_offset + 30 + sum(struct.unpack("<26x2H", file.read(30)))
            file.seek(0)
            head = file.read(start)
            file.seek(start + record.file_size)
            return head, record.file_size, file.read()


class SparseArchives(io.FileIO):
    """Each method appends an archive, and returns its offset and length."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, "w")

    def add(self, dtype: torch.dtype, shape: tuple[int, ...], data: Mapping[int, bytes] = {}) -> tuple[int, int]:
        """The tensor is zeros, except for the bytes that `data` gives for some of its offsets."""
        (head, size, tail), start = _around_data(dtype, shape), self.tell()
        self.write(head)
        for offset, content in (*data.items(), (size, tail)):
            self.seek(start + len(head) + offset)
            self.write(content)
        return start, self.tell() - start

    def add_value(self, value: Any) -> tuple[int, int]:
        torch.save(value, archive := io.BytesIO())
        return self.tell(), self.write(archive.getvalue())
