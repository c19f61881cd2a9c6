"""Streams stored files for their CRC32s, in bounded memory."""

import bisect
import functools
import itertools
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence

from zlib_ng import zlib_ng

from shardflow.checkpoint.model import SourceFile
from shardflow.storage.base import Store
from shardflow.threads import REQUESTS_AT_ONCE, in_parallel
from shardflow.transfer.progress import Progress, raise_if_stopped, stop_requests
from shardflow.transfer.reading.checksums import Span, Spans, by_file
from shardflow.transfer.reading.sharing import Share, readers_for, share_bytes

#: A file's index, and a start and a stop in it.
Range = tuple[int, int, int]


def record_edges(file: SourceFile) -> list[int]:
    return sorted({edge for record in file.checksums for edge in (record.offset, record.offset + record.size)})


def spans_of(index: int, start: int, data: memoryview, edges: Sequence[int]) -> list[Span]:
    """The CRCs of bytes from `start` of a file, cut at `edges`, so that they add up to records and to the file."""
    stop = start + len(data)
    cuts = [start, *edges[bisect.bisect_right(edges, start) : bisect.bisect_left(edges, stop)], stop]
    return [Span(index, a, b, zlib_ng.crc32(data[a - start : b - start])) for a, b in itertools.pairwise(cuts)]


def whole(files: Sequence[SourceFile]) -> list[Range]:
    return [(index, 0, file.size) for index, file in enumerate(files)]


def read_spans(
    store: Store,
    files: Sequence[SourceFile],
    ranges: Iterable[Range],
    memory: int,
    workers: int,
    progress: Progress | None = None,
) -> list[Span]:
    """Return the CRCs of the ranges. On a cluster, the workers do the reading."""
    ranges = list(ranges)
    if others := readers_for(total := sum(stop - start for _, start, stop in ranges)):
        shares = _shares(files, ranges, share_bytes(total, others))
        return [span for spans in others.results(shares, [store], memory, workers, progress) for span in spans]
    return _read_here(store, dict(enumerate(files)), ranges, memory, workers, progress)


def _shares(files: Sequence[SourceFile], ranges: list[Range], size: int) -> Iterator[Share[list[Span]]]:
    def share(own: list[Range], filled: int) -> Share[list[Span]]:
        return Share(functools.partial(_read_share, {index: files[index] for index, _, _ in own}, own), filled)

    own, filled = list[Range](), 0
    for index, start, stop in _cut(ranges, size):
        if filled + stop - start > size:
            yield share(own, filled)
            own, filled = [], 0
        own.append((index, start, stop))
        filled += stop - start
    yield share(own, filled)


def _read_share(
    files: Mapping[int, SourceFile], ranges: list[Range], stores: Sequence[Store], memory: int
) -> list[Span]:
    return _read_here(stores[0], files, ranges, memory, 1, None)


def _cut(ranges: Iterable[Range], size: int) -> Iterator[Range]:
    return ((index, at, min(at + size, stop)) for index, start, stop in ranges for at in range(start, stop, size))


def _read_here(
    store: Store,
    files: Mapping[int, SourceFile],
    ranges: list[Range],
    memory: int,
    workers: int,
    progress: Progress | None,
) -> list[Span]:
    size = max(min(store.max_read_bytes, memory // 2), 1)
    threads = max(min(max(REQUESTS_AT_ONCE, workers) if store.remote else workers, memory // (2 * size)), 1)
    edges, chunks = {index: record_edges(file) for index, file in files.items()}, _cut(ranges, size)
    turn, stopped, requests = threading.Lock(), threading.Event(), stop_requests.get()

    def take() -> Range | None:
        raise_if_stopped(requests)
        with turn:
            return None if stopped.is_set() else next(chunks, None)

    def work(_: int) -> list[Span]:
        buffer, spans = memoryview(bytearray()), []
        for index, start, stop in iter(take, None):
            buffer = buffer if len(buffer) >= stop - start else memoryview(bytearray(stop - start))
            store.read_into(files[index], start, buffer[: stop - start])
            spans += spans_of(index, start, buffer[: stop - start], edges[index])
            if progress:
                progress.advance(stop - start)
        return spans

    return [span for spans in in_parallel(work, range(threads), threads, stopped.set) for span in spans]


def missing(files: Sequence[SourceFile], spans: Iterable[Span], only: Iterable[int] | None = None) -> list[Range]:
    """What is still to be read before these files' whole CRCs are known."""
    grouped, indices = by_file(spans), range(len(files)) if only is None else only
    return [(index, *gap) for index in indices for gap in Spans(grouped[index]).gaps(0, files[index].size)]


def file_crcs(files: Sequence[SourceFile], spans: Iterable[Span], only: Iterable[int] | None = None) -> dict[int, int]:
    grouped, indices = by_file(spans), range(len(files)) if only is None else only
    return {index: Spans(grouped[index]).crc(0, files[index].size) for index in indices}


def unread(files: Sequence[SourceFile], spans: Iterable[Span]) -> Iterator[Range]:
    """What is still to be read before every record that has a CRC can be checked."""
    grouped = by_file(spans)
    for index, file in enumerate(files):
        known = Spans(grouped[index])
        gaps = (
            gap
            for record in sorted(file.checksums, key=lambda record: record.offset)
            if record.crc is not None
            for gap in known.gaps(record.offset, record.offset + record.size)
        )
        yield from ((index, start, stop) for start, stop in gaps)
