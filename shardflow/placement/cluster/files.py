"""From a cluster file and the flags `--free-devices` and `--exclude-hosts` to the GPUs that a job may take."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from shardflow.errors import PlacementError
from shardflow.options.errors import refusal
from shardflow.placement.cluster.model import Cluster
from shardflow.placement.cluster.paddle_json import read_paddle_cluster
from shardflow.placement.cluster.short_yaml import read_short_cluster
from shardflow.placement.cluster.values import expand_hosts, local_ids
from shardflow.placement.inputs import reading
from shardflow.settings.errors import nearest
from shardflow.text import some

#: Local ids by host. The key None stands for every host, and the value None for all of a host's GPUs.
FreeDevices = dict[str | None, frozenset[int] | None]


def parse_free_devices(given: str | int | Sequence[int]) -> FreeDevices:
    """`0,1` on every host, or by host as in DeepSpeed's `--include`: `a:0,1@b:4-7@gpu[01-08]`."""
    free: FreeDevices = {}
    try:
        if not isinstance(given, str) or re.fullmatch(r"[0-9,\s\[\]-]*", given):
            free[None] = local_ids(given)
        else:
            for part in given.split("@"):
                host, colon, ids = part.rpartition(":")
                for name in expand_hosts((host if colon else ids).strip()):
                    if name in free:
                        raise ValueError(f"the host {name!r} is named twice")
                    free[name] = local_ids(ids) if colon else None
        if frozenset() in free.values() or "" in free:
            raise ValueError(f"{given!r} leaves out the numbers or a host's name")
    except ValueError as error:
        raise refusal(
            "{free_devices} takes GPUs as 0,1 for every host, or as a:0,1@b:4-7: {why}.", why=str(error)
        ) from None
    return free


def parse_excluded_hosts(given: Sequence[str]) -> tuple[str, ...]:
    """An empty value excludes nothing, so that a script can pass a list that may be empty."""
    try:
        return tuple(name for text in given if text.strip(" ,") for name in expand_hosts(text.strip(" ,")))
    except ValueError as error:
        raise refusal("{exclude_hosts} takes hosts as gpu03,gpu[07-09]: {why}.", why=str(error)) from None


def read_cluster(
    url: str, free: FreeDevices | None, options: Mapping[str, Any], excluded: Sequence[str] = ()
) -> Cluster:
    """Only the GPUs that are free."""
    with reading(url, "The cluster", options) as document:
        if not isinstance(document.data, dict):
            raise document.error((), "a cluster file has `hosts` and `bandwidth`, or Paddle's `machines`.")
        is_paddles = "machines" in document.data
        cluster = read_paddle_cluster(document) if is_paddles else read_short_cluster(document, options)
    known = [host.name for host in cluster.hosts]
    found = {name: cluster.host_called(name) for name in excluded}
    for name in (name for name in excluded if found[name] is None):
        raise PlacementError(f"--exclude-hosts: {cluster.url} has no host {name!r}. {nearest(name, known)}")
    return (cluster if free is None else _restricted(cluster, free)).without({name for name in found.values() if name})


def _restricted(cluster: Cluster, free: FreeDevices) -> Cluster:
    names = [host.name for host in cluster.hosts]
    for name, ids in free.items():
        if name is not None and name not in names:
            raise PlacementError(f"--free-devices: {cluster.url} has no host {name!r}. {nearest(name, names)}")
        present = {device.local_id for device in cluster.devices if name in (None, names[device.host])}
        if absent := sorted((ids or set()) - present):
            where = "on any host" if name is None else f"on {name}"
            raise PlacementError(f"--free-devices: {cluster.url} has no free GPU {some(absent)} {where}.")
    allowed = [free.get(name, free.get(None, frozenset())) for name in names]
    return cluster.only([(ids := allowed[device.host]) is None or device.local_id in ids for device in cluster.devices])
