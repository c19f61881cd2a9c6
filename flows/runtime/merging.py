"""Spreads a run's work units over the flow's task runner, whether that is threads or a Dask cluster."""

import contextlib
import dataclasses
import time
from collections.abc import Sequence

from prefect.context import FlowRunContext
from prefect.task_runners import ThreadPoolTaskRunner

from shardflow.flows.runtime.dask_cluster import Cluster, cluster_of
from shardflow.flows.runtime.submitting import Submissions
from shardflow.tasks.blocks import as_given
from shardflow.tasks.merge import merge
from shardflow.tasks.write import write
from shardflow.transfer.partitioned import Partitioned
from shardflow.transfer.result import Result
from shardflow.transfer.running.run import Run

_LONGEST_WIND_DOWN_S = 60.0


def merge_and_write(partitioned: Partitioned) -> Result:
    with Run(partitioned) as run:
        merge_units(run)
        return write(run)


def merge_units(run: Run) -> None:
    """The closing units are tasks too, so that on a cluster no tensor passes through this process."""
    context = FlowRunContext.get()
    cluster = cluster_of(context.task_runner) if context else None
    with cluster.working_on(run.ticket.run) if cluster else contextlib.nullcontext():
        for units in (run.pending, run.closing):
            _finish(units, run, cluster)


def _finish(units: Sequence[int], run: Run, cluster: Cluster | None) -> None:
    ticket = dataclasses.replace(
        run.ticket,
        source_options=as_given(run.ticket.source_options),
        destination_options=as_given(run.ticket.destination_options),
    )
    places = cluster.places if cluster else lambda: ticket.workers
    in_threads = isinstance(context.task_runner, ThreadPoolTaskRunner) if (context := FlowRunContext.get()) else True
    merging = Submissions[int, bool](
        lambda unit: merge.submit(ticket, unit, b"" if in_threads else run.excerpt(unit)), places
    )
    try:
        for unit, elsewhere in merging.results(units):
            if elsewhere:
                run.credit(unit)
    except BaseException:  # Nothing may still write to the destination once the run has given it up.
        run.cancel()
        if cluster:
            cluster.stop(ticket.run)
            deadline = time.monotonic() + _LONGEST_WIND_DOWN_S
            merging.wait_while(lambda: cluster.is_working() and time.monotonic() < deadline)
        raise
