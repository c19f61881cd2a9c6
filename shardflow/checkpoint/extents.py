"""Follows a range of a tensor through its pieces, down to ranges of files."""

import bisect
import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shardflow.checkpoint.boxes import Bounds, Box, Position
from shardflow.checkpoint.pieces import (
    Computed,
    Derived,
    Pieces,
    Striped,
    Stripes,
    Tile,
    Tiled,
    Transposed,
    Whole,
    row_major_strides,
    span,
    swapped,
)

NO_FILE = -1
#: The two positions that a box has on its way down: where its elements are wanted, and where they are.
_WANTED, _STORED = 0, 1


class Grid(NamedTuple):
    """A box whose elements are spaced differently where they are stored and where they are wanted."""

    shape: tuple[int, ...]
    source_strides: tuple[int, ...]
    target_strides: tuple[int, ...]

    @property
    def transposes(self) -> bool:
        """Whether the stored elements are neighbours along one axis, and the wanted ones along another."""
        stored, wanted = self.source_strides, self.target_strides
        return 1 in stored and 1 in wanted and stored.index(1) != wanted.index(1)


class Extent(NamedTuple):
    """`length` stored elements from a byte offset, for the tensor's elements from `start` in row-major order.

    With a grid, `length` is the span that holds the box, and not all of it is wanted. Where the elements are
    `computed`, the file is `NO_FILE` and the offset is into the result.
    """

    file: int
    offset: int
    start: int
    length: int
    grid: Grid | None = None
    computed: Computed | Derived | None = None


