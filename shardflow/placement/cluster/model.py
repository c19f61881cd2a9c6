"""A cluster, whichever file described it."""

import dataclasses
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from shardflow.text import counted, some

DEFAULT_PORT = 29500


@dataclass(frozen=True)
class Host:
    name: str
    #: Where the other hosts reach it.
    address: str
    port: int


@dataclass(frozen=True)
class Device:
    global_id: int
    #: Its number on its host, as nvidia-smi shows it.
    local_id: int
    #: An index into the cluster's hosts.
    host: int
    memory_gb: float | None = None


@dataclass(eq=False)
class Cluster:
    """`devices` go host by host in ascending local ids. `bandwidth[from, to]` follows their order, in GB/s."""

    url: str
    hosts: list[Host]
    devices: list[Device]
    bandwidth: NDArray[np.float64]
    assumptions: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def only(self, free: Sequence[bool]) -> "Cluster":
        kept = np.flatnonzero(free)
        devices = [self.devices[index] for index in kept]
        return dataclasses.replace(self, devices=devices, bandwidth=self.bandwidth[np.ix_(kept, kept)])

    def without(self, names: Collection[str]) -> "Cluster":
        return self.only([self.hosts[device.host].name not in names for device in self.devices]) if names else self

    def host_called(self, name: str) -> str | None:
        """The name in this cluster of a host that may be known by its address, or with or without its domain."""
        if any(host.name == name for host in self.hosts):
            return name

        def is_same(one: str, other: str) -> bool:
            return f"{one.lower()}.".startswith(f"{other.lower()}.") or other.lower().startswith(f"{one.lower()}.")

        found = [host.name for host in self.hosts if host.address == name or is_same(host.name, name)]
        return found[0] if len(found) == 1 else None

    def by_host(self, devices: Iterable[Device]) -> dict[Host, list[Device]]:
        """Hosts and devices in the order in which they come."""
        found: dict[Host, list[Device]] = {}
        for device in devices:
            found.setdefault(self.hosts[device.host], []).append(device)
        return found

    def seconds_per_byte(self) -> NDArray[np.float64]:
        slowness = 1e-9 / self.bandwidth
        np.fill_diagonal(slowness, 0)
        return slowness

    def describe_free(self) -> str:
        counts = (f"{len(devices)} on {host.name}" for host, devices in self.by_host(self.devices).items())
        return f"{self.url} has {counted(len(self.devices), 'free GPU')}" + (f" ({some(counts)})" * bool(self.devices))


def host_name(name: str) -> str:
    """Any text on one line. Spaces and invisible marks around it come from copying it."""
    name = name.strip().strip("\u200b\u200e\u200f\ufeff")
    if not name or any(unicodedata.category(letter) in ("Cc", "Cf", "Cs", "Zl", "Zp") for letter in name):
        raise ValueError(f"a host's name or address must be visible text on one line, not {name!r}")
    return name
