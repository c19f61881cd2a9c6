"""Collects the causes of a run's lost time."""

from shardflow.profiling.analysis.ranks import Run
from shardflow.profiling.analysis.waiting import Waiting
from shardflow.profiling.diagnosis.computation import slow_computation
from shardflow.profiling.diagnosis.host_time import lost_on_the_host
from shardflow.profiling.diagnosis.ledger import ledger_of
from shardflow.profiling.diagnosis.links import slow_links
from shardflow.profiling.diagnosis.pipeline import find_stages
from shardflow.profiling.diagnosis.wording import worded
from shardflow.profiling.model import Cause


def find_causes(run: Run, waiting: Waiting) -> list[Cause]:
    """Worst first. Each is found from what a rank did itself, so a rank that only waits is never named."""
    ledger = ledger_of(run)
    if ledger is None:
        return []
    stages = find_stages(ledger.ranks, run.world_size)
    found = [*lost_on_the_host(ledger), *slow_computation(ledger, stages), *slow_links(ledger, waiting)]
    return [worded(cause, ledger) for cause in sorted(found, key=lambda cause: -cause.lost_ns) if cause.lost_ns > 0]
