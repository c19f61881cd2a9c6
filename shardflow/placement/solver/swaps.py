"""Improving a placement by swapping two ranks, or moving one to an idle device."""

import numpy as np
from scipy import sparse

from shardflow.placement.solver.problem import TOLERANCE, Floats, Indices, Problem

# Effort is counted in array elements, never in seconds, so that a seed gives one result on any machine.
_DESCENT_ELEMENTS = 300_000_000
_SWEEPS = 12


class Swaps:
    """A placement, and what each rank would cost on each device while the others stay where they are."""

    def __init__(self, problem: Problem, placement: Indices) -> None:
        self.problem, self.placement, self.effort = problem, placement.copy(), 0
        self.occupant = np.full(problem.devices, -1)
        self.occupant[placement] = np.arange(problem.ranks)
        self._inward = np.ascontiguousarray(problem.slowness.T)
        traffic = sparse.csr_array(problem.traffic) if _is_sparse(problem) else problem.traffic
        self.costs: Floats = np.asarray(traffic @ self._inward[placement] + traffic.T @ problem.slowness[placement])
        if problem.own is not None:
            self.costs += problem.own
        self.noise = problem.cost(placement) * TOLERANCE

    def changes(self, ranks: Indices) -> Floats:
        """The change in the score if each of these ranks went to each device, and its occupant came back."""
        problem, placement = self.problem, self.placement
        now, here = self.costs[np.arange(problem.ranks), placement], placement[ranks]
        changes: Floats = self.costs[ranks] - now[ranks, None]
        # The traffic between the two is in both of their present costs, and in neither of the new ones.
        between = problem.two_way[ranks] * problem.round_trip[here][:, placement]
        changes[:, placement] += self.costs[:, here].T - now + between
        return changes

    def move(self, rank: int, device: int) -> None:
        problem, before, other = self.problem, self.placement[rank], self.occupant[device]
        for traffic, slowness in ((problem.traffic.T, self._inward), (problem.traffic, problem.slowness)):
            moved = traffic[rank] - traffic[other] if other >= 0 else traffic[rank]
            peers = np.flatnonzero(moved)
            self.costs[peers] += moved[peers, None] * (slowness[device] - slowness[before])
            self.effort += len(peers) * problem.devices
        self.placement[rank], self.occupant[device], self.occupant[before] = device, rank, other
        if other >= 0:
            self.placement[other] = before


def _is_sparse(problem: Problem) -> bool:
    return problem.ranks > 64 and len(problem.edges[0]) < problem.ranks**2 // 16


def descend(problem: Problem, placement: Indices) -> Indices:
    """Make each rank's best swap until none helps."""
    swaps = Swaps(problem, placement)
    for _ in range(_SWEEPS):
        start = swaps.placement.copy()
        for ranks in np.array_split(np.arange(problem.ranks), -(-problem.ranks // 64)):
            for rank in ranks[swaps.changes(ranks).min(axis=1) < -swaps.noise]:
                changes = swaps.changes(np.array([rank]))[0]
                if changes.min() < -swaps.noise and swaps.effort < _DESCENT_ELEMENTS:
                    swaps.move(rank, int(changes.argmin()))
        if np.array_equal(start, swaps.placement):
            break
    return swaps.placement


def tabu_search(problem: Problem, placement: Indices, steps: int, random: np.random.Generator) -> Indices:
    """Make the best swap even if it is uphill, and keep a rank from going straight back."""
    swaps, ranks = Swaps(problem, placement), np.arange(problem.ranks)
    barred_until = np.zeros((problem.ranks, problem.devices), np.int32)
    best, above_best = placement, 0.0
    for step in range(steps):
        changes = swaps.changes(ranks)
        barred = barred_until > step
        barred[:, swaps.placement] |= barred[:, swaps.placement].T
        # Clusters are full of equal devices, and swapping those would go on for ever.
        changes[(barred & (changes + above_best > -swaps.noise)) | (np.abs(changes) <= swaps.noise)] = np.inf
        rank, device = divmod(int(changes.argmin()), problem.devices)
        if changes[rank, device] == np.inf:
            break
        for moved in (rank, swaps.occupant[device]):
            if moved >= 0:
                here, there = swaps.placement[moved], swaps.placement[rank] + device - swaps.placement[moved]
                # Nor may it go to a device that is as good as the one it left.
                alike = problem.round_trip[here] < problem.round_trip[here, there]
                barred_until[moved, alike] = step + random.integers(3, 6 + problem.ranks // 3)
        above_best += changes[rank, device]
        swaps.move(rank, device)
        if above_best < -swaps.noise:
            best, above_best = swaps.placement.copy(), 0.0
    return best
