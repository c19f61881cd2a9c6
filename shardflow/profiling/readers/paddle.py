"""Reads the JSON of Paddle's profiler, 2.6 and 3.x, and gives its events their roles."""

import functools
import re
from typing import Any, NamedTuple

import msgspec
import numpy as np

from shardflow.profiling.analysis.communication_names import Patterns
from shardflow.profiling.analysis.intervals import zeros
from shardflow.profiling.readers import times
from shardflow.profiling.readers.event_table import Rows
from shardflow.profiling.readers.json_events import JsonEvents
from shardflow.profiling.trace import ON_DEVICE, STEP_NAME, Names, Role, Trace

# Not broadcast_tensors, gather, scatter, reduce_sum or send_u_recv, which compute.
_COLLECTIVE_OPERATOR = re.compile(
    r"(c_|mp_|p_|partial_)?(all_?reduce|all_?gather|reduce_?scatter|all_?to_?all|barrier|recv|send(?!_u)"
    r"|broadcast(?!_(tensors|to|shape)))|c_(reduce|scatter)|global_(scatter|gather)"
)
_DURATION_IN_NAME = re.compile(r"\[[0-9.]+ [mu]s\]$")


class Event(NamedTuple):
    category: str
    name: str
    start: int
    end: int
    thread: int | str
    link: int = -1


class Collector:
    """Builds a `Trace` from Paddle's events, whether they come from JSON or from protobuf."""

    def __init__(self, patterns: Patterns) -> None:
        self.trace = Trace("paddle", patterns)
        self._names: dict[str, Names] = {}

    def _role(self, category: str, name: str) -> Role:
        patterns = self.trace.patterns
        if category == "Kernel":
            return Role.COMMUNICATION_KERNEL if patterns.is_communication_kernel(name) else Role.KERNEL
        if category in ("Memcpy", "Memset"):
            return Role.COPY
        if category.endswith("Runtime"):
            return Role.LAUNCH
        if category == "ProfileStep" and STEP_NAME.match(name):
            return Role.STEP
        if patterns.is_added(name) or category == "Communication":
            return Role.CALL
        if category == "Operator":
            return Role.CALL if _COLLECTIVE_OPERATOR.match(name) else Role.OPERATOR
        return Role.RANGE

    def add(self, events: list[Event]) -> None:
        if not events:
            return
        trace = self.trace
        categories, names, start, end, threads, links = zip(*events, strict=True)
        for category in sorted(set(categories) - self._names.keys()):
            self._names[category] = Names(trace, category, functools.partial(self._role, category))
        numbers = [self._names[category][name] for category, name in zip(categories, names, strict=True)]
        columns = (start, end, numbers, [trace.threads[thread] for thread in threads], links)
        rows = Rows._make([*(np.array(column, np.int64) for column in columns), zeros(len(events))])
        roles = trace.roles_of(rows.name)
        rows.thread[np.isin(roles, ON_DEVICE)] = -1  # These files do not tell the streams of two devices apart.
        for role in np.flatnonzero(np.bincount(roles)).tolist():
            trace.add(Role(role), rows.only(roles == role))


class _Arguments(msgspec.Struct, gc=False):
    start_time: str = ""
    end_time: str = ""
    link: int = msgspec.field(default=-1, name="correlation id")


class _Event(msgspec.Struct, gc=False):
    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: int | str = ""
    tid: int | str = ""
    ts: Any = None
    args: _Arguments | None = None


def read_paddle_json(events: JsonEvents, patterns: Patterns) -> Trace:
    """`ts` is rounded to microseconds. The exact times are in the arguments, counted from the first event."""
    collector = Collector(patterns)
    trace = collector.trace
    for batch in events.batches(_Event):
        found = []
        for event in batch:
            if event.ph != "X":
                continue
            given = event.args or _Arguments()
            start, end = times.to_ns(given.start_time[:-3]), times.to_ns(given.end_time[:-3])
            if start == times.UNKNOWN:
                trace.dropped[Role.IGNORED] += 1
                continue
            if not trace.process and isinstance(event.tid, str):
                trace.process, trace.origin_ns = str(event.pid), max(times.to_ns(event.ts) - start, 0)
            thread = str(event.tid).partition("(")[0]  # `12(Python)` and `12(C++)` are one thread.
            link = given.link if 0 <= given.link < 1 << 62 else -1
            found.append(Event(event.cat, _DURATION_IN_NAME.sub("", event.name), start, end, thread, link))
        collector.add(found)
    return trace
