"""Finds where a trace lacks device events. The device then looks idle, although it may have been busy."""

import re
from typing import NamedTuple

import numpy as np

from shardflow.profiling.analysis.intervals import Spans, holding, sum_by, union, zeros
from shardflow.profiling.formatting import ranges
from shardflow.profiling.readers.event_table import FOREVER
from shardflow.profiling.trace import Role, Trace
from shardflow.text import counted, some

_LAUNCHES_A_KERNEL = re.compile(r"Launch(Cooperative)?Kernel|GraphLaunch")
# A few launches run nothing, such as those of an empty grid.
_LEAST_SHARE = 0.02


class Missing(NamedTuple):
    #: The launches whose kernel is not in the trace.
    launches: int
    #: When those kernels may have run.
    spans: Spans

    def sentences(self, trace: Trace, steps: list[int]) -> list[str]:
        """Each follows the file's name. `steps` are those whose figures suffer."""
        found = []
        if skipped := trace.skipped_categories.most_common():
            listed = some(f"{counted(count, 'event')} of category {name[:80]}" for name, count in skipped)
            doubt = "" if trace.has_kernels else ". If they are the device's, its time counts as idle here"
            found.append(f"has events of a kind that shardflow does not read, which were skipped: {listed}{doubt}")
        if self.launches and steps:
            found.append(
                f"lacks device events: {counted(self.launches, 'launched kernel')} left no record. The device seems "
                f"more idle than it was in step{'s' * (len(steps) > 1)} {ranges(steps)}, so nothing is concluded from "
                "that. Record fewer steps, and with the device among the profiler's activities"
            )
        return found


def find_missing(trace: Trace, steps: Spans) -> Missing:
    found = _launched_without_record(trace, steps)
    work = (Role.KERNEL, Role.COMMUNICATION_KERNEL) if trace.has_kernels else (Role.OPERATOR, Role.HOST_CALL)
    many = [role for role in work if trace.dropped[role] > _LEAST_SHARE * trace.tables[role].size]
    # Work that lost its time may have run in any step, unless its launches show in which.
    return found._replace(spans=steps) if sum(trace.dropped[role] for role in many) > 2 * found.launches else found


def _launched_without_record(trace: Trace, steps: Spans) -> Missing:
    launching = trace.names_like(_LAUNCHES_A_KERNEL) if trace.tables[Role.LAUNCH].size else np.zeros(0, np.bool_)
    links, starts = [zeros(0)], [zeros(0)]
    for role in (Role.KERNEL, Role.COMMUNICATION_KERNEL):
        for rows in trace.tables[role].blocks():
            links.append(rows.link)
            starts.append(rows.start)
    link, start = np.concatenate(links), np.concatenate(starts)
    if (link < 0).any():  # These kernels could be those of any launch.
        return Missing(0, Spans(zeros(0), zeros(0)))
    order = np.argsort(link, kind="stable")
    link, start = np.append(link[order], FOREVER), np.append(start[order], FOREVER)

    count = len(steps.start)
    launched, lost, until = zeros(count), [zeros(0)], [zeros(0)]
    for rows in trace.tables[Role.LAUNCH].blocks():
        rows = rows.only(launching[rows.name] & (rows.link >= 0))
        launched += sum_by(holding(steps, rows.start), 1, count)
        # Correlation ids rise, so a lost kernel ran between its launch and the next kernel that has a record.
        following = np.searchsorted(link, rows.link)
        is_lost = link[following] != rows.link
        lost.append(rows.start[is_lost])
        until.append(start[following[is_lost]])
    spans = Spans(np.concatenate(lost), np.concatenate(until))
    if not trace.has_kernels:
        # Collectives that were handed to a device, and events of an unknown kind, also show that there was one.
        has_device = len(spans.start) or trace.skipped_categories or trace.tables[Role.DEVICE_CALL].size
        return Missing(len(spans.start), steps if has_device else spans)
    step = holding(steps, spans.start)
    many = np.append(sum_by(step, 1, count) >= _LEAST_SHARE * launched, False)
    return Missing(len(step), union(spans.only(many[step] & (spans.end > spans.start))))
