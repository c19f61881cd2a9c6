"""Finds time that is lost on the host: by some ranks, which the others then wait for, or by all of them."""

from collections.abc import Iterator

import numpy as np

from shardflow.profiling.analysis.activities import Activity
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
    stalled_steps,
    steps_of,
)
from shardflow.profiling.model import Cause, Evidence

_MS = 1_000_000
#: The least that a cause must cost, as a share of a step: in most steps on some ranks, in one step, and on all ranks.
_STEADY, _STALL, _SHARED = 0.05, 0.2, 0.1
# Ranks that compute on the CPU compete for its cores, and the scheduler can interrupt a healthy one at any point of
# its program for many time slices. The more a range says about its own time, the lower its bars.
_ON_THE_CPU = {
    Activity.GARBAGE_COLLECTION: Bars(_MS, 10 * _MS),
    Activity.DATA_LOADING: Bars(5 * _MS, 50 * _MS),
    Activity.HOST_STALL: Bars(20 * _MS, 100 * _MS),
}
#: A stall on the CPU must also be this many times the longest interruption of its operators.
_INTERRUPTIONS = 3
_ON_A_DEVICE = dict.fromkeys(
    (
        *_ON_THE_CPU,
        Activity.BLOCKING_COPY,
        Activity.MEMORY_ALLOCATION,
        Activity.LAUNCH_OVERHEAD,
        Activity.LAUNCH_DELAY,
        Activity.HOST_COMPUTATION,
    ),
    Bars(0, 0),
)


def lost_on_the_host(ledger: Ledger) -> Iterator[Cause]:
    step, own = max(ledger.calm_step_ns, 1), ledger.own
    lateness, noise = excess_over_peers(own), deviation(own)
    interruption = 0 if ledger.on_device else _longest_interruption(ledger)
    for activity, floors in (_ON_A_DEVICE if ledger.on_device else _ON_THE_CPU).items():
        times = ledger.times[activity]
        if not np.nansum(times):
            continue
        # A gap has no range to vouch for it, so on the CPU it must stand out from all the noise of the machine.
        is_bare = activity is Activity.HOST_STALL and not ledger.on_device
        varies = max(_deviation(times), deviation(ledger.times[Activity.COMPUTATION]) if is_bare else 0)
        least = max(_STALL * step, 0 if activity is Activity.GARBAGE_COLLECTION else _INTERRUPTIONS * interruption)
        bars = Bars(max(floors.steady, _STEADY * step), max(floors.stall, least))
        # Stalls that recur may be shorter than one that stands alone.
        excess, steady, stalls = find_outliers(times, bars._replace(stall=max(floors.stall / 3, least)), varies)
        if steps_of(stalls).sum() < FEWEST_STEPS:
            stalls = find_outliers(times, bars, varies).stalls
        if is_bare:  # Gaps that are no longer than the scheduler's are the program's only if every step has one.
            in_all = (steady | np.isnan(excess)).all(axis=1)
            steady &= (in_all | (median(excess, axis=1) >= interruption))[:, None]
        # A rank that has less to do elsewhere keeps nobody waiting, as when a pipeline's first stage loads the data.
        steady &= (median(np.where(steady, lateness - excess / 2, np.nan), axis=1) >= -2 * noise)[:, None]
        stalls &= lateness - excess / 2 >= -2 * noise
        for shared in _shared(ledger, activity, Bars(max(2 * floors.steady, _SHARED * step), bars.stall), is_bare):
            # A bare majority also stands out from the median of the others, and is named only once.
            rows = np.isin([rank.rank for rank in ledger.ranks], shared.ranks)
            untold = ~np.outer(rows, np.isin(ledger.steps, shared.steps))
            steady, stalls = steady & untold, stalls & untold
            yield shared
        yield from causes_of(ledger, activity, Outliers(excess, steady, stalls))


def _longest_interruption(ledger: Ledger) -> float:
    """The most by which a rank's operators outlast their usual time with the usual work. It shows a busy machine."""
    times, flops = ledger.times[Activity.COMPUTATION], ledger.flops
    same_work = flops <= MORE_WORK * median(flops, axis=1)[:, None]
    return float((times - median(times, axis=1)[:, None])[same_work].max(initial=0))


def _deviation(times: Floats) -> float:
    """Two ranks that stall by turns spoil half of the values. The quicker one in each step still shows the noise."""
    if len(times) != 2:
        return deviation(times)
    quicker = lower_median(times)
    return min(deviation(times), 4 * float(median(np.abs(quicker - median(quicker)))))


def _shared(ledger: Ledger, activity: Activity, bars: Bars, is_bare: bool) -> Iterator[Cause]:
    """What the typical rank loses. No comparison of ranks shows this."""
    times = ledger.times[activity]
    typical = lower_median(times)
    usual, mean = median(typical), np.nanmean(typical)
    stalled = stalled_steps(typical, bars.stall)
    if usual >= bars.steady * (2 if is_bare else 1):
        steps = typical >= usual / 3
    elif stalled.any():
        steps = typical - usual >= (typical[stalled] - usual).min() / 2
    elif mean >= bars.steady and not is_bare:
        steps = typical >= mean / 2
    else:
        return
    cells, lost = steps & ~np.isnan(times), np.broadcast_to(typical, times.shape)
    totals = np.where(cells, times, 0).sum(axis=1)
    spared = 4 * totals < np.where(cells, lost, 0).sum(axis=1)
    if spared.any() and not is_bare:  # Most ranks suffer, but not all.
        cells &= ~spared[:, None]
        excess = lost - np.nan_to_num(median(times[spared], axis=0))
        pattern = Evidence() if usual >= bars.steady else Evidence(pattern="some_steps")
        yield cause_of(ledger, activity, excess, cells, pattern)
    else:
        yield cause_of(ledger, activity, lost, cells, Evidence(pattern="all_ranks"))
