"""What a checkpoint says about the run that saved it."""

from dataclasses import dataclass, field
from typing import Any

from shardflow.checkpoint.leaves import Leaves
from shardflow.checkpoint.merging import KeyPath, state_of_rank
from shardflow.checkpoint.values import Record


@dataclass(kw_only=True)
class TrainingState:
    """The trainer's own state and settings. A reader leaves out whatever its format does not record."""

    step: int | None = None
    #: The files that `step` was read from.
    step_files: list[str] = field(default_factory=list)
    #: The step counts that the optimizer can have at `step`. Empty if the format does not tie one to the other.
    optimizer_steps: frozenset[int] = frozenset()
    global_batch: int | None = None
    #: The micro-batches whose gradients make one step.
    micro_steps: int = 1
    #: The type that the model computes in.
    precision: str | None = None
    #: How much the data-parallel ranks shared out, as a ZeRO stage. FSDP shares out everything, as stage 3 does.
    sharding_stage: int = 3
    #: Whether the run told Adam to add weight decay to the gradient, where its groups do not show that.
    coupled_weight_decay: bool = False
    #: The release of each framework that saved the checkpoint, by the name of its package.
    versions: dict[str, str] = field(default_factory=dict)
    #: What is neither the model's nor the optimizer's: schedulers, counters, random states and averaged weights.
    values: Leaves = field(default_factory=dict)
    #: Where those differ from rank to rank. `values` has rank 0's.
    differing: list[KeyPath] = field(default_factory=list)
    #: The other ranks' own values, for `verify`, under keys that are the same at one topology. It may hold `PerRank`.
    other_ranks: dict[str, Any] = field(default_factory=dict)
    #: Whether a reshape leaves each rank its own values, so that `other_ranks` has the same keys at any topology.
    ranks_keep_values: bool = False
    #: The state of a loss scaler that is not among `values`, for `verify`.
    loss_scaler: Any = None
    #: In words, the state that only the checkpoint's own format can store, such as "DeepSpeed's loss scaler".
    not_portable: list[str] = field(default_factory=list)


def architecture_in(args: Any) -> dict[str, Any]:
    """Return a run's saved `args`, which are a namespace or a dict, as a dict of plain values."""
    saved = state_of_rank(args, 0)
    saved = saved.state if isinstance(saved, Record) else saved
    return {str(key): _plain(value) for key, value in saved.items()} if isinstance(saved, dict) else {}


def _plain(value: Any) -> Any:
    """An enum is pickled as a call whose last argument is its value or its name."""
    return value.args[-1] if isinstance(value, Record) and value.args else value
