"""Finds times that cannot be true, and mends or drops their events before anything is measured."""

import numpy as np

from shardflow.profiling.analysis.intervals import Mask, holding
from shardflow.profiling.formatting import duration, short_name
from shardflow.profiling.readers.event_table import FOREVER, Rows, joined, stretches
from shardflow.profiling.trace import Role, Trace, Unreadable
from shardflow.text import counted

_DAY_NS, _MINUTE_NS = 86_400 * 10**9, 60 * 10**9
# Neighbours on a stream do overlap a little, by rounding or because one is launched early on purpose.
_OVERLAP_NS = 1_000_000
_KERNELS = (Role.KERNEL, Role.COMMUNICATION_KERNEL)
# How many times longer than any other of its name the last kernel of a stream must be, to be called impossible.
_OUTLANDISH = 100
#: The true end of each damaged kernel, by its start and its stream.
_Ends = dict[tuple[int, int], int]


def repair(trace: Trace) -> list[str]:
    """Repair the trace in place. Each sentence that is returned follows the file's name."""
    repairs = _drop_zeroed, _shorten_kernels, _shorten_steps, _end_with_the_recording, _drop_overlong_ranges
    return [sentence for one in repairs for sentence in one(trace)]


def _drop_zeroed(trace: Trace) -> list[str]:
    """CUPTI writes 0 for a time that it could not collect. A trace may also simply begin at 0."""
    zeroed = {role: table for role, table in trace.tables.items() if 0 in table.extent()[::2]}
    if not zeroed:
        return []
    first, last = FOREVER, 0
    for rows in (rows for table in trace.tables.values() for rows in table.blocks()):
        first, last = min(first, int(rows.start[rows.start != 0].min(initial=FOREVER))), max(last, rows.start.max())
    if first == FOREVER and trace.size >= 10:
        raise Unreadable("has no usable times: every event starts at 0")
    if first == FOREVER or first < min(_DAY_NS, max(_MINUTE_NS, 10 * int(last - first))):
        return []
    before = trace.size
    for role, table in zeroed.items():
        size = table.size
        table.rewrite(lambda rows: rows.only(rows.start != 0))
        trace.dropped[role] += size - table.size
    if not trace.size:
        raise Unreadable("has no usable times: its steps, kernels and operators all start at 0")
    dropped = before - trace.size
    return [f"has {counted(dropped, 'event')} whose time is zero, which had to be left out"] if dropped else []


def _shorten_kernels(trace: Trace) -> list[str]:
    """A stream runs one kernel at a time, so one that covers a later one must have ended where the next starts."""
    tables = [trace.tables[role] for role in _KERNELS]
    long = joined([table.at_least(_OVERLAP_NS) for table in tables])
    if not (long.thread >= 0).any():
        return []
    ends: _Ends = {}
    for low, high in stretches(*tables):
        rows = joined([table.touching(low, high) for table in tables])
        rows = rows.only(np.lexsort((rows.start, rows.thread)))
        this, following = rows.only(slice(None, -1)), rows.only(slice(1, None))
        # The branches of one graph run at the same time, and can be recorded on one stream.
        covers = (this.thread == following.thread) & (this.thread >= 0) & (this.link != following.link)
        covers &= this.end - following.end >= _OVERLAP_NS
        ends |= dict(zip(_keys(this.only(covers)), following.start[covers].tolist(), strict=True))
    ends = _outlasting_the_trace(trace, long) | ends
    if not ends:
        return []

    def mended(rows: Rows) -> Rows:
        for index in np.flatnonzero(rows.end - rows.start >= _OVERLAP_NS).tolist():
            rows.end[index] = ends.get((int(rows.start[index]), int(rows.thread[index])), rows.end[index])
        return rows

    for table in tables:
        table.rewrite(mended)
    damaged = long.only(np.array([key in ends for key in _keys(long)]))
    worst = int(np.argmax(damaged.end - damaged.start))
    return [
        f"has {counted(len(ends), 'kernel')} of an impossible duration, up to "
        f"{duration(int(damaged.end[worst] - damaged.start[worst]))} for "
        f"{short_name(trace.names[damaged.name[worst]], 50)}. Each was cut to end where the next on its stream starts, "
        "or to its usual length"
    ]


