"""The stages of a placement. Prefect's tasks wrap these functions, and `place` calls them directly."""

import dataclasses
import functools
import json
import logging
import re
import shlex
from collections.abc import Callable, Mapping

import numpy as np

from shardflow.conversion import stages
from shardflow.errors import PlacementError
from shardflow.placement import launchers, picture
from shardflow.placement.cluster import files as cluster_files
from shardflow.placement.cluster.model import Cluster
from shardflow.placement.request import PlaceJob, Placing
from shardflow.placement.result import PlacedRank, PlacementResult
from shardflow.placement.solver.ordering import in_order
from shardflow.placement.solver.problem import Problem
from shardflow.placement.solver.solve import Freedom, Solution, freedom_needed, solve
from shardflow.placement.traffic import estimate
from shardflow.placement.traffic.ops_file import read_ops
from shardflow.placement.traffic.volumes import Traffic
from shardflow.storage.base import Store
from shardflow.storage.urls import open_store
from shardflow.text import counted
from shardflow.transfer.publishing.small_files import SmallFiles, write_small_files
from shardflow.transfer.result import Status
from shardflow.transfer.timing import with_time

FORMAT_VERSION = 1
PLACEMENT_FILE, PICTURE_FILE = "placement.json", "traffic.svg"
_SCORE = "The cost is a score, not a step time: the sum of bytes over bandwidth, with no overlap, latency or sharing."
_SCORE_LINE = re.compile(rb'(cost_s": )(\d+\.?\d*(?:e[-+]\d+)?)')

logger = logging.getLogger("shardflow")


class Placed:
    """A solved placement and its files. A plain class, which Prefect passes on without walking it."""

    def __init__(self, placing: Placing, cluster: Cluster, traffic: Traffic, problem: Problem, solved: Solution):
        self.cluster, self.solved = cluster, solved
        #: The same placement before equal GPUs were put in order, which is what the first release wrote.
        self.shuffled: Callable[[], Placed] | None = None
        self.devices = [cluster.devices[index] for index in solved.placement]
        self.assumptions = (*cluster.assumptions, *traffic.assumptions)
        self.warnings = [*cluster.warnings, *traffic.warnings]
        hosts = np.array([device.host for device in cluster.devices])
        needed = Freedom(freedom_needed(solved.placement[None], hosts)[0])
        self.files, self.refused = launchers.launcher_files(cluster, self.devices, needed)
        if placing.launcher in self.refused:
            raise PlacementError(f"--launcher {placing.launcher}: {self.refused[placing.launcher]}.")
        self.summary = _verdict(solved, placing.launcher, bool(traffic.sent.any()))
        self.files[PICTURE_FILE] = picture.draw(cluster, problem, solved.placement)
        record = {
            "format_version": FORMAT_VERSION,
            "rank_to_device": [device.global_id for device in self.devices],
            "rank_to_host": [cluster.hosts[device.host].name for device in self.devices],
            "rank_to_local_id": [device.local_id for device in self.devices],
            "cost_s": solved.cost,
            "identity_cost_s": solved.identity_cost,
            "proved_best": solved.proved,
            "options": {"volumes": placing.volumes, "launcher": placing.launcher, "seed": placing.seed},
            "notes": [self.summary, _SCORE],
            "assumptions": self.assumptions,
            "volumes": traffic.volumes(),
        }
        lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in record.items())
        self.files[PLACEMENT_FILE] = ("{\n" + ",\n".join(lines) + "\n}\n").encode()

    def as_begun_in(self, folder: Store) -> "Placed":
        """This placement in the form that the folder holds, which may be shuffled or have scores rounded otherwise."""
        placed, stored = self._shuffled_in(folder) or self, folder.read_whole(PLACEMENT_FILE)
        if stored and _rounded(stored) == _rounded(placed.files[PLACEMENT_FILE]):
            placed.files[PLACEMENT_FILE] = stored
        return placed

    def _shuffled_in(self, folder: Store) -> "Placed | None":
        if self.shuffled and any(map(folder.stat, (PLACEMENT_FILE, *launchers.FILE_NAMES))):
            old = self.shuffled()
            for name, data in (old.files | launchers.as_first_released(old.files)).items():
                if old.files[name] != self.files.get(name) and folder.read_whole(name) in (data, old.files[name]):
                    return old
        return None

    def as_result(self, folder: str = "", more: Mapping[str, bytes] | None = None) -> SmallFiles:
        """Its files, after those in `more`, as a result in `folder` of the destination."""
        files = {**(more or {}), **self.files}
        return SmallFiles(files, folder, launchers.FILE_NAMES, launchers.recognise, launchers.as_first_released(files))

    def result(self, status: Status, store: Store) -> PlacementResult:
        hosts = [self.cluster.hosts[device.host].name for device in self.devices]
        usage = {
            name: launcher.usage.format(shown_path(store, launcher.files[0]), host=hosts[0])
            for name, launcher in launchers.LAUNCHERS.items()
            if name not in self.refused
        }
        return PlacementResult(
            status=status,
            destination=store.url(),
            summary=self.summary,
            rank_to_device=tuple(device.global_id for device in self.devices),
            ranks=tuple(PlacedRank(rank, hosts[rank], device.local_id) for rank, device in enumerate(self.devices)),
            cost_s=self.solved.cost,
            identity_cost_s=self.solved.identity_cost,
            proved_best=self.solved.proved,
            launchers=usage,
            files=tuple(sorted(self.files)),
            assumptions=self.assumptions,
            notes=(_SCORE, *(f"No files for {name}: {reason}." for name, reason in self.refused.items())),
            warnings=tuple(self.warnings),
        )


