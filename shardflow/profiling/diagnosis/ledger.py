"""The times of all ranks side by side, which is what every diagnosis compares."""

import functools
from dataclasses import dataclass

import numpy as np

from shardflow.profiling.analysis.activities import Activity
from shardflow.profiling.analysis.intervals import Mask
from shardflow.profiling.analysis.ranks import Rank, Run
from shardflow.profiling.analysis.waiting import Floats
from shardflow.profiling.analysis.work import FLOPS, OPERATORS
from shardflow.profiling.diagnosis.outliers import FEWEST_STEPS, lower_median, median, rows_of
from shardflow.profiling.model import Cause, Episode, Evidence


@dataclass
class Ledger:
    """Each array has a row for each of `ranks` and a column for each of `steps`. NaN is a step with no good trace."""

    ranks: list[Rank]
    world_size: int
    steps: list[int]
    #: One such array for each `Activity`.
    times: Floats
    flops: Floats
    operators: Floats

    @property
    def on_device(self) -> bool:
        return any(rank.has_kernels for rank in self.ranks)

    @functools.cached_property
    def own(self) -> Floats:
        """The time outside communication. A rank that has more of it than the others makes them wait."""
        own: Floats = self.times.sum(axis=0) - self.times[Activity.COMMUNICATION]
        return own

    @functools.cached_property
    def calm_step_ns(self) -> float:
        """How long a step takes when no rank is late. The actual steps are no measure if each one holds a stall."""
        quickest = np.fmin.reduce(self.times[Activity.COMMUNICATION], axis=0)
        return float(median(lower_median(self.own) + quickest))

    def cause(self, name: str, rows: Mask, columns: Mask, lost_ns: float, evidence: Evidence) -> Cause:
        ranks = [self.ranks[row] for row in np.flatnonzero(rows).tolist()]
        hosts = list(dict.fromkeys(rank.host for rank in ranks if rank.host))
        steps = list(dict.fromkeys(self.steps[column] for column in np.flatnonzero(columns).tolist()))
        share = lost_ns / (np.nansum(median(self.times.sum(axis=0), axis=0)) or 1)
        return Cause(
            name, [rank.rank for rank in ranks], hosts, steps, round(lost_ns), evidence, round(float(share), 4)
        )

    def is_tentative(self, rows: Mask) -> bool:
        return bool((~np.isnan(self.flops[rows])).any(axis=0).sum() < FEWEST_STEPS)

    def longest(self, activity: Activity, cells: Mask) -> Episode | None:
        """The longest stretch of the activity among these ranks' steps."""
        found = []
        for row in np.flatnonzero(rows_of(cells)).tolist():
            rank, first = self.ranks[row], 0
            for window in rank.windows:
                found += [
                    Episode(rank.rank, window.numbers[one.step], one.duration_ns, one.inside, one.after, one.before)
                    for one in window.activities.longest
                    if one.activity is activity and cells[row, rank.columns[first + one.step]]
                ]
                first += len(window.numbers)
        return max(found, key=lambda episode: episode.duration_ns, default=None)


def ledger_of(run: Run) -> Ledger | None:
    """None if no step can be relied on. A trace that is cut off may lack any of its events."""
    ranks = [rank for rank in run.ranks if rank.is_whole and rank.reliable.any()]
    # Where some ranks have kernels, the operators of the others are not comparable with them.
    ranks = [rank for rank in ranks if rank.has_kernels] or ranks
    # Nor is a whole trace comparable with a step.
    ranks = [rank for rank in ranks if all(window.has_steps for window in rank.windows)] or ranks
    if not ranks:
        return None
    table = np.full((len(Activity) + 2, len(ranks), len(run.steps)), np.nan)
    for row, rank in enumerate(ranks):
        mine = np.concatenate([np.hstack([window.activities.times, window.work]) for window in rank.windows])
        table[:, row, rank.columns[rank.reliable]] = mine[rank.reliable].T
    work = table[len(Activity) :]
    return Ledger(ranks, run.world_size, run.steps, table[: len(Activity)], work[FLOPS], work[OPERATORS])
