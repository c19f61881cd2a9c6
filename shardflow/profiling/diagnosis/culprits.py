"""Turns the slow steps of ranks into causes: one for each host whose ranks are all slow, and one for the rest."""

import dataclasses
from collections import Counter
from collections.abc import Iterator

import numpy as np

from shardflow.profiling.analysis.activities import Activity
from shardflow.profiling.analysis.intervals import Mask
from shardflow.profiling.analysis.waiting import Floats
from shardflow.profiling.diagnosis.ledger import Ledger
from shardflow.profiling.diagnosis.outliers import Outliers, by_turns, rows_of, steps_of
from shardflow.profiling.model import Cause, Evidence

#: Work differs between ranks if one has this many times the FLOPs of its peers.
MORE_WORK = 1.2
_MOST_OF_A_HOST = 0.75
_HARDWARE = (Activity.COMPUTATION, Activity.LAUNCH_OVERHEAD)


def causes_of(ledger: Ledger, activity: Activity, found: Outliers, work: Floats | None = None) -> Iterator[Cause]:
    """`work` is each rank's FLOPs in each step over those of its peers."""
    turns = by_turns(found.excess, found.stalls)
    if turns:
        yield cause_of(ledger, activity, found.excess, found.stalls, Evidence(pattern="by_turns"), work)
    for cells, evidence in [(found.steady, Evidence()), (found.stalls, Evidence(pattern="some_steps"))][: 2 - turns]:
        for rows, is_host in _by_host(ledger, rows_of(cells)):
            cause = cause_of(ledger, activity, found.excess, cells & rows[:, None], evidence, work)
            ratio, own, peers = cause.evidence.work_ratio, cause.evidence.ns_per_step, cause.evidence.peers_ns_per_step
            # The work explains the time if it grew by at least half as much.
            is_same_work = ratio is None or (ratio < MORE_WORK and ratio - 1 < (own / (peers or 1) - 1) / 2)
            # In single steps, a host's ranks may share one long batch. Only their FLOPs can rule that out.
            is_lasting = cells is found.steady or cause.evidence.tentative or (is_host and ratio is not None)
            if activity in _HARDWARE and is_lasting and is_same_work and (is_host or activity is Activity.COMPUTATION):
                suspected = dataclasses.replace(cause.evidence, suspects_hardware=True)
                cause = dataclasses.replace(cause, cause="host" if is_host else cause.cause, evidence=suspected)
            yield cause


def cause_of(
    ledger: Ledger, activity: Activity, excess: Floats, cells: Mask, evidence: Evidence, work: Floats | None = None
) -> Cause:
    """A step waits for its slowest rank, so it loses the largest excess in it."""
    own, rows = ledger.times[activity][cells], rows_of(cells)
    names_ranks, is_shared = evidence.pattern in ("steady", "some_steps"), evidence.pattern == "all_ranks"
    ratios = np.zeros(0) if work is None else work[cells & np.isfinite(work)]
    evidence = dataclasses.replace(
        evidence,
        activity=activity.name.lower(),
        ns_per_step=round((excess[cells] if is_shared else own).mean()),
        peers_ns_per_step=None if is_shared else round((own - excess[cells]).mean()),
        tentative=names_ranks and ledger.is_tentative(rows),
        longest=ledger.longest(activity, cells),
        work_ratio=round(float(np.median(ratios)), 2) if len(ratios) else None,
    )
    lost = np.where(cells, excess, 0).clip(0).max(axis=0).sum()
    return ledger.cause(activity.name.lower(), rows & names_ranks, steps_of(cells), lost, evidence)


def _by_host(ledger: Ledger, slow: Mask) -> Iterator[tuple[Mask, bool]]:
    hosts = np.array([rank.host for rank in ledger.ranks])
    sizes, rest = Counter(hosts.tolist()), slow.copy()
    for host, count in Counter(hosts[slow].tolist()).items():
        if host and len(sizes) > 1 and count >= max(2, _MOST_OF_A_HOST * sizes[host]):
            rest &= hosts != host
            yield slow & (hosts == host), True
    if rest.any():
        yield rest, False
