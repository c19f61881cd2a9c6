"""The profiling flow: discover the traces, analyse them in parallel, combine the ranks, write the report."""

import msgspec
from prefect.futures import as_completed

from shardflow.flows.runtime.base import verb_flow
from shardflow.options.profiling import ProfileOptions
from shardflow.profiling.result import ProfileResult
from shardflow.profiling.stages import unless_unreadable, without_work
from shardflow.profiling.workers import Outcome, Unit, children_for
from shardflow.tasks.blocks import as_given
from shardflow.tasks.profile import analyse_traces, combine_ranks, discover_traces, write_report


@verb_flow(ProfileOptions)
def profile(options: ProfileOptions) -> ProfileResult:
    """Report where each step's time went, and what caused the time that was lost."""
    found = discover_traces(options)
    if not found.units:
        return without_work(found)
    return unless_unreadable(write_report(found, combine_ranks(found, _analyse(found.units))))


def _analyse(units: list[Unit]) -> list[Outcome]:
    outcomes: list[Outcome] = []
    with children_for(units) as children:
        futures = analyse_traces.map([msgspec.structs.replace(unit, options=as_given(unit.options)) for unit in units])
        for future in as_completed(futures):
            outcomes += future.result()
            children.count(outcome.path for outcome in future.result())
    return outcomes
