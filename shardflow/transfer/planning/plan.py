"""Cuts a layout into parts, and gathers parts into work units. Pure: no store is touched."""

from collections.abc import Iterator
from itertools import chain

import msgspec

from shardflow.checkpoint.layout import Layout, TargetFile
from shardflow.errors import UsageError
from shardflow.storage.base import Store
from shardflow.text import GIB, MIB, format_size
from shardflow.transfer.planning.windows import Part, ReadCost, Room, alignment, batches, spread
from shardflow.transfer.stored.encoding import fingerprint

_USUAL_PART_BYTES = 8 * MIB
_USUAL_COPY_PART_BYTES = 16 * MIB
_LARGEST_CHOSEN_PART_BYTES = 64 * MIB
_STORE_PART_LIMIT_BYTES = 5 * GIB
_UNIT_BYTES = 256 * MIB
#: Never lower the number of concurrent windows below two, so that reading can overlap writing.
_LEAST_LANES = 2
_SAMPLES, _SAMPLED_PIECES = 6, 20_000
#: Half as many lanes must save this share of the reading.
_WORTH_WIDENING = 0.05


class Plan(msgspec.Struct):
    """A layout cut into work units. It is stored in the destination, in the form that `transfer/stored/` fixes.

    Units before `closing` are independent. The rest end zip files, and need the others' CRCs.
    """

    source: str
    layout: Layout
    #: Equal for two plans exactly when they write the same bytes from the same source versions.
    fingerprint: str
    units: list[list[Part]]
    closing: int
    #: How many windows a process assembles at once. Fewer than its workers, where that makes reads larger.
    lanes: int
    #: Each file is a whole source file of the same index, as it is.
    verbatim: bool = False

    @property
    def size(self) -> int:
        return sum(file.size for file in self.layout.files)


def make_plan(
    source: Store,
    layout: Layout,
    destination: Store,
    memory: int,
    workers: int,
    verbatim: bool = False,
    threads: int = 0,
) -> Plan:
    """`threads` are those of a cluster. A small job is cut finely enough for each to get several units."""
    identity = fingerprint(source.url(), layout)  # It encodes the layout, so it goes before the parts take memory.
    window = Room.of(memory, workers).window
    least = _USUAL_COPY_PART_BYTES if verbatim else _USUAL_PART_BYTES
    usual = min(max(window // 64, least), _LARGEST_CHOSEN_PART_BYTES, window)
    independent: list[Part] = []
    closing: list[Part] = []
    whole_files: list[list[Part]] = []
    for index, file in enumerate(layout.files):
        size = _part_size(file, usual, destination)
        starts = range(0, max(file.size, 1), size)
        parts = [Part(index, number, start, min(start + size, file.size)) for number, start in enumerate(starts)]
        if file.in_order:
            whole_files.append(parts)
            continue
        if file.crc_slots and len(parts) > 1:
            closing.append(parts.pop())
        independent += parts

    # The shards of one tensor keep its name. At the same fraction, shards of its columns want the same rows.
    order: dict[tuple[str, str], int] = {}
    for index, tensor in enumerate(layout.tensors):
        order.setdefault((tensor.kind, tensor.name), index)

    def place_in_source(part: Part) -> tuple[int, float]:
        first = next(layout.slices_in(layout.files[part.file], part.start, part.stop), None)
        if first is None:
            return -1, 0
        tensor = layout.tensors[first.tensor]
        return order[tensor.kind, tensor.name], first.start / tensor.numel

    # In this order, a window's parts want neighbouring source bytes, whichever files they belong to.
    independent.sort(key=place_in_source)
    closing.sort(key=place_in_source)
    lanes = workers if verbatim else _choose_lanes(independent, layout, source, memory, workers)
    window = Room.of(memory, lanes, verbatim).window
    windows = list(batches(independent, window))
    per_unit = max(min(len(windows) // (4 * max(lanes, threads)), _UNIT_BYTES // window), 1)
    # Files of one kind lie together. Mixed, those that need computing keep the cores busy while others are written.
    units = [whole_files[index] for index in spread(len(whole_files))]
    units += _gathered(windows, per_unit, threads)
    every_unit = [*units, *batches(closing, window)]
    plan = Plan(source.url(), layout, identity, every_unit, len(units), lanes, verbatim)
    check_memory(plan, memory)
    return plan


def _gathered(windows: list[list[Part]], per_unit: int, threads: int) -> Iterator[list[Part]]:
    """On a cluster the last units are ever smaller, so that no machine waits long for another at the end."""
    done = 0
    while done < len(windows):
        count = min(per_unit, max((len(windows) - done) // (threads or 1), 1))
        yield list(chain(*windows[done : done + count]))
        done += count


def _choose_lanes(parts: list[Part], layout: Layout, source: Store, memory: int, workers: int) -> int:
    """A wider window takes more of each source file at a time, and shares fewer files with its neighbours."""
    lanes = workers
    while (fewer := max(lanes // 2, _LEAST_LANES)) < lanes:
        stretches = list(batches(parts, Room.of(memory, fewer).window))
        narrow, wide = ReadCost(layout, source), ReadCost(layout, source)
        for _, index in zip(range(_SAMPLES), spread(len(stretches)), strict=False):
            if wide.pieces < _SAMPLED_PIECES:
                narrow.add(stretches[index], Room.of(memory, lanes))
                wide.add(stretches[index], Room.of(memory, fewer))
        if len(stretches) < fewer or wide.as_bytes >= (1 - _WORTH_WIDENING) * narrow.as_bytes:
            break
        lanes = fewer
    return lanes


def _part_size(file: TargetFile, usual: int, store: Store) -> int:
    size = max(usual, store.min_part_bytes, -(-file.size // store.max_parts))
    size += -size % alignment(size)
    # Every CRC must be in the last part, so that no other part has to wait.
    while file.crc_slots and not file.in_order and (file.size - 1) // size * size > file.crc_slots[0].offset:
        size += alignment(size)
    if size > _STORE_PART_LIMIT_BYTES:
        raise UsageError(
            f"{file.path} would be {format_size(file.size)}, too large to upload. Write more, smaller files."
        )
    return size


def check_memory(plan: Plan, memory: int) -> None:
    largest = max((part for unit in plan.units for part in unit), key=lambda part: part.size, default=None)
    if largest and 2 * largest.size > memory:
        raise UsageError(
            f"--memory must be at least {2 * largest.size} bytes ({format_size(2 * largest.size)}): twice the size "
            f"of the parts that {plan.layout.files[largest.file].path} is written in."
        )
