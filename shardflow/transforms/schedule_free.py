"""The weights to evaluate a model with, if a schedule-free optimizer trained it.

Such an optimizer trains at a point between its state `z` and the average that the run is for. Its `eval()` moves the
parameters to that average, and records the move as `train_mode` in each group.
"""

from dataclasses import replace

from msgspec import structs

from shardflow.checkpoint.model import Checkpoint, ParameterGroup, Role, Tensor
from shardflow.checkpoint.values import as_number
from shardflow.text import some
from shardflow.transforms.operations import LERP, derive


def in_eval_mode(checkpoint: Checkpoint) -> list[str]:
    """Return the parameters that were saved after `eval()`. Under ZeRO it leaves the working weights as they were."""
    groups = (group for group in checkpoint.groups if (group.settings or {}).get("train_mode") is False)
    return [name for group in groups for name in group.names if checkpoint.find(Role.STATE, name, "z")]


def for_evaluation(checkpoint: Checkpoint, with_optimizer: bool, notes: list[str], warnings: list[str]) -> Checkpoint:
    """Return the checkpoint with the masters that `eval()` would give, or itself if none changes."""
    averages: dict[str, Tensor] = {}
    kept = []
    for group in checkpoint.groups:
        mode = (group.settings or {}).get("train_mode")
        # Between steps ZeRO-3 empties the optimizer's groups, so there `eval()` changes only the flag.
        if mode is False and checkpoint.zero_stage != 3:
            continue
        for name in group.names:
            if mode is not True and not checkpoint.find(Role.STATE, name, "z"):
                continue
            if mode is not None and not with_optimizer and (average := _average(checkpoint, group, name)):
                averages[name] = average
            else:
                kept.append(name)
    if kept:
        why = "the exported optimizer resumes from them" if with_optimizer else "its state does not give the others"
        warnings.append(
            f"These are exported as a schedule-free optimizer saved them, since {why}: {some(kept, 3)}. "
            "Train-mode weights are not those to evaluate or publish, which optimizer.eval() gives."
        )
    if not averages:
        return checkpoint
    checkpoint.account.compute(averages, "moved to a schedule-free optimizer's eval-mode weights")
    replaced = (name for name in averages if checkpoint.find(Role.STATE, name, "x"))
    checkpoint.account.drop(replaced, "the average that the optimizer keeps is exported in its place")
    notes.append(
        "A schedule-free optimizer saved its train-mode weights. The export holds those that optimizer.eval() would "
        "give, which are computed from them. --with-optimizer keeps the saved ones."
    )
    return replace(checkpoint, tensors=checkpoint.tensors | {(Role.MASTER, n, ""): t for n, t in averages.items()})


def _average(checkpoint: Checkpoint, group: ParameterGroup, name: str) -> Tensor | None:
    master, z = checkpoint.find(Role.MASTER, name), checkpoint.find(Role.STATE, name, "z")
    if master is None or z is None:
        return None
    if stored := checkpoint.find(Role.STATE, name, "x"):  # The reference implementations keep the average itself.
        return structs.replace(stored, role=Role.MASTER, state="")
    settings = group.settings or {}
    beta = as_number(settings["betas"][0] if settings.get("betas") else settings.get("momentum"))
    return derive(LERP, [master, z], master.dtype, master.shape, weight=1 - 1 / beta) if beta else None
