"""Streams a trace file into a `Trace` for each rank that it holds. The content decides the format, not the name."""

import itertools

from shardflow.containers.read_errors import LFS_POINTER
from shardflow.profiling.analysis.communication_names import Patterns
from shardflow.profiling.readers.file_chunks import Damage, as_utf8, content_of
from shardflow.profiling.readers.json_events import JsonEvents
from shardflow.profiling.readers.kineto import read_kineto
from shardflow.profiling.readers.paddle import read_paddle_json
from shardflow.profiling.trace import NotATrace, Trace, Unreadable
from shardflow.storage.base import Entry, Store

# Field 1 is the schema's version, such as 1.0.2.
_PROTOBUF_START = b"\x0a\x051."
_SQLITE_START = b"SQLite format 3\0"


def read_traces(store: Store, file: Entry, patterns: Patterns) -> tuple[list[Trace], Damage]:
    damage = Damage()
    content = content_of(store, file, damage)
    first = next(content, b"")
    if not first:
        raise Unreadable("is damaged at its very start" if file.size else "is empty")
    if first.startswith(LFS_POINTER):
        raise Unreadable("is a Git LFS pointer, and not the trace: run `git lfs pull`")
    chunks = itertools.chain([first], content)
    name = file.name.lower()
    if first.startswith(_SQLITE_START):
        from shardflow.profiling.readers.nsight import read_nsight

        traces = read_nsight(chunks, patterns)
    elif name.endswith(".sqlite"):
        raise NotATrace("is not an SQLite database")
    elif first.startswith(_PROTOBUF_START):
        from shardflow.profiling.readers.paddle_protobuf import read_paddle_protobuf

        traces = [read_paddle_protobuf(chunks, patterns, damage)]
    elif name.endswith((".pb", ".pb.gz")):
        raise NotATrace("is not a profile in Paddle's protobuf format")
    else:
        events = JsonEvents(as_utf8(chunks), damage)
        is_paddle = "paddle_trace" in name or not events.header.keys().isdisjoint({"span_indx", "span_index"})
        traces = [read_paddle_json(events, patterns) if is_paddle else read_kineto(events, patterns)]
        if not traces[0].size and events.is_bare_list:
            raise NotATrace("is a JSON list with no events of torch's or Paddle's profiler")
    damage.skipped += sum(trace.dropped.total() for trace in traces)
    if not any(trace.size for trace in traces):
        raise Unreadable(
            "is cut off before its first event" if damage.cut_off else "holds no steps, kernels or operators"
        )
    return [trace for trace in traces if trace.size], damage
