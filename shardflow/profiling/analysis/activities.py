"""Cuts a rank's steps by what it was doing. Where the device is idle, the host's ranges say why."""

import enum
import re
from typing import NamedTuple

import msgspec
import numpy as np

from shardflow.profiling.analysis.intervals import Ints, Mask, Spans, covered, holding, sum_by, union
from shardflow.profiling.analysis.missing_events import Missing
from shardflow.profiling.analysis.segments import Segments, coarsened, concatenated, merged, painted
from shardflow.profiling.readers.event_table import Rows, joined, stretches
from shardflow.profiling.trace import Role, Trace


class Activity(enum.IntEnum):
    """In lower case, these are the names in the report."""

    COMPUTATION = 0
    COMMUNICATION = enum.auto()
    #: The part of communication that is spent waiting. It is known only once all ranks are compared.
    WAITING = enum.auto()
    DATA_LOADING = enum.auto()
    GARBAGE_COLLECTION = enum.auto()
    #: A copy that no kernel hides, or a runtime call that copies or synchronises while the device is idle.
    BLOCKING_COPY = enum.auto()
    MEMORY_ALLOCATION = enum.auto()
    #: Short gaps between kernels, or between operators.
    LAUNCH_OVERHEAD = enum.auto()
    #: A long gap on the device, although the host has already launched the next kernel.
    LAUNCH_DELAY = enum.auto()
    #: Operators that run on the host during a long gap on the device.
    HOST_COMPUTATION = enum.auto()
    #: A long gap with no operator or kernel.
    HOST_STALL = enum.auto()
    #: The trace lacks the device's events.
    UNKNOWN = enum.auto()


class Lost(NamedTuple):
    """One unbroken stretch of lost time. `step` is an index in the window's steps."""

    activity: Activity
    step: int
    duration_ns: int
    inside: str | None
    after: str | None
    before: str | None


class Activities(msgspec.Struct):
    #: A row for each step, with a column for each `Activity`.
    times: Ints
    #: For each step, whether the trace has its device events.
    reliable: Mask
    longest: list[Lost]
    #: For the timeline: the activities, and the host's longest ranges, whose labels index `range_names`.
    segments: Segments
    ranges: Segments
    range_names: list[str]


# Python reaches the next operator in microseconds. After a longer gap, the host has been doing something else.
_LONG_GAP_NS = 1_000_000
_UNRELIABLE_SHARE = 0.05
_SEGMENTS_KEPT, _RANGES_KEPT, _LONGEST_KEPT = 2000, 200, 2
_EXPLAINED = (Activity.BLOCKING_COPY, Activity.MEMORY_ALLOCATION, Activity.HOST_COMPUTATION, Activity.HOST_STALL)
# The first match decides. Paddle's loader is known by its category.
_RANGES = {
    Activity.GARBAGE_COLLECTION: r"Python GC$|<built-in function collect>",
    Activity.DATA_LOADING: r"enumerate\(Data|.*dataloader\.py\(\d+\): __(next|iter)__$"
    r"|(?i:data[ _-]?load(er|ing)?|(get|next|load)[ _-]batch|batch-generator)$",
    Activity.BLOCKING_COPY: r"(cu|hip)\w*(Memcpy|Synchronize)",
    Activity.MEMORY_ALLOCATION: r"(cu|hip)\w*(Malloc|Alloc|Free)",
    Activity.COMMUNICATION: r"_?c10d\w*::",
    Activity.HOST_COMPUTATION: r"[a-z_]\w*::\w+$|CompiledFunction|## Call CompiledFxGraph",
}
_KNOWN_RANGE = re.compile("|".join(f"(?P<{activity.name}>{pattern})" for activity, pattern in _RANGES.items()))


