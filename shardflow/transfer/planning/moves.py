"""The steps that fill a buffer: moves of stored bytes, runs of zeros, and computations."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from shardflow.checkpoint.boxes import Bounds, Box, Position
from shardflow.checkpoint.dtypes import itemsize
from shardflow.checkpoint.extents import Extent, Grid
from shardflow.checkpoint.model import Tensor
from shardflow.checkpoint.pieces import Derived
from shardflow.transforms.operations import as_derived, find_operation


class Operand(NamedTuple):
    """A box of an operation's input. It is gathered in row-major order before the operation runs."""

    tensor: Tensor
    bounds: Bounds

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.bounds))

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * itemsize(self.tensor.dtype)


class Move(msgspec.Struct, frozen=True, gc=False):
    """`size` bytes at `offset` of a source file go to the byte `position` of the buffer, as `dtype`."""

    file: int
    offset: int
    size: int
    position: int
    tensor: Tensor
    dtype: str
    grid: Grid | None
    #: The operand that is filled, in place of the buffer.
    into: Operand | None = None
    #: Whether neighbouring boxes of a result may read some of the same bytes.
    widened: bool = False


class Computation(NamedTuple):
    """Some elements of an operation's result go to the buffer, or into another operation's operand, as `dtype`.

    The box's first position counts elements from the byte `position`. The others are indices along the result's axes.
    """

    piece: Derived
    box: Box
    position: int
    tensor: Tensor
    dtype: str
    into: Operand | None

    @property
    def bounds(self) -> Bounds:
        """The smallest box of the result that holds the elements."""
        indices = self.box.positions[1 : 1 + len(self.piece.shape)]
        return tuple(range(index.first, self.box.last(index) + 1) for index in indices)

    def grain(self, axis: int) -> tuple[int, int]:
        """The length of the operation's blocks along an axis of the box, and how far into one the box begins."""
        block = find_operation(self.piece.operation).block
        for index, size in zip(self.box.positions[1:], block(self.piece) if block else (), strict=False):
            if index.steps[axis] == 1:
                return size, index.first % size
        return 1, 0

    def operands(self) -> list[Operand]:
        operands = []
        needed = find_operation(self.piece.operation).needs(self.piece, self.bounds)
        for source, bounds in zip(self.piece.inputs, needed, strict=True):
            if len(bounds) != len(source.shape) or not all(
                along.step == 1 and 0 <= along.start <= along.stop <= size
                for along, size in zip(bounds, source.shape, strict=True)
            ):  # It would read another tensor's bytes.
                raise ValueError(f"{self.piece.operation} asks for {bounds} of an input of shape {source.shape}.")
            tensor = Tensor(self.tensor.name, self.tensor.role, source.dtype, source.shape, source.pieces)
            operands.append(Operand(tensor, tuple(bounds)))
        return operands


@dataclass
class Steps:
    moves: list[Move] = field(default_factory=list)
    #: Moves that have no file, and write zeros.
    zeros: list[Move] = field(default_factory=list)
    computations: list[Computation] = field(default_factory=list)

    def add(
        self,
        extents: Iterable[Extent],
        tensor: Tensor,
        dtype: str,
        origin: int,
        most: int,
        into: Operand | None = None,
        widened: bool = False,
    ) -> None:
        """Add the steps for a tensor's extents. Element 0 has the position `origin`; runs are cut every `most`."""
        size, new_size = itemsize(tensor.dtype), itemsize(dtype)
        for file, offset, start, length, grid, computed in extents:
            position, moves = origin + start * new_size, self.moves
            if computed is not None:
                piece = as_derived(computed, tensor.dtype)
                if piece.inputs:
                    boxes = _boxes(piece, offset // size, grid or Grid((length,), (1,), (1,)))
                    self.computations += (Computation(piece, box, position, tensor, dtype, into) for box in boxes)
                    continue
                moves = self.zeros
            step = length if grid else most
            for done in range(0, length, step):
                count, at = min(step, length - done), position + done * new_size
                moves.append(Move(file, offset + done * size, count * size, at, tensor, dtype, grid, into, widened))


def _boxes(piece: Derived, first: int, grid: Grid) -> Iterator[Box]:
    positions = Position(0, grid.target_strides), Position(first, grid.source_strides)
    return Box(grid.shape, positions).in_shape(piece.shape)
