"""Averaging several checkpoints of one model."""

from shardflow.conversion import stages
from shardflow.conversion.average_sources import with_sources_chosen
from shardflow.conversion.request import averaging_job
from shardflow.options.averaging import AverageOptions
from shardflow.transfer.result import Result
from shardflow.verbs.dispatch import dispatch, verb


@verb(AverageOptions)
def average(options: AverageOptions) -> Result:
    """Write the weighted mean of several checkpoints of one model, in any formats and topologies, as an export.

    For example, `average([old, new], out, weights=[1, 3])`, or `average(run, out, last=5)`.
    """
    return dispatch("average", options, lambda job: stages.convert(with_sources_chosen(job)), averaging_job(options))
