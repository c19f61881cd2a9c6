"""Paddle's cluster file: machines, each with its devices and its directed links.

As in Paddle, only links between two accelerators count, and a pair without a link gets a default bandwidth. Beyond
Paddle's keys, a machine may have `busy`, the GPUs that the job may not take.
"""

import functools
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, BeforeValidator, Field

from shardflow.placement.cluster.model import DEFAULT_PORT, Cluster, Device, Host
from shardflow.placement.cluster.values import HostName, LocalIds, Port, gigabytes_per_second
from shardflow.placement.inputs import MAX_DEVICES
from shardflow.settings.files import Document
from shardflow.text import counted, some

#: What Paddle's cost model gives two devices without a link, in GB/s.
MISSING_LINK = 24.0
_ENDS = ("source_global_id", "target_global_id")
_OTHER_DEVICES = ("CPU", "NIC")
_Type = Literal["GPU", "XPU", "DCU", "NPU", "CPU", "NIC"]


class _Device(BaseModel):
    global_id: int = Field(ge=0)
    local_id: int = Field(0, ge=0, lt=MAX_DEVICES)
    type: Annotated[_Type, BeforeValidator(lambda name: str(name).strip().upper())]
    memory: Any = None


class _Machine(BaseModel):
    """Paddle's files have many keys that placement has no use for."""

    hostname: HostName
    addr: HostName | None = None
    port: Port = DEFAULT_PORT
    devices: list[_Device]
    busy: LocalIds = frozenset()


class _File(BaseModel):
    machines: list[_Machine] = Field(min_length=1)


def read_paddle_cluster(document: Document) -> Cluster:
    # A large cluster has a million links, so they are taken out and checked without pydantic.
    listed = document.data["machines"] if isinstance(document.data["machines"], list) else []
    links = [machine.pop("links", None) if isinstance(machine, dict) else None for machine in listed]
    machines = document.validate(_File).machines
    devices, known = _devices(document, machines)
    hosts = [Host(machine.hostname, machine.addr or machine.hostname, machine.port) for machine in machines]
    whole = Cluster(document.name, hosts, devices, _bandwidths(document, links, devices, known))
    cluster = whole.only([device.local_id not in machines[device.host].busy for device in devices])
    missing = np.isnan(cluster.bandwidth)
    if count := int(missing.sum()):
        ids = [device.global_id for device in cluster.devices]
        first = np.unravel_index(missing.argmax(), missing.shape)
        cluster.warnings.append(
            f"{document.name} has no link for {counted(count, 'directed pair')} of GPUs, such as from {ids[first[0]]} "
            f"to {ids[first[1]]}. As in Paddle, each counts as {MISSING_LINK:g} GB/s."
        )
        cluster.bandwidth[missing] = MISSING_LINK
    return cluster


def _devices(document: Document, machines: list[_Machine]) -> tuple[list[Device], set[int]]:
    """The accelerators, and the global ids of all devices."""
    devices: list[Device] = []
    known: set[int] = set()
    names: set[str] = set()
    for host, machine in enumerate(machines):
        if machine.hostname in names:
            raise document.error(("machines", host, "hostname"), f"the host {machine.hostname!r} is listed twice.")
        names.add(machine.hostname)
        own: dict[int, Device] = {}
        for index, device in enumerate(machine.devices):
            path = ("machines", host, "devices", index)
            if device.global_id in known:
                raise document.error(path, f"another device has the global_id {device.global_id} too.")
            known.add(device.global_id)
            if device.type in _OTHER_DEVICES:
                continue
            if "local_id" not in device.model_fields_set:
                raise document.error(path, "the key 'local_id' is missing.")
            if device.local_id in own:
                raise document.error(path, f"another GPU of {machine.hostname} has the local_id {device.local_id} too.")
            memory = device.memory if type(device.memory) in (int, float) and device.memory > 0 else None
            own[device.local_id] = Device(device.global_id, device.local_id, host, memory)
        if absent := sorted(machine.busy - own.keys()):
            raise document.error(("machines", host, "busy"), f"{machine.hostname} has no GPU {some(absent)}.")
        devices += [own[local_id] for local_id in sorted(own)]
    if len(devices) > MAX_DEVICES:
        raise document.error((), f"it has {len(devices):,} GPUs, and at most {MAX_DEVICES:,} can be searched.")
    return devices, known


def _bandwidths(document: Document, links: list[Any], devices: list[Device], known: set[int]) -> NDArray[np.float64]:
    """NaN where there is no link. Those of CPUs and network cards are checked, and as in Paddle not used."""
    position = {device.global_id: index for index, device in enumerate(devices)}
    ids = {str(global_id): global_id for global_id in known}
    rate_of = functools.cache(gigabytes_per_second)
    rows = [[np.nan] * len(devices) for _ in devices]
    for host, listed in enumerate(links):
        if not isinstance(listed, list | None):
            raise document.error(("machines", host, "links"), "this must be a list.")
        for index, link in enumerate(listed or ()):
            try:
                source, target = (ids.get(str(link[end])) for end in _ENDS)
                if source is None or target is None:
                    end = _ENDS[source is not None]
                    raise ValueError(f"{end} is {link[end]!r}, and no device has that global_id")
                if source == target:
                    continue
                rate = rate_of(str(link["bandwidth"]))
                if source in position and target in position:
                    if (before := rows[position[source]][position[target]]) > 0 and before != rate:
                        raise ValueError(f"an earlier link has {before:g} GB/s, and this one {rate:g}")
                    rows[position[source]][position[target]] = rate
            except (KeyError, TypeError, ValueError) as error:
                raise document.error(("machines", host, "links", index), _problem(link, error)) from None
    bandwidth = np.array(rows).reshape(len(devices), len(devices))
    np.fill_diagonal(bandwidth, np.inf)
    return bandwidth


def _problem(link: Any, error: Exception) -> str:
    if not isinstance(link, dict):
        return f"a link has the keys {', '.join(_ENDS)} and bandwidth."
    problem = f"the key {error} is missing" if isinstance(error, KeyError) else error
    return f"the link from {link.get(_ENDS[0], '?')} to {link.get(_ENDS[1], '?')}: {problem}."
