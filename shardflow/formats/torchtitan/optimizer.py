"""An optimizer as torchtitan saves it: flat, with a group's settings repeated for each of its parameters."""

from typing import Any

from shardflow.checkpoint.model import Checkpoint, ParameterGroup, Role
from shardflow.checkpoint.output import Output
from shardflow.checkpoint.values import as_json, as_number
from shardflow.errors import CheckpointError
from shardflow.formats.state_dict.training_state import is_adam, settings_for_torch, step_as_tensor, step_of
from shardflow.text import some
from shardflow.transforms.renaming import unpadded

WEIGHTS_ONLY = "Pass --format-setting weights_only=true to write the weights alone."
#: The job loads these in place of its own, so a source that lacks them gets torchtitan's defaults and not torch's.
_DEFAULTS = {"fused": True, "foreach": False}
_NEEDED = ("lr", "betas", "eps", "weight_decay")


def flat_optimizer(source: Checkpoint, peak_lr: float | None, output: Output) -> dict[str, Any]:
    """Return the entries under `optimizer`. `peak_lr` is for groups that do not record their peak learning rate."""
    if source.settings_problem:
        raise CheckpointError(f"{source.settings_problem}\n{WEIGHTS_ONLY}")
    groups = [group for group in source.groups if group.names]
    settings = [_settings(source, group, peak_lr) for group in groups]
    flat: dict[str, Any] = {}
    for group, own in zip(groups, settings, strict=True):
        for name in group.names:
            flat |= {f"param_groups.{name}.{key}": value for key, value in own.items()}
            flat |= {f"state.{name}.{key}": value for key, value in source.scalars.get(name, {}).items()}
            if (step := step_of(source, group, name)) is not None:
                flat[f"state.{name}.step"] = step_as_tensor(step)
    flat |= {f"state.{one.name}.{one.state}": unpadded(source, one) for one in source.with_role(Role.STATE)}
    names = [name for group in groups for name in group.names]
    lacking = [n for n in names if any(f"state.{n}.{key}" not in flat for key in ("step", "exp_avg", "exp_avg_sq"))]
    if lacking:
        raise CheckpointError(
            f"torchtitan loads Adam's moments and step count, and {source.url} lacks them for {some(lacking, 3)}.\n"
            + WEIGHTS_ONLY
        )
    output.warnings += _differences(source, groups, settings)
    return flat


def recorded_peak(group: ParameterGroup) -> Any:
    """torch's schedulers keep the peak learning rate in `initial_lr`, and Megatron's in `max_lr`."""
    settings = group.settings or {}
    return settings.get("initial_lr", settings.get("max_lr"))


def _settings(source: Checkpoint, group: ParameterGroup, peak_lr: float | None) -> dict[str, Any]:
    saved = group.settings or {}
    if not is_adam(source, group) or any(key not in saved for key in _NEEDED):
        raise CheckpointError(
            f"torchtitan's optimizer is Adam, and {source.url} lacks its moments, or its {some(_NEEDED)}, for "
            f"{some(group.names, 3)}.\n{WEIGHTS_ONLY}"
        )
    settings = settings_for_torch(source, ParameterGroup(group.names, _DEFAULTS | saved))
    settings = {key: value for key, value in settings.items() if key not in ("params", "param_names", "step")}
    return settings | {"betas": tuple(saved["betas"]), "initial_lr": recorded_peak(group) or peak_lr or saved["lr"]}


def _differences(source: Checkpoint, groups: list[ParameterGroup], settings: list[dict[str, Any]]) -> list[str]:
    """Return a warning for each way in which torchtitan's default optimizer would not continue the run."""
    warnings = []
    if keys := [key for key in _NEEDED if len({repr(as_json(own[key])) for own in settings}) > 1]:
        described = "; ".join(
            f"{some(group.names, 2)} with {', '.join(f'{key} {as_json(own[key])}' for key in keys)}"
            for group, own in zip(groups, settings, strict=True)
        )
        warnings.append(
            f"The source has {len(groups)} parameter groups: {described}. Give the job's optimizer the same groups. "
            "torchtitan has one by default, and loads its first parameter's settings for all."
        )
    if frozen := [name for name, one in source.state_dict().items() if one.role in (Role.FROZEN, Role.WEIGHT)]:
        warnings.append(f"The source has no optimizer state for {some(frozen, 3)}, so the job must freeze them too.")
    if any(own.get("bias_correction") is False for own in settings):
        warnings.append("The source's Adam ran without bias correction, which torch's Adam always applies.")
    said = (group.settings or {} for group in groups if as_number((group.settings or {})["weight_decay"]))
    if any(source.training.coupled_weight_decay or own.get("decoupled_weight_decay") is False for own in said):
        warnings.append("The source's Adam added weight decay to the gradient. Choose Adam, not AdamW, for the job.")
    return warnings
