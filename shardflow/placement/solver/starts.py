"""Placements to start a search from."""

from typing import Any

import numpy as np
from scipy import optimize, sparse

from shardflow.placement.solver.problem import Indices, Problem


def device_order(problem: Problem, random: np.random.Generator | None) -> Indices:
    """Close devices side by side: larger clusters first, or in any order."""
    below: list[list[int]] = [[device] for device in range(problem.devices)]
    for pair in problem.merges[:, :2].astype(int):
        first, second = sorted((below[pair[0]], below[pair[1]]), key=lambda devices: (-len(devices), devices[0]))
        below.append(second + first if random and random.random() < 0.5 else first + second)
        below[pair[0]] = below[pair[1]] = []
    return np.array(below[-1])


def grown(problem: Problem, devices: Indices, random: np.random.Generator) -> Indices:
    """Fill the devices in this order, each with the rank that gains most from being near those placed so far."""
    ranks, traffic = problem.ranks, sparse.csr_array(problem.two_way)
    # Even the slowest link attracts a little, so that a new rack starts where the last one ended.
    nearness = problem.round_trip.max() * 1.001 - problem.round_trip
    placement, placed = np.zeros(ranks, np.intp), np.zeros(ranks, bool)
    # With nothing else to go by, start at the edge of what is left, as at the end of a pipeline.
    left = problem.two_way.sum(axis=1) * (1 + 1e-6 * random.random(ranks))
    scale = 1e-9 * nearness.max()
    for device in devices[:ranks]:
        gain = traffic @ (nearness[device, placement] * placed) - scale * left
        rank = int(np.where(placed, -np.inf, gain).argmax())
        placement[rank], placed[rank] = device, True
        left -= problem.two_way[rank]
    return placement


def relaxed(problem: Problem, devices: Indices, random: np.random.Generator) -> Indices:
    """scipy's fast approximate QAP, from a random start. Idle devices get ranks without traffic."""
    traffic = np.pad(problem.traffic, (0, len(devices) - problem.ranks))
    slowness = problem.slowness[np.ix_(devices, devices)]
    start = random.random(slowness.shape) ** 4 + 1e-3
    while not np.allclose(start.sum(axis=0), 1, atol=1e-7, rtol=0):
        start /= start.sum(axis=0)
        start /= start.sum(axis=1, keepdims=True)
    options: Any = {"P0": (start + 1 / len(devices)) / 2, "rng": random}
    found = optimize.quadratic_assignment(
        traffic / (traffic.max() or 1), slowness / (slowness.max() or 1), "faq", options
    )
    return np.array(devices[found.col_ind[: problem.ranks]])
