"""The best placement that a launcher can express."""

import enum
import itertools
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from shardflow.placement.solver.annealing import anneal
from shardflow.placement.solver.blocks import arranged, search_blocks
from shardflow.placement.solver.problem import TOLERANCE, Indices, Problem
from shardflow.placement.solver.search import search
from shardflow.placement.solver.swaps import descend

#: Up to this many placements are simply all tried.
EXHAUSTIVE = 50_000


class Freedom(enum.IntEnum):
    """What a launcher can express. Each includes those before it."""

    ASCENDING = 0  # One block of consecutive ranks on each host, on devices in ascending order.
    BLOCKS = 1  # Such blocks, on devices in any order.
    ANY = 2


@dataclass(frozen=True)
class Solution:
    placement: Indices
    cost: float
    identity_cost: float
    #: Whether no placement of the allowed kind can score less.
    proved: bool


def freedom_needed(placements: Indices, hosts: Indices) -> NDArray[np.int_]:
    """For each row of `placements`, its `Freedom`."""
    on = hosts[placements]
    stays = np.diff(on) == 0
    interleaved = np.count_nonzero(~stays, axis=1) > np.count_nonzero(np.diff(np.sort(on)), axis=1)
    unordered = (stays & (np.diff(placements) < 0)).any(axis=1)
    return np.where(interleaved, Freedom.ANY, np.where(unordered, Freedom.BLOCKS, Freedom.ASCENDING))


def solve(problem: Problem, hosts: Indices, freedom: Freedom, seed: int) -> Solution:
    """Among placements that score alike: rank order, or else the one that most launchers can express.

    Devices are numbered host by host, and `hosts` has each one's.
    """
    identity = np.arange(problem.ranks)
    enough = problem.lower_bound() * (1 + TOLERANCE)
    exhaustive = problem.ranks <= 8 and math.perm(problem.devices, problem.ranks) <= EXHAUSTIVE
    # On matrices this small, more threads only wait for each other. They could also add in another order.
    with threadpool_limits(1):
        if problem.cost(identity) <= enough:
            placement = identity
        elif exhaustive:
            every = np.array(list(itertools.permutations(range(problem.devices), problem.ranks)))
            needs = freedom_needed(every, hosts)
            placement = problem.best_row(every[np.argsort(needs, kind="stable")[: np.count_nonzero(needs <= freedom)]])
        else:
            placement = problem.best(_candidates(problem, hosts, freedom, np.random.default_rng(seed)))
    cost = problem.cost(placement)
    return Solution(placement, cost, problem.cost(identity), exhaustive or cost <= enough)


def _candidates(problem: Problem, hosts: Indices, freedom: Freedom, random: np.random.Generator) -> list[Indices]:
    found = [np.arange(problem.ranks), *search_blocks(problem, hosts, random)]
    if freedom < Freedom.ANY:
        found.append(anneal(problem, problem.best(found), hosts, True, int(random.integers(2**32))))
    if freedom >= Freedom.BLOCKS:
        found += [arranged(problem, placement, hosts, random) for placement in found]
    if freedom == Freedom.BLOCKS:
        found.append(anneal(problem, problem.best(found), hosts, False, int(random.integers(2**32))))
    if freedom == Freedom.ANY:
        found += [descend(problem, problem.best(found)), search(problem, random)]
    return sorted(found, key=lambda placement: int(freedom_needed(placement[None], hosts)[0]))
