"""Builds the report from the analysed traces of all ranks."""

import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np

from shardflow.profiling.analysis.activities import Activity
from shardflow.profiling.analysis.baseline import Baseline, compare
from shardflow.profiling.analysis.clocks import clock_offsets
from shardflow.profiling.analysis.conclusions import findings
from shardflow.profiling.analysis.figures import Figure
from shardflow.profiling.analysis.group_inference import infer_groups
from shardflow.profiling.analysis.intervals import zeros
from shardflow.profiling.analysis.ranks import Rank, Run
from shardflow.profiling.analysis.stragglers import find_stragglers
from shardflow.profiling.analysis.tables import collective_table, kernel_table
from shardflow.profiling.analysis.waiting import Waiting, measure_waiting
from shardflow.profiling.analysis.work import products_of
from shardflow.profiling.diagnosis.causes import find_causes
from shardflow.profiling.formatting import duration, ranks_named
from shardflow.profiling.model import (
    TIMELINE,
    Cause,
    Figures,
    RankReport,
    Report,
    Shares,
    Step,
    Straggler,
    UnreadableFile,
)
from shardflow.profiling.report.timeline import Track, tracks_of

# The device is far behind when a step's kernels outlast it by this share of a step, and by a millisecond.
_FAR_BEHIND = 0.25


def combine(
    run: Run, empty: Report, communication: Sequence[str], baseline: Baseline | None
) -> tuple[Report, list[Track]]:
    """Fill in `empty`, a report that has only its source and options. The tracks are for its pictures."""
    infer_groups(run)
    waiting = measure_waiting(run)
    offsets, causes = clock_offsets(run), find_causes(run, waiting)
    ranks = [_rank_report(rank, waiting, offsets.get(rank.rank)) for rank in run.ranks]
    report = dataclasses.replace(
        empty,
        world_size=run.world_size,
        missing_ranks=run.missing_ranks,
        unreadable=[UnreadableFile(failure.path, failure.message) for failure in run.unreadable],
        ignored=run.ignored,
        warnings=[*run.warnings, *_warnings(run, ranks, empty.definitions, communication)],
        causes=causes,
        timeline=TIMELINE,
        stragglers=_stragglers(run, waiting, causes),
        ranks=ranks,
        collectives=collective_table(run, waiting),
        kernels=kernel_table(run),
    )
    report = dataclasses.replace(report, per_step=_shares(report.typical_steps, empty.definitions))
    if baseline:
        comparison, cautions = compare(report, baseline)
        report = dataclasses.replace(report, baseline=comparison, warnings=report.warnings + cautions)
    compared = any(not np.isnan(waits).all() for group in waiting.in_group.values() for waits in group.values())
    return dataclasses.replace(report, findings=findings(report, compared)), tracks_of(run, waiting.spans, offsets)


def _stragglers(run: Run, waiting: Waiting, causes: list[Cause]) -> list[Straggler]:
    """Ranks behind a slow link are late through no fault of theirs. On the CPU, the scheduler can make a rank late."""
    blamed = {rank for cause in causes if cause.cause != "link" for rank in cause.ranks}
    excused = {rank for cause in causes if cause.cause == "link" for rank in cause.ranks}
    excused |= {rank.rank for rank in run.ranks if not (rank.has_kernels and rank.reliable.all())}
    return [one for one in find_stragglers(run, waiting) if one.rank in blamed or one.rank not in excused]


