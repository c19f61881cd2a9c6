"""Target files as literal bytes and regions of tensors. Every size is known before any data moves."""

import bisect
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec

from shardflow.checkpoint.dtypes import itemsize
from shardflow.checkpoint.model import Role, SourceFile, Sources, Tensor
from shardflow.checkpoint.pieces import Whole


class Run(msgspec.Struct, array_like=True, frozen=True):
    """Tensors end to end in one type, each in a slot; `ends` are the slots' ends in elements.

    For rank r, a slot of width w holds the tensor's elements `r*w : (r+1)*w`, then zeros. So one run
    serves every rank of ZeRO-3, and with wide slots and rank 0 it is the flat buffer of ZeRO-1 or 2.
    """

    dtype: str
    tensors: tuple[int, ...]
    ends: tuple[int, ...]


class Region(msgspec.Struct, array_like=True, frozen=True, tag="region"):
    """Elements `start : start+count` of a run, as a rank sees it. Past the run's end they are zeros."""

    run: int
    start: int
    count: int
    rank: int = 0


class Literal(msgspec.Struct, array_like=True, frozen=True, tag="literal"):
    """Fixed bytes, stored once however many files hold them."""

    index: int


class CrcSlot(NamedTuple):
    """Four bytes at `offset` that take the CRC32 of the file's bytes `start:stop`."""

    offset: int
    start: int
    stop: int


class TargetFile(msgspec.Struct, array_like=True):
    """Segment i begins at byte `offsets[i]`. An entry point is what a reader opens first."""

    path: str
    entry_point: bool = False
    size: int = 0
    offsets: list[int] = []
    segments: list[Literal | Region] = []
    crc_slots: list[CrcSlot] = []
    #: Slots lie all through the file, each after its bytes, so one worker writes its parts from first to last.
    in_order: bool = False


class Slice(NamedTuple):
    """A tensor's elements `start:stop`, wanted as `dtype` at a byte offset of a target file."""

    offset: int
    tensor: int
    start: int
    stop: int
    dtype: str


class Layout(msgspec.Struct):
    """Everything that decides the output's bytes."""

    sources: Sources
    tensors: list[Tensor] = []
    runs: list[Run] = []
    literals: list[bytes] = []
    files: list[TargetFile] = []

    def _segments(self, file: TargetFile, start: int, stop: int) -> Iterator[tuple[int, Literal | Region]]:
        first = max(bisect.bisect_right(file.offsets, start) - 1, 0)
        last = bisect.bisect_left(file.offsets, stop)
        return zip(file.offsets[first:last], file.segments[first:last], strict=True)

    def literals_in(self, file: TargetFile, start: int, stop: int) -> Iterator[tuple[int, bytes]]:
        """The fixed bytes within a byte range of a file, each with its offset."""
        for offset, segment in self._segments(file, start, stop):
            if isinstance(segment, Literal):
                yield max(offset, start), self.literals[segment.index][max(start - offset, 0) : stop - offset]

    def slices_in(self, file: TargetFile, start: int, stop: int) -> Iterator[Slice]:
        """The tensor data within a byte range that cuts no element in two."""
        for offset, region in self._segments(file, start, stop):
            if not isinstance(region, Region):
                continue
            run = self.runs[region.run]
            size = itemsize(run.dtype)
            first = region.start + max(start - offset, 0) // size
            last = region.start + min(region.count, (stop - offset) // size)
            for slot in range(bisect.bisect_right(run.ends, first), len(run.ends)):
                slot_start = run.ends[slot - 1] if slot else 0
                if slot_start >= last:
                    break
                shift = region.rank * (run.ends[slot] - slot_start) - slot_start
                low = max(first, slot_start)
                high = min(last, run.ends[slot], self.tensors[run.tensors[slot]].numel - shift)
                if low < high:
                    at = offset + (low - region.start) * size
                    yield Slice(at, run.tensors[slot], low + shift, high + shift, run.dtype)


class LayoutBuilder:
    """What a format's writer adds its files to."""

    def __init__(self, sources: Sources, tensors: Iterable[Tensor]) -> None:
        self.layout = Layout(sources)
        self._tensors: dict[Tensor, int] = {}
        self._literals: dict[bytes, int] = {}
        for tensor in tensors:
            self._index(tensor)

    def _index(self, tensor: Tensor) -> int:
        if tensor not in self._tensors:
            self._tensors[tensor] = len(self.layout.tensors)
            self.layout.tensors.append(tensor)
        return self._tensors[tensor]

    def run(self, dtype: str, tensors: Iterable[Tensor], widths: Iterable[int]) -> int:
        self.layout.runs.append(Run(dtype, tuple(map(self._index, tensors)), tuple(itertools.accumulate(widths))))
        return len(self.layout.runs) - 1

    def whole(self, tensor: Tensor, dtype: str | None = None, count: int | None = None) -> Region:
        """A tensor, or its first `count` elements."""
        count = tensor.numel if count is None else count
        return Region(self.run(dtype or tensor.dtype, [tensor], [count]), 0, count)

    def raw(self, file: int, offset: int, size: int) -> Region:
        """Bytes of a source file, as they are."""
        return self.whole(
            Tensor(self.layout.sources.files[file].path, Role.OPAQUE, "uint8", (size,), Whole(file, offset))
        )

    def dtype_of(self, region: Region) -> str:
        return self.layout.runs[region.run].dtype

    def size_of(self, content: bytes | Region) -> int:
        return len(content) if isinstance(content, bytes) else content.count * itemsize(self.dtype_of(content))

    def add_file(self, path: str, *contents: bytes | Region, entry_point: bool = False) -> TargetFile:
        file = TargetFile(path, entry_point)
        self.layout.files.append(file)
        self.append(file, *contents)
        return file

    def copy_file(self, path: str, source: SourceFile) -> None:
        self.add_file(path, self.raw(self.layout.sources.add_file(source), 0, source.size))

    def append(self, file: TargetFile, *contents: bytes | Region) -> None:
        for content in contents:
            if size := self.size_of(content):
                file.offsets.append(file.size)
                file.segments.append(self._literal(content) if isinstance(content, bytes) else content)
                file.size += size

    def _literal(self, data: bytes) -> Literal:
        if data not in self._literals:
            self._literals[data] = len(self.layout.literals)
            self.layout.literals.append(data)
        return Literal(self._literals[data])
