"""Carries out work units: ranged reads, assembly, casts, checksums and uploads, a window at a time."""

import bisect
import itertools
import struct
import threading
from collections.abc import Callable
from functools import partial

import numpy as np
from zlib_ng import zlib_ng

from shardflow.checkpoint.dtypes import itemsize
from shardflow.checkpoint.layout import TargetFile
from shardflow.errors import ShardflowError
from shardflow.processes import cores
from shardflow.storage.base import PAGE_BYTES, Store, StoredPart
from shardflow.threads import SharedThreads, in_parallel
from shardflow.transfer.planning.reads import Buffer, plan_reads
from shardflow.transfer.planning.windows import Part, Room, batches, positions, window_slices
from shardflow.transfer.reading.checksums import Span, Spans
from shardflow.transfer.reading.digests import record_edges, spans_of
from shardflow.transfer.reading.filling import perform_reads
from shardflow.transfer.running.assignments import Assignment
from shardflow.transfer.running.budget import Budget
from shardflow.transfer.running.staggering import Stagger
from shardflow.transfer.running.state import PartReceipt, Receipt, RunState

Stored = tuple[StoredPart, list[Span]]


class Cancelled(ShardflowError):
    """A unit stopped because the run did."""


class Worker:
    """One per process and run. Its threads share the memory budget."""

    def __init__(
        self,
        stores: tuple[Store, Store],
        memory: int,
        lanes: int,
        workers: int,
        advance: Callable[[int], None] = lambda size: None,
    ) -> None:
        lanes = min(lanes, workers)
        self._cores, self._writers = SharedThreads(min(workers, cores())), SharedThreads(lanes)
        # Many lanes keep a disk busy by themselves. A few take turns at it, each with all the threads that write.
        self._most_writers = lanes if lanes < workers else 1
        self._source, self._destination = stores
        self._memory, self._lanes, self._advance = memory, lanes, advance
        self._budget = Budget(memory, lanes)
        self._cancelled = threading.Event()
        self._stagger = Stagger(self._budget.holders)

    def cancel(self) -> None:
        self._cancelled.set()

    def stop(self) -> None:
        """Cancel, and wait until nothing is being written."""
        self.cancel()
        self._budget.wait_until_idle()

    def close(self) -> None:
        self._destination.close()

    def raise_if_cancelled(self) -> None:
        if self._cancelled.is_set():
            raise Cancelled("The run was stopped.")

    def carry_out(self, work: Assignment) -> None:
        """Store a unit's parts, then its receipt."""
        room = Room.of(self._memory, self._lanes, work.verbatim)
        windows, room = list(batches(work.parts, room.window)), room.holding(work.parts)
        receipt = Receipt(work.unit)
        size = max(positions(window)[-1] for window in windows)
        with self._budget.lend(room.window + room.scratch, PAGE_BYTES + size + room.scratch) as space:
            _, buffer, scratch, _ = np.split(space, np.cumsum([-space.ctypes.data % PAGE_BYTES, size, room.scratch]))
            for window in windows:
                self.raise_if_cancelled()
                self._pass_on(work, window, buffer, scratch, receipt)
            del space, buffer, scratch, _
            for file, upload in work.uploads.items():
                self._destination.flush(work.layout.files[file].path, upload)
            RunState(self._destination).save_receipt(receipt)

    def _pass_on(self, work: Assignment, window: list[Part], buffer: Buffer, scratch: Buffer, receipt: Receipt) -> None:
        def fill() -> None:
            self.raise_if_cancelled()  # It may have waited for its turn.
            receipt.read += self._assemble(work, window, buffer, scratch, receipt.errors)
            _seal_in_order(work, window, buffer, receipt)

        store = partial(self._store, work, window, buffer, receipt)
        if work.verbatim:
            store()
        elif self._source.remote and self._destination.remote:
            self._stagger.pass_on(fill, store)
        else:
            fill()
            store()

    def _assemble(
        self, work: Assignment, window: list[Part], buffer: Buffer, scratch: Buffer, errors: dict[str, float]
    ) -> list[Span]:
        layout, places = work.layout, positions(window)
        slices = list(window_slices(layout, window))
        filled = 0
        for wanted in slices:  # The buffer is reused, so padding has to be cleared.
            buffer[filled : wanted.offset] = 0
            filled = wanted.offset + (wanted.stop - wanted.start) * itemsize(wanted.dtype)
        buffer[filled : places[-1]] = 0
        for part, position in zip(window, places, strict=False):
            for offset, data in layout.literals_in(layout.files[part.file], part.start, part.stop):
                buffer[position + offset - part.start :][: len(data)] = np.frombuffer(data, np.uint8)
        reads = plan_reads(layout, slices, self._source, len(scratch))
        return perform_reads(layout, reads, self._source, buffer, scratch, errors, self._cores)

    def _store(self, work: Assignment, window: list[Part], buffer: Buffer, receipt: Receipt) -> None:
        send = self._copy if work.verbatim else self._put

        def store(placed: tuple[Part, int]) -> tuple[PartReceipt, list[Span]]:
            part, position = placed
            stored, spans = send(work, part, buffer[position:][: part.size].data)
            self._advance(part.size)
            return PartReceipt(part.file, part.number, work.uploads[part.file], *stored), spans

        remote = self._destination.remote or (work.verbatim and self._source.remote)
        placed = list(zip(window, positions(window), strict=False))
        done = in_parallel(store, placed) if remote else self._writers.map(store, placed, self._most_writers)
        for part, spans in done:
            receipt.parts.append(part)
            receipt.written += spans

    def _upload(self, work: Assignment, part: Part, data: memoryview) -> StoredPart:
        path = work.layout.files[part.file].path
        return self._destination.put_part(path, work.uploads[part.file], part.number, part.start, data)

    def _put(self, work: Assignment, part: Part, data: memoryview) -> Stored:
        file = work.layout.files[part.file]
        spans = [] if file.in_order else _seal(file, part, data, work.written[part.file])
        return self._upload(work, part, data), spans

    def _copy(self, work: Assignment, part: Part, data: memoryview) -> Stored:
        """A part that the service copies by itself has no CRCs yet."""
        file, upload = work.layout.sources.files[part.file], work.uploads[part.file]
        span = range(part.start, part.stop)
        if token := self._destination.copy_part(file.path, upload, part.number, self._source, file, span):
            return StoredPart(token), []
        if part.size:
            self._source.read_into(file, part.start, data)
        return self._upload(work, part, data), spans_of(part.file, part.start, data, record_edges(file))


