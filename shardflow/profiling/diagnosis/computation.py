"""Finds ranks that compute for longer than those with the same job, and pipeline stages that are too heavy."""

from collections.abc import Iterator

import numpy as np

from shardflow.profiling.analysis.activities import Activity
from shardflow.profiling.analysis.intervals import Mask
from shardflow.profiling.analysis.waiting import Floats
from shardflow.profiling.diagnosis.culprits import MORE_WORK, cause_of, causes_of
from shardflow.profiling.diagnosis.ledger import Ledger
from shardflow.profiling.diagnosis.outliers import (
    FEWEST_STEPS,
    Bars,
    Outliers,
    deviation,
    excess_over_peers,
    find_outliers,
    lower_median,
    median,
    rows_of,
    stalled_steps,
    steps_of,
)
from shardflow.profiling.diagnosis.pipeline import Stages
from shardflow.profiling.model import Cause, Evidence

#: Shares of a step: the least excess in most steps, in one step, and of whichever rank is slowest in each step.
_STEADY, _STALL, _UNEVEN = 0.05, 0.25, 0.15
# A CPU's operators also grow when the scheduler interrupts them. With no more work to show, they must grow this much.
_ON_THE_CPU = Bars(100_000_000, 250_000_000)
# The first stage needs no gradient of its input and the last has the loss, so stages always differ a little.
_HEAVY_STAGE, _HEAVY_STAGE_ON_THE_CPU = 1.15, 1.3


def slow_computation(ledger: Ledger, stages: Stages) -> Iterator[Cause]:
    times = ledger.times[Activity.COMPUTATION]
    found = Outliers(np.full_like(times, np.nan), np.zeros(times.shape, np.bool_), np.zeros(times.shape, np.bool_))
    work = np.full_like(times, np.nan)
    members = [stages.of_rank == stage for stage in range(stages.of_rank.max() + 1)]
    for rows in members:
        if rows.sum() > 1:
            work[rows] = _ratio_to_peers(ledger.flops[rows])
            for whole, part in zip(found, _slow_ranks(ledger, times[rows], work[rows]), strict=True):
                whole[rows] = part
    alone = np.bincount(stages.of_rank)[stages.of_rank] == 1
    if alone.any() and len(times) > 1 and len(ledger.steps) >= FEWEST_STEPS:
        # A stage with one rank has no peers. Each rank's steps are taken relative to its usual one, and then compared.
        growth, usual = _ratio_to_peers(_ratio_to_usual(ledger.flops)), median(times, axis=1)[:, None]
        scaled = _slow_ranks(ledger, _ratio_to_usual(times) * usual.mean(), growth)
        found.excess[alone] = (scaled.excess * usual / max(usual.mean(), 1))[alone]
        found.stalls[alone], work[alone] = scaled.stalls[alone], growth[alone]
    if ledger.on_device:
        yield from _long_steps(ledger)
    if stages.are_in_order:
        yield from _heavy_stage(ledger, members)
    yield from causes_of(ledger, Activity.COMPUTATION, found, work)
    if ledger.on_device and not (found.steady.any() or found.stalls.any() or alone.all()):
        worst = np.fmax.reduce(found.excess, axis=0)
        if (~np.isnan(worst)).sum() >= FEWEST_STEPS and median(worst) >= _UNEVEN * ledger.calm_step_ns > 0:
            cells = (found.excess == worst) & (worst > 0)
            yield cause_of(ledger, Activity.COMPUTATION, found.excess, cells, Evidence(pattern="by_turns"), work)


def _ratio_to_peers(values: Floats) -> Floats:
    peers = values - excess_over_peers(values)
    return values / np.where(peers > 0, peers, np.nan)


def _ratio_to_usual(values: Floats) -> Floats:
    usual = median(values, axis=1)[:, None]
    return values / np.where(usual > 0, usual, np.nan)


def _long_steps(ledger: Ledger) -> Iterator[Cause]:
    """The steps in which the typical rank computes for at least a whole step longer than usual."""
    times = ledger.times[Activity.COMPUTATION]
    excess = times - median(times, axis=1)[:, None]
    typical = lower_median(excess)
    steps = stalled_steps(typical, max(ledger.calm_step_ns, 1)) & _is_not_made_up_for(typical[None])[0]
    if steps.any():
        cells, lost = steps & ~np.isnan(times), np.broadcast_to(typical, times.shape)
        yield cause_of(ledger, Activity.COMPUTATION, lost, cells, Evidence(pattern="all_ranks"))


