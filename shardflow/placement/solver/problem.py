"""The problem, and its score."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.cluster import hierarchy
from scipy.spatial import distance

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]

#: Scores that differ by less than this share are equal but for rounding.
TOLERANCE = 1e-9


@dataclass(eq=False)
class Problem:
    """A placement is an array with each rank's device. Both square matrices have zeros on their diagonals.

    Where ranks stand for bundles of ranks, `own[bundle, device]` is the cost of the traffic inside one.
    """

    traffic: Floats
    slowness: Floats
    own: Floats | None = None

    @property
    def ranks(self) -> int:
        return len(self.traffic)

    @property
    def devices(self) -> int:
        return len(self.slowness)

    @functools.cached_property
    def edges(self) -> tuple[Indices, Indices, Floats]:
        sources, targets = np.nonzero(self.traffic)
        return sources, targets, self.traffic[sources, targets]

    @functools.cached_property
    def two_way(self) -> Floats:
        return self.traffic + self.traffic.T

    @functools.cached_property
    def round_trip(self) -> Floats:
        return self.slowness + self.slowness.T

    @functools.cached_property
    def merges(self) -> Floats:
        """The devices as a tree, closest first: islands, hosts, racks. In the form of scipy's `linkage`."""
        return hierarchy.linkage(distance.squareform(self.round_trip, checks=False), "average")

    def cost(self, placement: Indices) -> float:
        sources, targets, sizes = self.edges
        total = float(sizes @ self.slowness[placement[sources], placement[targets]])
        return total if self.own is None else total + float(self.own[np.arange(self.ranks), placement].sum())

    def best(self, placements: Iterable[Indices]) -> Indices:
        """Among equals, the first."""
        scored = [(self.cost(placement), placement) for placement in placements]
        least = min(cost for cost, _ in scored)
        return next(placement for cost, placement in scored if cost <= least * (1 + TOLERANCE))

    def best_row(self, placements: Indices) -> Indices:
        """`best`, for many small placements at once."""
        sources, targets, sizes = self.edges
        costs = self.slowness[placements[:, sources], placements[:, targets]] @ sizes
        if self.own is not None:
            costs += self.own[np.arange(self.ranks), placements].sum(axis=1)
        return np.array(placements[np.argmax(costs <= costs.min() * (1 + TOLERANCE))])

    def lower_bound(self) -> float:
        """The score if every rank had the fastest links there are for its heaviest traffic."""
        others = self.slowness + np.diag(np.full(self.devices, np.inf))
        fastest = np.sort(others, axis=1).min(axis=0)[: self.ranks - 1]
        return float((np.sort(self.traffic, axis=1)[:, :0:-1] @ fastest).sum())

    def bundled(self, ranks: list[Indices], devices: list[Indices]) -> "Problem":
        """The smaller problem of putting whole bundles of ranks on bundles of devices, at their mean slowness."""
        traffic, total = _summed(self.traffic, ranks), _summed(self.slowness, devices)
        sizes = np.array([len(bundle) for bundle in devices])
        slowness = total / np.maximum(np.outer(sizes, sizes) - np.diag(sizes), 1)
        own = np.outer(np.diag(traffic), np.diag(slowness))
        if self.own is not None:
            own += _members(ranks, self.ranks) @ self.own @ _members(devices, self.devices).T / sizes
        np.fill_diagonal(traffic, 0)
        np.fill_diagonal(slowness, 0)
        return Problem(traffic, slowness, own)


def _members(bundles: list[Indices], count: int) -> Floats:
    members = np.zeros((len(bundles), count))
    for index, bundle in enumerate(bundles):
        members[index, bundle] = 1
    return members


def _summed(matrix: Floats, bundles: list[Indices]) -> Floats:
    members = sparse.csr_array(_members(bundles, len(matrix)))
    return np.ascontiguousarray((members @ (members @ matrix).T).T)
