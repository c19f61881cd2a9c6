"""Names the ranks that the others wait for. A straggler is the rank that waits least."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from shardflow.profiling.analysis.communication_names import POINT_TO_POINT
from shardflow.profiling.analysis.figures import Figure
from shardflow.profiling.analysis.ranks import Rank, Run
from shardflow.profiling.analysis.straggler_statistics import (
    median_of_others,
    repeatedly_late,
    stand_apart,
    steadily_late,
)
from shardflow.profiling.analysis.waiting import Floats, Group, Waiting
from shardflow.profiling.model import Straggler

#: A rank that costs less than this share of a step is not named.
LEAST_SHARE = 0.05
# A single step counts against a rank only if it is late by this share.
_A_STALL = 0.25


def find_stragglers(run: Run, waiting: Waiting) -> list[Straggler]:
    """Return the stragglers of all groups, with the most costly first."""
    ranks = {rank.rank: rank for rank in run.ranks}
    worst: dict[int, Straggler] = {}
    for group, waits in waiting.in_group.items():
        members = [ranks[number] for number in waits]
        found = _judge(members, group, waits, waiting)
        # A collective of several pipeline stages waits for the stage that ends last, however fast it is.
        bubble = max(waiting.in_pairs[rank.rank][rank.columns].mean() for rank in members)
        if any(one.cost_ns_per_step < 2 * bubble for one in found):
            stages: dict[tuple[str, ...], list[Rank]] = {}
            for rank in members:
                stages.setdefault(pairing_order(rank), []).append(rank)
            found = [one for one in found if one.cost_ns_per_step >= 2 * bubble]
            found += [one for stage in stages.values() for one in _judge(stage, group, waits, waiting)]
        for one in found:
            if one.rank not in worst or one.cost_ns_per_step > worst[one.rank].cost_ns_per_step:
                worst[one.rank] = one
    return sorted(worst.values(), key=lambda one: (-one.cost_ns_per_step, one.rank))


def pairing_order(rank: Rank) -> tuple[str, ...]:
    """The sends and receives of a rank's first step. Ranks of one pipeline stage make them in the same order."""
    mine = rank.collectives
    if not len(mine.step):
        return ()
    kinds = (mine.calls[call].kind for call in mine.call[mine.step == mine.step[0]].tolist())
    return tuple(kind for kind in kinds if kind in POINT_TO_POINT)


def _judge(members: Sequence[Rank], group: Group, waits: Mapping[int, Floats], waiting: Waiting) -> list[Straggler]:
    here = np.array([waits[rank.rank] for rank in members])
    here[:, (~np.isnan(here)).sum(axis=0) < 2] = np.nan
    rows, steps = ~np.isnan(here).all(axis=1), ~np.isnan(here).all(axis=0)
    if not steps.any():
        return []
    members, here = list(itertools.compress(members, rows)), here[rows][:, steps]
    anywhere = np.array([waiting.in_collectives[rank.rank] + waiting.in_pairs[rank.rank] for rank in members])
    anywhere = np.where(np.isnan(here), np.nan, anywhere[:, steps])
    usual = median_of_others(here)
    # A rank that is late here because it waited in another group only passes the delay on.
    lateness = np.minimum(usual - here, median_of_others(anywhere) - anywhere)
    means = np.array([rank.figures.mean(axis=0) for rank in members])
    step_ns = float(np.median(means[:, Figure.STEP_NS]))
    least, cost = LEAST_SHARE * step_ns, np.nanmean(lateness, axis=1)
    suspects = (cost >= least) & (2 * np.nansum(here, axis=1) <= np.nansum(usual, axis=1)) & (step_ns > 0)
    if not suspects.any():
        return []
    if steps.sum() == 1:
        # A trace without markers is one span of many steps, over which jitter evens out.
        suspects &= stand_apart(lateness[:, 0], least, _A_STALL * step_ns if members[0].windows[0].has_steps else least)
    else:
        suspects &= steadily_late(lateness, least) | repeatedly_late(lateness, _A_STALL * step_ns)

    extra = means - median_of_others(means)
    return [
        Straggler(
            rank=members[index].rank,
            cost_ns_per_step=round(cost[index]),
            share_of_step=round(float(cost[index]) / step_ns, 4),
            late_steps=int((lateness[index] >= least / 2).sum()),
            compared_steps=int((~np.isnan(lateness[index])).sum()),
            group=list(group or (rank.rank for rank in members)),
            extra_computation_ns_per_step=round(extra[index, Figure.COMPUTATION_NS]),
            extra_idle_ns_per_step=round(extra[index, Figure.IDLE_NS]),
        )
        for index in np.flatnonzero(suspects).tolist()
    ]
