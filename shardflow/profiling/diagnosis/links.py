"""Finds transfers that are slower than those of groups with the same job, or than the groups' own in other steps."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from shardflow.profiling.analysis.communication_names import POINT_TO_POINT
from shardflow.profiling.analysis.intervals import Mask, sum_by
from shardflow.profiling.analysis.tables import bus_factor
from shardflow.profiling.analysis.waiting import Floats, Waiting
from shardflow.profiling.diagnosis.ledger import Ledger
from shardflow.profiling.diagnosis.outliers import (
    FEWEST_STEPS,
    Bars,
    find_outliers,
    lower_median,
    median,
    rows_of,
    stalled_steps,
    steps_of,
)
from shardflow.profiling.model import Cause, Evidence

Group = tuple[int, ...]
_CALLS, _BYTES, _TRANSFER, _EXPOSED = range(4)
#: Shares of a step: the least excess in most steps, and in one step.
_STEADY, _STALL = 0.03, 0.25
#: How many times as long as its peers a group must take.
_SLOWER = 1.5
# On the CPU a transfer includes the time for which its threads wait for a core.
_ON_THE_CPU, _SLOWER_ON_THE_CPU = Bars(100_000_000, np.inf), 3


def slow_links(ledger: Ledger, waiting: Waiting) -> Iterator[Cause]:
    alike: dict[tuple[str, Group, object], dict[Group, Floats]] = defaultdict(dict)
    for (kind, group), sums in _transfers(ledger, waiting).items():
        calls, size = median(sums[_CALLS]), median(sums[_BYTES])
        if not np.isnan(calls):
            # Pipeline stages hold slightly different amounts, so sizes are sorted into classes and then scaled.
            amount = round(np.log2(size / calls) / 2) if size else f"{calls} calls"
            # The groups of one axis space their ranks alike. Those of another axis use other links, so are no peers.
            alike[kind, tuple(sorted(rank - min(group) for rank in group)), amount][group] = sums
    for (kind, *_), groups in alike.items():
        sums = np.array(list(groups.values()))
        if len(groups) > 1:
            yield from _slow_among(ledger, kind, list(groups), sums)
        if ledger.on_device:
            yield from _slow_steps(ledger, kind, list(groups), sums)


def _transfers(ledger: Ledger, waiting: Waiting) -> dict[tuple[str, Group], Floats]:
    """Four sums for each step, by type and group. If a member has no trace, waiting for it looks like a transfer."""
    count = len(ledger.steps)
    members: dict[tuple[str, Group], list[Floats]] = defaultdict(list)
    for row, rank in enumerate(ledger.ranks):
        mine, transfer = rank.collectives, waiting.transfer[rank.rank]
        numbers = defaultdict(list)
        for number, call in enumerate(mine.calls):
            if call.group and len(call.group) > 1 and call.kind not in (*POINT_TO_POINT, "barrier"):
                numbers[call.kind, call.group].append(number)
        sizes = np.array([call.size or 0 for call in mine.calls], np.int64)[mine.call]
        exposed = np.minimum(transfer, mine.spans.end - mine.spans.start - mine.hidden)
        for key, chosen in numbers.items():
            step = np.where(np.isin(mine.call, chosen) & mine.timed, mine.step, -1)
            sums = np.array([sum_by(step, values, count) for values in (1, sizes, transfer, exposed)], np.float64)
            members[key].append(np.where((sums[_CALLS] > 0) & ~np.isnan(ledger.flops[row]), sums, np.nan))
    return {key: np.mean(sums, axis=0) for key, sums in members.items() if len(sums) == len(key[1])}


def _bandwidth(kind: str, group: Group, sums: Floats, cells: Mask) -> int | None:
    factor = bus_factor(kind, group)
    size, time = np.nansum(sums[:, _BYTES][cells]), np.nansum(sums[:, _TRANSFER][cells])
    return round(size * factor * 1e9 / time) if factor and size and time else None


def _slow_steps(ledger: Ledger, kind: str, groups: list[Group], sums: Floats) -> Iterator[Cause]:
    """The steps in which the typical group is far slower than usual, as when another job fills the network."""
    transfer, exposed = lower_median(sums[:, _TRANSFER]), lower_median(sums[:, _EXPOSED])
    amount = lower_median(sums[:, _BYTES if median(sums[:, _BYTES]) else _CALLS])
    expected = median(transfer) * np.maximum(amount / median(amount), 1)
    lost = np.minimum(transfer - expected, exposed)
    steps = stalled_steps(lost, _STALL * max(ledger.calm_step_ns, 1)) & (transfer >= _SLOWER * expected)
    if steps.any():
        cells = np.broadcast_to(steps, (len(groups), len(steps)))
        rows = np.isin([rank.rank for rank in ledger.ranks], groups)
        evidence = Evidence(
            pattern="all_ranks",
            activity=kind,
            ns_per_step=round(lost[steps].mean()),
            bus_bytes_per_s=_bandwidth(kind, groups[0], sums, cells),
            peers_bus_bytes_per_s=_bandwidth(kind, groups[0], sums, ~cells),
        )
        yield ledger.cause("link", rows & ~rows.all(), steps, lost[steps].sum(), evidence)


def _slow_among(ledger: Ledger, kind: str, groups: list[Group], sums: Floats) -> Iterator[Cause]:
    sizes, transfer, step = sums[:, _BYTES], sums[:, _TRANSFER], max(ledger.calm_step_ns, 1)
    scale = sizes / median(sizes) if median(sizes) else np.ones_like(sizes)
    times = transfer / np.where(scale > 0, scale, np.nan)
    bars, slower = Bars(_STEADY * step, _STALL * step), _SLOWER
    if not ledger.on_device:
        bars, slower = _ON_THE_CPU, _SLOWER_ON_THE_CPU
    excess, steady, stalls = find_outliers(times, bars)
    slow = (steady | stalls) & (times >= slower * (times - excess))
    lost = np.where(slow, np.minimum(excess * scale, sums[:, _EXPOSED]), 0)

    # Slow groups on the same hosts share their links, and are one finding.
    hosts = {rank.rank: rank.host or rank.rank for rank in ledger.ranks}
    together: dict[frozenset[object], list[int]] = defaultdict(list)
    for index in np.flatnonzero(lost.sum(axis=1) >= _STEADY * step * np.maximum(slow.sum(axis=1), 1)).tolist():
        together[frozenset(hosts[rank] for rank in groups[index])].append(index)
    for where, chosen in together.items():
        cells = slow & np.isin(np.arange(len(groups)), chosen)[:, None]
        rows = np.isin(list(hosts), [rank for index in chosen for rank in groups[index]])
        tentative = bool((~np.isnan(times[chosen])).any(axis=0).sum() < FEWEST_STEPS)
        evidence = Evidence(
            pattern="steady" if steady[chosen].any() else "some_steps",
            activity=kind,
            ns_per_step=round(transfer[cells].mean()),
            peers_ns_per_step=round((transfer - excess * scale)[cells].mean()),
            tentative=tentative,
            # Between several hosts, nothing shows which one has the bad link.
            suspects_hardware=len(where) == 1 and bool(steady[chosen].any()),
            bus_bytes_per_s=_bandwidth(kind, groups[0], sums, cells),
            peers_bus_bytes_per_s=_bandwidth(kind, groups[0], sums, ~rows_of(slow)[:, None] & steps_of(cells)),
        )
        yield ledger.cause("link", rows, steps_of(cells), lost[chosen].max(axis=0).sum(), evidence)
