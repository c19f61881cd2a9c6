"""Whether files that are each intact belong to one save. It reads a few kilobytes of each optimizer file.

Headers do not tell two runs of one config apart, but the working weights are a cast of the masters.
"""

import heapq
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from shardflow.checkpoint.dtypes import CASTABLE
from shardflow.checkpoint.model import Checkpoint, Role, Sources, Tensor
from shardflow.checkpoint.values import as_number
from shardflow.errors import CheckpointError
from shardflow.findings import Code, Finding
from shardflow.storage.base import Store
from shardflow.text import natural_key, some
from shardflow.threads import in_parallel
from shardflow.transfer.reading.differences import compare
from shardflow.transfer.reading.filling import read_elements
from shardflow.transforms.schedule_free import in_eval_mode

_SAMPLES_PER_FILE = 2
SAMPLE_ELEMENTS = 1024
#: A flipped bit is for the CRC32s to find.
_STRAY_ELEMENTS = 1
_RESTORE = "Restore the files of one save, or pick another tag."


class _Sample(NamedTuple):
    file: int
    master: Tensor
    weight: Tensor
    start: int
    length: int


def masters_and_weights(checkpoint: Checkpoint) -> Iterator[tuple[Tensor, Tensor]]:
    moved = set(in_eval_mode(checkpoint))
    for master in () if checkpoint.masters_problem else checkpoint.with_role(Role.MASTER):
        weight = None if master.name in moved else checkpoint.find(Role.WEIGHT, master.name)
        if weight and weight.shape == master.shape and weight != master and {weight.dtype, master.dtype} <= CASTABLE:
            yield master, weight


def check_consistency(checkpoint: Checkpoint, store: Store) -> list[str]:
    """Compare sampled weights and step counts, and return warnings.

    Raise if two signs show that files come from different saves, and warn if only one does.
    """
    training = checkpoint.training
    agreeing, differing = _compare_samples(checkpoint, store)
    if agreeing and differing:
        message = (
            f"{checkpoint.url} mixes files of different steps or runs: the masters in {some(differing)} are not "
            f"those of the working weights, and the masters in {some(agreeing, 2)} are."
        )
        raise CheckpointError.of(Finding(Code.MIXED, message, _RESTORE))
    counted = _optimizer_step(checkpoint)
    named = int(match[1]) if (match := re.fullmatch("global_step([0-9]+)", checkpoint.tag)) else None
    steps = f"the model file is at step {training.step} and the optimizer at step {counted}"
    apart = None not in (counted, training.step) and counted not in (training.optimizer_steps or {counted})
    ahead = apart and (counted or 0) > (training.step or 0)
    if (apart and differing) or (ahead and counted == named):
        files = some(training.step_files, 2)
        message = f"{checkpoint.url} mixes files of different steps: {steps} ({files})."
        raise CheckpointError.of(Finding(Code.MIXED, message, _RESTORE))
    warnings = []
    if differing:
        warnings.append(
            f"The working weights in {checkpoint.url} are not a cast of its masters. Either they were changed after "
            "the last step, or the model file is from another run. `shardflow validate --deep` names the tensors."
        )
    if apart and not agreeing:
        warnings.append(
            f"In {checkpoint.url} {steps}. That is right if the optimizer was reset; "
            "otherwise the files are from different saves."
        )
    return warnings


def _optimizer_step(checkpoint: Checkpoint) -> int | None:
    steps = (as_number(scalars.get("step")) for scalars in checkpoint.scalars.values())
    return max((int(step) for step in steps if step is not None and 0 <= step < sys.maxsize), default=None)


def _samples(checkpoint: Checkpoint) -> list[_Sample]:
    """Choose samples from the longest pieces in each file, because small tensors such as norms are alike in any run."""
    by_file: dict[int, list[_Sample]] = defaultdict(list)
    for master, weight in masters_and_weights(checkpoint):
        for extent in checkpoint.sources.locate(master, 0, master.numel, sys.maxsize):
            grid = extent.grid
            length = extent.length if grid is None else grid.shape[-1] if grid.target_strides[-1] == 1 else 1
            if extent.computed is None:
                by_file[extent.file].append(_Sample(extent.file, master, weight, extent.start, length))
    return [
        sample._replace(length=min(sample.length, SAMPLE_ELEMENTS))
        for samples in by_file.values()
        for sample in heapq.nlargest(_SAMPLES_PER_FILE, samples, key=lambda sample: sample.length)
    ]


def differ(sources: Sources, store: Store, master: tuple[Tensor, int], weight: tuple[Tensor, int], count: int) -> bool:
    """Whether `count` weights are not a cast of their masters. Each tensor comes with the element to start at."""
    wanted, found = (read_elements(sources, tensor, at, at + count, store)[0] for tensor, at in (master, weight))
    mismatch = compare(0, wanted, master[0].dtype, found, weight[0].dtype)
    return mismatch is not None and mismatch.elements > _STRAY_ELEMENTS


def _compare_samples(checkpoint: Checkpoint, store: Store) -> tuple[list[str], list[str]]:
    """The files in which every sample agrees, and those in which every sample differs."""

    def differs(one: _Sample) -> bool:
        return differ(checkpoint.sources, store, (one.master, one.start), (one.weight, one.start), one.length)

    samples = [sample for sample in _samples(checkpoint) if sample.length > _STRAY_ELEMENTS]
    outcomes: dict[str, set[bool]] = defaultdict(set)
    for sample, outcome in zip(samples, in_parallel(differs, samples), strict=True):
        outcomes[checkpoint.sources.files[sample.file].path].add(outcome)
    paths = sorted(outcomes, key=natural_key)
    return [path for path in paths if outcomes[path] == {False}], [path for path in paths if outcomes[path] == {True}]
