"""The stages of a placement."""

from shardflow.placement import stages
from shardflow.placement.cluster.model import Cluster
from shardflow.placement.request import PlaceJob, Placing
from shardflow.placement.result import PlacementResult
from shardflow.placement.traffic.volumes import Traffic
from shardflow.tasks.base import shardflow_task


@shardflow_task()
def read_cluster(placing: Placing) -> Cluster:
    return stages.read_cluster(placing)


@shardflow_task()
def read_traffic(job: PlaceJob) -> Traffic:
    return stages.read_traffic(job)


@shardflow_task()
def find_placement(placing: Placing, cluster: Cluster, traffic: Traffic) -> stages.Placed:
    return stages.find_placement(placing, cluster, traffic)


@shardflow_task()
def write_placement(job: PlaceJob, placed: stages.Placed) -> PlacementResult:
    return stages.write_placement(job, placed)
