"""Carries out work units: ranged reads, assembly, casts, checksums and uploads, a window at a time."""

import itertools
import struct
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
from zlib_ng import zlib_ng

from shardflow.checkpoint.dtypes import itemsize
from shardflow.checkpoint.layout import Layout, Slice
from shardflow.errors import ShardflowError
from shardflow.storage.base import Store
from shardflow.threads import REQUESTS_AT_ONCE, in_parallel
from shardflow.transfer.budget import Budget
from shardflow.transfer.checksums import Span, Spans
from shardflow.transfer.plan import PART_ALIGNMENT, Part, Plan, batches, window_bytes
from shardflow.transfer.reads import Buffer, perform_reads, plan_reads
from shardflow.transfer.state import PartReceipt, Receipt, RunState


class Cancelled(ShardflowError):
    """A unit stopped because the run did."""


def positions(window: Sequence[Part]) -> list[int]:
    """Where each part lies in the window's buffer, and then the buffer's size."""
    return list(itertools.accumulate((part.size + -part.size % PART_ALIGNMENT for part in window), initial=0))


def scratch_bytes(unit: Sequence[Part], window: int) -> int:
    """The room for a unit's reads in flight. It reserves as much again for the parts that it assembles."""
    return max(window, *(part.size for part in unit))


def window_slices(layout: Layout, window: Sequence[Part]) -> Iterator[Slice]:
    """The window's tensor data, in order, with offsets into its buffer."""
    for part, position in zip(window, positions(window), strict=False):
        for wanted in layout.slices_in(layout.files[part.file], part.start, part.stop):
            yield wanted._replace(offset=wanted.offset - part.start + position)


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
        self._window = window_bytes(memory, workers)
        self._budget = Budget(memory, workers)
        self._cancelled = threading.Event()

    def cancel(self) -> None:
        self._cancelled.set()

    def stop(self) -> None:
        """Cancel, and wait until nothing is being written."""
        self.cancel()
        self._budget.wait_until_idle()

    def run(self, unit: int, written: Mapping[int, list[Span]] | None = None) -> None:
        """Store a unit's parts, then its receipt. A closing unit needs what was `written` to its files."""
        parts = self._plan.units[unit]
        windows = list(batches(parts, self._window))
        allowance = scratch_bytes(parts, self._window)
        receipt = Receipt(unit)
        with self._budget.reserve(2 * allowance):
            size = max(positions(window)[-1] for window in windows)
            buffer, scratch = np.split(np.empty(size + allowance, np.uint8), [size])
            for window in windows:
                if self._cancelled.is_set():
                    raise Cancelled("The run was stopped.")
                receipt.read += self._assemble(window, buffer, scratch)
                self._store(window, buffer, receipt, written or {})
            del buffer, scratch
            for file in {part.file for part in parts}:
                self._destination.flush(self._plan.layout.files[file].path, self._uploads[file])
            RunState(self._destination).save_receipt(receipt)

    def _assemble(self, window: list[Part], buffer: Buffer, scratch: Buffer) -> list[Span]:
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
        return perform_reads(layout, reads, self._source, buffer, scratch)

    def _store(self, window: list[Part], buffer: Buffer, receipt: Receipt, written: Mapping[int, list[Span]]) -> None:
        def store(placed: tuple[Part, int]) -> tuple[PartReceipt, list[Span]]:
            part, position = placed
            data, upload = buffer[position:][: part.size].data, self._uploads[part.file]
            spans = self._seal(part, data, written.get(part.file, []))
            stored = self._destination.put_part(
                self._plan.layout.files[part.file].path, upload, part.number, part.start, data
            )
            self._advance(part.size)
            return PartReceipt(part.file, part.number, upload, *stored), spans

        threads = REQUESTS_AT_ONCE if self._destination.remote else 1
        for part, spans in in_parallel(store, zip(window, positions(window), strict=False), threads):
            receipt.parts.append(part)
            receipt.written += spans

    def _seal(self, part: Part, data: memoryview, earlier: list[Span]) -> list[Span]:
        """Checksum a part, cut at its records' ends. In a file's last part, fill in the records' CRCs."""
        file = self._plan.layout.files[part.file]

        def span(start: int, stop: int) -> Span:
            return Span(part.file, start, stop, zlib_ng.crc32(data[start - part.start : stop - part.start]))

        edges = (edge for slot in file.crc_slots for edge in (slot.start, slot.stop))
        cuts = [part.start, *(edge for edge in edges if part.start < edge < part.stop)]
        spans = [span(start, stop) for start, stop in itertools.pairwise(cuts)]
        if part.stop == file.size:
            known = Spans(earlier + spans)
            for slot in file.crc_slots:
                struct.pack_into("<I", data, slot.offset - part.start, known.crc(slot.start, slot.stop))
        return [*spans, span(cuts[-1], part.stop)]