def _seal_in_order(work: Assignment, window: list[Part], buffer: Buffer, receipt: Receipt) -> None:
    """Such a file has a unit to itself, so the receipt holds the CRCs of all its earlier parts."""
    for part, position in zip(window, positions(window), strict=False):
        if (file := work.layout.files[part.file]).in_order:
            receipt.written += _seal(file, part, buffer[position:][: part.size].data, receipt.written)


def _seal(file: TargetFile, part: Part, data: memoryview, earlier: list[Span]) -> list[Span]:
    """Checksum a part, cut at its records' ends, and fill in the records' CRCs that lie in it."""

    def span(start: int, stop: int) -> Span:
        return Span(part.file, start, stop, zlib_ng.crc32(data[start - part.start : stop - part.start]))

    edges = (edge for slot in file.crc_slots for edge in (slot.start, slot.stop))
    cuts = [part.start, *(edge for edge in edges if part.start < edge < part.stop), part.stop]
    spans = [span(start, stop) for start, stop in itertools.pairwise(cuts)]
    slots = [slot for slot in file.crc_slots if part.start - 4 < slot.offset < part.stop]
    known, changed = Spans(earlier + spans if slots else ()), set()
    for slot in slots:
        crc = struct.pack("<I", known.crc(slot.start, slot.stop))
        low, high = max(slot.offset, part.start), min(slot.offset + 4, part.stop)  # A slot can straddle two parts.
        data[low - part.start : high - part.start] = crc[low - slot.offset : high - slot.offset]
        changed.add(bisect.bisect_right(cuts, low) - 1)
    return [span(old.start, old.stop) if index in changed else old for index, old in enumerate(spans)]
