"""Cuts computations down to size, and groups them into batches whose operands fit in memory together."""

import math
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from shardflow.checkpoint.boxes import ceil_div
from shardflow.checkpoint.dtypes import itemsize
from shardflow.checkpoint.extents import Locator
from shardflow.checkpoint.model import Sources, Tensor
from shardflow.checkpoint.pieces import row_major_strides, span
from shardflow.errors import UsageError
from shardflow.text import format_size
from shardflow.transfer.planning.moves import Computation, Operand, Steps

#: Halving a computation is worth it if a half's operands stretch over at most this share of their tensors' bytes.
_WORTH_HALVING = 0.75
_ALIGNMENT = 16


@dataclass
class Batch(Steps):
    """Steps whose operands are held at the same time. A computation comes after those that fill its operands."""

    #: Each operand's byte offset in the space that holds them, and the size of that space.
    operands: dict[Operand, int] = field(default_factory=dict)
    size: int = 0

    def extend(self, other: "Batch") -> None:
        self.moves += other.moves
        self.zeros += other.zeros
        self.computations += other.computations
        self.operands |= {operand: self.size + offset for operand, offset in other.operands.items()}
        self.size += other.size


class Batcher:
    """Makes batches with at most `room` bytes of operands, in which no move is larger than `move_bytes`."""

    def __init__(self, sources: Sources, room: int, move_bytes: int) -> None:
        self._sources, self._room, self._move_bytes = sources, room, move_bytes

    def batches(self, computations: Iterable[Computation]) -> Iterator[Batch]:
        batch, pending = Batch(), list(self._small(computations))[::-1]
        while pending:
            computation, more = pending.pop(), Batch()
            self._gather(computation, more, batch)
            if batch.size + more.size <= self._room:
                batch.extend(more)
            elif batch.size:
                yield batch
                batch = Batch()
                pending.append(computation)
            elif halves := min(_halvings(computation), key=_cost_to_hold, default=None):
                pending += reversed(halves)
            else:
                raise UsageError(
                    f"Computing one value of {computation.tensor.name} takes {format_size(more.size)} of inputs, and "
                    f"there is room for {format_size(self._room)}. Raise --memory, or lower --workers."
                )
        yield batch

    def _small(self, computations: Iterable[Computation]) -> Iterator[Computation]:
        """Halve until several fill a batch, but only where the halves read different stretches of the source."""
        for computation in computations:
            operands, halves = computation.operands(), None
            if sum(operand.nbytes for operand in operands) > self._room // 4:
                worth = _WORTH_HALVING * _stretch(operands)
                halves = next((two for two in _halvings(computation) if _shorter(two, worth)), None)
            yield from self._small(halves) if halves else [computation]

    def _gather(self, computation: Computation, batch: Batch, earlier: Batch, widened: bool = False) -> None:
        """Add a computation to `batch`, after the steps for those of its operands that neither batch holds yet."""
        for operand in computation.operands():
            if operand in batch.operands or operand in earlier.operands:
                continue
            batch.operands[operand] = batch.size
            batch.size += operand.nbytes + -operand.nbytes % _ALIGNMENT
            exact = operand.bounds == computation.bounds and operand.tensor.shape == computation.piece.shape
            wider = widened or not exact or operand.numel > math.prod(computation.box.sizes)
            steps = _steps_for(self._sources, operand, self._move_bytes, wider)
            batch.moves += steps.moves
            batch.zeros += steps.zeros
            for inner in self._small(steps.computations):
                self._gather(inner, batch, earlier, wider)
        batch.computations.append(computation)


def files_of(sources: Sources, tensor: Tensor, start: int, stop: int) -> set[int]:
    """The source files that a tensor's elements `start:stop` are read or computed from."""
    files, steps = set(), Steps()
    for extent in sources.locate(tensor, start, stop, sys.maxsize):
        if extent.computed is None:
            files.add(extent.file)
        else:
            steps.add([extent], tensor, tensor.dtype, 0, sys.maxsize)
    pending = steps.computations
    while pending:
        for operand in pending.pop().operands():
            steps = _steps_for(sources, operand, sys.maxsize)
            files.update(move.file for move in steps.moves)
            pending += steps.computations
    return files


def _steps_for(sources: Sources, operand: Operand, move_bytes: int, widened: bool = False) -> Steps:
    tensor, steps = operand.tensor, Steps()
    most = max(move_bytes // itemsize(tensor.dtype), 1)
    extents = Locator(sources.stripes, itemsize(tensor.dtype), most).locate_box(
        tensor.pieces, tensor.shape, operand.bounds
    )
    steps.add(extents, tensor, tensor.dtype, 0, most, operand, widened)
    return steps


def _stretch(operands: Iterable[Operand]) -> int:
    """The bytes from each operand's first element to its last, if its tensor is stored row by row."""
    return sum(span(one.shape, row_major_strides(one.tensor.shape)) * itemsize(one.tensor.dtype) for one in operands)


def _shorter(halves: list[Computation], stretch: float) -> bool:
    return all(_stretch(half.operands()) <= stretch for half in halves)


def _cost_to_hold(halves: list[Computation]) -> int:
    return max(sum(operand.nbytes for operand in half.operands()) for half in halves)


def _halvings(computation: Computation) -> Iterator[list[Computation]]:
    """Each axis is cut between the operation's blocks, where it has several."""
    box = computation.box
    for axis, size in enumerate(box.sizes):
        if size > 1:
            grain, past = computation.grain(axis)
            blocks = ceil_div(past + size, grain)
            middle = blocks // 2 * grain - past if blocks > 1 else size // 2
            yield [computation._replace(box=box.cut(axis, *half)) for half in ((0, middle), (middle, size))]
