"""Simulated annealing among the placements that give each host one block of ranks.

Cutting blocks and then choosing hosts judges each cut by a host's mean links. This judges by the true score.
"""

import math
from random import Random

import numpy as np

from shardflow.placement.solver.problem import TOLERANCE, Indices, Problem

#: For each host, in the order of the blocks: how many ranks it has, and all its devices, those in use first.
Blocks = list[tuple[int, list[int]]]
_STEPS_PER_DEVICE, _MAX_STEPS, _MAX_ELEMENTS = 300, 16_000, 60_000_000
_ROUNDS, _COOLING = 4, 200


def anneal(problem: Problem, start: Indices, hosts: Indices, ascending: bool, seed: int) -> Indices:
    random, best = Random(seed), (problem.cost(start), start)
    affordable = _MAX_ELEMENTS // (len(problem.edges[0]) + 8 * problem.ranks)
    steps = min(_STEPS_PER_DEVICE * problem.devices, _MAX_STEPS, affordable) // _ROUNDS
    for done in range(_ROUNDS):
        cost, blocks = best[0], _blocks(best[1], hosts)
        # The share by which a step may raise the score. A move changes less of a larger job.
        heat = 8 / problem.ranks / 3**done
        for step in range(steps):
            if (moved := _moved(blocks, random)) is None:
                continue
            parts = (sorted(devices[:size]) if ascending else devices[:size] for size, devices in moved)
            placement = np.array([device for part in parts for device in part])
            allowed = 1 - math.log(1 - random.random()) * heat / _COOLING ** (step / steps)
            if (new := problem.cost(placement)) <= cost * allowed:
                cost, blocks = new, moved
                if cost < best[0] * (1 - TOLERANCE):
                    best = cost, placement
    return best[1]


def _blocks(placement: Indices, hosts: Indices) -> Blocks:
    devices: dict[int, list[int]] = {}
    for device in dict.fromkeys([*placement.tolist(), *range(len(hosts))]):
        devices.setdefault(int(hosts[device]), []).append(device)
    sizes = np.bincount(hosts[placement], minlength=hosts.max() + 1)
    return [(int(sizes[host]), own) for host, own in devices.items()]


def _moved(blocks: Blocks, random: Random) -> Blocks | None:
    """A neighbouring placement, or None if the move that was drawn is not possible."""
    one, other = random.randrange(len(blocks)), random.randrange(len(blocks))
    (size, devices), (other_size, other_devices), moved = blocks[one], blocks[other], blocks.copy()
    kind = random.choice(("devices", "devices", "order", "hosts", "ranks"))
    if kind == "devices" and size:
        first, second, swapped = random.randrange(size), random.randrange(len(devices)), devices.copy()
        swapped[first], swapped[second] = devices[second], devices[first]
        moved[one] = size, swapped
    elif one == other:
        return None
    elif kind == "order":
        moved.insert(other, moved.pop(one))
    elif kind == "hosts":  # The two change places, and keep the cuts where they are as far as the blocks fit.
        total = size + other_size
        first = max(min(size, len(other_devices)), total - len(devices))
        moved[one], moved[other] = (first, other_devices), (total - first, devices)
    elif kind == "ranks" and (room := min(size, len(other_devices) - other_size)):
        count = random.randint(1, room)
        moved[one], moved[other] = (size - count, devices), (other_size + count, other_devices)
    else:
        return None
    return moved