def measure_activities(trace: Trace, steps: Spans, calls: Rows, on_host: Mask, missing: Missing) -> Activities:
    tables, count = trace.tables, len(steps.start)
    ranges = joined(
        [tables[role].whole() for role in (Role.ANNOTATION, Role.LONG_RANGE, Role.RANGE, Role.CALL_OPERATOR)]
    )
    named = _by_activity(trace, ranges)
    communication = union(tables[Role.COMMUNICATION_KERNEL].whole().spans, calls.spans.only(on_host))
    times, parts, long = np.zeros((count, len(Activity)), np.int64), [], []
    periods = stretches(tables[Role.KERNEL], tables[Role.COPY], tables[Role.OPERATOR])
    for low, high in periods:
        layers = _layers(trace, low, high, communication, named, missing.spans)
        segments = painted(steps.clipped(low, high), layers, Activity.HOST_STALL)
        step = holding(steps, segments.start)
        segments, step = segments.only(step >= 0), step[step >= 0]
        cell = step * len(Activity) + segments.label
        times += sum_by(cell, segments.end - segments.start, times.size).reshape(times.shape)
        segments = merged(segments, step[1:] != step[:-1])
        long.append(
            segments.only((segments.end - segments.start >= _LONG_GAP_NS) & np.isin(segments.label, _EXPLAINED))
        )
        parts.append(coarsened(segments, max(_SEGMENTS_KEPT // len(periods), 10)))
    reliable = times[:, Activity.UNKNOWN] <= _UNRELIABLE_SHARE * (steps.end - steps.start)
    if not trace.has_kernels and len(missing.spans.start):
        reliable[:] = False
    longest = _longest(trace, concatenated(long), steps, ranges, calls)
    return Activities(times, reliable, longest, concatenated(parts), *_longest_ranges(trace, ranges, steps))


def _by_activity(trace: Trace, ranges: Rows) -> dict[Activity, Spans]:
    activity = np.full(len(trace.names), -1)
    for name in set(ranges.name.tolist()):
        if trace.categories[name] == "Dataloader":
            activity[name] = Activity.DATA_LOADING
        elif match := _KNOWN_RANGE.match(trace.names[name]):
            activity[name] = Activity[match.lastgroup or ""]
    return {one: union(ranges.spans.only(activity[ranges.name] == one)) for one in _RANGES}


def _layers(
    trace: Trace, low: int, high: int, communication: Spans, named: dict[Activity, Spans], unknown: Spans
) -> list[tuple[int, Spans]]:
    """What can explain a moment between `low` and `high`, the best explanation first."""

    def events(role: Role) -> Spans:
        return union(trace.tables[role].touching(low, high).spans.clipped(low, high))

    def ranges(*activities: Activity) -> list[tuple[int, Spans]]:
        return [(activity, named[activity].clipped(low, high)) for activity in activities]

    operators = union(events(Role.OPERATOR), named[Activity.HOST_COMPUTATION].clipped(low, high))
    communicating = Activity.COMMUNICATION, communication.clipped(low, high)
    interrupted = ranges(Activity.GARBAGE_COLLECTION, Activity.DATA_LOADING)
    blind = Activity.UNKNOWN, unknown.clipped(low, high)
    if not trace.has_kernels:  # The operators that a loader runs are part of loading.
        busy = [(Activity.COMPUTATION, operators), communicating, *ranges(Activity.COMMUNICATION)]
        return [*interrupted, *busy, blind, (Activity.LAUNCH_OVERHEAD, _short_gaps(busy))]
    busy = [(Activity.COMPUTATION, events(Role.KERNEL)), communicating, (Activity.BLOCKING_COPY, events(Role.COPY))]
    short = _short_gaps(busy)
    hidden = covered(union(short, *(spans for _, spans in busy)), operators) == operators.end - operators.start
    return [
        *busy,
        blind,
        *interrupted,
        *ranges(Activity.BLOCKING_COPY, Activity.MEMORY_ALLOCATION),
        (Activity.LAUNCH_OVERHEAD, short),
        (Activity.LAUNCH_DELAY, _already_launched(trace, low, high, union(*(spans for _, spans in busy)))),
        (Activity.HOST_COMPUTATION, operators.only(~hidden)),
    ]


def _already_launched(trace: Trace, low: int, high: int, busy: Spans) -> Spans:
    """The ends of the device's gaps, from the moment at which the next kernel's launch had returned."""
    ends = busy.start[busy.start - np.append(low, busy.end)[:-1] >= _LONG_GAP_NS]
    kernels = joined([trace.tables[role].touching(low, high) for role in (Role.KERNEL, Role.COMMUNICATION_KERNEL)])
    order = np.argsort(kernels.start, kind="stable")
    following = np.searchsorted(kernels.start[order], ends)  # A copy may run first.
    kernels = kernels.only(order[following[following < kernels.size]])
    launches = trace.launches_of(kernels.link)
    is_delayed = (launches.link >= 0) & (kernels.start - launches.end >= _LONG_GAP_NS)
    return union(Spans(launches.end, kernels.start).only(is_delayed))


def _short_gaps(layers: list[tuple[int, Spans]]) -> Spans:
    busy = union(*(spans for _, spans in layers))
    gaps = Spans(busy.end[:-1], busy.start[1:])
    return gaps.only(gaps.end - gaps.start < _LONG_GAP_NS)


def _longest(trace: Trace, lost: Segments, steps: Spans, ranges: Rows, calls: Rows) -> list[Lost]:
    """The longest stretches of the activities whose own name does not say where in the program they are."""
    found = []
    lost = lost.only(np.argsort(lost.start - lost.end, kind="stable"))
    landmarks = (
        joined([ranges.only(trace.roles_of(ranges.name) != Role.LONG_RANGE), calls]) if len(lost.start) else calls
    )
    for activity in map(Activity, sorted(set(lost.label.tolist()))):
        for index in np.flatnonzero(lost.label == activity)[:_LONGEST_KEPT].tolist():
            start, end = int(lost.start[index]), int(lost.end[index])
            step = int(holding(steps, lost.start[index : index + 1])[0])
            around = ranges
            if activity is Activity.HOST_COMPUTATION:
                around = trace.tables[Role.OPERATOR].touching(start, end)
            elif activity is not Activity.HOST_STALL:
                around = ranges.only(trace.names_like(re.compile(_RANGES[activity]))[ranges.name])
            reach = int(steps.end[step] - steps.start[step])
            middle = (start + end) // 2  # A range begins a little before its first operator, and so inside the gap.
            earlier = landmarks.only((landmarks.end <= middle) & (landmarks.end >= start - reach))
            later = landmarks.only((landmarks.start >= middle) & (landmarks.start <= end + reach))
            after = trace.names[earlier.name[np.argmax(earlier.end)]] if earlier.size else None
            before = trace.names[later.name[np.argmin(later.start)]] if later.size else None
            found.append(Lost(activity, step, end - start, _inside(trace, around, start, end), after, before))
    return found


def _inside(trace: Trace, ranges: Rows, start: int, end: int) -> str | None:
    """The range that best names a stretch: the outermost that is about as long, or else the innermost around it."""
    around = ranges.only(2 * (np.minimum(ranges.end, end) - np.maximum(ranges.start, start)) >= end - start)
    length = around.end - around.start
    if not around.size:
        return None
    fits = 2 * length <= 3 * (end - start)
    return trace.names[int(around.name[np.argmax(length * fits) if fits.any() else np.argmin(length)])]


def _longest_ranges(trace: Trace, ranges: Rows, steps: Spans) -> tuple[Segments, list[str]]:
    """Annotations are preferred to the functions and runtime calls around them."""
    ranges = ranges.only((ranges.start >= steps.start[0]) & (ranges.end <= steps.end.max()))
    ranges = ranges.only(np.lexsort((ranges.start - ranges.end, trace.roles_of(ranges.name) == Role.LONG_RANGE)))
    ranges = ranges.only(slice(_RANGES_KEPT))
    names, label = np.unique(ranges.name, return_inverse=True)
    return Segments(ranges.start, ranges.end, label), [trace.names[name][:120] for name in names.tolist()]
