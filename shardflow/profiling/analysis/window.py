"""Analyses one trace file. The result is a `Window`: the figures of some consecutive steps of one rank."""

import sys

import msgspec
import numpy as np

from shardflow.errors import ShardflowError
from shardflow.profiling.analysis.activities import Activities, measure_activities
from shardflow.profiling.analysis.collectives import Collectives, find_collectives, host_calls
from shardflow.profiling.analysis.communication_names import Patterns
from shardflow.profiling.analysis.figures import Figure
from shardflow.profiling.analysis.intervals import Ints, Spans, outermost, sum_by, zeros
from shardflow.profiling.analysis.missing_events import find_missing
from shardflow.profiling.analysis.repairs import repair
from shardflow.profiling.analysis.steps import find_steps
from shardflow.profiling.analysis.visualdl_figures import visualdl_figures
from shardflow.profiling.analysis.wall_figures import device_lag, wall_figures
from shardflow.profiling.analysis.work import matrix_products, work_by_step
from shardflow.profiling.model import MatrixProducts, Memory
from shardflow.profiling.readers import read_traces
from shardflow.profiling.readers.event_table import Rows, stretches
from shardflow.profiling.readers.file_chunks import Damage
from shardflow.profiling.trace import NotATrace, Role, Trace, Unreadable
from shardflow.storage.base import Entry, Store


class Window(msgspec.Struct, kw_only=True):
    """What is kept of a trace file once its events are dropped. Times are nanoseconds since `origin_ns`."""

    path: str
    rank: int | None
    world_size: int | None
    groups: list[tuple[int, ...]]
    host: str
    process: str
    origin_ns: int
    events: int
    has_kernels: bool
    has_steps: bool
    is_whole: bool
    warnings: list[str]
    matched_patterns: set[str]
    numbers: list[int]
    steps: Spans
    #: A row for each step, with a column for each `Figure`.
    figures: Ints
    total: Ints
    lag_ns: int
    collectives: Collectives
    #: Calls and nanoseconds by name: of computation kernels, or else of the host's outermost operators.
    kernels: dict[str, tuple[int, int]]
    activities: Activities
    #: For each step, the FLOPs of its matrix products and the number of its operators.
    work: Ints
    products: MatrixProducts | None
    device: str
    memory: Memory | None

    @property
    def start_ns(self) -> int:
        return self.origin_ns + int(self.steps.start[0])

    @property
    def end_ns(self) -> int:
        return self.origin_ns + int(self.steps.end.max())

    def share(self, groups: dict[tuple[int, ...], tuple[int, ...]]) -> None:
        """Save memory by sharing what all ranks repeat: long kernel names, and groups of thousands of ranks."""
        self.kernels = {sys.intern(name): value for name, value in self.kernels.items()}
        self.groups = [groups.setdefault(group, group) for group in self.groups]
        self.collectives.calls = [
            msgspec.structs.replace(call, group=groups.setdefault(call.group, call.group)) if call.group else call
            for call in self.collectives.calls
        ]


class Failure(msgspec.Struct):
    path: str
    message: str
    is_other_data: bool = False


class Analysed(msgspec.Struct):
    """One file. Only those of Nsight hold more than one rank."""

    path: str
    windows: list[Window]


def analyse_file(store: Store, file: Entry, definitions: str, communication: tuple[str, ...]) -> Analysed | Failure:
    url = store.url(file.path)
    try:
        traces, damage = read_traces(store, file, Patterns(communication))
        windows = [_window(trace, file.path, url, definitions, damage) for trace in traces]
    except Unreadable as error:
        return Failure(file.path, f"{url} {error}.", isinstance(error, NotATrace))
    except ShardflowError as error:
        return Failure(file.path, str(error))
    return Analysed(file.path, windows)


def _window(trace: Trace, path: str, url: str, definitions: str, damage: Damage) -> Window:
    is_whole = not (damage.cut_off or damage.corrupt)
    faults = [*damage.sentences(), *repair(trace)]
    calls, on_host = host_calls(trace)
    numbers, steps, launching, has_steps = find_steps(trace)
    collectives = find_collectives(trace, calls, on_host, launching, has_steps)
    figures, collectives.hidden = wall_figures(trace, steps, calls, on_host, collectives.spans)
    missing = find_missing(trace, launching)
    activities = measure_activities(trace, steps, calls, on_host, missing)
    if is_whole:  # A file that is cut off lacks its kernels, and says so already.
        faults += missing.sentences(trace, np.array(numbers)[~activities.reliable].tolist())
    if not has_steps:
        figures[0, Figure.CPU_COMMUNICATION_CALLS] = calls.size  # Some precede the device's first event.
    total = figures.sum(axis=0)
    if definitions == "visualdl":
        idle = figures[:, Figure.IDLE_NS]
        figures, total = visualdl_figures(trace, launching, has_steps, calls, on_host)
        figures[:, Figure.IDLE_NS], total[Figure.IDLE_NS] = idle, idle.sum()
    return Window(
        path=path,
        rank=trace.rank,
        world_size=trace.world_size,
        groups=list(dict.fromkeys(trace.groups.values())),
        host=trace.host,
        process=trace.process,
        origin_ns=trace.origin_ns,
        events=trace.size,
        has_kernels=trace.has_kernels,
        has_steps=has_steps,
        is_whole=is_whole,
        warnings=[f"{url} {sentence}." for sentence in faults],
        matched_patterns=trace.patterns.matched,
        numbers=numbers,
        steps=steps,
        figures=figures,
        total=total,
        lag_ns=device_lag(trace, steps) if trace.tables[Role.STEP].size else 0,
        collectives=collectives,
        kernels=_kernel_times(trace),
        activities=activities,
        work=work_by_step(trace, launching if has_steps else None),
        products=matrix_products(trace) if trace.has_kernels or activities.reliable.all() else None,
        device=trace.device,
        memory=trace.memory,
    )


def _kernel_times(trace: Trace) -> dict[str, tuple[int, int]]:
    count = len(trace.names)
    calls, times = zeros(count), zeros(count)

    def add(rows: Rows) -> None:
        calls[:] += sum_by(rows.name, 1, count)
        times[:] += sum_by(rows.name, rows.end - rows.start, count)

    if trace.has_kernels:
        for rows in trace.tables[Role.KERNEL].blocks():
            add(rows)
    else:
        operators = trace.tables[Role.OPERATOR]
        for low, high in stretches(operators):
            rows = operators.touching(low, high)
            add(rows.only(outermost(rows.spans, rows.thread) & (rows.start >= low)))
    found: dict[str, tuple[int, int]] = {}
    for name in np.flatnonzero(calls).tolist():
        before = found.get(trace.names[name], (0, 0))
        found[trace.names[name]] = before[0] + int(calls[name]), before[1] + int(times[name])
    return found
