"""What Megatron saved, in a form that is the same for `torch_dist` and for the legacy files."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from shardflow.checkpoint.model import Tensor
from shardflow.formats.megatron.buckets import States
from shardflow.formats.megatron.proof import Prover


@dataclass
class Saved:
    """It is also the `native` of a Megatron checkpoint."""

    #: The values that all ranks share, such as `args`, `iteration` and `opt_param_scheduler`.
    common: dict[str, Any]
    architecture: dict[str, Any]
    #: The model's global tensors, by their `torch_dist` keys.
    weights: dict[str, Tensor] = field(default_factory=dict)
    #: Opaque values by their keys, such as `_extra_state` and random states.
    objects: dict[str, Any] = field(default_factory=dict)
    #: The saved values that hold the optimizer's groups and loss scaler.
    optimizer: Any = None
    #: Finds the masters and moments and proves them, or raises OptimizerError. None where none were saved or wanted.
    find_states: Callable[[Prover], States] | None = None
    #: Whether the optimizer was not the distributed one.
    is_plain: bool = False