def _rounded(record: bytes) -> bytes:
    """The last digits of a score depend on the order of a sum, which differs between processors."""
    return _SCORE_LINE.sub(lambda line: b"%s%.10g" % (line[1], float(line[2])), record)


def shown_path(store: Store, name: str) -> str:
    """For a command that the user will copy. Files in a bucket must first be brought to the hosts."""
    return shlex.quote(name if store.remote else store.url(name))


def _verdict(solved: Solution, launcher: str, has_traffic: bool) -> str:
    among = {"any": "", "all": " that every launcher can express"}.get(launcher, f" that {launcher} can express")
    if not has_traffic:
        return "No rank sends anything, so rank order is already best."
    if solved.cost < solved.identity_cost:
        proof = f" No placement{among} scores less." if solved.proved else ""
        saved = 100 * (1 - solved.cost / solved.identity_cost)
        return (
            f"Cost {solved.cost:.4g} s, against {solved.identity_cost:.4g} s in rank order: {saved:.3g}% less.{proof}"
        )
    proof = f"no placement{among} scores less" if solved.proved else f"the search found no better placement{among}"
    return f"Rank order is already best, at a cost of {solved.cost:.4g} s: {proof}."


def read_cluster(placing: Placing) -> Cluster:
    return cluster_files.read_cluster(placing.cluster, placing.free_devices, placing.options, placing.exclude_hosts)


def given_traffic(placing: Placing) -> Traffic | None:
    """From the ops or the traces, if there are any."""
    if placing.traces:
        from shardflow.placement.traffic.traces import measured_traffic

        return measured_traffic(placing.traces, placing.volumes, placing.options, placing.workers)
    return read_ops(placing.ops, placing.volumes, placing.options) if placing.ops else None


def read_traffic(job: PlaceJob) -> Traffic:
    if traffic := given_traffic(job.placing):
        return traffic
    assert job.checkpoint is not None
    validated = stages.validate(stages.discover(job.checkpoint))
    model, training = estimate.model_of(validated), estimate.training_of(validated)
    return estimate.estimated_traffic(model, training, job.placing.sequence_length, job.placing.volumes)


def find_placement(placing: Placing, cluster: Cluster, traffic: Traffic) -> Placed:
    if traffic.ranks > len(cluster.devices):
        raise PlacementError(
            f"Too few free GPUs: the job has {counted(traffic.ranks, 'rank')}, and {cluster.describe_free()}.\n"
            "Free more GPUs, or let `shardflow relaunch` reshape the checkpoint for those that are left."
        )
    problem = Problem(traffic.sent, cluster.seconds_per_byte())
    hosts = np.array([device.host for device in cluster.devices])
    solved = solve(problem, hosts, launchers.FREEDOMS[placing.launcher], placing.seed)
    ordered = in_order(solved.placement, problem.slowness, hosts)
    placed = Placed(placing, cluster, traffic, problem, dataclasses.replace(solved, placement=ordered))
    if not np.array_equal(ordered, solved.placement):
        placed.shuffled = functools.partial(Placed, placing, cluster, traffic, problem, solved)
    for warning in placed.warnings:
        logger.warning(warning)
    return placed


def write_placement(job: PlaceJob, placed: Placed) -> PlacementResult:
    store = open_store(job.destination, job.destination_options)
    placed = placed if job.overwrite else placed.as_begun_in(store)
    status = write_small_files(store, placed.as_result(), overwrite=job.overwrite, dry_run=job.dry_run)
    return with_time(placed.result(status, store), job.bandwidth, 0, sum(map(len, placed.files.values())))


def place(job: PlaceJob) -> PlacementResult:
    """The chain of `flows/place.py`, without Prefect."""
    return write_placement(job, find_placement(job.placing, read_cluster(job.placing), read_traffic(job)))