def _rank_report(rank: Rank, waiting: Waiting, clock_offset: int | None) -> RankReport:
    exposed = rank.figures[:, Figure.COMMUNICATION_NS] - rank.figures[:, Figure.OVERLAP_NS]
    # Waiting is counted in the step that made the call, and a device that lags may do it in the next.
    waited = np.minimum(waiting.total[rank.rank][rank.columns], exposed)
    rows = np.column_stack([rank.numbers, rank.figures, waited]).tolist()
    times = sum((window.activities.times.sum(axis=0) for window in rank.windows), zeros(len(Activity)))
    times[Activity.WAITING] = min(waited.sum(), times[Activity.COMMUNICATION])
    times[Activity.COMMUNICATION] -= times[Activity.WAITING]
    products = [window.products for window in rank.windows if window.products]
    memories = [window.memory for window in rank.windows if window.memory]
    return RankReport(
        rank=rank.rank,
        steps=[Step(*row) for row in rows],
        total=Figures(*np.append(np.sum([window.total for window in rank.windows], axis=0), waited.sum()).tolist()),
        files=[window.path for window in rank.windows],
        host=rank.windows[0].host or None,
        has_device_events=any(window.has_kernels for window in rank.windows),
        complete=rank.is_whole,
        device_lag_ns=max(window.lag_ns for window in rank.windows),
        clock_offset_ns=clock_offset,
        unreliable_steps=np.array(rank.numbers)[~rank.reliable].tolist(),
        activities_ns={one.name.lower(): int(times[one]) for one in Activity if times[one]},
        device=rank.windows[0].device or None,
        memory=max(memories, key=lambda memory: memory.peak_allocated_bytes, default=None),
        matrix_products=products_of(
            sum(one.operators for one in products),
            sum(one.flops for one in products),
            sum(one.time_ns for one in products),
        ),
    )


def _shares(steps: Sequence[Step], definitions: str) -> Shares:
    def mean(values: Iterable[int]) -> int:
        return round(sum(values) / len(steps))

    # Rounding the boundaries between the parts keeps their sum exact. VisualDL's definitions ignore copies.
    whole, kernels = mean(step.step_ns for step in steps), mean(step.computation_ns for step in steps)
    busy = mean(step.step_ns - (step.idle_ns if definitions == "wall" else step.others_ns) for step in steps)
    waited = mean(step.computation_ns + step.waiting_ns for step in steps)
    return Shares(whole, kernels, busy - waited, waited - kernels, whole - busy)


def _warnings(run: Run, reports: Sequence[RankReport], definitions: str, communication: Sequence[str]) -> list[str]:
    found = []
    if missing := run.missing_ranks:
        found.append(f"There is no readable trace of {ranks_named(missing)}: {len(missing):,} of {run.world_size:,}.")
    if stepless := [rank.rank for rank in run.ranks if not all(window.has_steps for window in rank.windows)]:
        found.append(
            f"The traces of {ranks_named(stepless)} mark no steps, so each counts as one span, called step 0. "
            "To get steps, give the profiler a schedule and call its step() after each."
        )
    behind = [one for one in reports if one.device_lag_ns > max(_FAR_BEHIND * one.total.step_ns / len(one.steps), 1e6)]
    if behind:
        effect = {
            "wall": "A step's figures then include kernels of earlier steps, and lack some of its own.",
            "visualdl": "A step can then hold more kernel time than it is long, and its rest be negative.",
        }
        found.append(
            f"The device runs far behind the host on {ranks_named(one.rank for one in behind)}: a step's kernels end "
            f"up to {duration(max(one.device_lag_ns for one in behind))} after it. {effect[definitions]}"
        )
    hostly = [rank for rank, one in zip(run.ranks, reports, strict=True) if not one.has_device_events]
    if hostly and definitions == "visualdl":
        found.append(
            f"The traces of {ranks_named(rank.rank for rank in hostly)} have no kernels, so VisualDL's definitions "
            "find no computation. Use --definitions wall."
        )
    elif untimed := [rank.rank for rank in hostly if rank.is_whole and not rank.collectives.timed.all()]:
        found.append(
            f"The traces of {ranks_named(untimed)} have collectives that ran on a device, and no device events, "
            "so their time is not counted. Add the device to the profiler's activities."
        )
    if len(run.typical_ranks) < len(run.ranks):
        damaged = ranks_named(rank.rank for rank in run.ranks if not rank.is_whole)
        found.append(f"Averages and the tables of collectives and kernels leave out the incomplete {damaged}.")
    matched = {pattern for rank in run.ranks for window in rank.windows for pattern in window.matched_patterns}
    return found + [
        f"--communication {pattern!r} matches no name." for pattern in communication if pattern not in matched
    ]
