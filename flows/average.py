"""The flow that averages checkpoints. It chooses them, and then runs the stages of a conversion."""

from shardflow.conversion.request import averaging_job
from shardflow.flows.convert import run_stages
from shardflow.flows.runtime.base import verb_flow
from shardflow.options.averaging import AverageOptions
from shardflow.tasks.choose_sources import choose_sources
from shardflow.transfer.result import Result


@verb_flow(AverageOptions, check=averaging_job)
def average(options: AverageOptions) -> Result:
    """Write the weighted mean of several checkpoints of one model, as an export."""
    return run_stages(choose_sources(averaging_job(options)))
