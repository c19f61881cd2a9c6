"""Puts ranks back in order on hosts and GPUs that are interchangeable, which the search shuffles at no gain."""

from collections import defaultdict

import numpy as np

from shardflow.placement.solver.problem import Floats, Indices


def in_order(placement: Indices, slowness: Floats, hosts: Indices) -> Indices:
    """The same cost, with the ranks rising over the first of each set of equal hosts, and of equal GPUs in a host."""
    rank_on = np.full(len(hosts), len(placement))  # An unused GPU sorts last.
    rank_on[placement] = np.arange(len(placement))
    by_host = [np.flatnonzero(hosts == host) for host in sorted(set(hosts.tolist()))]
    for units in (by_host, *(list(devices[:, None]) for devices in by_host)):
        for equal in _equal_sets(slowness, units):
            held = rank_on[equal]
            rank_on[equal] = held[np.argsort(held.min(axis=1), kind="stable")]
    return np.argsort(rank_on)[: len(placement)]


def _equal_sets(slowness: Floats, units: list[Indices]) -> list[Indices]:
    """Sort units, each a list of GPUs, into sets that can change places. A set has a row for each unit."""
    similar: dict[tuple[int, int], list[list[Indices]]] = defaultdict(list)
    for unit in units:
        sets = similar[len(unit), hash(np.sort(slowness[unit[0]]).tobytes())]
        if equal := next((one for one in sets if _are_equal(slowness, one[0], unit)), None):
            equal.append(unit)
        else:
            sets.append([unit])
    return [np.array(equal) for sets in similar.values() for equal in sets]


def _are_equal(slowness: Floats, one: Indices, other: Indices) -> bool:
    """Whether swapping two lists of GPUs changes no link."""
    swapped = np.arange(len(slowness))
    swapped[one], swapped[other] = other, one
    sends_alike = np.array_equal(slowness[one], slowness[other][:, swapped])
    return sends_alike and np.array_equal(slowness[:, one], slowness[:, other][swapped])
