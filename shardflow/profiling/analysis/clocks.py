"""Estimates how far each rank's clock is ahead of the first rank's, from the calls that ranks make together.

An offset is the median difference between the ends of the collectives that two ranks share. Drift is not corrected.
"""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardflow.profiling.analysis.call_matching import Matched, Series, series_by
from shardflow.profiling.analysis.calls import Call
from shardflow.profiling.analysis.communication_names import ROOTED
from shardflow.profiling.analysis.intervals import Ints, Spans, zeros
from shardflow.profiling.analysis.ranks import Rank, Run
from shardflow.profiling.analysis.waiting import series_key

# When the host carries out a collective, its ranks notice the end a few time slices apart.
_TIME_SLICES_NS = 20_000_000
# A single call has no spread to show its error.
_LEAST_DOUBT_NS = 20_000
_RANKS_COMPARED = 4


class _Estimate(NamedTuple):
    """`doubt` is how far the single measurements lie from `offset`."""

    doubt: float
    offset: int


def clock_offsets(run: Run) -> dict[int, int]:
    """The offsets of the ranks that shared calls, or a shared host, connect with the first."""
    measured: dict[int, list[tuple[int, _Estimate]]] = defaultdict(list)
    ranks = {rank.rank: rank for rank in run.ranks}
    for first, other, estimate in _measurements(run):
        if ranks[first].host == ranks[other].host != "" and abs(estimate.offset) <= _tolerance(
            ranks[first], estimate.doubt
        ):
            estimate = _Estimate(0, 0)
        measured[first].append((other, estimate))
        measured[other].append((first, estimate._replace(offset=-estimate.offset)))
    # Each rank is reached from the first along the measurements with the least doubt.
    found: dict[int, _Estimate] = {}
    reachable = [(_Estimate(0, 0), run.ranks[0].rank)]
    while reachable:
        here, rank = heapq.heappop(reachable)
        if found.setdefault(rank, here) is here:
            for other, step in measured[rank]:
                if other not in found:
                    heapq.heappush(reachable, (_Estimate(here.doubt + step.doubt, here.offset + step.offset), other))
    offsets = _pooled_by_host(run, found)
    if not any(rank.has_kernels for rank in run.ranks):
        offsets |= _between_hosts(run, offsets)
    return {rank: offset - offsets[run.ranks[0].rank] for rank, offset in offsets.items()}


def _tolerance(rank: Rank, doubt: float) -> float:
    """How far apart measurements of one clock may be."""
    return max(3 * doubt, 0 if rank.has_kernels else _TIME_SLICES_NS)


def _pooled_by_host(run: Run, found: dict[int, _Estimate]) -> dict[int, int]:
    """A host has one clock, so its ranks share their median, unless their measurements clearly disagree."""
    offsets = {rank: estimate.offset for rank, estimate in found.items()}
    hosts = defaultdict(list)
    for rank in run.ranks:
        hosts[rank.host].append(rank)
    for host, ranks in hosts.items():
        if host and (known := [found[rank.rank] for rank in ranks if rank.rank in found]):
            middle = _middle(np.array([one.offset for one in known]))
            tolerance = _tolerance(ranks[0], max(one.doubt for one in known))
            for rank in ranks:
                if abs(offsets.get(rank.rank, middle) - middle) <= tolerance:
                    offsets[rank.rank] = middle
    return offsets


def _between_hosts(run: Run, offsets: dict[int, int]) -> dict[int, int]:
    """Better offsets for ranks on the CPU, each of which notices a collective's end late by its own amount.

    Several ranks of each clock are compared with several of the first, so that no single rank's delays decide.
    """
    clocks = defaultdict(list)
    for rank in (rank for rank in run.ranks if rank.rank in offsets):
        clocks[rank.host or rank.rank, offsets[rank.rank]].append(rank.rank)
    first, *others = clocks.values()
    collectives = _collectives(run)
    better: dict[int, int] = {}
    for ranks in others:
        differences = [
            theirs.end - ours.end
            for one, other in itertools.product(first[:_RANKS_COMPARED], ranks[:_RANKS_COMPARED])
            for series in collectives
            if one in series and other in series
            for _, (ours, theirs) in _paired([series[one], series[other]])
        ]
        if len(differences) > 1:
            better |= dict.fromkeys(ranks, offsets[first[0]] + _middle(np.concatenate(differences)))
    return better


