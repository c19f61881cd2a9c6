"""How long each rank waits for others in collectives.

The rank that joins a collective last spends the least time in it: that is the transfer. What another rank spends
beyond that is waiting. A send or a receive is held against the quickest of its size instead. Only waiting that no
computation hides is counted.
"""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardflow.profiling.analysis.call_matching import Matched, series_by, signature
from shardflow.profiling.analysis.calls import Call
from shardflow.profiling.analysis.communication_names import POINT_TO_POINT
from shardflow.profiling.analysis.intervals import Ints, Spans, fresh, sum_by, zeros
from shardflow.profiling.analysis.ranks import Run

Floats = NDArray[np.float64]
Group = tuple[int, ...] | None


@dataclass
class Waiting:
    """Waiting times by rank. Each array has a value for each of the run's steps, except those in `transfer`."""

    #: For each row of the rank's collectives, its time without waiting.
    transfer: dict[int, Ints]
    in_collectives: dict[int, Ints]
    #: All the time in sends and receives, which is where a pipeline's bubbles are.
    in_pairs: dict[int, Ints]
    #: The time spent waiting for other ranks, in collectives, sends and receives together.
    total: dict[int, Ints]
    #: The waiting in collectives, by group and then by rank. NaN where a step could not be compared.
    in_group: dict[Group, dict[int, Floats]]
    #: When each rank waited, on its own clock.
    spans: dict[int, Spans]


def series_key(call: Call) -> tuple[Group, Hashable] | None:
    """A key under which the ranks of a group make the same collectives in the same order."""
    if call.kind in POINT_TO_POINT:
        return None
    # gloo can start calls out of order, and an inferred group may really be several: sizes tell them apart.
    return call.group, signature(call) if call.group_inferred or not call.group else (call.group_name, call.kind)


def _shorten_pairs(run: Run, transfer: dict[int, Ints]) -> None:
    """Set the transfer time of each send and receive to that of the quickest of its size, here or on the peer."""

    def key(call: Call) -> tuple[int | None, int | None] | None:
        # gloo's send only queues the data, and a kernel that is called SendRecv and has no size may be an all-to-all.
        is_alike = call.kind in POINT_TO_POINT and (call.size is not None or call.kind != "send_recv")
        return (call.size, call.peer) if is_alike and not call.name.startswith("gloo:send") else None

    found = [
        (size, peer, number, timed)
        for (size, peer), by_rank in series_by(run.ranks, key).items()
        for number, (rank, rows) in by_rank.items()
        if len(timed := rows[rank.collectives.timed[rows]])
    ]
    least = {(size, peer, number): transfer[number][rows].min() for size, peer, number, rows in found}
    for size, peer, number, rows in found:
        own = least[size, peer, number]
        transfer[number][rows] = own if peer is None else min(own, least.get((size, number, peer), own))


def measure_waiting(run: Run) -> Waiting:
    count = len(run.steps)
    transfer = {rank.rank: rank.collectives.spans.end - rank.collectives.spans.start for rank in run.ranks}
    duration = {number: values.copy() for number, values in transfer.items()}
    cost = {number: zeros(len(values)) for number, values in transfer.items()}
    compared: dict[int, dict[Group, list[Ints]]] = defaultdict(lambda: defaultdict(list))
    for (group, _), by_rank in series_by(run.ranks, series_key).items():
        series = [one._replace(rows=one.rows[one.rank.collectives.timed[one.rows]]) for one in by_rank.values()]
        series = [one for one in series if len(one.rows)]
        if len(series) < 2:
            continue
        matched = Matched(series)
        took = matched.column(lambda rank: duration[rank.rank])
        exposed = took - matched.column(lambda rank: rank.collectives.hidden)
        least = matched.least(took)
        lost = np.minimum(exposed - matched.least(exposed), took - least)
        for (rank, rows), *parts in zip(series, *map(matched.split, (least, lost, matched.members)), strict=True):
            transfer[rank.rank][rows], cost[rank.rank][rows], members = parts
            compared[rank.rank][group].append(rows[members > 1])
    _shorten_pairs(run, transfer)

    waiting = Waiting(transfer, {}, {}, {}, defaultdict(dict), {})
    for rank in run.ranks:
        mine, number = rank.collectives, rank.rank
        # Collectives can be in flight together, and then wait for the same rank at the same time.
        pairs = np.array([call.kind in POINT_TO_POINT for call in mine.calls], np.bool_)[mine.call]
        arrival = mine.spans.end - transfer[number]
        waited = fresh(Spans(arrival - cost[number], arrival))
        waiting.in_collectives[number] = sum_by(mine.step, waited, count)
        blocked = fresh(Spans(mine.spans.start + mine.hidden, mine.spans.end).only(pairs))
        waiting.in_pairs[number] = sum_by(mine.step[pairs], blocked, count)
        bubble = np.maximum(duration[number] - transfer[number] - mine.hidden, 0)
        waiting.spans[number] = Spans(arrival - np.where(pairs, bubble, cost[number]), arrival)
        waiting.total[number] = sum_by(mine.step, fresh(waiting.spans[number]), count)
        for group, parts in compared[number].items():
            rows = np.concatenate(parts)
            in_group = sum_by(mine.step[rows], waited[rows], count)
            waiting.in_group[group][number] = np.where(sum_by(mine.step[rows], 1, count), in_group, np.nan)
    return waiting
