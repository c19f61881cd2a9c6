"""How many ranks there are along each parallel axis, and which ranks feed which after a resize."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

from shardflow.checkpoint.rank_files import parse_rank_file
from shardflow.errors import CheckpointError, UsageError


@dataclass(frozen=True)
class Topology:
    """Pipeline, tensor and data parallel sizes. Ranks are in Megatron's order: TP fastest, then DP, then PP."""

    pp: int = 1
    tp: int = 1
    dp: int = 1

    def __post_init__(self) -> None:
        for axis, size in vars(self).items():
            if type(size) is not int or size < 1:
                raise UsageError(f"{axis} must be a whole number of at least 1, not {size!r}.")

    def __str__(self) -> str:
        return f"PP {self.pp} × TP {self.tp} × DP {self.dp}"

    @classmethod
    def from_files(cls, names: Iterable[str]) -> "Topology":
        """The sizes that DeepSpeed's file names show. Without ZeRO they show no DP size, which is then 1."""
        files = [file for name in names if (file := parse_rank_file(name))]
        if not files:
            raise CheckpointError("None of these is a DeepSpeed rank file such as mp_rank_00_model_states.pt.")
        layers = [file for file in files if file.kind == "layer"]
        model_parallel = _count(file.mp_rank for file in files if file.kind != "layer")
        tp = _count(file.mp_rank for file in layers) if layers else model_parallel
        if model_parallel % tp:
            raise CheckpointError(
                f"The layer files are split {tp} ways, which does not divide the {model_parallel} "
                "model-parallel ranks. Some files are missing, or come from another run."
            )
        return cls(pp=model_parallel // tp, tp=tp, dp=_count(file.dp_rank or 0 for file in files))

    @property
    def world_size(self) -> int:
        return self.pp * self.tp * self.dp

    def rank(self, pp: int = 0, tp: int = 0, dp: int = 0) -> int:
        """The global rank at these indices."""
        for axis, index in (("pp", pp), ("tp", tp), ("dp", dp)):
            _check_index(f"{axis} index", index, getattr(self, axis))
        return (pp * self.dp + dp) * self.tp + tp

    def indices(self, rank: int) -> tuple[int, int, int]:
        """The (pp, tp, dp) indices of a global rank."""
        _check_index("rank", rank, self.world_size)
        return rank // (self.tp * self.dp), rank % self.tp, rank // self.tp % self.dp

    def source_ranks(self, target: "Topology") -> dict[int, list[int]]:
        """For each rank of `target`, the ranks of this topology whose shares overlap its share.

        Shares are equal fractions of each axis. Padding and uneven stages can move a boundary to a
        neighbouring rank; a dry run lists the files that each target file really reads.
        """
        axes = ((self.pp, target.pp), (self.tp, target.tp), (self.dp, target.dp))
        mapping = {}
        for rank in range(target.world_size):
            overlaps = (
                range(index * old // new, -(-(index + 1) * old // new))
                for index, (old, new) in zip(target.indices(rank), axes, strict=True)
            )
            mapping[rank] = sorted(self.rank(*indices) for indices in itertools.product(*overlaps))
        return mapping


def _count(ranks: Iterable[int]) -> int:
    return max(ranks, default=0) + 1


def _check_index(what: str, index: int, size: int) -> None:
    if type(index) is not int or not 0 <= index < size:
        raise UsageError(f"{what} {index!r} is outside 0 to {size - 1}.")
