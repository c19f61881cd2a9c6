"""A pipeline's list of layers, and the ways in which DeepSpeed cuts it into stages."""

import bisect
import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

_PREFIX = re.compile(r"[0-9]+\.|tied_modules\.[^.]+\.")


def layer_prefix(name: str) -> str | None:
    """`4.` or `tied_modules.embed.`"""
    match = _PREFIX.match(name)
    return match[0] if match else None


@dataclass
class Layer:
    """A module of the pipeline. A tensor's global name is `prefix` and its key in the layer's state dict."""

    prefix: str
    #: Each tensor-parallel rank's state dict, as it was saved.
    contents: list[dict[str, Any]]


@dataclass
class Pipeline:
    """Plain functions, and tied layers with a `forward_fn`, have an index but no entry in `layers`."""

    layers: dict[int, Layer]
    #: The indices at which each tied module is used, by its prefix.
    tied: dict[str, list[int]]
    #: Each stage's first index, to within layers that have no parameters.
    starts: list[int]
    #: The number of layers. Functions at the end leave no trace, so there may be more.
    count: int
    #: Whether layer files have `-model_NN` in their names.
    model_axis: bool = True
    #: Each module's state dicts by its prefix. A tied module's are those of its first use.
    modules: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    #: Tied modules of which a stage has a copy, with nothing to show at which index.
    unplaced: list[str] = field(default_factory=list)
    #: Tied parameters that only the first stage to use their module has.
    first_use_only: set[str] = field(default_factory=set)

    def stage_of(self, index: int) -> int:
        return bisect.bisect_right(self.starts, index) - 1

    def prefixes(self, stage: int) -> list[str]:
        """A stage's modules in the order of its parameters, which has the tied ones first."""
        uses = sorted((index, prefix) for prefix, indices in self.tied.items() for index in indices)
        own = sorted((index, layer.prefix) for index, layer in self.layers.items() if layer.prefix not in self.tied)
        return list(dict.fromkeys(prefix for index, prefix in uses + own if self.stage_of(index) == stage))

    def is_on(self, name: str, stage: int) -> bool:
        """For a name in one of the stage's modules, whether the stage has it."""
        return name not in self.first_use_only or self.stage_of(self.tied[layer_prefix(name) or ""][0]) == stage


def uniform_starts(count: int, stages: int) -> list[int]:
    share, extra = divmod(count, stages)
    return [stage * share + min(stage, extra) for stage in range(stages)]


def balanced_starts(weights: Sequence[int], stages: int) -> list[int]:
    """The cuts that DeepSpeed's `partition_balanced` makes.

    For each count of layers and stages it keeps the one cut that narrows the gap between the heaviest and the lightest
    stage most, and of equally good ones the latest. That is not always the best cut, but it is the job's.
    """
    if len(weights) <= stages:
        return uniform_starts(len(weights), stages)
    sums = list(itertools.accumulate(weights, initial=0))
    # By the number of layers covered: the heaviest stage, the lightest, and the starts.
    best: dict[int, tuple[float, float, list[int]]] = {0: (0, math.inf, [])}
    for stage in range(stages):
        following = {}
        for stop in range(stage + 1, len(sums)):
            options = (
                (max(heaviest, sums[stop] - sums[start]), min(lightest, sums[stop] - sums[start]), start)
                for start, (heaviest, lightest, _) in best.items()
                if start < stop
            )
            heaviest, lightest, start = min(options, key=lambda option: (option[0] - option[1], -option[2]))
            following[stop] = heaviest, lightest, [*best[start][2], start]
        best = following
    return best[len(weights)][2]