def _is_not_made_up_for(excess: Floats) -> Mask:
    """Hosts run ahead of their devices by different amounts, which moves kernels from one step to the next.

    The excess of one step is real only if the steps beside it are not shorter by as much.
    """
    padded = np.pad(np.nan_to_num(excess), ((0, 0), (1, 1)))
    return padded[:, :-2] + excess + padded[:, 2:] >= excess / 2


def _slow_ranks(ledger: Ledger, times: Floats, work: Floats) -> Outliers:
    step = max(ledger.calm_step_ns, 1)
    if not ledger.on_device:
        return _slow_on_the_cpu(times, work, step)
    excess, steady, stalls = find_outliers(times, Bars(_STEADY * step, _STALL * step))
    return Outliers(excess, steady, stalls & _is_not_made_up_for(excess))


def _slow_on_the_cpu(times: Floats, work: Floats, step: float) -> Outliers:
    """FLOPs are free of noise, so a rank that has more of them need only be slower on average."""
    usual = float(median(times))
    bars = Bars(max(_ON_THE_CPU.steady, usual), max(_ON_THE_CPU.stall, step))
    excess, steady, stalls = find_outliers(times, bars)
    more = (work >= MORE_WORK) & ~np.isnan(excess)
    counts = more.sum(axis=1)
    mean = np.where(more, excess, 0).sum(axis=1) / np.maximum(counts, 1)
    more &= (mean >= np.maximum(_STEADY * step, deviation(times) / np.sqrt(np.maximum(counts, 1))))[:, None]
    in_most = (3 * counts > 2 * (~np.isnan(excess)).sum(axis=1))[:, None]
    # The same work in one slow step is the scheduler's doing.
    stalls = (stalls & np.isnan(work)) | (more & ~in_most)
    steady = np.where(rows_of(more)[:, None], more & in_most, steady)
    return Outliers(excess, steady, stalls & ~rows_of(steady)[:, None])


def _heavy_stage(ledger: Ledger, members: list[Mask]) -> Iterator[Cause]:
    """A pipeline moves at the pace of its heaviest stage, which at best would take the mean of all stages."""

    def by_stage(values: Floats) -> Floats:
        return np.array([lower_median(values[rows]) for rows in members])

    times = by_stage(ledger.times[Activity.COMPUTATION])
    steps = ~steps_of(np.isnan(times))
    if not steps.any():
        return
    times = times[:, steps]
    usual = np.median(times, axis=1)
    stage = int(np.argmax(usual))
    flops, operators = (
        float(median(_ratio_to_peers(by_stage(one))[stage])) for one in (ledger.flops, ledger.operators)
    )
    peers = float(np.median(np.delete(usual, stage)))
    if ledger.on_device:
        bars = Bars((_HEAVY_STAGE - 1) * peers, (_HEAVY_STAGE - 1) * peers)
    elif flops >= _HEAVY_STAGE_ON_THE_CPU or (np.isnan(flops) and operators >= _HEAVY_STAGE_ON_THE_CPU**2):
        bars = None
    else:
        bars = Bars(max(_ON_THE_CPU.steady, peers), np.inf)
    if bars:
        found = find_outliers(times, bars)
        is_heavy = found.steady[stage].any() or (steps.sum() < FEWEST_STEPS and found.stalls[stage].all())
    else:
        is_heavy = usual[stage] >= _HEAVY_STAGE * peers
    lost = float((times[stage] - times.mean(axis=0)).clip(0).sum())
    if not is_heavy or lost < _STEADY * ledger.calm_step_ns * steps.sum():
        return
    if flops < 1.02:  # The stage has no more work than the others, so its devices are slower.
        cells = members[stage][:, None] & steps
        excess = ledger.times[Activity.COMPUTATION] - peers
        slow = Outliers(excess, cells & (excess > 0), cells & False)
        yield from causes_of(ledger, Activity.COMPUTATION, slow, np.full_like(excess, flops))
        return
    edges = np.append(0, np.cumsum(usual))
    starts = np.interp(np.arange(len(usual)) * usual.mean(), edges, np.arange(len(edges)))
    evidence = Evidence(
        activity="computation",
        ns_per_step=round(usual[stage]),
        peers_ns_per_step=round(peers),
        work_ratio=None if np.isnan(flops) else round(flops, 2),
        stage=stage,
        stage_ns=[round(time) for time in usual.tolist()],
        tentative=ledger.is_tentative(members[stage]),
        balanced_starts=[0.0, *(round(start, 2) for start in starts[1:].tolist())],
    )
    yield ledger.cause("pipeline_stage", members[stage], steps, lost, evidence)
