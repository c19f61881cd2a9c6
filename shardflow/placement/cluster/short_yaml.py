"""The short cluster file: hosts, their GPUs, and a few bandwidths.

`configs/clusters/racks.yaml` explains every key.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field

from shardflow.placement.cluster.model import DEFAULT_PORT, Cluster, Device, Host
from shardflow.placement.cluster.nvidia_smi import DEFAULT_LINKS, parse_topology
from shardflow.placement.cluster.values import HostName, LocalIds, Port, Rate, expand_hosts
from shardflow.placement.inputs import MAX_DEVICES
from shardflow.settings.files import Document, read_file
from shardflow.settings.yaml_values import KeyPath
from shardflow.storage import addresses
from shardflow.text import MIB, decode_text, some

_Count = Annotated[int, Field(ge=1, le=MAX_DEVICES)]
_Memory = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class _Bandwidth(_Strict):
    inside_host: Rate | None = None
    between_hosts: Rate | None = None
    between_racks: Rate | None = None
    links: dict[Literal["NV", "PIX", "PXB", "PHB", "NODE", "SYS"], Rate] = {}


class _Host(_Strict):
    name: HostName
    address: HostName | None = None
    gpus: _Count | None = None
    gpu_memory_gb: _Memory | None = None
    busy: LocalIds = frozenset()
    rack: str | None = None
    topology: str | None = None


class _File(_Strict):
    format_version: Literal[1] = 1
    hosts: list[_Host | HostName] = Field(min_length=1)
    gpus_per_host: _Count | None = None
    gpu_memory_gb: _Memory | None = None
    topology: str | None = None
    bandwidth: _Bandwidth = _Bandwidth()
    port: Port = DEFAULT_PORT


def read_short_cluster(document: Document, options: Mapping[str, Any]) -> Cluster:
    if isinstance(document.data.get("hosts"), str):
        document.data["hosts"] = [document.data["hosts"]]
    file = document.validate(_File)
    hosts: dict[str, Host] = {}
    devices: list[Device] = []
    entries: list[_Host] = []
    inside = []
    for index, given in enumerate(file.hosts):
        entry, path = _Host(name=given) if isinstance(given, str) else given, ("hosts", index)
        links = _inside(document, path, file, entry, options)
        if absent := sorted(entry.busy - set(range(len(links)))):
            raise document.error((*path, "busy"), f"{entry.name} has GPUs 0 to {len(links) - 1}, not {some(absent)}.")
        for name in _names(document, path, entry):
            if name in hosts:
                raise document.error(path, f"the host {name!r} is listed twice.")
            if len(devices) + len(links) > MAX_DEVICES:
                raise document.error(path, f"at most {MAX_DEVICES:,} GPUs can be searched.")
            first, memory = len(devices), entry.gpu_memory_gb or file.gpu_memory_gb
            devices += [Device(first + local_id, local_id, len(hosts), memory) for local_id in range(len(links))]
            hosts[name] = Host(name, entry.address or name, file.port)
            entries.append(entry)
            inside.append((slice(first, len(devices)), links))
    on = [device.host for device in devices]
    bandwidth = _between(document, file.bandwidth, entries)[np.ix_(on, on)]
    for own, links in inside:
        bandwidth[own, own] = links
    cluster = Cluster(document.name, list(hosts.values()), devices, bandwidth)
    assumed = [f"{kind} {rate:g}" for kind, rate in DEFAULT_LINKS.items() if kind not in file.bandwidth.links]
    if assumed and (file.topology or any(entry.topology for entry in entries)):
        cluster.assumptions.append(
            f"The links that nvidia-smi names carry {', '.join(assumed)} GB/s, and NV4 is four times NV. "
            "Set others under bandwidth.links."
        )
    return cluster.only([device.local_id not in entries[device.host].busy for device in devices])


def _names(document: Document, path: KeyPath, entry: _Host) -> list[str]:
    try:
        names = expand_hosts(entry.name)
    except ValueError as error:
        raise document.error(path, f"in {entry.name}, {error}.") from None
    if entry.address and len(names) > 1:
        raise document.error((*path, "address"), f"{entry.name} is {len(names)} hosts, which cannot share an address.")
    return names


def _inside(
    document: Document, path: KeyPath, file: _File, entry: _Host, options: Mapping[str, Any]
) -> NDArray[np.float64]:
    """The bandwidth between one host's GPUs."""
    topology = entry.topology or file.topology
    if not topology:
        gpus, rate = entry.gpus or file.gpus_per_host, file.bandwidth.inside_host
        if gpus is None:
            raise document.error(path, f"{entry.name} has no number of GPUs. Give gpus_per_host, or its gpus.")
        if rate is None and gpus > 1:
            raise document.error(("bandwidth",), f"the key 'inside_host' is missing, and {entry.name} has no topology.")
        return np.full((gpus, gpus), rate or np.inf)
    where: KeyPath = (*path, "topology") if entry.topology else ("topology",)
    if "\n" not in topology.strip():
        url = addresses.seen_from(addresses.split(document.name)[0], topology.strip())
        if (content := read_file(url, options, MIB)) is None:
            raise document.error(where, f"there is no file {url}.")
        topology = decode_text(content)
    try:
        links = parse_topology(topology, {**DEFAULT_LINKS, **{str(k): v for k, v in file.bandwidth.links.items()}})
    except ValueError as error:
        raise document.error(where, f"{error}.") from None
    gpus = entry.gpus or (None if entry.topology else file.gpus_per_host)
    if gpus not in (None, len(links)):
        raise document.error(where, f"it has {len(links)} GPUs, and {entry.name} is said to have {gpus}.")
    return links


def _between(document: Document, rates: _Bandwidth, entries: list[_Host]) -> NDArray[np.float64]:
    racks = np.unique([entry.rack or "" for entry in entries], return_inverse=True)[1]
    if racks.any() and (without := [entry.name for entry in entries if not entry.rack]):
        raise document.error(("hosts",), f"some hosts have a rack, but {some(dict.fromkeys(without))} has none.")
    needed = {"between_hosts": len(entries) > racks.max() + 1, "between_racks": racks.any()}
    if missing := [key for key, is_needed in needed.items() if is_needed and getattr(rates, key) is None]:
        raise document.error(("bandwidth",), f"the key {missing[0]!r} is missing.")
    return np.where(racks[:, None] == racks, rates.between_hosts or np.inf, rates.between_racks or np.inf)