class Locator(NamedTuple):
    """No grid spans more than `max_span` elements, so columns and transposes too are read in bounded memory."""

    stripes: Sequence[Stripes]
    itemsize: int
    max_span: int
    #: A grid that transposes may span this many instead.
    max_transposed_span: int = 0

    def locate(self, pieces: Pieces, shape: tuple[int, ...], start: int, stop: int) -> Iterator[Extent]:
        if isinstance(pieces, Striped):  # By far the most frequent case, so it goes without boxes.
            while start < stop:
                rank, within = divmod(pieces.skip + start, pieces.width)
                count = min(stop - start, pieces.width - within)
                file, offset = self._stripe(pieces, rank)
                yield Extent(file, offset + start * self.itemsize, start, count)
                start += count
        elif start < stop:
            yield from self._follow_run(pieces, shape, start, stop, 0)

    def locate_box(self, pieces: Pieces, shape: tuple[int, ...], bounds: Bounds) -> Iterator[Extent]:
        """Like `locate` for a box of the tensor. An extent's `start` counts the box's elements in row-major order."""
        if all(bounds):
            sizes, strides = tuple(map(len, bounds)), row_major_strides(shape)
            first = sum(along.start * stride for along, stride in zip(bounds, strides, strict=True))
            box = Box(sizes, (Position(0, row_major_strides(sizes)), Position(first, strides)))
            yield from self._follow(pieces, shape, box.simplified())

    def _stripe(self, pieces: Striped, rank: int) -> tuple[int, int]:
        """A rank's file, and the offset in it that the tensor's element 0 would have."""
        stripes = self.stripes[pieces.stripes]
        return stripes.files[rank], stripes.offsets[rank] + (
            pieces.base + pieces.skip - rank * pieces.width
        ) * self.itemsize

    def _follow_run(
        self, pieces: Pieces, shape: tuple[int, ...], start: int, stop: int, shift: int
    ) -> Iterator[Extent]:
        """Follow the elements `start:stop`, which are wanted `shift` further on. Whole rows need no boxes."""
        if isinstance(pieces, Whole) and pieces.strides is None:
            yield Extent(pieces.file, pieces.offset + start * self.itemsize, start + shift, stop - start)
        elif isinstance(pieces, Tiled) and (runs := _runs_within(pieces, start, stop)):
            for tile, low, high, offset in runs:
                yield from self._follow_run(tile.pieces, tile.shape, low + offset, high + offset, shift - offset)
        else:
            positions = Position(start + shift, (1,)), Position(start, (1,))
            yield from self._follow(pieces, shape, Box((stop - start,), positions))

    def _follow(self, pieces: Pieces, shape: tuple[int, ...], box: Box) -> Iterator[Extent]:
        if isinstance(pieces, (Computed, Derived)):
            yield from self._extents(NO_FILE, 0, box, pieces)
        elif isinstance(pieces, Striped):
            stored = box.positions[_STORED]
            low, high = ((pieces.skip + element) // pieces.width for element in (stored.first, box.last(stored)))
            for rank in range(low, high + 1):
                start = rank * pieces.width - pieces.skip
                for part in box.within(_STORED, start, start + pieces.width):
                    yield from self._extents(*self._stripe(pieces, rank), part)
        elif isinstance(pieces, Whole):
            if pieces.strides is None or not shape:
                yield from self._extents(pieces.file, pieces.offset, box)
                return
            for part in box.in_shape(shape):
                yield from self._extents(pieces.file, pieces.offset, _flattened(part, pieces.strides, 0))
        elif isinstance(pieces, Transposed):
            strides = swapped(row_major_strides(pieces.shape))
            for part in box.in_shape(swapped(pieces.shape)):
                yield from self._follow(pieces.pieces, pieces.shape, _flattened(part, strides, 0))
        else:
            for part in box.in_shape(pieces.shape):
                for tile in _tiles_near(pieces, part):
                    yield from self._follow_tile(tile, part)

    def _follow_tile(self, tile: Tile, box: Box) -> Iterator[Extent]:
        parts = [box]
        for axis, (start, size) in enumerate(zip(tile.corner, tile.sizes, strict=True)):
            parts = [inside for part in parts for inside in part.within(_STORED + axis, start, start + size)]
        strides = row_major_strides(tile.shape) if parts else ()
        for part in parts:
            shift = sum((old - new) * by for old, new, by in zip(tile.origin, tile.corner, strides, strict=True))
            yield from self._follow(tile.pieces, tile.shape, _flattened(part, strides, shift))

    def _extents(
        self, file: int, offset: int, box: Box, computed: Computed | Derived | None = None
    ) -> Iterator[Extent]:
        pending = [box]
        while pending:
            box = pending.pop().simplified()
            wanted, stored = box.positions
            at, length = offset + stored.first * self.itemsize, span(box.sizes, stored.steps)
            grid = Grid(box.sizes, stored.steps, wanted.steps)
            if wanted.steps == stored.steps and stored.steps in ((), (1,)):
                yield Extent(file, at, wanted.first, length, None, computed)
            elif length <= self.max_span or (length <= self.max_transposed_span and grid.transposes):
                yield Extent(file, at, wanted.first, length, grid, computed)
            else:
                axis = box.widest_axis(stored.steps)
                half = box.sizes[axis] // 2
                pending += [box.cut(axis, half, box.sizes[axis]), box.cut(axis, 0, half)]


def _runs_within(pieces: Tiled, start: int, stop: int) -> list[tuple[Tile, int, int, int]] | None:
    """Cut the elements `start:stop` by tile, or return None if one of the tiles has gaps between its rows.

    Each run is a tile, a start and a stop, and how much further on these lie in the tile's own tensor.
    """
    outer, row = math.prod(pieces.shape[pieces.axis :]), math.prod(pieces.shape[pieces.axis + 1 :])
    if start // outer != (stop - 1) // outer:
        return None
    low, high = (
        bisect.bisect_right(pieces.tiles, index, key=lambda tile: tile.corner[pieces.axis])
        for index in (start % outer // row - pieces.reach, (stop - 1) % outer // row)
    )
    runs = []
    for tile in pieces.tiles[low:high]:
        here, there = _strides_of_run(tile.sizes, pieces.shape), _strides_of_run(tile.sizes, tile.shape)
        if here is None or there is None:
            return None
        first = sum(map(operator.mul, tile.corner, here))
        last = first + math.prod(tile.sizes)
        if first < stop and start < last:
            offset = sum(map(operator.mul, tile.origin, there)) - first
            runs.append((tile, max(first, start), min(last, stop), offset))
    return runs


@functools.lru_cache(maxsize=1024)
def _strides_of_run(sizes: tuple[int, ...], shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """Return the strides of `shape`, if a box of `sizes` is an unbroken run of its elements."""
    strides = row_major_strides(shape)
    return strides if span(sizes, strides) == math.prod(sizes) else None


def _tiles_near(pieces: Tiled, box: Box) -> Sequence[Tile]:
    along = box.positions[_STORED + pieces.axis]
    low, high = (
        bisect.bisect_right(pieces.tiles, index, key=lambda tile: tile.corner[pieces.axis])
        for index in (along.first - pieces.reach, box.last(along))
    )
    return pieces.tiles[low:high]


def _flattened(box: Box, strides: Sequence[int], shift: int) -> Box:
    """With one stored position in place of an index along each axis."""
    indices = list(zip(box.positions[_STORED:], strides, strict=True))
    first = shift + sum(index.first * stride for index, stride in indices)
    steps = tuple(sum(index.steps[axis] * stride for index, stride in indices) for axis in range(len(box.sizes)))
    return Box(box.sizes, (box.positions[_WANTED], Position(first, steps))).simplified()