def _keys(kernels: Rows) -> list[tuple[int, int]]:
    return list(zip(kernels.start.tolist(), kernels.thread.tolist(), strict=True))


def _outlasting_the_trace(trace: Trace, long: Rows) -> _Ends:
    """No later kernel shows that the last of a stream is too long. It ends long after everything else, though."""
    last = long.only(np.argsort(long.end)[-1:])
    start, end, name = int(last.start[0]), int(last.end[0]), last.name[0]
    if (
        last.thread[0] < 0
        or sum(table.touching((start + end) // 2, FOREVER).size for table in trace.tables.values()) > 1
    ):
        return {}
    alike = joined([rows.only(rows.name == name) for role in _KERNELS for rows in trace.tables[role].blocks()])
    lengths = np.sort(alike.end - alike.start)[:-1]
    is_impossible = len(lengths) >= 3 and end - start > _OUTLANDISH * lengths[-1]
    return {_keys(last)[0]: start + int(np.median(lengths))} if is_impossible else {}


def _shorten_steps(trace: Trace) -> list[str]:
    _, steps = trace.steps()
    covers = steps.end[:-1] - steps.end[1:] >= _OVERLAP_NS
    ends = dict(zip(steps.start[:-1][covers].tolist(), steps.start[1:][covers].tolist(), strict=True))
    if not ends:
        return []

    def mended(rows: Rows) -> Rows:
        return rows._replace(end=np.minimum(rows.end, [ends.get(start, FOREVER) for start in rows.start.tolist()]))

    trace.tables[Role.STEP].rewrite(mended)
    return [f"has {counted(len(ends), 'step')} of an impossible duration. Each was cut to end where the next starts"]


def _end_with_the_recording(trace: Trace) -> list[str]:
    """No later step shows that the last one is too long, but nothing on the host can outlast the profiler."""
    if (end := trace.recording_end) is None:
        return []

    def outlasts(rows: Rows) -> Mask:
        return (rows.start < end) & (rows.end >= end + 10 * _OVERLAP_NS)

    steps, calls = trace.tables[Role.STEP], trace.tables[Role.HOST_CALL]
    # If later steps follow, traces were joined, and the end is only that of the first.
    if steps.whole().start.max(initial=0) >= end:
        return []
    found = []
    if outlasts(steps.whole()).any():
        steps.rewrite(lambda rows: rows._replace(end=np.where(outlasts(rows), end, rows.end)))
        found.append("has a step of an impossible duration, which was cut to end with the recording")
    if count := int(outlasts(calls.whole()).sum()):
        calls.rewrite(lambda rows: rows.only(~outlasts(rows)))
        found.append(f"has {counted(count, 'collective')} of an impossible duration, which had to be left out")
    return found


def _drop_overlong_ranges(trace: Trace) -> list[str]:
    """An operator or the loader's range ends before the step that it began in, if both are on one thread."""
    markers = trace.tables[Role.STEP].whole()
    if trace.format != "kineto" or not markers.size:
        return []
    _, steps = trace.steps()

    def impossible(rows: Rows) -> Mask:
        step = holding(steps, rows.start)
        beyond = rows.end - steps.end[step]
        found = (step >= 0) & (beyond >= np.maximum(10 * _OVERLAP_NS, (steps.end - steps.start)[step] // 10))
        for index in np.flatnonzero(found).tolist():
            is_torchs = trace.names[rows.name[index]].startswith(("aten::", "enumerate("))
            found[index] = is_torchs and rows.thread[index] in markers.thread
        return found

    count = 0
    for role in (Role.OPERATOR, Role.ANNOTATION, Role.PRODUCT):
        if found := int(impossible(trace.tables[role].at_least(10 * _OVERLAP_NS)).sum()):
            trace.tables[role].rewrite(lambda rows: rows.only(~impossible(rows)))
            count += found * (role is not Role.PRODUCT)
    return [f"has {counted(count, 'host event')} of an impossible duration, which had to be left out"] if count else []
