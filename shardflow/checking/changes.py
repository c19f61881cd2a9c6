"""`diff`: how far each of a model's tensors moved from one checkpoint to another."""

import math
import re
import time
from collections import defaultdict
from dataclasses import dataclass

from shardflow.checking.matching import WEIGHT, Matcher
from shardflow.checking.opening import Opened, open_sides
from shardflow.checking.report import Tally
from shardflow.checking.statistics import Movement, movements, square_root
from shardflow.conversion.replicas import check_replicas
from shardflow.errors import CheckpointError
from shardflow.options.jobs import Diffing
from shardflow.text import counted, natural_key, some
from shardflow.transfer.reading.scanning import Row, Side, bytes_in

_UP_TO_A_NUMBER = re.compile(r"(.*?\.)??[0-9]+(?=\.)")


@dataclass(frozen=True)
class Change:
    """How a tensor or a layer moved from A to B.

    `relative_change` is the norm of B - A over the norm of A, and `largest_change` the largest element of |B - A|.
    Both are None where a value changed from or to NaN or Inf. The first is also None where A is zero and B is not.
    """

    name: str
    relative_change: float | None
    largest_change: float | None
    #: The norms of A and of B - A, over the elements that are finite in both.
    norm: float | None
    change_norm: float | None
    elements: int
    changed_elements: int


@dataclass(frozen=True)
class Diff:
    """`tensors` has the largest relative change first, and those without a finite one before it.

    `layers` is in the order of their names, and `total` is the whole model.
    """

    source: str
    destination: str
    tensors: tuple[Change, ...]
    layers: tuple[Change, ...]
    total: Change
    size: int
    notes: tuple[str, ...]
    seconds: float
    flow_run: str | None = None


def diff(job: Diffing) -> Diff:
    tally = Tally()
    sides = open_sides(job.source, job.other, job.hf, tally, plain=True)
    rows = _rows(sides)
    for side in sides:
        check_replicas(side.checkpoint, side.discovered.root, optimizer=False)
    readers = [Side(side.checkpoint.sources, side.discovered.root) for side in sides]
    moved = dict(zip(rows, movements(readers, list(rows.values()), job.memory, job.workers), strict=True))

    def change(name: str, members: list[str]) -> Change:
        total = Movement()
        for member in members:
            total.add(moved[member])
        return _change(name, total, sum(rows[member].count for member in members))

    layers: dict[str, list[str]] = defaultdict(list)
    for name in rows:
        layers[_layer_of(name)].append(name)
    return Diff(
        source=sides[0].url,
        destination=sides[1].url,
        tensors=tuple(sorted((change(name, [name]) for name in rows), key=_largest_first)),
        layers=tuple(change(name, layers[name]) for name in sorted(layers, key=natural_key)),
        total=change("", list(rows)),
        size=bytes_in(list(rows.values())),
        notes=(*tally.notes, *_notes_on_types(rows)),
        seconds=round(time.monotonic() - tally.started, 3),
    )


def _rows(sides: tuple[Opened, Opened]) -> dict[str, Row]:
    matcher, rows, faults = Matcher(sides), {}, []
    for name, first, second in matcher.matches(WEIGHT):
        if not (first and second):
            faults.append(f"{name} is only in {sides[0 if first else 1].url}.")
        elif (shapes := matcher.shapes(first, second))[0] != shapes[1]:
            faults.append(f"{name} has the shape {list(shapes[0])} against {list(shapes[1])}.")
        else:
            rows[name] = Row((first, second), math.prod(shapes[0]))
    if faults:
        heading = f"{sides[0].url} and {sides[1].url} do not hold the same model ({counted(len(faults), 'tensor')}):"
        remedy = "To compare a part, or under other names, first `export` each with --include, --exclude or --rename."
        raise CheckpointError.listing(heading, faults, None, remedy=remedy)
    return rows


def _change(name: str, moved: Movement, elements: int) -> Change:
    relative: float | None = None
    if not moved.non_finite and (moved.squares or not moved.change_squares):
        relative = square_root(moved.change_squares / (moved.squares or 1))
    largest = None if moved.non_finite else moved.largest
    norms = square_root(moved.squares), square_root(moved.change_squares)
    return Change(name, relative, largest, *norms, elements, moved.changed)


def _largest_first(change: Change) -> tuple[float, float, list[int | str]]:
    sizes = [math.inf if size is None else size for size in (change.relative_change, change.largest_change)]
    return -sizes[0], -sizes[1], natural_key(change.name)


def _layer_of(name: str) -> str:
    """`model.layers.3` for `model.layers.3.mlp.up.weight`, and `model.norm` for `model.norm.weight`."""
    numbered = _UP_TO_A_NUMBER.match(name)
    return numbered[0] if numbered else name.rpartition(".")[0] or name


def _notes_on_types(rows: dict[str, Row]) -> list[str]:
    types = {name: [tensor.dtype for tensor in row.tensors] for name, row in rows.items()}
    notes = []
    if unlike := [name for name, (first, second) in types.items() if first != second]:
        notes.append(f"These have another type on each side, so their change includes rounding: {some(unlike, 3)}.")
    if codes := [name for name, both in types.items() if any(dtype.startswith("float8") for dtype in both)]:
        notes.append(f"These 8-bit values were compared as they are stored, without their scales: {some(codes, 3)}.")
    return notes
