"""What DeepSpeed's Universal loader would drop or change, and the optimizer's settings in the form that avoids it."""

from typing import Any

from shardflow.checkpoint.model import Checkpoint, ParameterGroup, Role
from shardflow.checkpoint.values import as_json, as_number, same
from shardflow.errors import CheckpointError
from shardflow.formats.deepspeed.checkpoint import DeepSpeedCheckpoint
from shardflow.formats.deepspeed.geometry import FlatGroup
from shardflow.formats.state_dict.training_state import step_as_int, step_as_tensor, step_of
from shardflow.storage.base import is_inside
from shardflow.text import some

MOMENTS = ("exp_avg", "exp_avg_sq")
NATIVE = "Reshape to DeepSpeed's native layout (--format deepspeed), which loses nothing."
#: Labels, which change no computation.
_NAMES = ("name", "param_names")


def refuse_what_is_lost(source: Checkpoint) -> None:
    names = [name for group in source.groups for name in group.names]
    states: dict[str, set[str]] = {name: set(source.scalars.get(name, ())) for name in names}
    for tensor in source.with_role(Role.STATE):
        states[tensor.name].add(tensor.state)
    steps_of = {name: step_of(source, group, name) for group in source.groups for name in group.names}
    for name in (name for name, step in steps_of.items() if step is not None):
        states[name].add("step")
    if not any(states.values()):
        raise CheckpointError(
            f"{source.url} holds no optimizer state, and DeepSpeed's Universal loader needs Adam's.\n"
            "Export the weights, or reshape to DeepSpeed's native layout (--format deepspeed)."
        )
    if odd := [name for name in names if states[name] != {*MOMENTS, "step"}]:
        raise CheckpointError(
            f"DeepSpeed's Universal loader restores only Adam's {', '.join(MOMENTS)} and step under every stage, but "
            f"{source.url} has {some(sorted(states[odd[0]])) or 'no state'} for {some(odd, 3)}.\n{NATIVE}"
        )
    for index, group in enumerate(source.groups):
        steps = {as_number(steps_of[name]): name for name in group.names}
        if len(steps) > 1:
            raise CheckpointError(
                f"{some(steps.values(), 3)} differ in their step count, but ZeRO keeps one for all of group {index}.\n"
                "One of them was frozen or got no gradient for a time. Write DCP, or export the weights."
            )
    if unusable := [name for name in names if not is_inside(name) or not name.isprintable()]:
        raise CheckpointError(
            f"Universal names a folder for each parameter, and {some(map(ascii, unusable))} cannot be one.\n{NATIVE}"
        )


def saved_step(source: Checkpoint, group: ParameterGroup) -> Any:
    """Return a group's step count in the type that its optimizer uses, since the loader installs it as it is."""
    settings, step = group.settings or {}, step_of(source, group, group.names[0])
    is_deepspeed_s = "bias_correction" in settings and "foreach" not in settings
    return step_as_int(step) if is_deepspeed_s else step_as_tensor(step)


def stage3_state(source: Checkpoint, remarks: list[str]) -> dict[str, Any]:
    """Return the optimizer state for the stage-3 loader.

    That loader gives the first group's settings and step to every group, so the first has only what all share.
    """
    groups = [group.settings or {} for group in source.groups]
    first = groups[0]
    shared = {key: value for key, value in first.items() if all(key in g and same(g[key], value) for g in groups)}
    keys = dict.fromkeys(key for group in groups for key in group if key not in (*shared, *_NAMES))
    if keys:
        values = "; ".join(f"{key} {some(as_json(group.get(key)) for group in groups)}" for key in keys)
        remarks.append(
            f"The groups differ in settings ({values}), and DeepSpeed's stage-3 loader would give all of them the "
            "first group's. Those settings are withheld from it, so a ZeRO-3 job must set them itself."
        )
    steps = [saved_step(source, group) for group in source.groups if group.names]
    step = steps[0]
    if len(counts := dict.fromkeys(map(as_number, steps))) > 1:
        remarks.append(f"The groups have taken {some(counts)} steps, and a ZeRO-3 job gives all the first. {NATIVE}")
    if shared.get("fused") or shared.get("capturable"):  # The loader then makes each sub-group a tensor of its own.
        step = step_as_int(step)
    elif len(groups) > 1 and not isinstance(step, int):
        remarks.append(
            "DeepSpeed's stage-3 loader lets all groups share one step counter of torch's Adam, which then advances "
            "once for each. That changes the bias correction of a young run; a native reshape does not."
        )
    return {"state": {0: {"step": step}}, "param_groups": [{**shared, "params": [0]}]}


def frozen_warning(source: DeepSpeedCheckpoint) -> list[str]:
    frozen = [tensor.name for tensor in source.with_role(Role.FROZEN)]
    return [
        f"DeepSpeed's Universal loader does not restore frozen weights: {some(frozen)}. They are stored, but the job "
        f"must load them itself, or it keeps their initial values. {NATIVE}"
    ] * bool(frozen)


def empty_part_warning(source: Checkpoint, ranks: int) -> list[str]:
    """For a model that is not cut in any other way."""
    for index, group in enumerate(source.groups):
        size = sum(source.tensors[Role.MASTER, name, ""].numel for name in group.names)
        if size and not FlatGroup([size], [0], ranks).filled(ranks - 1):
            return [
                f"Group {index} has only {size:,} values, so at DP {ranks:,} a rank holds none. DeepSpeed's Universal "
                f"loader then fails under ZeRO-1 and 2, with an IndexError. {NATIVE}"
            ]
    return []
