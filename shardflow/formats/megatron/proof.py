"""Proves where masters lie: each, cast to its weight's type, must equal the saved weight."""

from collections.abc import Mapping

import numpy as np

from shardflow.checkpoint.casting import cast_into
from shardflow.checkpoint.dtypes import CASTABLE, itemsize
from shardflow.checkpoint.model import Sources, Tensor
from shardflow.errors import CheckpointError
from shardflow.formats.megatron.keys import Box
from shardflow.formats.megatron.slicing import Boxes
from shardflow.formats.sampling import sample
from shardflow.storage.base import Store
from shardflow.threads import REQUESTS_AT_ONCE, in_parallel

_SAMPLE_ELEMENTS = 256
_BLOCK_ELEMENTS = 1 << 16
_BOXES_AT_ONCE = 512


class OptimizerError(CheckpointError):
    """The optimizer's state cannot be used, although the weights can. The message is a clause that says why."""


class Prover:
    """A misplaced parameter is wrong throughout, so both ends of every rank's piece are compared, and not all of it."""

    def __init__(self, sources: Sources, root: Store, weights: Mapping[str, Tensor]) -> None:
        self._sources, self._root, self._weights = sources, root, Boxes(weights)

    def mismatches(self, masters: Mapping[Box, Tensor]) -> list[str]:
        """Return the keys of some boxes whose masters are not their weights'. It is empty only if all are."""
        boxes, threads = list(masters), REQUESTS_AT_ONCE if self._root.remote else 1
        for at in range(0, len(boxes), _BOXES_AT_ONCE):
            batch = boxes[at : at + _BOXES_AT_ONCE]
            agree = in_parallel(self._agrees, [(masters[box], self._weights[box]) for box in batch], threads)
            if not all(agree):
                return list(dict.fromkeys(box.key for box, same in zip(batch, agree, strict=True) if not same))
        return []

    def _agrees(self, pair: tuple[Tensor, Tensor]) -> bool:
        master, weight = pair
        if not {master.dtype, weight.dtype} <= CASTABLE:
            raise OptimizerError(
                f"{weight.name} has a weight in {weight.dtype} and a master in {master.dtype}, as with a "
                "precision-aware optimizer, so the two cannot be compared"
            )
        count, varied = min(master.numel, _SAMPLE_ELEMENTS), False
        for start in {0, master.numel - count}:
            same, varies = self._compare(master, weight, start, start + count)
            if not same:
                return False
            varied |= varies
        # A run of one value, such as a norm's ones, would also match a little to either side. So read on.
        for start in range(count, master.numel - count, _BLOCK_ELEMENTS):
            if varied:
                break
            same, varied = self._compare(master, weight, start, min(start + _BLOCK_ELEMENTS, master.numel))
            if not same:
                return False
        return True

    def _compare(self, master: Tensor, weight: Tensor, start: int, stop: int) -> tuple[bool, bool]:
        """Return whether these elements agree, and whether they hold more than one value."""
        precise, saved = (
            np.frombuffer(sample(self._sources, self._root, tensor, start, stop), f"u{itemsize(tensor.dtype)}")
            for tensor in (master, weight)
        )
        cast = np.empty_like(saved)
        cast_into(precise, master.dtype, cast, weight.dtype)
        return np.array_equal(cast, saved), bool((saved != saved[:1]).any())
