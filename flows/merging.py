"""Maps a run's work units over the flow's task runner."""

from prefect import unmapped
from prefect.futures import as_completed

from shardflow.tasks.merge import merge
from shardflow.tasks.write import write
from shardflow.transfer.partitioned import Partitioned
from shardflow.transfer.result import Result
from shardflow.transfer.run import Run


def merge_and_write(partitioned: Partitioned) -> Result:
    with Run(partitioned) as run:
        merge_units(run)
        return write(run)


def merge_units(run: Run) -> None:
    """The first failure is raised. Leaving the run's `with` block then stops the other units."""
    if run.pending:
        for future in as_completed(merge.map(unmapped(run.ticket), run.pending)):
            future.result()
