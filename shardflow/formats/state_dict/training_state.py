"""An optimizer's settings and the trainer's own state, in the forms that torch and DeepSpeed each load."""

import struct
from collections import OrderedDict
from typing import Any

from shardflow.checkpoint.model import Checkpoint, ParameterGroup, Role
from shardflow.checkpoint.values import REBUILD_TYPED, Global, Record, Storage, as_number

_TORCH_DEFAULTS = {"maximize": False, "foreach": None, "differentiable": False, "fused": None}
_TORCH_ADAM_DEFAULTS = {"amsgrad": False, "capturable": False, **_TORCH_DEFAULTS}


def is_adam(source: Checkpoint, group: ParameterGroup) -> bool:
    return any(source.find(Role.STATE, name, "exp_avg_sq") for name in group.names) and "betas" in (
        group.settings or {}
    )


def step_of(source: Checkpoint, group: ParameterGroup, name: str) -> Any:
    """Return a parameter's step count, or None. Apex's and Transformer Engine's Adam count in the group.

    Where both have a count, the lower one is left over from an optimizer that did not advance it.
    """
    own, shared = source.scalars.get(name, {}).get("step"), (group.settings or {}).get("step")
    if not as_number(shared) or not source.find(Role.STATE, name, "exp_avg_sq"):
        return own
    return shared if own is None or (as_number(shared) or 0) > (as_number(own) or 0) else own


def settings_for_torch(source: Checkpoint, group: ParameterGroup) -> dict[str, Any]:
    """Return a group's settings with torch's defaults added.

    DCP wants every key that the job's groups have, and DeepSpeed's own Adam and older torch lack some.
    """
    settings = dict(group.settings or {})
    if is_adam(source, group):
        # torch's AdamW sets this itself as it loads, so False is right for both of torch's own.
        decoupled = "bias_correction" in settings and not source.training.coupled_weight_decay
        return settings | _absent(settings, _TORCH_ADAM_DEFAULTS | {"decoupled_weight_decay": decoupled})
    return settings | _absent(settings, _TORCH_DEFAULTS) if "dampening" in settings else settings


def _absent(settings: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in defaults.items() if key not in settings}


def step_as_tensor(step: Any) -> Any:
    """Return a step count as the float32 tensor that torch's optimizers use. DCP loads a tensor only from one."""
    if not isinstance(step, int | float):
        return step
    storage = Storage(Global("torch", "FloatStorage"), "cpu", 1, 0, 0, 4, None, struct.pack("<f", step))
    return Record(REBUILD_TYPED, (storage, 0, (), (), False, OrderedDict()))


def step_as_int(step: Any) -> Any:
    """Return a step count as the int that DeepSpeed's own Adam uses. torch's makes it a tensor as it loads."""
    number = as_number(step)
    return int(number) if number is not None and float(number).is_integer() else step
