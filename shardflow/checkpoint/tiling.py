"""Tensors made of boxes of other tensors. Nothing is read: each function only describes its result.

A result keeps the name, role and state of its first input. `msgspec.structs.replace` gives it others.
"""

import bisect
import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple, cast

from msgspec.structs import replace

from shardflow.checkpoint.dtypes import CASTABLE
from shardflow.checkpoint.model import Role, Tensor
from shardflow.checkpoint.pieces import Computed, Pieces, Tile, Tiled, Transposed, Whole, swapped
from shardflow.errors import CheckpointError

Shape = tuple[int, ...]


def assemble(shape: Sequence[int], placed: Sequence[tuple[Sequence[int], Tensor]]) -> Tensor:
    """A tensor of `shape` from tensors that each lie at a corner. They must fill it exactly; some may be empty."""
    shape, first = tuple(shape), _alike([tensor for _, tensor in placed])
    tiles = []
    for corner, tensor in placed:
        fits = len(corner) == len(tensor.shape) == len(shape) and all(
            0 <= start <= whole - size for start, size, whole in zip(corner, tensor.shape, shape, strict=True)
        )
        if tensor.numel and not fits:
            raise CheckpointError(
                f"{first.name} has shape {list(shape)}, so a piece of shape {list(tensor.shape)} "
                f"does not fit at {list(corner)}."
            )
        tiles += [replace(tile, corner=_sum(tile.corner, corner)) for tile in _tiles(tensor)]
    result = _from_tiles(first, shape, tiles)
    covered = sum(math.prod(tile.sizes) for tile in tiles)
    if covered != result.numel:
        raise CheckpointError(
            f"{first.name} has {result.numel:,} elements in shape {list(shape)}, but its pieces hold {covered:,}."
        )
    if len(placed) > 1 and len(tiles) > 1:
        _refuse_overlap(first.name, tiles)
    return result


def assemble_pieces(
    name: str, shape: Shape, corners: tuple[Shape, ...], sizes: tuple[Shape, ...], pieces: Sequence[Whole]
) -> Pieces:
    """Like `assemble`, for stored boxes. Tensors that are cut alike are checked once, and share their tiles' shapes."""
    try:
        pattern = _pattern(shape, corners, sizes)
    except CheckpointError as error:
        raise CheckpointError(f"{name}{error}") from None
    if pattern is None:
        return pieces[0]
    tiles = [Tile(corner, size, pieces[number], size, origin) for number, corner, size, origin in pattern.boxes]
    return Tiled(shape, tuple(tiles), pattern.axis, pattern.reach)


class _Pattern(NamedTuple):
    #: For each tile, its number among the boxes that were given, its corner, its sizes and its origin.
    boxes: list[tuple[int, Shape, Shape, Shape]]
    axis: int
    reach: int


@functools.lru_cache(maxsize=32)
def _pattern(shape: Shape, corners: tuple[Shape, ...], sizes: tuple[Shape, ...]) -> _Pattern | None:
    """Return how boxes that are not empty tile a tensor with no name, or None if one box is all of it."""
    numbered = [Tensor("", Role.OPAQUE, "", size, Whole(number, 0)) for number, size in enumerate(sizes)]
    nothing = (0,), Tensor("", Role.OPAQUE, "", (0,), Computed())
    whole = assemble(shape, list(zip(corners, numbered, strict=True)) or [nothing]).pieces
    if not isinstance(whole, Tiled):
        return None
    numbers, origin = (cast(Whole, tile.pieces).file for tile in whole.tiles), (0,) * len(shape)
    return _Pattern([(at, corners[at], sizes[at], origin) for at in numbers], whole.axis, whole.reach)


