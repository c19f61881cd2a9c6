"""Step figures by the `visualdl` definitions, which reproduce VisualDL's DistributedParser and its quirks.

A kernel counts whole, in the step that launched it. VisualDL cannot read torch's traces, which have no ranges of
Paddle's types: there, the kernels are told apart by name alone, and gloo's ranges stand for Communication ranges.

In Paddle's traces, communication is the host's Communication ranges, the operators named allreduce, broadcast or rpc,
the kernels under either, and nccl's kernels. So a host that blocks in a collective counts as communicating, and so does
`broadcast_tensors`. A trace without device events has no computation. The total is a union over all steps, and not
their sum. The reference is VisualDL 2.5.3.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardflow.profiling.analysis.figures import Figure
from shardflow.profiling.analysis.intervals import Ints, Mask, Spans, holding, sum_by, union, zeros
from shardflow.profiling.readers.event_table import FOREVER, Rows, joined
from shardflow.profiling.trace import Role, Trace

_OPERATOR_WORDS = ("allreduce", "broadcast", "rpc")


class _Counted(NamedTuple):
    """Intervals, and the step in which each counts, or -1."""

    spans: Spans
    step: Ints


class _Found(NamedTuple):
    communication: list[_Counted]
    computation: _Counted
    cpu_calls: Ints
    gpu_calls: Ints


def visualdl_figures(trace: Trace, steps: Spans, has_steps: bool, calls: Rows, on_host: Mask) -> tuple[Ints, Ints]:
    """A row of figures for each step, and the row for all steps, whose unions are taken over all of them."""
    count = len(steps.start)
    windows = steps if has_steps else Spans(zeros(1) - FOREVER, zeros(1) + FOREVER)
    found = _paddle(trace, windows) if trace.format == "paddle" else _torch(trace, windows, has_steps, calls, on_host)
    sets = [*found.communication, found.computation]
    figures = np.zeros((count + 1, len(Figure)), np.int64)
    for row, (*communicating, computing) in zip(
        figures, zip(*(_by_step(one, count) for one in sets), strict=True), strict=True
    ):
        communication, computation = union(*communicating), union(computing)
        row[Figure.COMMUNICATION_NS], row[Figure.COMPUTATION_NS] = communication.length, computation.length
        row[Figure.OTHERS_NS] = -union(communication, computation).length
    per_step = {
        Figure.STEP_NS: steps.end - steps.start,
        Figure.CPU_COMMUNICATION_CALLS: found.cpu_calls,
        Figure.GPU_COMMUNICATION_CALLS: found.gpu_calls,
    }
    for figure, values in per_step.items():
        figures[:, figure] = np.append(values, values.sum())
    figures[:, Figure.OVERLAP_NS] = figures[:, [Figure.COMMUNICATION_NS, Figure.COMPUTATION_NS, Figure.OTHERS_NS]].sum(
        1
    )
    figures[:, Figure.OTHERS_NS] += figures[:, Figure.STEP_NS]
    return figures[:-1], figures[-1]


def _by_step(counted: _Counted, count: int) -> Iterator[Spans]:
    """Each step's intervals, and then those of all steps."""
    order = np.argsort(counted.step, kind="stable")
    edges = np.searchsorted(counted.step[order], np.arange(count + 1))
    for step in range(count):
        yield counted.spans.only(order[edges[step] : edges[step + 1]])
    yield counted.spans.only(order[edges[0] :])


def _torch(trace: Trace, steps: Spans, has_steps: bool, calls: Rows, on_host: Mask) -> _Found:
    def launched(role: Role) -> _Counted:
        kernels = trace.tables[role].whole()
        launches = trace.launches_of(kernels.link)
        unknown = (launches.link < 0) & has_steps
        return _Counted(kernels.spans, np.where(unknown, -1, holding(steps, launches.start)))

    count, kernels, step = len(steps.start), launched(Role.COMMUNICATION_KERNEL), holding(steps, calls.start)
    ranges = _Counted(calls.spans.only(on_host), step[on_host])
    return _Found([kernels, ranges], launched(Role.KERNEL), sum_by(step, 1, count), sum_by(kernels.step, 1, count))


