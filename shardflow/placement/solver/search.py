"""The search over all placements.

Swaps alone cannot move a tensor-parallel group, since its first member to leave costs more than all could gain. So the
search also works on bundles: ranks that heavy traffic ties together, and the ranks that share a host or a rack.
"""

from collections.abc import Iterator

import numpy as np

from shardflow.placement.solver import bundles, starts
from shardflow.placement.solver.problem import TOLERANCE, Indices, Problem
from shardflow.placement.solver.swaps import descend, tabu_search

#: Up to this many ranks × devices, the methods that look at every pair in every step are affordable.
_SMALL = 200 * 200
_TABU_ELEMENTS = 12_000_000


def search(problem: Problem, random: np.random.Generator) -> Indices:
    if problem.devices == 1 or not problem.traffic.any():
        return descend(problem, np.arange(problem.ranks))
    found = sorted((descend(problem, start) for start in _starts(problem, random)), key=problem.cost)
    # Equal scores mostly come from one placement and its mirror images.
    other = [placement for placement in found if problem.cost(placement) > problem.cost(found[0]) * (1 + TOLERANCE)]
    return problem.best(improve(problem, placement, random) for placement in [found[0], *other[:1]])


def _is_small(problem: Problem) -> bool:
    return problem.ranks * problem.devices <= _SMALL


def _starts(problem: Problem, random: np.random.Generator) -> Iterator[Indices]:
    yield np.arange(problem.ranks)
    if ranks := bundles.rank_bundles(problem):
        devices = bundles.device_bundles(problem, len(ranks[0]))
        placement = np.empty(problem.ranks, np.intp)
        for members, bundle in zip(ranks, search(problem.bundled(ranks, devices), random), strict=True):
            inner = Problem(
                problem.traffic[np.ix_(members, members)], problem.slowness[np.ix_(devices[bundle], devices[bundle])]
            )
            placement[members] = devices[bundle][starts.grown(inner, starts.device_order(inner, None), random)]
        yield placement
    for attempt in range(8 if _is_small(problem) else 2):
        order = starts.device_order(problem, random if attempt else None)
        yield starts.grown(problem, order, random)
        if problem.ranks**2 <= _SMALL:
            for _ in range(3 if problem.ranks <= 64 else 1):
                yield starts.relaxed(problem, order[: min(2 * problem.ranks, problem.ranks + 32)], random)


def improve(problem: Problem, placement: Indices, random: np.random.Generator) -> Indices:
    """Swap ranks, and whole islands, hosts and racks, for as long as that helps."""
    for _ in range(3):
        before = problem.cost(placement)
        for level in bundles.device_levels(problem) if problem.devices > 2 else ():
            placement = problem.best([placement, _with_clusters_swapped(problem, placement, level, random)])
        placement = _polished(problem, placement, random)
        if problem.cost(placement) >= before * (1 - 1e-3 - TOLERANCE):
            break
    return placement


def _polished(problem: Problem, placement: Indices, random: np.random.Generator) -> Indices:
    if not _is_small(problem):
        return descend(problem, placement)
    steps = min(12 * problem.ranks, _TABU_ELEMENTS // (problem.ranks * problem.devices))
    return tabu_search(problem, descend(problem, placement), steps, random)


def _with_clusters_swapped(
    problem: Problem, placement: Indices, clusters: list[Indices], random: np.random.Generator
) -> Indices:
    """Move the ranks of each cluster, together, to the cluster that suits them best and has room."""
    occupant = np.full(problem.devices, -1)
    occupant[placement] = np.arange(problem.ranks)
    members = [occupant[cluster][occupant[cluster] >= 0] for cluster in clusters]
    used = np.flatnonzero([len(ranks) for ranks in members])
    coarse = fitting(problem, [members[index] for index in used], clusters)
    moved = placement.copy()
    for old, new in zip(used, _polished(coarse, used, random), strict=True):
        if len(members[old]) > len(clusters[new]):
            return placement
        if new != old:
            moved[members[old]] = clusters[new][: len(members[old])]
    return placement if np.array_equal(moved, placement) else descend(problem, moved)


def fitting(problem: Problem, ranks: list[Indices], devices: list[Indices]) -> Problem:
    """The bundled problem, in which a bundle that does not fit costs more than any placement."""
    coarse = problem.bundled(ranks, devices)
    assert coarse.own is not None
    excess = np.subtract.outer([len(bundle) for bundle in ranks], [len(bundle) for bundle in devices]).clip(0)
    coarse.own += excess * 2 * (coarse.traffic.sum() * coarse.slowness.max() + coarse.own.max(axis=1).sum())
    return coarse