def concatenate(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    first = _alike(tensors)
    _check_axis(first, axis)
    for tensor in tensors:
        if len(tensor.shape) != len(first.shape) or _with(tensor.shape, axis, 0) != _with(first.shape, axis, 0):
            raise CheckpointError(
                f"{first.name} has pieces of shapes {list(first.shape)} and {list(tensor.shape)}, "
                f"which cannot be joined on axis {axis}."
            )
    *starts, total = itertools.accumulate((tensor.shape[axis] for tensor in tensors), initial=0)
    tiles = [
        replace(tile, corner=_with(tile.corner, axis, tile.corner[axis] + start))
        for start, tensor in zip(starts, tensors, strict=True)
        for tile in _tiles(tensor)
    ]
    return _from_tiles(first, _with(first.shape, axis, total), tiles)


def narrow(tensor: Tensor, axis: int, start: int, stop: int) -> Tensor:
    """The indices `start:stop` along one axis."""
    _check_axis(tensor, axis)
    if not 0 <= start <= stop <= tensor.shape[axis]:
        raise CheckpointError(f"{tensor.name} has shape {list(tensor.shape)}, so axis {axis} has no {start}:{stop}.")
    if stop - start == tensor.shape[axis]:
        return tensor
    tiles = []
    for tile in _tiles_within(tensor, axis, start, stop):
        low, high = max(start, tile.corner[axis]), min(stop, tile.corner[axis] + tile.sizes[axis])
        if low < high:
            corner, sizes = _with(tile.corner, axis, low - start), _with(tile.sizes, axis, high - low)
            origin = _with(tile.origin, axis, tile.origin[axis] + low - tile.corner[axis])
            tiles.append(replace(tile, corner=corner, sizes=sizes, origin=origin))
    return _from_tiles(tensor, _with(tensor.shape, axis, stop - start), tiles)


def select(tensor: Tensor, index: int) -> Tensor:
    """One index of the first axis, without that axis. Its pieces name only the tiles that it needs."""
    one = narrow(tensor, 0, index, index + 1)
    if len(one.shape) < 2 or not isinstance(one.pieces, Tiled) or one.pieces.shape != one.shape:
        return view(one, one.shape[1:])
    tiles = []
    for tile in one.pieces.tiles:  # The first two axes of each tile's own tensor become one.
        shape = (tile.shape[0] * tile.shape[1], *tile.shape[2:])
        origin = (tile.origin[0] * tile.shape[1] + tile.origin[1], *tile.origin[2:])
        pieces = view(replace(one, shape=tile.shape, pieces=tile.pieces), shape).pieces
        tiles.append(Tile(tile.corner[1:], tile.sizes[1:], pieces, shape, origin))
    return _from_tiles(one, one.shape[1:], tiles)


def stack(tensors: Sequence[Tensor]) -> Tensor:
    """Along a new first axis. It keeps the tensors' own tiles, so a box of it names only those that it needs."""
    lifted = []
    for tensor in tensors:
        tiles = []
        for tile in _tiles(tensor):
            pieces = view(replace(tensor, shape=tile.shape, pieces=tile.pieces), (1, *tile.shape)).pieces
            tiles.append(Tile((0, *tile.corner), (1, *tile.sizes), pieces, (1, *tile.shape), (0, *tile.origin)))
        lifted.append(_from_tiles(tensor, (1, *tensor.shape), tiles))
    return concatenate(lifted)


def transpose(tensor: Tensor) -> Tensor:
    """With the last two axes swapped."""
    _check_axis(tensor, 1)
    return replace(tensor, shape=swapped(tensor.shape), pieces=Transposed(tensor.shape, tensor.pieces))


def pad(tensor: Tensor, axis: int, size: int) -> Tensor:
    """With zeros at the end of an axis, up to `size`."""
    _check_axis(tensor, axis)
    if size < tensor.shape[axis]:
        raise CheckpointError(f"{tensor.name} has shape {list(tensor.shape)}, so axis {axis} is longer than {size}.")
    return concatenate([tensor, zeros_like(tensor, _with(tensor.shape, axis, size - tensor.shape[axis]))], axis)


def zeros_like(tensor: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    return replace(tensor, shape=tensor.shape if shape is None else tuple(shape), pieces=Computed())


def view(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """The same elements, in row-major order, under another shape."""
    if math.prod(shape) != tensor.numel or min(shape, default=0) < 0:
        raise CheckpointError(f"{tensor.name} has shape {list(tensor.shape)}, and cannot be seen as {list(shape)}.")
    pieces = tensor.pieces
    if isinstance(pieces, Whole) and pieces.strides is not None and tuple(shape) != tensor.shape:
        # Strides belong to the old shape, which a tile remembers.
        pieces = _tiled(tensor.shape, _tiles(tensor)) if tensor.numel > 1 else Whole(pieces.file, pieces.offset)
    return replace(tensor, shape=tuple(shape), pieces=pieces)


def total(tensors: Sequence[Tensor], divisor: int = 1) -> Tensor:
    """The sum, divided by `divisor`. It is computed in float64 and rounded, so unlike the rest it is not exact.

    It is described as `Computed` and not as `Derived`, which would change the fingerprints of released jobs.
    """
    first = _alike(tensors)
    if len(tensors) == divisor == 1:
        return first
    if first.dtype not in CASTABLE:
        raise CheckpointError(f"{first.name} is {first.dtype}, which cannot be summed or averaged.")
    if other := next((tensor for tensor in tensors if tensor.shape != first.shape), None):
        raise CheckpointError(
            f"{first.name} has pieces of shapes {list(first.shape)} and {list(other.shape)}, which cannot be added."
        )
    return replace(first, pieces=Computed(first.shape, tuple(tensor.pieces for tensor in tensors), divisor))


def _alike(tensors: Sequence[Tensor]) -> Tensor:
    first = tensors[0]
    if other := next((tensor for tensor in tensors if tensor.dtype != first.dtype), None):
        raise CheckpointError(f"{first.name} has pieces of both {first.dtype} and {other.dtype}.")
    return first


def _check_axis(tensor: Tensor, axis: int) -> None:
    if not 0 <= axis < len(tensor.shape):
        raise CheckpointError(f"{tensor.name} has shape {list(tensor.shape)}, so it has no axis {axis}.")


def _tiles(tensor: Tensor) -> Sequence[Tile]:
    """Taking a tiled tensor's own tiles keeps results flat, however often they are cut and joined."""
    if not tensor.numel:
        return ()
    if isinstance(tensor.pieces, Tiled) and tensor.pieces.shape == tensor.shape:
        return tensor.pieces.tiles
    zero = (0,) * len(tensor.shape)
    return [Tile(zero, tensor.shape, tensor.pieces, tensor.shape, zero)]


def _tiles_within(tensor: Tensor, axis: int, start: int, stop: int) -> Sequence[Tile]:
    """At least the tiles that reach into `start:stop` along an axis."""
    tiles, pieces = _tiles(tensor), tensor.pieces
    if len(tiles) < 2 or not isinstance(pieces, Tiled) or pieces.axis != axis:
        return tiles
    low, high = (
        bisect.bisect(tiles, at, key=lambda tile: tile.corner[axis]) for at in (start - pieces.reach, stop - 1)
    )
    return tiles[low:high]


def _from_tiles(like: Tensor, shape: Shape, tiles: Sequence[Tile]) -> Tensor:
    pieces: Pieces
    if not tiles:
        pieces = Computed()
    elif not shape or (len(tiles) == 1 and tiles[0].shape == shape):
        pieces = tiles[0].pieces
    else:
        pieces = _tiled(shape, tiles)
    return replace(like, shape=shape, pieces=pieces)


def _tiled(shape: Shape, tiles: Sequence[Tile]) -> Tiled:
    axis = max(range(len(shape)), key=lambda axis: len({tile.corner[axis] for tile in tiles}))
    ordered = tuple(sorted(tiles, key=lambda tile: (tile.corner[axis], tile.corner)))
    return Tiled(shape, ordered, axis, max(tile.sizes[axis] for tile in tiles))


def _form_a_grid(tiles: Sequence[Tile]) -> bool:
    """Whether the tiles are different cells of one grid, as they mostly are. Then none overlaps another."""
    for axis in range(len(tiles[0].corner)):
        edges = sorted({(tile.corner[axis], tile.sizes[axis]) for tile in tiles})
        if any(start + size > following for (start, size), (following, _) in itertools.pairwise(edges)):
            return False
    return len({tile.corner for tile in tiles}) == len(tiles)


def _refuse_overlap(name: str, tiles: Sequence[Tile]) -> None:
    if _form_a_grid(tiles):
        return
    tiled = _tiled(tiles[0].sizes, tiles)
    axis, reaching = tiled.axis, list[Tile]()
    for tile in tiled.tiles:
        reaching = [other for other in reaching if other.corner[axis] + other.sizes[axis] > tile.corner[axis]]
        for other in reaching:
            edges = zip(tile.corner, tile.sizes, other.corner, other.sizes, strict=True)
            if all(a < b + b_size and b < a + a_size for a, a_size, b, b_size in edges):
                raise CheckpointError(
                    f"{name} has pieces at {list(other.corner)} and {list(tile.corner)} that overlap."
                )
        reaching.append(tile)


def _sum(left: Sequence[int], right: Sequence[int]) -> Shape:
    return tuple(map(operator.add, left, right))


def _with(values: Shape, axis: int, value: int) -> Shape:
    return (*values[:axis], value, *values[axis + 1 :])
