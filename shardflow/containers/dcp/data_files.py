"""Lays out DCP's data files: `torch.save` archives end to end, a series of files for each rank."""

import math
import posixpath
from typing import Any

from shardflow.checkpoint.boxes import ceil_div
from shardflow.checkpoint.layout import CrcSlot, LayoutBuilder, Region, TargetFile
from shardflow.checkpoint.model import Tensor
from shardflow.containers.dcp.chunks import Chunk, Range, Shape
from shardflow.containers.torch_zip.directory import ALIGNMENT
from shardflow.containers.torch_zip.writer import NewStorage, add_archive, pickle_archive


class DataFiles:
    """One worker writes a file of several archives from start to end, so `file_bytes` is also the grain of work."""

    def __init__(self, builder: LayoutBuilder, file_bytes: int, folder: str = "") -> None:
        """The ranges that it returns are relative to `folder`, as the metadata in that folder has them."""
        self._builder, self._file_bytes, self._folder = builder, file_bytes, folder
        self._series: dict[int, list[TargetFile]] = {}
        self._models: dict[tuple[str, Shape], TargetFile] = {}

    def add_value(self, value: Any, protocol: int = 2) -> Range:
        return self._append(0, self._archive(value, protocol))

    def add_tensor(self, tensor: Tensor, ranks: int) -> list[Chunk]:
        """Cut by rows as FSDP2 cuts it, so that each rank of such a job reads one chunk."""
        run, shape = self._builder.whole(tensor).run, tensor.shape
        if not shape or not tensor.numel:
            return [self._chunk(0, (0,) * len(shape), shape, Region(run, 0, tensor.numel))]
        height, width = ceil_div(shape[0], ranks), math.prod(shape[1:])
        chunks = []
        for rank, first in enumerate(range(0, shape[0], height)):
            rows = min(height, shape[0] - first)
            corner = (first, *(0,) * len(shape[1:]))
            chunks.append(self._chunk(rank, corner, (rows, *shape[1:]), Region(run, first * width, rows * width)))
        return chunks

    def add_chunk(self, corner: Shape, tensor: Tensor, dtype: str) -> Chunk:
        """Add `tensor` as the box at `corner` of a larger one."""
        return self._chunk(0, corner, tensor.shape, self._builder.whole(tensor, dtype))

    def _chunk(self, rank: int, corner: Shape, sizes: Shape, region: Region) -> Chunk:
        dtype = self._builder.dtype_of(region)
        if (dtype, sizes) not in self._models:
            self._models[dtype, sizes] = self._archive(NewStorage(dtype, region).tensor(sizes), 2)
        return Chunk(corner, sizes, self._append(rank, self._models[dtype, sizes], region))

    def _archive(self, value: Any, protocol: int) -> TargetFile:
        """Laid out as a file, and taken out of the layout again."""
        add_archive(self._builder, "archive", pickle_archive(self._builder, value, protocol))
        return self._builder.layout.files.pop()

    def _append(self, rank: int, archive: TargetFile, data: Region | None = None) -> Range:
        """`data` takes the place of the archive's own region."""
        series = self._series.setdefault(rank, [])
        if not series or series[-1].size + archive.size > self._file_bytes:
            series.append(self._builder.add_file(posixpath.join(self._folder, f"__{rank}_{len(series)}.distcp")))
        file = series[-1]
        self._builder.append(file, bytes(-file.size % ALIGNMENT))
        base, file.in_order = file.size, file.size > 0
        file.offsets += [base + offset for offset in archive.offsets]
        file.segments += [data if data and isinstance(segment, Region) else segment for segment in archive.segments]
        file.crc_slots += [CrcSlot(*(base + offset for offset in slot)) for slot in archive.crc_slots]
        file.size += archive.size
        return Range(posixpath.basename(file.path), base, archive.size)
