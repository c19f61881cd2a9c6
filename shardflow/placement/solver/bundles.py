"""Sets of ranks and of devices that belong together, and so are moved as one."""

from collections.abc import Iterator

import numpy as np
from scipy import sparse
from scipy.cluster import hierarchy
from scipy.sparse import csgraph

from shardflow.placement.solver.problem import Indices, Problem

_LEVELS = 4


def by_label(labels: Indices) -> list[Indices]:
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)


def rank_bundles(problem: Problem) -> list[Indices] | None:
    """The smallest equal sets that the heaviest traffic ties together, such as tensor-parallel groups."""
    tree = csgraph.minimum_spanning_tree(sparse.csr_array(-problem.two_way)).tocoo()
    heaviest = np.argsort(tree.data, kind="stable")
    for size in range(2, problem.ranks // 2 + 1):
        if problem.ranks % size == 0 and (joins := problem.ranks - problem.ranks // size) <= len(heaviest):
            kept = heaviest[:joins]
            forest = sparse.coo_array((np.ones(joins), (tree.row[kept], tree.col[kept])), shape=tree.shape)
            labels = csgraph.connected_components(forest, directed=False)[1]
            if np.all(np.bincount(labels) == size):
                return by_label(labels.astype(np.intp))
    return None


def device_bundles(problem: Problem, size: int) -> list[Indices]:
    """Sets of this many close devices. What a host has left over is joined with its neighbours' leftovers."""
    spare: list[list[int]] = [[device] for device in range(problem.devices)]
    bundles = []
    for left, right in problem.merges[:, :2].astype(int):
        larger, smaller = sorted((spare[left], spare[right]), key=len, reverse=True)
        spare.append(larger + smaller)
        if len(spare[-1]) >= size:
            bundles.append(np.array(spare[-1][:size]))
            del spare[-1][:size]
    return bundles


def device_levels(problem: Problem) -> Iterator[list[Indices]]:
    """The devices as islands, as hosts, as racks: wherever the links become clearly slower."""
    heights = problem.merges[:, 2]
    steps = heights[1:] / np.maximum(heights[:-1], np.finfo(float).tiny ** 0.5)
    for index in np.sort(np.argsort(-steps, kind="stable")[:_LEVELS]):
        if steps[index] > 1.1:
            yield by_label(hierarchy.fcluster(problem.merges, heights[index], "distance").astype(np.intp))
