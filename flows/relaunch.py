"""The flow that prepares the next run: choose a topology, place its ranks, reshape, write the launcher files."""

from shardflow.flows.runtime.base import verb_flow
from shardflow.flows.runtime.merging import merge_units
from shardflow.options.placement import RelaunchOptions
from shardflow.relaunching.request import relaunch_job
from shardflow.relaunching.result import RelaunchResult
from shardflow.tasks.discover import discover
from shardflow.tasks.place import read_cluster
from shardflow.tasks.relaunch import choose_and_place, partition, write_launch_files
from shardflow.tasks.validate import validate
from shardflow.tasks.write import write
from shardflow.transfer.preview import preview
from shardflow.transfer.running.run import Run


@verb_flow(RelaunchOptions, check=relaunch_job)
def relaunch(options: RelaunchOptions) -> RelaunchResult:
    """Reshape a checkpoint for a cluster's free GPUs, and write a DeepSpeed config and launcher files."""
    job = relaunch_job(options)
    free = read_cluster(job.placing)
    validated = validate(discover(job.reshape.source))
    prepared = choose_and_place(job, free, validated)
    partitioned = partition(prepared, validated)
    if options.dry_run:
        return write_launch_files(prepared, preview(partitioned))
    with Run(partitioned) as run:
        merge_units(run)
        return write_launch_files(prepared, write(run))
