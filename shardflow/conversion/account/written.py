"""What a layout takes from its source. It is read off the layout's files, so it does not depend on a writer's word."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from shardflow.checkpoint.account import Fate
from shardflow.checkpoint.dtypes import itemsize
from shardflow.checkpoint.footprints import Coverage, Stretch, footprint
from shardflow.checkpoint.layout import Layout, Region, TargetFile
from shardflow.checkpoint.model import Role, Tensor
from shardflow.checkpoint.pieces import Computed, Derived, Pieces
from shardflow.checkpoint.values import Storage
from shardflow.containers.nested_tensors import AnyTensor

_COMPUTED = "it is an input of arithmetic, whose result is rounded"


class Outcome(NamedTuple):
    fate: Fate
    reason: str = ""
    #: The name that the tensor is written under, where it is written in one piece.
    name: str | None = None


class _Taken(NamedTuple):
    """Elements `start:stop` of a tensor, written as `dtype`."""

    tensor: Tensor
    dtype: str
    start: int
    stop: int

    @property
    def rounding(self) -> str:
        """Say how the values are rounded. A cast to a wider type is exact."""
        own = self.tensor.dtype
        return "" if own == self.dtype or itemsize(self.dtype) > itemsize(own) else f"it is cast to {self.dtype}"


class Written:
    """`storages` are the source's tiny storages whose bytes were read, which a writer may copy as literals."""

    def __init__(self, layout: Layout, storages: Iterable[Storage]) -> None:
        self._literals, self._storages = layout.literals, storages
        self._taken = list(_taken(layout))
        self._whole: dict[tuple[Pieces, str, int], _Taken] = {}
        for taken in sorted(self._taken, key=lambda taken: bool(taken.rounding)):
            if taken.stop - taken.start == taken.tensor.numel:
                self._whole.setdefault((taken.tensor.pieces, taken.tensor.dtype, taken.stop), taken)
        self._mentioned: dict[str, bool] = {}

    def outcome(self, tensor: AnyTensor, numel: int) -> Outcome:
        """Return what becomes of a tensor. A trimmed or dropped one has no reason yet."""
        taken = self._whole.get((tensor.pieces, tensor.dtype, numel))
        if taken or not numel:
            rounding = taken.rounding if taken else ""
            if not rounding and numel and isinstance(tensor.pieces, Computed | Derived):
                rounding = _COMPUTED
            name = taken.tensor.name if taken and taken.tensor.role is not Role.OPAQUE else None
            return Outcome("computed" if rounding else "carried", rounding, name)
        stretches = list(footprint(tensor.pieces, tensor.dtype, tensor.shape))
        everything, by_rounding = self._coverages
        if stretches and not any(map(everything.touches, stretches)):
            return Outcome("dropped")
        if not _holds(everything, stretches):
            return Outcome("trimmed")
        if _holds(by_rounding[""], stretches):
            return Outcome("carried")
        ways = (how for how, coverage in by_rounding.items() if how and any(map(coverage.touches, stretches)))
        return Outcome("computed", next(ways))

    def touches(self, stretch: Stretch) -> bool:
        return self._coverages[0].touches(stretch)

    def mentions(self, word: str) -> bool:
        """Return whether a name stands in the pickles or JSON files, which is all that shows of a plain value."""
        if word not in self._mentioned:
            encoded = word.encode(errors="replace")
            self._mentioned[word] = any(encoded in literal for literal in self._literals)
        return self._mentioned[word]

    @functools.cached_property
    def _coverages(self) -> tuple[Coverage, dict[str, Coverage]]:
        literals = set(self._literals)
        copied = (one for one in self._storages if one.data in literals)
        found = {"": [Stretch(one.file, one.offset, one.offset + one.nbytes) for one in copied]}
        for taken in self._taken:
            tensor, rounding = taken.tensor, taken.rounding
            for stretch in footprint(tensor.pieces, tensor.dtype, tensor.shape, taken.start, taken.stop):
                found.setdefault(_COMPUTED if stretch.computed else rounding, []).append(stretch)
        everything = Coverage(stretch for stretches in found.values() for stretch in stretches)
        return everything, {how: Coverage(stretches) for how, stretches in found.items()}


def _holds(coverage: Coverage, stretches: list[Stretch]) -> bool:
    touched = not stretches or any(map(coverage.touches, stretches))
    return touched and all(coverage.covers(one) for one in stretches if one.dense)


def _taken(layout: Layout) -> Iterator[_Taken]:
    """A run whose regions have room for all of it is taken whole, so that its ranks need not be followed."""
    places: dict[int, dict[Region, tuple[TargetFile, int]]] = defaultdict(dict)
    for file in layout.files:
        for offset, segment in zip(file.offsets, file.segments, strict=True):
            if isinstance(segment, Region):
                places[segment.run][segment] = file, offset
    for index, regions in places.items():
        run = layout.runs[index]
        tensors = [layout.tensors[at] for at in run.tensors]
        if sum(region.count for region in regions) >= sum(tensor.numel for tensor in tensors):
            yield from (_Taken(tensor, run.dtype, 0, tensor.numel) for tensor in tensors)
            continue
        for region, (file, offset) in regions.items():
            for part in layout.slices_in(file, offset, offset + region.count * itemsize(run.dtype)):
                yield _Taken(layout.tensors[part.tensor], run.dtype, part.start, part.stop)
