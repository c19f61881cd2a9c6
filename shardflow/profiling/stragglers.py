"""Names the ranks that the others wait for. A straggler is the rank that waits least."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from shardflow.profiling.figures import Figure
from shardflow.profiling.model import Straggler
from shardflow.profiling.names import POINT_TO_POINT
from shardflow.profiling.ranks import Rank, Run
from shardflow.profiling.waiting import Floats, Group, Waiting

#: A rank that costs less than this share of a step is not named.
LEAST_SHARE = 0.05
_STANDARD_ERRORS = 3


def find_stragglers(run: Run, waiting: Waiting) -> list[Straggler]:
    """Worst first."""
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
                stages.setdefault(_stage(rank), []).append(rank)
            found = [one for one in found if one.cost_ns_per_step >= 2 * bubble]
            found += [one for stage in stages.values() for one in _judge(stage, group, waits, waiting)]
        for one in found:
            if one.rank not in worst or one.cost_ns_per_step > worst[one.rank].cost_ns_per_step:
                worst[one.rank] = one
    return sorted(worst.values(), key=lambda one: (-one.cost_ns_per_step, one.rank))


def _stage(rank: Rank) -> tuple[str, ...]:
    """Ranks of one stage send and receive in the same order."""
    mine = rank.collectives
    kinds = (mine.calls[call].kind for call in mine.call[mine.step == mine.step[0]].tolist())
    return tuple(kind for kind in kinds if kind in POINT_TO_POINT)


def _of_the_others(values: Floats) -> Floats:
    """For each step, the median among the ranks without the one that waits least."""
    typical: Floats = np.nanmedian(np.sort(values, axis=0)[1:], axis=0)
    return typical


def _judge(members: Sequence[Rank], group: Group, waits: Mapping[int, Floats], waiting: Waiting) -> list[Straggler]:
    here = np.array([waits[rank.rank] for rank in members])
    steps = (~np.isnan(here)).sum(axis=0) > 1
    if not steps.any():
        return []
    anywhere = np.array([waiting.in_collectives[rank.rank] + waiting.in_pairs[rank.rank] for rank in members])
    here, anywhere = here[:, steps], np.where(np.isnan(here), np.nan, anywhere)[:, steps]
    usual = _of_the_others(here)
    # A rank that is late here because it waited in another group only passes the delay on.
    lateness = np.minimum(usual - here, _of_the_others(anywhere) - anywhere)
    means = np.array([rank.figures.mean(axis=0) for rank in members])
    step_ns = float(np.median(means[:, Figure.STEP_NS]))

    found = []
    for index in np.flatnonzero((lateness >= LEAST_SHARE * step_ns).any(axis=1) & (step_ns > 0)).tolist():
        known = ~np.isnan(lateness[index])
        late = lateness[index, known]
        if 2 * here[index, known].sum() > usual[known].sum() or not _is_clear(late, step_ns):
            continue
        extra = means[index] - np.median(np.delete(means, index, axis=0), axis=0)
        found.append(
            Straggler(
                rank=members[index].rank,
                cost_ns_per_step=round(late.mean()),
                share_of_step=round(float(late.mean()) / step_ns, 4),
                late_steps=int((late >= LEAST_SHARE * step_ns / 2).sum()),
                compared_steps=len(late),
                group=list(group or (rank.rank for rank in members)),
                extra_computation_ns_per_step=round(extra[Figure.COMPUTATION_NS]),
                extra_idle_ns_per_step=round(extra[Figure.IDLE_NS]),
            )
        )
    return found


def _is_clear(late: Floats, step_ns: float) -> bool:
    """Late by enough, in most steps, and more steadily than chance would have it. One bad step decides nothing."""
    steady = np.minimum(late, 2 * np.median(late))
    error = steady.std(ddof=1) / math.sqrt(len(late)) if len(late) > 1 else 0
    return bool(steady.mean() >= max(LEAST_SHARE * step_ns, _STANDARD_ERRORS * error))
