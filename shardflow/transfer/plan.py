"""Cuts a layout into parts, and gathers parts into work units. Pure: no store is touched."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec

from shardflow.checkpoint.layout import Layout, TargetFile
from shardflow.errors import UsageError
from shardflow.storage.base import Store
from shardflow.text import GIB, MIB, format_size

_USUAL_PART_BYTES = 8 * MIB
_LARGEST_CHOSEN_PART_BYTES = 64 * MIB
_STORE_PART_LIMIT_BYTES = 5 * GIB
_UNIT_BYTES = 256 * MIB
#: Parts begin on this boundary, so that none cuts an element in two.
PART_ALIGNMENT = 64


class Part(NamedTuple):
    """The bytes `start:stop` of a target file, uploaded as its part `number`, counted from 0."""

    file: int
    number: int
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


class Plan(msgspec.Struct):
    """Units before `closing` are independent. The rest end zip files, and need the others' CRCs."""

    source: str
    layout: Layout
    #: Equal for two plans exactly when they write the same bytes from the same source versions.
    fingerprint: str
    units: list[list[Part]]
    closing: int
    #: Each file is a whole source file of the same index, as it is.
    verbatim: bool = False

    @property
    def size(self) -> int:
        return sum(file.size for file in self.layout.files)


def window_bytes(memory: int, workers: int) -> int:
    """How much output a worker assembles at a time. As much again is set aside for bytes in flight."""
    return max(memory // (2 * workers), 1)


def make_plan(source: str, layout: Layout, destination: Store, memory: int, workers: int) -> Plan:
    window = window_bytes(memory, workers)
    usual = min(max(window // 16, _USUAL_PART_BYTES), _LARGEST_CHOSEN_PART_BYTES, window)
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
    total = sum(file.size for file in layout.files)
    unit_bytes = max(min(total // (4 * workers), _UNIT_BYTES), window)
    units = [*whole_files, *batches(sorted(independent, key=place_in_source), unit_bytes)]
    last_units = list(batches(sorted(closing, key=place_in_source), window))
    fingerprint = hashlib.sha256(msgspec.msgpack.encode((source, layout))).hexdigest()
    plan = Plan(source, layout, fingerprint, units + last_units, len(units))
    check_memory(plan, memory)
    return plan


def _part_size(file: TargetFile, usual: int, store: Store) -> int:
    size = max(usual, store.min_part_bytes, -(-file.size // store.max_parts))
    size += -size % PART_ALIGNMENT
    # Every CRC must be in the last part, so that no other part has to wait.
    while file.crc_slots and not file.in_order and (file.size - 1) // size * size > file.crc_slots[0].offset:
        size += PART_ALIGNMENT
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


def batches(parts: Iterable[Part], limit: int) -> Iterator[list[Part]]:
    """Consecutive parts, up to `limit` bytes but at least one."""
    batch: list[Part] = []
    filled = 0
    for part in parts:
        if batch and filled + part.size > limit:
            yield batch
            batch, filled = [], 0
        batch.append(part)
        filled += part.size
    if batch:
        yield batch
