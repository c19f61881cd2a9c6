"""`verify`: all that two checkpoints of any layout store, value by value.

What only one side has is treated as follows:

- An optimizer, or all training state, is listed as not compared. But an export that was written with an optimizer, and
  has lost it, differs.
- A single tensor of the training state is a difference, unless one side was converted from the other into another
  format.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from shardflow.checking.adapters import pair_adapters
from shardflow.checking.averages import open_average
from shardflow.checking.files import may_hold_tensors, side_file_pairs
from shardflow.checking.manifests import verify_manifests
from shardflow.checking.opening import Opened, open_sides
from shardflow.checking.pairing import Pair, Pairing
from shardflow.checking.report import Difference, Tally, Verification
from shardflow.checking.training_state import compare_training_state
from shardflow.checking.unknown_tensors import pair_unknown_tensors
from shardflow.conversion.engines import other_engines
from shardflow.conversion.replicas import differing_replicas
from shardflow.errors import CheckpointError
from shardflow.options.jobs import Check, Source
from shardflow.transfer.planning.reads import Buffer
from shardflow.transfer.progress import Progress
from shardflow.transfer.reading import differences
from shardflow.transfer.reading.checksums import compare_records, mismatch_in
from shardflow.transfer.reading.scanning import Looking, Row, Side, bytes_in, scan


def verify(check: Check) -> Verification:
    """Raises CheckpointError, with the result as its `report`, if there are differences."""
    return verify_manifests(check) if check.other is None else _verify_checkpoints(check, check.other)


def _verify_checkpoints(check: Check, other: Source) -> Verification:
    tally = Tally()
    sides = open_average(check.source, other, check.hf, tally) or open_sides(
        check.source, other, check.hf, tally, check.base
    )
    counts = _compare_sides(sides, check, tally)
    for sources in _other_engines(sides, tally):
        counts.update(_compare_sides(open_sides(sources[0], sources[1], None, tally), check, tally))
    urls = sides[0].title or sides[0].url, sides[1].title or sides[1].url
    return tally.conclude(*urls, tensors=counts["tensors"], files=counts["files"], size=counts["size"])


def _other_engines(sides: tuple[Opened, Opened], tally: Tally) -> list[list[Source]]:
    """Return both sides of each further engine that they share, and report those that only one has."""
    places = [side.discovered for side in sides]
    folders = (p.found.others or other_engines(p.found, p.given, p.source.reading.tag) for p in places)
    tags = [{folder.rpartition("/")[2]: folder for folder in own} for own in folders]
    for place, own, rest in zip(places, tags, reversed(tags), strict=True):
        tally.skip([tag for tag in own if tag not in rest], f"only {place.root.url()} has these engines", tensor=True)
    return [
        [
            replace(p.source, url=p.root.url(own[tag]), reading=replace(p.source.reading, tag=None))
            for p, own in zip(places, tags, strict=True)
        ]
        for tag in tags[0]
        if tag in tags[1]
    ]


def _compare_sides(sides: tuple[Opened, Opened], check: Check, tally: Tally) -> Counter[str]:
    """Return the numbers of tensors, files and bytes that were compared."""
    first, second = sides
    pairing = Pairing(sides, tally)
    if not pairing.pairs and not tally.differences:
        raise CheckpointError(f"{first.url} and {second.url} hold no tensors to compare.")
    pair_unknown_tensors(pairing)
    pair_adapters(pairing)
    compare_training_state(pairing)
    pairing.note_casts()
    files = side_file_pairs(sides, tally)

    readers = [Side(side.checkpoint.sources, side.discovered.root) for side in sides]
    size = _compare([*pairing.pairs, *files], readers, check, tally)
    with_states = any(pair.tensors[0].state for pair in pairing.pairs)
    for side, reader in zip(sides, readers, strict=True):
        replicas = differing_replicas(side.checkpoint, reader.store, optimizer=with_states)
        tally.differences += [Difference(one.tensor or "", f"In {side.url}, {one.message}") for one in replicas]
        damaged = compare_records(reader.sources, reader.spans, reader.store)[1]
        tally.differences += [Difference(record, mismatch_in(record)) for record in damaged]
    tensors = sum(not pair.excuse for pair in pairing.pairs)
    return Counter(tensors=tensors, files=len(files), size=size)


def _compare(pairs: Sequence[Pair], sides: list[Side], check: Check, tally: Tally) -> int:
    """Read both tensors of each pair, and return the number of bytes."""
    rows = [Row(pair.tensors, pair.count, pair.originals) for pair in pairs]
    if size := bytes_in(rows):
        for row, seen in scan(
            sides, rows, Looking(_mismatches), check.memory, check.workers, Progress(0, size)
        ).items():
            by_cast = [list(filter(None, found)) for found in zip(*seen, strict=True)]
            if all(by_cast):
                _report(pairs[row], differences.combined(by_cast[0]), tally)
    return size


def _mismatches(row: Row, start: int, data: list[Buffer]) -> list[differences.Mismatch | None] | None:
    """Return how the bytes differ under each cast that the row allows."""

    def mismatch(cast: int) -> differences.Mismatch | None:
        dtypes = [tensor.dtype for tensor in row.tensors]
        found = differences.compare(start, data[cast], dtypes[cast], data[1 - cast], dtypes[1 - cast])
        return found._replace(values=(found.values[1], found.values[0])) if found and cast else found

    found = list(map(mismatch, row.originals))
    return found if any(found) else None


def _report(pair: Pair, mismatch: differences.Mismatch, tally: Tally) -> None:
    if pair.excuse:
        tally.skip([pair.name], pair.excuse, tensor=pair.role != "file" or may_hold_tensors(pair.name))
        return
    message = f"{pair.name} ({pair.role}): {differences.describe(mismatch, pair.shape)}."
    largest = mismatch.largest if math.isfinite(mismatch.largest) else None
    first = differences.place(mismatch.first, pair.shape)
    tally.differences.append(Difference(pair.name, message, pair.role, mismatch.elements, first, largest))
