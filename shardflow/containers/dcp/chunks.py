"""A chunk is a box of a tensor that one rank saved. A large job has millions, so they are kept in columns."""

from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

Shape = tuple[int, ...]


class Range(NamedTuple):
    """Where one `torch.save` archive lies."""

    path: str
    offset: int
    length: int


class Chunk(NamedTuple):
    corner: Shape
    sizes: Shape
    range: Range


@dataclass(slots=True)
class Chunks:
    """One key's chunks, with a column for each field."""

    corners: list[Shape] = field(default_factory=list)
    sizes: list[Shape] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)
    offsets: "array[int]" = field(default_factory=lambda: array("q"))
    lengths: "array[int]" = field(default_factory=lambda: array("q"))

    @classmethod
    def of(cls, chunks: Iterable[Chunk]) -> "Chunks":
        """Chunks that are in columns already are not copied."""
        if isinstance(chunks, Chunks):
            return chunks
        result = cls()
        result.extend(chunks)
        return result

    def extend(self, chunks: Iterable[Chunk]) -> None:
        for corner, sizes, (path, offset, length) in chunks:
            self.corners.append(corner)
            self.sizes.append(sizes)
            self.paths.append(path)
            self.offsets.append(offset)
            self.lengths.append(length)

    def __len__(self) -> int:
        return len(self.corners)

    def __iter__(self) -> Iterator[Chunk]:
        return map(Chunk, self.corners, self.sizes, map(Range, self.paths, self.offsets, self.lengths))