def _middle(values: Ints) -> int:
    """The median, without the rounding of floats."""
    ordered = np.sort(values)
    return (int(ordered[len(ordered) // 2]) + int(ordered[(len(ordered) - 1) // 2])) // 2


def _collectives(run: Run) -> list[dict[int, Series]]:
    """The calls that end together, by rank. The root of a broadcast need not wait for the others."""
    return list(series_by(run.ranks, lambda call: None if call.kind in ROOTED else series_key(call)).values())


def _measurements(run: Run) -> Iterator[tuple[int, int, _Estimate]]:
    """Two ranks, and how far the second's clock is ahead."""
    shared: dict[tuple[int, int], list[tuple[Spans, Spans]]] = defaultdict(list)
    for series in _collectives(run):
        for key, spans in _paired(list(series.values())):
            shared[key].append(spans)
    transfers = series_by(run.ranks, _direction)
    quickest: dict[tuple[int, int], int] = {}
    for (kind, peer), senders in transfers.items():
        for sender, sent in senders.items() if kind == "send" else ():
            if received := transfers.get(("recv", sender), {}).get(peer):
                for key, (ours, theirs) in _paired([sent, received] if sender < peer else [received, sent]):
                    shared[key].append((ours, theirs))
                    if not sent.rank.has_kernels:
                        gaps = theirs.end - ours.start if sender < peer else ours.end - theirs.start
                        quickest[sender, peer] = int(gaps.min())
    for (first, other), parts in shared.items():
        there, back = quickest.get((first, other)), quickest.get((other, first))
        if there is not None and back is not None:
            # gloo's send only queues its data, so it does not end with its receive. As in NTP, the quickest message
            # is taken to need as long in one direction as in the other.
            yield first, other, _Estimate(abs(there + back) / 2, (there - back) // 2)
            continue
        ours, theirs = (Spans(*map(np.concatenate, zip(*side, strict=True))) for side in zip(*parts, strict=True))
        yield first, other, _estimate(ours, theirs)


def _direction(call: Call) -> tuple[str, int] | None:
    return (call.kind, call.peer) if call.kind in ("send", "recv") and call.peer is not None else None


def _paired(series: list[Series]) -> Iterator[tuple[tuple[int, int], tuple[Spans, Spans]]]:
    """For each rank after the first, the times of the calls that the two share."""
    series = [one._replace(rows=one.rows[one.rank.collectives.timed[one.rows]]) for one in series]
    series = [one for one in series if len(one.rows)]
    if len(series) < 2:
        return
    matched = Matched(series)
    instances = matched.split(matched.instance)
    first, row_of = series[0], zeros(len(matched.instance)) - 1
    row_of[instances[0]] = first.rows
    for one, instance in zip(series[1:], instances[1:], strict=True):
        if (both := row_of[instance] >= 0).any():
            ours = first.rank.collectives.spans.only(row_of[instance[both]])
            yield (first.rank.rank, one.rank.rank), (ours, one.rank.collectives.spans.only(one.rows[both]))


def _estimate(ours: Spans, theirs: Spans) -> _Estimate:
    """A call ends on its ranks at about the same time, and on none before it has started on all."""
    # The tightest of many bounds may come from a late time stamp, so a few are set aside.
    spare = len(ours.start) // 16
    low, high = int(np.sort(theirs.start - ours.end)[-1 - spare]), int(np.sort(theirs.end - ours.start)[spare])
    differences = theirs.end - ours.end
    offset = _middle(differences)
    doubt = float(np.abs(differences - offset).mean()) + _LEAST_DOUBT_NS / len(differences)
    return _Estimate(doubt, min(max(offset, low), high) if low <= high else offset)
