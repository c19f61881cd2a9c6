"""DeepSpeed's mixture of experts: which rank holds an expert, and under which number."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from shardflow.checkpoint.topology import Topology

_NAME = re.compile(r"(.*deepspeed_moe\.experts\.deepspeed_experts\.)([0-9]+)(\..*)")


class ExpertName(NamedTuple):
    """A tensor's name in three parts. `layer` ends where the expert's number begins."""

    layer: str
    number: int
    rest: str

    def numbered(self, number: int) -> str:
        return f"{self.layer}{number}{self.rest}"


def parse_expert(name: str) -> ExpertName | None:
    match = _NAME.fullmatch(name) if "deepspeed_experts" in name else None
    return ExpertName(match[1], int(match[2]), match[3]) if match else None


@dataclass(frozen=True)
class Experts:
    """The model has global numbers. A rank's optimizer numbers its own experts from 0."""

    #: For each layer, in the model's order, how many experts it has, and how many ranks share them out.
    counts: dict[str, int]
    sizes: dict[str, int]
    #: `use_data_before_expert_parallelism`: neighbouring ranks hold the same experts, not different ones.
    data_first: bool | None = False
    #: `enable_expert_tensor_parallelism`. Without it experts stay whole, and are shared out over the TP ranks too.
    sliced: bool | None = None
    #: The elements after which DeepSpeed starts another parameter group of experts.
    max_group: int = 178_956_971

    @property
    def ep(self) -> int:
        return max(self.sizes.values(), default=1)

    def size_of(self, names: Iterable[str]) -> int:
        """The EP size of a parameter group, which is 1 unless it holds experts."""
        return next((self.sizes[expert.layer] for name in names if (expert := parse_expert(name))), 1)

    def _held(self, layer: str) -> int:
        return self.counts[layer] // self.sizes[layer]

    def rank_of(self, expert: ExpertName) -> int:
        return expert.number // self._held(expert.layer)

    def is_on(self, name: str, ep_rank: int) -> bool:
        expert = parse_expert(name)
        return expert is None or self.rank_of(expert) == ep_rank % self.sizes[expert.layer]

    def local_name(self, name: str) -> str:
        expert = parse_expert(name)
        return expert.numbered(expert.number % self._held(expert.layer)) if expert else name

    def global_name(self, local: str, ep_rank: int) -> str:
        expert = parse_expert(local)
        if expert is None:
            return local
        return expert.numbered(ep_rank % self.sizes[expert.layer] * self._held(expert.layer) + expert.number)

    def of_all_ranks(self, local_names: Iterable[str]) -> list[str]:
        """The global names for one rank's names, with each layer's experts together and in order."""
        names: dict[str, list[str]] = {}
        for name in local_names:
            expert = parse_expert(name)
            ranks = range(self.sizes[expert.layer] if expert else 1)
            names.setdefault(expert.layer if expert else name, []).extend(self.global_name(name, at) for at in ranks)
        return [name for group in names.values() for name in sorted(group, key=_number)]

    def ranks(self, topology: Topology) -> int:
        """How many ranks share out a layer's experts and their state."""
        return topology.dp if self.sliced else topology.dp * topology.tp

    def place(self, topology: Topology, dp_rank: int, tp_rank: int, size: int) -> tuple[int, int]:
        """A rank's EP rank, and which partition of those experts it holds."""
        rank = dp_rank if self.sliced else dp_rank * topology.tp + tp_rank
        if self.data_first:
            return divmod(rank, self.ranks(topology) // size)
        return rank % size, rank // size


def _number(name: str) -> int:
    expert = parse_expert(name)
    return expert.number if expert else 0


NO_EXPERTS = Experts({}, {})
