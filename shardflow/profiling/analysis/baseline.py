"""Compares a run with an earlier report, and splits the change in step time among its causes."""

import dataclasses
from collections import Counter
from collections.abc import Mapping
from typing import Any

import msgspec

from shardflow.errors import UsageError
from shardflow.profiling.analysis.tables import KERNELS_KEPT
from shardflow.profiling.model import Change, Comparison, Report, Shares
from shardflow.profiling.report.files import read_report

_CHANGES_KEPT = 20


class Baseline(msgspec.Struct, frozen=True):
    url: str
    report: Report


def read_baseline(url: str, options: Mapping[str, Any], definitions: str) -> Baseline:
    address, report = read_report(url, options, "--baseline")
    if report.definitions != definitions:
        raise UsageError(
            f"{address} was made with --definitions {report.definitions}, and this run uses {definitions}. "
            "Use the same for both."
        )
    return Baseline(address, report)


def compare(report: Report, baseline: Baseline) -> tuple[Comparison, list[str]]:
    """Return the comparison, and warnings about differences that make the two runs hard to compare."""
    old = baseline.report
    pairs = zip(dataclasses.astuple(report.per_step), dataclasses.astuple(old.per_step), strict=True)
    before, after = ({kernel.name: kernel.ns_per_step for kernel in one.kernels} for one in (old, report))
    names = before.keys() | after.keys()
    for listed in (before, after):
        if len(listed) >= KERNELS_KEPT:  # A kernel that a truncated list lacks may still have run.
            names = {
                name
                for name in names
                if name in listed or max(before.get(name, 0), after.get(name, 0)) > 2 * min(listed.values())
            }
    transfers = _transfers(old), _transfers(report)
    comparison = Comparison(
        report=baseline.url,
        before=old.per_step,
        difference=Shares(*(now - then for now, then in pairs)),
        kernels=_changes(names, before, after),
        collectives=_changes(transfers[0].keys() | transfers[1].keys(), *transfers),
    )
    cautions = []
    if old.world_size != report.world_size:
        cautions.append(f"The baseline ran on {old.world_size:,} ranks, and this run on {report.world_size:,}.")
    elif old.missing_ranks != report.missing_ranks:
        cautions.append("The baseline traced other ranks, so time may seem to move between waiting and transfers.")
    if len({any(rank.has_device_events for rank in one.ranks) for one in (old, report)}) > 1:
        cautions.append("Only one of this run and the baseline has device events, so their parts differ in meaning.")
    return comparison, cautions


def _transfers(report: Report) -> dict[str, int]:
    times: Counter[str] = Counter()
    for row in report.collectives:
        times[row.type] += row.transfer_ns
    return {kind: round(time / report.rank_steps) for kind, time in times.items()}


def _changes(names: set[str], before: Mapping[str, int], after: Mapping[str, int]) -> list[Change]:
    changes = [Change(name, before.get(name, 0), after.get(name, 0)) for name in sorted(names)]
    changes = [change for change in changes if change.before_ns != change.after_ns]
    return sorted(changes, key=lambda change: -abs(change.after_ns - change.before_ns))[:_CHANGES_KEPT]
