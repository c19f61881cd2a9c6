"""A tensor's footprint is the stored bytes that it is made of. Finding it costs the same for any number of ranks."""

import bisect
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from shardflow.checkpoint.dtypes import itemsize
from shardflow.checkpoint.pieces import (
    Computed,
    Derived,
    Pieces,
    Striped,
    Tile,
    Tiled,
    Transposed,
    Whole,
    row_major_strides,
    span,
)

#: A box with gaps is followed row by row up to this height. A higher one is taken together with its gaps.
_MAX_ROWS = 64


class Stretch(NamedTuple):
    """Bytes `start:stop` of a file, given by its index, or of a buffer that ranks share out."""

    space: Hashable
    start: int
    stop: int
    #: False if only some of these bytes are the tensor's, as with a few columns of a matrix.
    dense: bool = True
    #: Whether the bytes are an input of arithmetic.
    computed: bool = False


def footprint(
    pieces: Pieces, dtype: str, shape: Sequence[int], start: int = 0, stop: int | None = None
) -> Iterator[Stretch]:
    """Yield the bytes of the flattened tensor's elements `start:stop`, which by default are all of them."""
    size, stop = itemsize(dtype), math.prod(shape) if stop is None else stop
    if start >= stop:
        return
    if isinstance(pieces, Striped):
        space = pieces.stripes, pieces.width, pieces.base
        yield Stretch(space, (pieces.skip + start) * size, (pieces.skip + stop) * size)
    elif isinstance(pieces, Whole) and pieces.strides is None:
        yield Stretch(pieces.file, pieces.offset + start * size, pieces.offset + stop * size)
    elif isinstance(pieces, Whole):
        yield Stretch(pieces.file, pieces.offset, pieces.offset + span(shape, pieces.strides or ()) * size, False)
    elif isinstance(pieces, Computed):
        for term in pieces.terms:
            yield from (one._replace(computed=True) for one in footprint(term, dtype, pieces.shape, start, stop))
    elif isinstance(pieces, Transposed):
        matrix = math.prod(pieces.shape[-2:])
        low, high = start - start % matrix, stop + -stop % matrix
        for one in footprint(pieces.pieces, dtype, pieces.shape, low, high):
            yield one if (low, high) == (start, stop) else one._replace(dense=False)
    elif isinstance(pieces, Derived):
        for given in pieces.inputs:
            yield from (one._replace(computed=True) for one in footprint(given.pieces, given.dtype, given.shape))
    else:
        whole = stop - start == math.prod(pieces.shape)
        for tile in pieces.tiles if whole else _tiles_near(pieces, start, stop):
            low = 0 if whole else _elements_before(tile, pieces.shape, start)
            high = math.prod(tile.sizes) if whole else _elements_before(tile, pieces.shape, stop)
            if low < high:
                yield from _of_tile(tile, dtype, low, high)


def _of_tile(tile: Tile, dtype: str, low: int, high: int) -> Iterator[Stretch]:
    """Yield the bytes of a tile's elements `low:high`."""
    first, last = (low, high - 1) if tile.sizes == tile.shape else (_position(tile, low), _position(tile, high - 1))
    stretches = footprint(tile.pieces, dtype, tile.shape, first, last + 1)
    if last - first + 1 == high - low:
        yield from stretches
        return
    height = next(size for size in tile.sizes if size > 1)
    row = math.prod(tile.sizes) // height
    if height > _MAX_ROWS or low // row == (high - 1) // row:
        yield from (one._replace(dense=False) for one in stretches)
        return
    for start in range(low - low % row, high, row):
        yield from _of_tile(tile, dtype, max(start, low), min(start + row, high))


def _position(tile: Tile, element: int) -> int:
    """Return where one of a tile's elements lies in the tensor that the tile is cut from."""
    position, stride = 0, 1
    for size, origin, whole in zip(tile.sizes[::-1], tile.origin[::-1], tile.shape[::-1], strict=True):
        element, index = divmod(element, size)
        position, stride = position + (origin + index) * stride, stride * whole
    return position


def _elements_before(tile: Tile, shape: Sequence[int], element: int) -> int:
    """Count the tile's elements that come before this element of the tiled tensor."""
    count = 0
    for axis, stride in enumerate(row_major_strides(shape)):
        index, element = divmod(element, stride)
        index -= tile.corner[axis]
        count += min(max(index, 0), tile.sizes[axis]) * math.prod(tile.sizes[axis + 1 :])
        if not 0 <= index < tile.sizes[axis]:
            break
    return count


def _tiles_near(pieces: Tiled, start: int, stop: int) -> Sequence[Tile]:
    if pieces.axis:
        return pieces.tiles
    row = math.prod(pieces.shape[1:])
    low, high = (
        bisect.bisect_right(pieces.tiles, index, key=lambda tile: tile.corner[0])
        for index in (start // row - pieces.reach, (stop - 1) // row)
    )
    return pieces.tiles[low:high]


class Coverage:
    """The union of some stretches."""

    def __init__(self, stretches: Iterable[Stretch]) -> None:
        ranges: dict[Hashable, list[tuple[int, int]]] = defaultdict(list)
        for one in stretches:
            ranges[one.space].append((one.start, one.stop))
        #: For each space, the starts and stops of its disjoint ranges in turn.
        self._edges: dict[Hashable, list[int]] = {}
        for space, found in ranges.items():
            edges = self._edges[space] = []
            for start, stop in sorted(found):
                if edges and start <= edges[-1]:
                    edges[-1] = max(edges[-1], stop)
                else:
                    edges += start, stop

    def touches(self, one: Stretch) -> bool:
        edges = self._edges.get(one.space, ())
        at = bisect.bisect_right(edges, one.start)
        return at % 2 == 1 or (at < len(edges) and edges[at] < one.stop)

    def covers(self, one: Stretch) -> bool:
        edges = self._edges.get(one.space, ())
        at = bisect.bisect_right(edges, one.start)
        return at % 2 == 1 and one.stop <= edges[at]
