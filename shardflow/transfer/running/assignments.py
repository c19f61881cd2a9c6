"""An assignment is all that a worker needs for one work unit. Another process is sent a small excerpt of it."""

import bisect
import math
import threading
from collections.abc import Iterable, Iterator

import msgspec

from shardflow.checkpoint.layout import CrcSlot, Layout, Literal, Region, Run, TargetFile
from shardflow.checkpoint.model import SourceFile, Sources, Tensor
from shardflow.checkpoint.pieces import Computed, Pieces, Striped, Stripes, Tiled, Transposed, Whole
from shardflow.storage.base import Store
from shardflow.transfer.planning.plan import Plan
from shardflow.transfer.planning.windows import Part
from shardflow.transfer.reading.checksums import Span, by_file
from shardflow.transfer.running.state import RunState

#: These keep the places of what an excerpt leaves out, because parts, pieces and receipts name files by index.
_NO_SOURCE, _NO_STRIPES, _NO_TARGET = SourceFile("", 0, ""), Stripes((), ()), TargetFile("")


class Assignment(msgspec.Struct):
    """It is never stored, so its fields may change."""

    unit: int
    parts: list[Part]
    layout: Layout
    #: For each file that the unit writes to: its upload, and for a closing unit the CRCs of its other parts.
    uploads: dict[int, str]
    written: dict[int, list[Span]]
    #: These three are the plan's.
    source: str
    lanes: int
    verbatim: bool


class Assignments:
    """Those of one run, in the process that holds its plan."""

    def __init__(self, plan: Plan, uploads: list[str], destination: Store) -> None:
        self._plan, self._uploads, self._destination = plan, uploads, destination
        self._written: dict[int, list[Span]] | None = None
        self._written_lock = threading.Lock()

    def of(self, unit: int) -> Assignment:
        """A closing unit needs the receipts of all that are not."""
        plan, parts = self._plan, self._plan.units[unit]
        uploads = {part.file: self._uploads[part.file] for part in parts}
        known = self._written_so_far() if unit >= plan.closing else {}
        written = {file: known.get(file, []) for file in uploads}
        return Assignment(unit, parts, plan.layout, uploads, written, plan.source, plan.lanes, plan.verbatim)

    def _written_so_far(self) -> dict[int, list[Span]]:
        with self._written_lock:
            if self._written is None:
                state = RunState(self._destination)
                receipts = state.require(state.receipts(self._uploads), self._plan.closing)
                self._written = by_file(span for receipt in receipts for span in receipt.written)
            return self._written


def excerpt(assignment: Assignment) -> Assignment:
    """Return the assignment with a layout that describes only its own parts, and only the sources that they read."""
    whole, parts = assignment.layout, sorted(assignment.parts)
    own = Layout(Sources(), files=[_NO_TARGET] * (parts[-1].file + 1))
    # By a tensor's index in the whole layout: its run in the excerpt, for each type, and the elements that are wanted.
    runs: dict[tuple[int, str], int] = {}
    wanted: dict[int, tuple[int, int]] = {}
    for part in parts:
        file = whole.files[part.file]
        if own.files[part.file] is _NO_TARGET:
            slots = _slots_near(file, [one for one in parts if one.file == part.file])
            own.files[part.file] = msgspec.structs.replace(file, offsets=[], segments=[], crc_slots=slots)
        segments: dict[int, Literal | Region] = {}
        for offset, data in whole.literals_in(file, part.start, part.stop):
            segments[offset] = Literal(len(own.literals))
            own.literals.append(data)
        for offset, tensor, start, stop, dtype in whole.slices_in(file, part.start, part.stop):
            segments[offset] = Region(runs.setdefault((tensor, dtype), len(runs)), start, stop - start)
            low, high = wanted.get(tensor, (start, stop))
            wanted[tensor] = min(low, start), max(high, stop)
        for offset in sorted(segments):
            own.files[part.file].offsets.append(offset)
            own.files[part.file].segments.append(segments[offset])
    places = {tensor: place for place, tensor in enumerate(wanted)}
    own.tensors = [_narrowed(whole.tensors[tensor], *elements) for tensor, elements in wanted.items()]
    own.runs = [Run(dtype, (places[tensor],), (whole.tensors[tensor].numel,)) for tensor, dtype in runs]
    own.sources = _sources_of(own.tensors, whole.sources, assignment.uploads if assignment.verbatim else ())
    return msgspec.structs.replace(assignment, layout=own)


def _slots_near(file: TargetFile, parts: list[Part]) -> list[CrcSlot]:
    """A slot matters to the parts that hold its four bytes or its record."""
    start, stop = parts[0].start, parts[-1].stop
    return [
        one for one in file.crc_slots if min(one.start, one.offset) < stop and start < max(one.stop, one.offset + 4)
    ]


def _narrowed(tensor: Tensor, start: int, stop: int) -> Tensor:
    """Without the tiles that lie wholly in other rows than the elements `start:stop`."""
    pieces = tensor.pieces
    if not isinstance(pieces, Tiled) or pieces.axis:
        return tensor
    row = math.prod(pieces.shape[1:])
    low, high = (
        bisect.bisect_right(pieces.tiles, index, key=lambda tile: tile.corner[0])
        for index in (start // row - pieces.reach, (stop - 1) // row)
    )
    return msgspec.structs.replace(tensor, pieces=msgspec.structs.replace(pieces, tiles=pieces.tiles[low:high]))


def _stored(pieces: Pieces) -> Iterator[Whole | Striped]:
    if isinstance(pieces, (Whole, Striped)):
        yield pieces
    elif isinstance(pieces, Transposed):
        yield from _stored(pieces.pieces)
    elif isinstance(pieces, Computed):
        for term in pieces.terms:
            yield from _stored(term)
    else:
        for inner in pieces.tiles if isinstance(pieces, Tiled) else pieces.inputs:
            yield from _stored(inner.pieces)


def _sources_of(tensors: list[Tensor], whole: Sources, copied: Iterable[int]) -> Sources:
    """Only a file that is `copied` keeps its checksums, since only a copy cuts its CRCs at their edges."""
    stored = [one for tensor in tensors for one in _stored(tensor.pieces)]
    stripes = {one.stripes for one in stored if isinstance(one, Striped)}
    read = {one.file for one in stored if isinstance(one, Whole)}.union(*(whole.stripes[at].files for at in stripes))
    own = Sources([_NO_SOURCE] * len(whole.files), [_NO_STRIPES] * len(whole.stripes))
    for index in stripes:
        own.stripes[index] = whole.stripes[index]
    for index in read:
        own.files[index] = msgspec.structs.replace(whole.files[index], checksums=[])
    for index in copied:
        own.files[index] = whole.files[index]
    return own
