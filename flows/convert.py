"""The conversion flows: discover, validate, partition, merge in parallel, write."""

from shardflow.conversion.request import conversion_job
from shardflow.flows.runtime.base import verb_flow
from shardflow.flows.runtime.merging import for_the_cluster, merge_units
from shardflow.options.checkpoints import ExportOptions, ReshapeOptions
from shardflow.options.jobs import Job
from shardflow.tasks.discover import discover
from shardflow.tasks.partition import partition
from shardflow.tasks.validate import validate
from shardflow.tasks.write import write
from shardflow.transfer.preview import preview
from shardflow.transfer.result import Result
from shardflow.transfer.running.run import Run


@verb_flow(ExportOptions, check=conversion_job)
def export(options: ExportOptions) -> Result:
    """Write a checkpoint's weights as plain safetensors or torch files."""
    return run_stages(conversion_job(options))


@verb_flow(ReshapeOptions, check=conversion_job)
def reshape(options: ReshapeOptions) -> Result:
    """Write a checkpoint for another topology, ZeRO stage or format."""
    return run_stages(conversion_job(options))


def run_stages(job: Job) -> Result:
    discovered = discover(job.source)
    validated = validate(discovered)
    partitioned = partition(for_the_cluster(job), validated)
    if job.dry_run:
        return preview(partitioned)
    with Run(partitioned) as run:  # It holds the destination's lease.
        merge_units(run)  # One `merge` task for each work unit.
        return write(run)
