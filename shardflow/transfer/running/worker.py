"""Carries out work units: ranged reads, assembly, casts, checksums and uploads, a window at a time."""

import bisect
import itertools
import struct
import threading
from collections.abc import Callable, Mapping

import numpy as np
from zlib_ng import zlib_ng

from shardflow.checkpoint.dtypes import itemsize
from shardflow.errors import ShardflowError
from shardflow.storage.base import PAGE_BYTES, Store, StoredPart
from shardflow.threads import REQUESTS_AT_ONCE, in_parallel
from shardflow.transfer.planning.plan import Plan
from shardflow.transfer.planning.reads import Buffer, plan_reads
from shardflow.transfer.planning.windows import Part, Room, batches, positions, window_slices
from shardflow.transfer.reading.checksums import Span, Spans, by_file
from shardflow.transfer.reading.digests import record_edges, spans_of
from shardflow.transfer.reading.filling import perform_reads
from shardflow.transfer.running.budget import Budget
from shardflow.transfer.running.state import PartReceipt, Receipt, RunState

Stored = tuple[StoredPart, list[Span]]


class Cancelled(ShardflowError):
    """A unit stopped because the run did."""


class Worker:
    """One per process and run. Its threads share the memory budget."""

    def __init__(
        self,
        plan: Plan,
        uploads: list[str],
        stores: tuple[Store, Store],
        memory: int,
        workers: int,
        advance: Callable[[int], None] = lambda size: None,
    ) -> None:
        self._plan, self._uploads, self._advance = plan, uploads, advance
        self._source, self._destination = stores
        lanes = min(plan.lanes, workers)
        self._room, self._budget = Room.of(memory, lanes, plan.verbatim), Budget(memory, lanes)
        self._cancelled = threading.Event()
        self._written: Mapping[int, list[Span]] | None = None
        self._written_lock = threading.Lock()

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

    def _written_so_far(self) -> Mapping[int, list[Span]]:
        with self._written_lock:
            if self._written is None:
                state = RunState(self._destination)
                receipts = state.require(state.receipts(self._uploads), self._plan.closing)
                self._written = by_file(span for receipt in receipts for span in receipt.written)
            return self._written

    def run(self, unit: int) -> None:
        """Store a unit's parts, then its receipt. A closing unit needs the receipts of all that are not."""
        parts = self._plan.units[unit]
        written = self._written_so_far() if unit >= self._plan.closing else {}
        windows, room = list(batches(parts, self._room.window)), self._room.holding(parts)
        receipt = Receipt(unit)
        with self._budget.reserve(room.window + room.scratch):
            size = max(positions(window)[-1] for window in windows)
            space = np.empty(PAGE_BYTES + size + room.scratch, np.uint8)
            _, buffer, scratch, _ = np.split(space, np.cumsum([-space.ctypes.data % PAGE_BYTES, size, room.scratch]))
            for window in windows:
                self.raise_if_cancelled()
                if self._plan.verbatim:
                    self._store(window, buffer, receipt, self._copy)
                else:
                    receipt.read += self._assemble(window, buffer, scratch, receipt.errors)
                    self._seal_in_order(window, buffer, receipt)
                    self._store(window, buffer, receipt, lambda part, data: self._put(part, data, written))
            del space, buffer, scratch, _
            for file in {part.file for part in parts}:
                self._destination.flush(self._plan.layout.files[file].path, self._uploads[file])
            RunState(self._destination).save_receipt(receipt)

    def _assemble(self, window: list[Part], buffer: Buffer, scratch: Buffer, errors: dict[str, float]) -> list[Span]:
        layout, places = self._plan.layout, positions(window)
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
        return perform_reads(layout, reads, self._source, buffer, scratch, errors)

    def _store(
        self, window: list[Part], buffer: Buffer, receipt: Receipt, send: Callable[[Part, memoryview], Stored]
    ) -> None:
        def store(placed: tuple[Part, int]) -> tuple[PartReceipt, list[Span]]:
            part, position = placed
            stored, spans = send(part, buffer[position:][: part.size].data)
            self._advance(part.size)
            return PartReceipt(part.file, part.number, self._uploads[part.file], *stored), spans

        remote = self._destination.remote or (self._plan.verbatim and self._source.remote)
        placed = zip(window, positions(window), strict=False)
        for part, spans in in_parallel(store, placed, REQUESTS_AT_ONCE if remote else 1):
            receipt.parts.append(part)
            receipt.written += spans

    def _upload(self, part: Part, data: memoryview) -> StoredPart:
        path = self._plan.layout.files[part.file].path
        return self._destination.put_part(path, self._uploads[part.file], part.number, part.start, data)

    def _put(self, part: Part, data: memoryview, written: Mapping[int, list[Span]]) -> Stored:
        sealed = self._plan.layout.files[part.file].in_order
        spans = [] if sealed else self._seal(part, data, written.get(part.file, []))
        return self._upload(part, data), spans

    def _copy(self, part: Part, data: memoryview) -> Stored:
        """A part that the service copies by itself has no CRCs yet."""
        file, upload = self._plan.layout.sources.files[part.file], self._uploads[part.file]
        span = range(part.start, part.stop)
        if token := self._destination.copy_part(file.path, upload, part.number, self._source, file, span):
            return StoredPart(token), []
        if part.size:
            self._source.read_into(file, part.start, data)
        return self._upload(part, data), spans_of(part.file, part.start, data, record_edges(file))

    def _seal_in_order(self, window: list[Part], buffer: Buffer, receipt: Receipt) -> None:
        """Such a file has a unit to itself, so the receipt holds the CRCs of all its earlier parts."""
        for part, position in zip(window, positions(window), strict=False):
            if self._plan.layout.files[part.file].in_order:
                receipt.written += self._seal(part, buffer[position:][: part.size].data, receipt.written)

    def _seal(self, part: Part, data: memoryview, earlier: list[Span]) -> list[Span]:
        """Checksum a part, cut at its records' ends, and fill in the records' CRCs that lie in it."""
        file = self._plan.layout.files[part.file]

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
