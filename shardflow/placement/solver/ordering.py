"""Puts ranks back in order on GPUs that are interchangeable, which the search shuffles at no gain."""

import numpy as np

from shardflow.placement.solver.problem import Floats, Indices


def in_order(placement: Indices, slowness: Floats, hosts: Indices) -> Indices:
    """The same cost, with the ranks rising over the first GPUs of each set of equal ones."""
    ordered = placement.copy()
    for host in set(hosts[placement].tolist()):
        sets: list[list[int]] = []
        for device in np.flatnonzero(hosts == host).tolist():
            if (equal := next((one for one in sets if _are_equal(slowness, one[0], device)), None)) is None:
                sets.append([device])
            else:
                equal.append(device)
        for devices in sets:
            ranks = np.flatnonzero(np.isin(placement, devices))
            ordered[ranks] = devices[: len(ranks)]
    return ordered


def _are_equal(slowness: Floats, one: int, other: int) -> bool:
    """Whether swapping two GPUs changes no link."""
    swapped = np.arange(len(slowness))
    swapped[[one, other]] = other, one
    sends_alike = np.array_equal(slowness[one], slowness[other, swapped])
    return sends_alike and np.array_equal(slowness[:, one], slowness[swapped, other])
