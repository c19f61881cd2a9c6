"""Pieces say where a tensor's elements are stored, or how they are computed.

A partition is a formula and not a list of ranges, so its size does not grow with the number of ranks. Pieces are
stored in plans and hashed into fingerprints, so a released one never gains a field: add a piece with a new tag.
"""

import math
from collections.abc import Sequence
from typing import Any

import msgspec

Setting = bool | int | float | str | tuple[int, ...]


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


class Whole(msgspec.Struct, array_like=True, frozen=True, gc=False, tag="whole"):
    """All elements in one file. `strides`, in elements, is given unless they are in row-major order."""

    file: int
    offset: int
    strides: tuple[int, ...] | None = None


class Tile(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """A box of `sizes` at `corner`. Its elements are those from `origin` on of another tensor, of `shape`."""

    corner: tuple[int, ...]
    sizes: tuple[int, ...]
    pieces: "Pieces"
    shape: tuple[int, ...]
    origin: tuple[int, ...]


class Tiled(msgspec.Struct, array_like=True, frozen=True, cache_hash=True, tag="tiled"):
    """Boxes of other tensors that fill `shape` exactly. The tensor itself may see these elements in another shape.

    Tiles are sorted along `axis`, where none is longer than `reach`, so that a search need not try them all.
    """

    shape: tuple[int, ...]
    tiles: tuple[Tile, ...]
    axis: int
    reach: int


class Transposed(msgspec.Struct, array_like=True, frozen=True, cache_hash=True, tag="transposed"):
    """Another tensor, of `shape`, with its last two axes swapped. The tensor itself may see that in another shape."""

    shape: tuple[int, ...]
    pieces: "Pieces"


class Computed(msgspec.Struct, array_like=True, frozen=True, tag="computed"):
    """The sum of tensors of `shape`, over `divisor`. With no terms it is zeros."""

    shape: tuple[int, ...] = ()
    terms: "tuple[Pieces, ...]" = ()
    divisor: int = 1


class Input(msgspec.Struct, array_like=True, frozen=True):
    """A tensor that an operation reads. Its type and shape need not be those of the result."""

    dtype: str
    shape: tuple[int, ...]
    pieces: "Pieces"


class Derived(msgspec.Struct, array_like=True, frozen=True, cache_hash=True, tag="derived"):
    """The result, of `shape`, of one of the operations in `transforms/operations.py`. It has the tensor's type."""

    #: The operation's name, which ends in its version.
    operation: str
    #: Names and values, sorted by name.
    settings: tuple[tuple[str, Setting], ...]
    shape: tuple[int, ...]
    inputs: tuple[Input, ...]

    def setting(self, name: str) -> Any:
        return dict(self.settings)[name]


Pieces = Striped | Whole | Tiled | Transposed | Computed | Derived


def shifted(pieces: Pieces, files: int, stripes: int) -> Pieces:
    """Return the pieces with these numbers added to their indices of source files and of stripes."""
    replace = msgspec.structs.replace
    if isinstance(pieces, Whole):
        return replace(pieces, file=pieces.file + files)
    if isinstance(pieces, Striped):
        return replace(pieces, stripes=pieces.stripes + stripes)
    if isinstance(pieces, Transposed):
        return Transposed(pieces.shape, shifted(pieces.pieces, files, stripes))
    if isinstance(pieces, Computed):
        return replace(pieces, terms=tuple(shifted(term, files, stripes) for term in pieces.terms))
    if isinstance(pieces, Tiled):
        tiles = tuple(replace(tile, pieces=shifted(tile.pieces, files, stripes)) for tile in pieces.tiles)
        return Tiled(pieces.shape, tiles, pieces.axis, pieces.reach)
    inputs = tuple(replace(one, pieces=shifted(one.pieces, files, stripes)) for one in pieces.inputs)
    return Derived(pieces.operation, pieces.settings, pieces.shape, inputs)


def row_major_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape)))


def swapped(values: Sequence[int]) -> tuple[int, ...]:
    """A shape or strides with the last two axes swapped."""
    return (*values[:-2], values[-1], values[-2])


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many stored elements lie from a view's first to its last."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
