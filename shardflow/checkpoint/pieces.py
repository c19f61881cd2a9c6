"""Where a tensor's elements are stored. Partitions stay arithmetic, and expand only for the range asked."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec


class Grid(NamedTuple):
    """A box whose elements are spaced differently where they are stored and where they are wanted."""

    shape: tuple[int, ...]
    source_strides: tuple[int, ...]
    target_strides: tuple[int, ...]


class Extent(NamedTuple):
    """`length` stored elements from a byte offset, for the tensor's elements from `start` in row-major order.

    With a grid, `length` is the span that holds the box, and not all of it is wanted.
    """

    file: int
    offset: int
    start: int
    length: int
    grid: Grid | None = None


class Stripes(msgspec.Struct, array_like=True, frozen=True):
    """One buffer per rank, each a source file and a byte offset. Many tensors share one."""

    files: tuple[int, ...]
    offsets: tuple[int, ...]


class Striped(msgspec.Struct, array_like=True, frozen=True, tag="striped"):
    """Element `e` is in buffer `(skip + e) // width`, at element `base + (skip + e) % width`.

    ZeRO-1 and ZeRO-2 cut a whole group, so `skip` is the tensor's place in it. ZeRO-3 cuts each
    tensor, so `base` is its piece's place in every rank's buffer.
    """

    stripes: int
    width: int
    skip: int = 0
    base: int = 0


class Whole(msgspec.Struct, array_like=True, frozen=True, tag="whole"):
    """All elements in one file. `strides`, in elements, is given unless they are in row-major order."""

    file: int
    offset: int
    strides: tuple[int, ...] | None = None


Pieces = Striped | Whole


def row_major_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape)))


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many stored elements lie from a view's first to its last."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def striped_extents(pieces: Striped, stripes: Stripes, itemsize: int, start: int, stop: int) -> Iterator[Extent]:
    while start < stop:
        rank, within = divmod(pieces.skip + start, pieces.width)
        count = min(stop - start, pieces.width - within)
        yield Extent(stripes.files[rank], stripes.offsets[rank] + (pieces.base + within) * itemsize, start, count)
        start += count


def whole_extents(
    pieces: Whole, shape: tuple[int, ...], itemsize: int, start: int, stop: int, max_span: int
) -> Iterator[Extent]:
    """No grid spans more than `max_span` elements, so a transposed tensor too is read in bounded memory."""
    strides = pieces.strides
    if strides is None:
        yield Extent(pieces.file, pieces.offset + start * itemsize, start, stop - start)
        return
    wanted = row_major_strides(shape)
    boxes = list(_boxes(shape, start, stop))
    while boxes:
        corner, sizes = boxes.pop()
        if span(sizes, strides) <= max_span:
            offset = pieces.offset + _dot(corner, strides) * itemsize
            yield Extent(pieces.file, offset, _dot(corner, wanted), span(sizes, strides), Grid(sizes, strides, wanted))
            continue
        axis = max((axis for axis, size in enumerate(sizes) if size > 1), key=strides.__getitem__)
        half = sizes[axis] // 2
        boxes.append((corner, _with(sizes, axis, half)))
        boxes.append((_with(corner, axis, corner[axis] + half), _with(sizes, axis, sizes[axis] - half)))


def _boxes(shape: tuple[int, ...], start: int, stop: int) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """A row-major range as boxes, each a corner and sizes."""
    strides = row_major_strides(shape)
    while start < stop:
        corner = tuple(start // stride % size for stride, size in zip(strides, shape, strict=True))
        axis = next(a for a, stride in enumerate(strides) if start % stride == 0 and stride <= stop - start)
        rows = min((stop - start) // strides[axis], shape[axis] - corner[axis])
        yield corner, (*(1,) * axis, rows, *shape[axis + 1 :])
        start += rows * strides[axis]


def _dot(left: Sequence[int], right: Sequence[int]) -> int:
    return sum(a * b for a, b in zip(left, right, strict=True))


def _with(values: tuple[int, ...], axis: int, value: int) -> tuple[int, ...]:
    return (*values[:axis], value, *values[axis + 1 :])
