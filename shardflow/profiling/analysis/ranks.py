"""Joins the analysed files of all ranks into a `Run`, with one clock and one list of steps."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from shardflow.profiling.analysis.calls import Call
from shardflow.profiling.analysis.collectives import Collectives
from shardflow.profiling.analysis.intervals import Ints, Mask, Spans
from shardflow.profiling.analysis.rank_assignment import by_rank
from shardflow.profiling.analysis.window import Analysed, Failure, Window
from shardflow.profiling.discovery import no_traces
from shardflow.profiling.trace import Numbering
from shardflow.storage.base import Store
from shardflow.text import natural_key


@dataclass
class Rank:
    rank: int
    windows: list[Window]
    numbers: list[int]
    #: For each of this rank's steps, its index in `Run.steps`.
    columns: Ints
    figures: Ints
    #: Here `step` is an index in `Run.steps`, and times count from 1970.
    collectives: Collectives

    @property
    def groups(self) -> list[tuple[int, ...]]:
        return list(dict.fromkeys(group for window in self.windows for group in window.groups))

    @property
    def host(self) -> str:
        return self.windows[0].host

    @property
    def has_kernels(self) -> bool:
        return any(window.has_kernels for window in self.windows)

    @property
    def steps(self) -> Spans:
        """When each step ran, since 1970 on this rank's clock."""
        sides = ([window.steps[side] + window.origin_ns for window in self.windows] for side in (0, 1))
        return Spans(*map(np.concatenate, sides))

    @property
    def reliable(self) -> Mask:
        """For each step, whether the trace has its device events."""
        return np.concatenate([window.activities.reliable for window in self.windows])

    @property
    def is_whole(self) -> bool:
        return all(window.is_whole for window in self.windows)


@dataclass
class Run:
    ranks: list[Rank]
    #: The step numbers. They repeat if the profiler was started again.
    steps: list[int]
    world_size: int
    unreadable: list[Failure]
    ignored: list[str]
    warnings: list[str]

    @property
    def missing_ranks(self) -> list[int]:
        return sorted(set(range(self.world_size)) - {rank.rank for rank in self.ranks})

    @property
    def typical_ranks(self) -> list[Rank]:
        """The ranks that averages are taken over. Cut-off traces are left out, as they may lack all their kernels."""
        return [rank for rank in self.ranks if rank.is_whole] or self.ranks


def assemble(store: Store, outcomes: Sequence[Analysed | Failure]) -> Run:
    outcomes = sorted(outcomes, key=lambda outcome: natural_key(outcome.path))
    windows = [window for outcome in outcomes if isinstance(outcome, Analysed) for window in outcome.windows]
    failures = [outcome for outcome in outcomes if isinstance(outcome, Failure)]
    if not windows:
        lines = [f"{failure.message}\n" for failure in sorted(failures, key=lambda one: one.is_other_data)[:10]]
        raise no_traces(store, "".join(lines))
    shapes = {_shape(window.path) for window in windows}
    ignored = [
        failure.path
        for failure in failures
        if failure.is_other_data and _shape(failure.path) not in shapes and not _NAMED_AS_TRACE.search(failure.path)
    ]
    warnings = [warning for window in windows for warning in window.warnings]
    ranks = by_rank(windows, warnings)
    keys = {rank: step_keys(number for window in files for number in window.numbers) for rank, files in ranks.items()}
    columns = {key: column for column, key in enumerate(sorted({key for mine in keys.values() for key in mine}))}
    sizes = {window.world_size for window in windows if window.world_size}
    if len(sizes) > 1:
        listed = " and ".join(map(str, sorted(sizes)))
        warnings.append(
            f"The traces state world sizes of {listed}. If they are different runs, name the folder of one."
        )
    shared: dict[tuple[int, ...], tuple[int, ...]] = {}
    for window in windows:
        window.share(shared)
    return Run(
        ranks=[_joined(rank, files, np.array([columns[key] for key in keys[rank]])) for rank, files in ranks.items()],
        steps=[number for _, number in columns],
        world_size=max([max(ranks) + 1, *sizes]),
        unreadable=[failure for failure in failures if failure.path not in ignored],
        ignored=ignored,
        warnings=warnings,
    )


_NAMED_AS_TRACE = re.compile(r"(\.pt\.trace|\.paddle_trace)\.[^/]*$|(^|/)(rank|worker)[-_]?\d+\.json(\.gz)?$", re.I)


def _shape(path: str) -> str:
    return re.sub(r"\d+", "0", posixpath.basename(path).lower().removesuffix(".gz"))


def step_keys(numbers: Iterable[int]) -> list[tuple[int, int]]:
    """A unique key for each step: how often its number has occurred before, and the number."""
    seen: Counter[int] = Counter()
    keys = []
    for number in numbers:
        keys.append((seen[number], number))
        seen[number] += 1
    return keys


def _joined(rank: int, windows: list[Window], columns: Ints) -> Rank:
    calls: Numbering[Call] = Numbering()
    threads: dict[int, set[int]] = {}
    parts, first_step = [], 0
    for index, window in enumerate(windows):
        mine = window.collectives
        numbers = [calls[call] for call in mine.calls]
        for number, used in zip(numbers, mine.threads, strict=True):
            threads.setdefault(number, set()).update(thread * len(windows) + index for thread in used)
        start, end = (moments + window.origin_ns for moments in mine.spans)
        call, step = np.array(numbers, np.int64)[mine.call], columns[first_step + mine.step]
        parts.append((call, step, start, end, mine.timed, mine.hidden))
        first_step += len(window.numbers)
    call, step, start, end, timed, hidden = map(np.concatenate, zip(*parts, strict=True))
    used_threads = [frozenset(threads[number]) for number in range(len(calls))]
    return Rank(
        rank,
        windows,
        [number for window in windows for number in window.numbers],
        columns,
        np.concatenate([window.figures for window in windows]),
        Collectives(list(calls), call, step, Spans(start, end), timed, hidden, used_threads),
    )
