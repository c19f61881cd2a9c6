"""Finds a trace's steps: those of the profiler, or else a server's batches, or else one span for the whole trace."""

from typing import NamedTuple

import numpy as np

from shardflow.profiling.analysis.intervals import Spans, holding, outermost, zeros
from shardflow.profiling.trace import MEASURED, ON_DEVICE, Role, Trace


class Steps(NamedTuple):
    numbers: list[int]
    spans: Spans
    #: When the host launched each step's work. This differs from `spans` only for a server.
    launching: Spans
    are_marked: bool


def find_steps(trace: Trace) -> Steps:
    numbers, spans = trace.steps()
    if numbers:
        return Steps(numbers, spans, spans, are_marked=True)
    if trace.tables[Role.SERVER_STEP].size:
        return _server_steps(trace)
    # The span runs from the device's first event to its last. Without kernels, the host's events are used.
    roles = (*ON_DEVICE, Role.HOST_CALL) if trace.has_kernels else MEASURED
    moments = [moment for role in roles for moment in trace.tables[role].extent()]
    whole = Spans(np.array([min(moments)]), np.array([max(moments)]))
    return Steps([0], whole, whole, are_marked=False)


def _server_steps(trace: Trace) -> Steps:
    """A server's marker ends once the batch is launched, so the step is extended to the end of its kernels."""
    rows = trace.tables[Role.SERVER_STEP].whole()
    rows = rows.only(outermost(rows.spans, zeros(rows.size)))
    start, end = rows.spans.only(np.argsort(rows.start))
    last = max([int(end[-1]), *(moment + 1 for moment in trace.tables[Role.LAUNCH].extent())])
    launching = Spans(start, np.append(start[1:], last))
    for role in (Role.KERNEL, Role.COMMUNICATION_KERNEL):
        kernels = trace.tables[role].whole()
        launches = trace.launches_of(kernels.link)
        step = holding(launching, np.where(launches.link < 0, kernels.start, launches.start))
        np.maximum.at(end, step[step >= 0], kernels.end[step >= 0])
    end = np.maximum.accumulate(end)
    spans = Spans(np.maximum(start, np.append(start[0], end[:-1])), end)
    return Steps(list(range(len(start))), spans, launching, are_marked=True)
