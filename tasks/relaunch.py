"""The stages that a relaunch adds to those of a reshape."""

from shardflow.conversion.stages import Validated
from shardflow.placement.cluster.model import Cluster
from shardflow.relaunching import stages
from shardflow.relaunching.request import RelaunchJob
from shardflow.relaunching.result import RelaunchResult
from shardflow.tasks.base import shardflow_task
from shardflow.transfer.partitioned import Partitioned
from shardflow.transfer.result import Result


@shardflow_task()
def choose_and_place(job: RelaunchJob, cluster: Cluster, validated: Validated) -> stages.Prepared:
    return stages.prepare(job, cluster, validated)


@shardflow_task()
def partition(prepared: stages.Prepared, validated: Validated) -> Partitioned:
    return stages.partition(prepared, validated)


@shardflow_task()
def write_launch_files(prepared: stages.Prepared, reshaped: Result) -> RelaunchResult:
    return stages.write_launch_files(prepared, reshaped)
