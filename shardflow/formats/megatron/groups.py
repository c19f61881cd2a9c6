"""Megatron's parameter groups, which list no names: a rule on each parameter decides which it is in."""

from collections.abc import Iterator, Mapping
from typing import Any

from shardflow.checkpoint.model import Checkpoint, ParameterGroup, Role
from shardflow.checkpoint.values import as_number, same
from shardflow.formats.megatron.keys import parse_key
from shardflow.formats.megatron.proof import OptimizerError

#: These depend on the rank or on the parallel sizes, or are kept for each parameter.
_NOT_SETTINGS = ("params", "step", "is_expert_parallel")
#: What torch's schedulers call `max_lr`. A job that has one fails to load DCP without it.
INITIAL_LR = "initial_lr"


def has_no_decay(key: str, axes: int, architecture: Mapping[str, Any]) -> bool:
    """Vectors and biases are not decayed. `axes` counts those of the global tensor."""
    if architecture.get("apply_wd_to_qk_layernorm") and ("q_layernorm." in key or "k_layernorm." in key):
        return False
    return axes - parse_key(key).stacked_axes == 1 or key.endswith(".bias")


def find_all(value: Any, key: str) -> Iterator[Any]:
    """Yield what is saved under `key`, in one optimizer or in a chain of them."""
    if isinstance(value, dict) and key in value:
        yield value[key]
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from find_all(inner, key)


def add_groups(checkpoint: Checkpoint, optimizer: Any) -> None:
    """Name the members of the saved groups. The experts' groups join the others, so that EP leaves no trace."""
    saved = [group for groups in find_all(optimizer, "param_groups") for group in groups]
    if not saved:
        raise OptimizerError("its parameter groups were not saved")
    counts = (*find_all(optimizer, "step"), *find_all(optimizer, "common_step"))
    steps = {int(step) for count in counts if (step := as_number(count)) is not None}
    if len(steps) > 1:
        raise OptimizerError(f"its groups are at different steps ({sorted(steps)}), so the files are of several saves")
    groups: list[ParameterGroup] = []
    # Jobs in other frameworks load groups by position, and nearly all list the decayed one first.
    for group in sorted(saved, key=lambda group: group.get("wd_mult") == 0):
        settings = {key: group[key] for key in sorted(group) if key not in _NOT_SETTINGS}
        if settings.get("max_lr") is not None:
            settings[INITIAL_LR] = settings["max_lr"]
        if not any(same(settings, known.settings) for known in groups):
            groups.append(ParameterGroup([], settings))
    architecture = checkpoint.architecture
    for master in checkpoint.with_role(Role.MASTER):
        no_decay = has_no_decay(master.name, len(master.shape), architecture)
        decoupled = architecture.get("decoupled_lr") is not None and parse_key(master.name).is_vocabulary
        fitting = [group for group in groups if _kind(group.settings or {}, architecture) == (no_decay, decoupled)]
        if len(fitting) != 1 and len(groups) > 1:
            checkpoint.settings_problem = (
                f"{checkpoint.url} has parameter groups of the job's own making, and does not say which one "
                f"{master.name} is in. Only Megatron can resume from it."
            )
        (fitting or groups)[0].names.append(master.name)
        checkpoint.scalars[master.name] = {"step": max(steps, default=0)}
    checkpoint.groups, checkpoint.has_order = groups, False


def _kind(settings: Mapping[str, Any], architecture: Mapping[str, Any]) -> tuple[bool, bool]:
    """Return whether a group is without weight decay, and whether it has the embeddings' own learning rate."""
    own_rate = architecture.get("decoupled_lr") is not None and settings.get("default_config") is False
    return settings.get("wd_mult") == 0, bool(settings.get("is_decoupled_lr")) or own_rate
