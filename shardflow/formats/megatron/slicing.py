"""Cuts many boxes out of tensors that have many chunks, without searching all the chunks for each."""

import bisect
import math
from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from shardflow.checkpoint.model import Tensor
from shardflow.checkpoint.pieces import Tile, Tiled
from shardflow.checkpoint.tiling import assemble, concatenate, narrow, view
from shardflow.formats.megatron.keys import Box, Shape


class _Cutter:
    """Narrows one tensor along one axis."""

    def __init__(self, tensor: Tensor, axis: int) -> None:
        self._tensor, self._axis, pieces = tensor, axis, tensor.pieces
        tiles: Sequence[Tile] = pieces.tiles if isinstance(pieces, Tiled) and pieces.shape == tensor.shape else ()
        self._tiles = sorted(tiles, key=lambda tile: tile.corner[axis])
        self._starts = [tile.corner[axis] for tile in self._tiles]
        self._reach = max((tile.sizes[axis] for tile in tiles), default=0)

    def cut(self, start: int, stop: int) -> Tensor:
        tensor = self._tensor
        if self._tiles and stop - start < tensor.shape[self._axis]:
            first, last = bisect.bisect_right(self._starts, start - self._reach), bisect.bisect_left(self._starts, stop)
            tensor = replace(
                tensor, pieces=Tiled(tensor.shape, tuple(self._tiles[first:last]), self._axis, self._reach)
            )
        return narrow(tensor, self._axis, start, stop)


class Boxes:
    """Boxes of global tensors. Those of one layer share the work of finding that layer."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self._cutters: dict[Box, _Cutter] = {}

    def __getitem__(self, box: Box) -> Tensor:
        whole = self._tensors[box.key]
        if box.sizes == whole.shape[: len(box.sizes)]:
            return whole
        outer = Box(box.key, box.corner[:-1], box.sizes[:-1])
        if box.sizes[-1] == whole.shape[len(outer.sizes)]:
            return self[outer]
        if outer not in self._cutters:
            self._cutters[outer] = _Cutter(self[outer], len(outer.sizes))
        return self._cutters[outer].cut(box.corner[-1], box.corner[-1] + box.sizes[-1])


class Flat:
    """A flat buffer, from chunks that each start somewhere in it. They may leave gaps, or run past its `size`."""

    def __init__(self, size: int, chunks: Iterable[tuple[int, Tensor]]) -> None:
        ordered = sorted(chunks, key=lambda chunk: chunk[0])
        self.size, self.starts = size, [start for start, _ in ordered]
        self._chunks = [view(tensor, (tensor.numel,)) for _, tensor in ordered]

    @classmethod
    def of(cls, tensor: Tensor) -> "Flat":
        return cls(tensor.numel, [(0, tensor)])

    def starts_chunk(self, position: int) -> bool:
        return self.starts[bisect.bisect_right(self.starts, position) - 1] == position

    def cut(self, start: int, shape: Shape) -> Tensor:
        """Return the elements from `start` as a tensor of `shape`. A gap among them raises CheckpointError."""
        stop, parts = start + math.prod(shape), []
        for index in range(max(bisect.bisect_right(self.starts, start) - 1, 0), bisect.bisect_left(self.starts, stop)):
            first, chunk = self.starts[index], self._chunks[index]
            parts.append(narrow(chunk, 0, max(start - first, 0), min(stop - first, chunk.numel)))
        return view(parts[0] if len(parts) == 1 else concatenate(parts), shape)

    def boxes(self, start: int, boxes: Iterable[Box]) -> dict[Box, Tensor]:
        """Return the boxes of one rank's parameter, which lie end to end from `start`."""
        found = {}
        for box in boxes:
            found[box] = self.cut(start, box.sizes)
            start += found[box].numel
        return found


def join(pieces: Mapping[Box, Tensor], shapes: Mapping[str, Shape]) -> dict[str, Tensor]:
    """Return the global tensors that these boxes fill. Any overlap or gap raises CheckpointError."""
    placed: dict[str, list[tuple[Shape, Tensor]]] = {}
    for box, tensor in pieces.items():
        placed.setdefault(box.key, []).append(
            (box.corner, tensor if placed.get(box.key) else replace(tensor, name=box.key))
        )
    return {key: assemble(shapes[key], parts) for key, parts in placed.items()}
