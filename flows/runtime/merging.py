"""Spreads a run's work units over the flow's task runner, whether that is threads or a Dask cluster."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator, Sequence

from prefect.context import FlowRunContext
from prefect.task_runners import ThreadPoolTaskRunner

from shardflow.flows.runtime.dask_cluster import Cluster, this_cluster
from shardflow.flows.runtime.submitting import Submissions
from shardflow.options.jobs import Job
from shardflow.tasks.blocks import as_given
from shardflow.tasks.merge import merge
from shardflow.tasks.write import write
from shardflow.transfer.partitioned import Partitioned
from shardflow.transfer.reading.sharing import MOST_SHARE_BYTES, SHARES_PER_THREAD
from shardflow.transfer.result import Result
from shardflow.transfer.running.run import Run

_LONGEST_WIND_DOWN_S = 60.0


def merge_and_write(partitioned: Partitioned) -> Result:
    with Run(partitioned) as run:
        merge_units(run)
        return write(run)


def for_the_cluster(job: Job) -> Job:
    """The job, with the size of the flow's cluster if it has one."""
    if job.dry_run or not (cluster := this_cluster()):
        return job
    with cluster.explained():
        return dataclasses.replace(job, cluster_threads=cluster.threads())


def merge_units(run: Run) -> None:
    """The closing units are tasks too, so that on a cluster no tensor passes through this process."""
    cluster = this_cluster()
    with cluster.working_on(run.ticket.run) if cluster else contextlib.nullcontext():
        for units in (run.pending, run.closing):
            _finish(units, run, cluster)


def _batches(units: Sequence[int], run: Run, cluster: Cluster | None) -> Iterator[list[int]]:
    """The units of each task. This process's time for a task limits a cluster, so there a task takes several.

    Batches shrink toward the end, so that the threads finish together.
    """
    left, batch, filled = run.size_of(units), list[int](), 0
    for unit in units:
        most = min(left // (SHARES_PER_THREAD * max(cluster.threads(), 1)), MOST_SHARE_BYTES) if cluster else -1
        if batch and filled + run.size_of([unit]) > most:
            yield batch
            left, batch, filled = left - filled, [], 0
        batch.append(unit)
        filled += run.size_of([unit])
    if batch:
        yield batch


def _finish(units: Sequence[int], run: Run, cluster: Cluster | None) -> None:
    ticket = dataclasses.replace(
        run.ticket,
        source_options=as_given(run.ticket.source_options),
        destination_options=as_given(run.ticket.destination_options),
    )
    places = cluster.places if cluster else lambda: ticket.workers
    in_threads = isinstance(context.task_runner, ThreadPoolTaskRunner) if (context := FlowRunContext.get()) else True
    merging = Submissions[list[int], bool](
        lambda batch: merge.submit(ticket, batch[0], b"" if in_threads else run.excerpts(batch)), places
    )
    try:
        for batch, elsewhere in merging.results(_batches(units, run, cluster)):
            if elsewhere:
                run.credit(batch)
    except BaseException:  # Nothing may still write to the destination once the run has given it up.
        run.cancel()
        if cluster:
            cluster.stop(ticket.run)
            deadline = time.monotonic() + _LONGEST_WIND_DOWN_S
            merging.wait_while(lambda: cluster.is_working() and time.monotonic() < deadline)
        raise
