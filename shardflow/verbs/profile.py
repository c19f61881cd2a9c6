"""Analysing profiler traces."""

from shardflow.options.profiling import ProfileOptions
from shardflow.profiling import stages
from shardflow.profiling.result import ProfileResult
from shardflow.verbs.dispatch import dispatch, verb


@verb(ProfileOptions)
def profile(options: ProfileOptions) -> ProfileResult:
    """Report where each step's time went, and what caused the time that was lost.

    `source` is a folder of torch's, Paddle's or Nsight's traces, or one trace. `communication` holds regular
    expressions for more names that count as communication. `baseline` is an earlier report, read with
    `destination_options`.

    If a file cannot be read, the report on the rest is written, and a CheckpointError carries it as its `report`.
    """
    return dispatch("profile", options, stages.run, options)
