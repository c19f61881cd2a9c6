"""Works out which pipeline stage each rank belongs to, from its sends and receives."""

from typing import NamedTuple

import numpy as np

from shardflow.profiling.analysis.communication_names import POINT_TO_POINT
from shardflow.profiling.analysis.intervals import Ints, zeros
from shardflow.profiling.analysis.ranks import Rank
from shardflow.profiling.analysis.stragglers import pairing_order
from shardflow.profiling.trace import Numbering


class Stages(NamedTuple):
    #: A number for each rank. Ranks with one number do the same work.
    of_rank: Ints
    #: Whether the numbers are those of a pipeline's stages, with none left out.
    are_in_order: bool


def find_stages(ranks: list[Rank], world_size: int) -> Stages:
    orders: Numbering[tuple[str, ...]] = Numbering()
    alike = np.array([orders[pairing_order(rank)] for rank in ranks])
    if len(orders) == 1:  # In a ring, such as that of context parallelism, all ranks do the same.
        return Stages(zeros(len(ranks)), are_in_order=False)
    chains = _chains(ranks)
    if len({len(chains[rank.rank]) for rank in ranks}) == 1:
        stages = np.array([sorted(chains[rank.rank]).index(rank.rank) for rank in ranks])
        # Ranks of one stage send and receive in one order. If they do not, the chains include other traffic.
        is_sound = len(set(zip(stages.tolist(), alike.tolist(), strict=True))) == len(set(stages.tolist()))
        is_path = all(len(_peers(rank)) <= 2 or len(chains[rank.rank]) == len(_peers(rank)) + 1 for rank in ranks)
        if is_sound and is_path and len(chains[ranks[0].rank]) > 1:
            return Stages(stages, len(set(stages.tolist())) == len(chains[ranks[0].rank]))
    # Without peers, stages are taken to be blocks of ranks, each as long as the first.
    size = int(np.argmax(alike != 0))
    if len(ranks) == world_size and world_size % size == 0 and not np.diff(alike.reshape(-1, size)).any():
        return Stages(np.arange(world_size) // size, are_in_order=True)
    return Stages(alike, are_in_order=False)


def _peers(rank: Rank) -> set[int]:
    found: set[int] = set()
    for call in rank.collectives.calls:
        if call.kind in POINT_TO_POINT:
            found.update((call.group or ()) if call.peer is None else (call.peer,))
    return found - {rank.rank}


def _chains(ranks: list[Rank]) -> dict[int, set[int]]:
    """For each rank, all those that its sends and receives reach, directly or not."""
    chains = {rank.rank: {rank.rank} for rank in ranks}
    for rank in ranks:
        for peer in _peers(rank) - chains[rank.rank]:
            mine = chains[rank.rank]
            if (theirs := chains.get(peer, {peer})) is not mine:
                mine |= theirs
                chains |= dict.fromkeys(theirs, mine)
    return chains
