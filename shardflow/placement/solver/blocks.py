"""The search for launchers that give each host one block of consecutive ranks.

It chooses where to cut the ranks into blocks, then each block's host, then the devices on each host.
"""

import itertools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from shardflow.placement.solver import starts
from shardflow.placement.solver.bundles import by_label
from shardflow.placement.solver.problem import TOLERANCE, Floats, Indices, Problem
from shardflow.placement.solver.search import fitting, improve, search
from shardflow.placement.solver.swaps import tabu_search

_HOST_VISITS = 12_000
_SUBSETS = 20_000


def search_blocks(problem: Problem, hosts: Indices, random: np.random.Generator) -> list[Indices]:
    """Good placements in which each host's devices are in ascending order. `hosts` has each device's."""
    devices, found = by_label(hosts), []
    cutter = _Cutter(problem, devices)
    near = np.array(list(dict.fromkeys(np.unique(hosts, return_inverse=True)[1][starts.device_order(problem, None)])))
    largest = near[np.argsort([-len(devices[host]) for host in near], kind="stable")]
    cuts = {tuple(sizes): used for used, sizes in (cutter.cut(near)[1:], cutter.best_cut(largest, random))}
    for sizes, used in cuts.items():
        blocks = np.split(np.arange(problem.ranks), np.cumsum(sizes)[:-1])
        coarse = fitting(problem, blocks, devices)
        chosen = coarse.best([improve(coarse, used, random), search(coarse, random)])
        placement = np.concatenate([devices[host][:size] for host, size in zip(chosen, sizes, strict=True)])
        found.append(arranged(problem, placement, hosts, None))
    return found


class _Cutter:
    """Cuts the ranks into blocks for hosts in a given order, so that most traffic stays on fast links."""

    def __init__(self, problem: Problem, devices: list[Indices]) -> None:
        self.ranks, self.sizes = problem.ranks, [min(len(host), problem.ranks) for host in devices]
        sums = np.pad(problem.traffic.cumsum(axis=0).cumsum(axis=1), (1, 0))
        ends = np.arange(problem.ranks + 1)
        begins = (ends - np.arange(max(self.sizes) + 1)[:, None]).clip(0)
        #: By size and end: the traffic among the ranks of a block.
        self.inside = sums[ends, ends] - sums[begins, ends] - sums[ends, begins] + sums[begins, begins]
        inner = [problem.slowness[np.ix_(host, host)].sum() for host in devices]
        pairs = [len(host) * (len(host) - 1) for host in devices]
        between = (problem.slowness.sum() - sum(inner)) / max(problem.devices * (problem.devices - 1) - sum(pairs), 1)
        self.saved = [between - total / max(count, 1) for total, count in zip(inner, pairs, strict=True)]
        self.noise = problem.traffic.sum() * problem.slowness.max() * TOLERANCE

    def cut(self, order: Indices) -> tuple[float, Indices, list[int]]:
        """What the best cut saves, the hosts that it uses, and the size of each one's block."""
        saved: Floats = np.where(np.arange(self.ranks + 1) == 0, 0, -np.inf)
        choices = []
        for host in order:
            size = self.sizes[host]
            before = sliding_window_view(np.concatenate([np.full(size, -np.inf), saved]), self.ranks + 1)[::-1]
            options = before + self.inside[: size + 1] * self.saved[host]
            saved = options.max(axis=0)
            choices.append((options >= saved - self.noise).argmax(axis=0))
        end, sizes = self.ranks, np.zeros(len(order), np.intp)
        for position in reversed(range(len(order))):
            sizes[position] = choices[position][end]
            end -= sizes[position]
        return float(saved[-1]), order[sizes > 0], sizes[sizes > 0].tolist()

    def best_cut(self, order: Indices, random: np.random.Generator) -> tuple[Indices, list[int]]:
        """Where hosts differ, their order decides where the cuts can fall."""
        best = self.cut(order)
        alike = len(set(self.sizes)) == 1 and np.allclose(self.saved, self.saved[0], atol=0)
        for _ in range(0 if alike else min(_HOST_VISITS // len(order), 12 * len(order) ** 2)):
            old, new = random.integers(len(order), size=2)
            changed = np.insert(np.delete(order, old), new, order[old])
            if random.random() < 0.5:
                changed = order.copy()
                changed[[old, new]] = order[[new, old]]
            if (cut := self.cut(changed))[0] >= best[0] - self.noise:
                best, order = cut, changed
        return best[1:]


def arranged(problem: Problem, placement: Indices, hosts: Indices, random: np.random.Generator | None) -> Indices:
    """With the best devices on each host: in any order if there is a `random`, else in ascending order."""
    placement = placement.copy()
    for ranks in by_label(hosts[placement]):
        devices = np.flatnonzero(hosts == hosts[placement[ranks[0]]])
        others = np.setdiff1d(np.arange(problem.ranks), ranks, assume_unique=True)
        own = problem.traffic[np.ix_(ranks, others)] @ problem.slowness[np.ix_(devices, placement[others])].T
        own += problem.traffic[np.ix_(others, ranks)].T @ problem.slowness[np.ix_(placement[others], devices)]
        inner = Problem(problem.traffic[np.ix_(ranks, ranks)], problem.slowness[np.ix_(devices, devices)], own)
        now = np.searchsorted(devices, placement[ranks])
        if random:
            placement[ranks] = devices[tabu_search(inner, now, 12 * len(ranks), random)]
        else:
            subsets = itertools.islice(itertools.combinations(range(len(devices)), len(ranks)), _SUBSETS)
            placement[ranks] = devices[inner.best_row(np.array([now, *subsets]))]
    return placement