def _paddle(trace: Trace, steps: Spans) -> _Found:
    tables, count = trace.tables, len(steps.start)
    named = [(name.lower(), category) for name, category in zip(trace.names, trace.categories, strict=True)]
    added = np.array([trace.patterns.is_added(name) for name in trace.names])
    is_nccl = added | np.array(["nccl" in name for name, _ in named])
    is_range = added | np.array(
        [
            category == "Communication" or (category == "Operator" and any(word in name for word in _OPERATOR_WORDS))
            for name, category in named
        ]
    )
    rows = joined([tables[role].whole() for role in (Role.STEP, Role.CALL, Role.OPERATOR, Role.RANGE, Role.LAUNCH)])
    is_launch = trace.roles_of(rows.name) == Role.LAUNCH
    communicates = is_range[rows.name] & ~is_launch
    step, above, directly = _walk(trace, rows, steps, is_launch, communicates)

    kernels = joined([tables[Role.KERNEL].whole(), tables[Role.COMMUNICATION_KERNEL].whole()])
    launches = np.flatnonzero(is_launch & (rows.link >= 0))
    launches = launches[np.argsort(rows.link[launches], kind="stable")]
    kernels = kernels.only(np.isin(kernels.link, rows.link[launches]))
    launch = launches[np.searchsorted(rows.link[launches], kernels.link, "right") - 1]
    # A kernel counts once for each communication range above it. Unless it was launched by such a range itself,
    # it counts again by its name: so it can be communication and computation at once.
    by_name, nccl = ~directly[launch], is_nccl[kernels.name]
    times = above[launch] + (by_name & nccl)
    ranges = _Counted(rows.spans.only(communicates), step[communicates])
    return _Found(
        [ranges, _Counted(kernels.spans, np.where(times > 0, step[launch], -1))],
        _Counted(kernels.spans, np.where(by_name & ~nccl, step[launch], -1)),
        sum_by(ranges.step, 1, count),
        sum_by(step[launch], times, count),
    )


def _walk(trace: Trace, rows: Rows, steps: Spans, is_launch: Mask, communicates: Mask) -> tuple[Ints, Ints, Mask]:
    """For each range and launch: its step, the communication ranges above it, and whether its parent is one."""
    is_step = trace.roles_of(rows.name) == Role.STEP
    own_step = holding(steps, rows.start)
    # On a thread without step markers, an outermost range must lie wholly in a step, and a bare launch is lost.
    adopted = ~np.isin(rows.thread, rows.thread[is_step]) & (rows.end <= steps.end[own_step])
    adopted &= ~is_launch | ~is_step.any()
    own_step = np.where(is_step | adopted, own_step, -1)

    step, above, directly = own_step.copy(), zeros(rows.size), np.zeros(rows.size, np.bool_)
    order = np.lexsort((is_launch, -rows.end, rows.start, rows.thread))
    columns = (rows.thread, rows.start, rows.end, own_step, is_step, is_launch, communicates)
    stack: list[tuple[int, int, int, int, bool]] = []
    for part in np.array_split(order, len(order) // 100_000 + 1):
        for index, thread, start, end, mine, marker, launch, counts in zip(
            part.tolist(), *(column[part].tolist() for column in columns), strict=True
        ):
            while stack and (stack[-1][0] != thread or start >= stack[-1][1]):
                stack.pop()
            parent = next((one for one in reversed(stack) if end <= one[1] or not launch), None)
            depth = 0
            if parent and not marker:
                _, _, mine, depth, directly[index] = parent
                step[index], above[index] = mine, depth
            if not launch:
                stack.append((thread, end, mine, depth + counts, counts))
    return step, above, directly
