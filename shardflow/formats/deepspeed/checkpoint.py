"""What a DeepSpeed checkpoint holds beyond the common model."""

from dataclasses import dataclass, field
from typing import Any

from shardflow.checkpoint.experts import NO_EXPERTS, Experts
from shardflow.checkpoint.model import Checkpoint, Role, Tensor
from shardflow.checkpoint.pipeline import Pipeline
from shardflow.checkpoint.splits import Rules
from shardflow.formats.deepspeed.config import Config


@dataclass(kw_only=True)
class DeepSpeedCheckpoint(Checkpoint):
    tag: str
    #: The model files, merged: DeepSpeed's bookkeeping, the scheduler, the client's state and `module`.
    model_state: dict[str, Any]
    pickle_protocol: int
    #: None when the job was given its config as a path, for then only the path was saved.
    config: Config | None
    stage: int = 0
    #: Partitioned by BF16_Optimizer, which ignores the round-robin and alignment options.
    bf16_optimizer: bool = False
    #: The optimizer files' keys that are not about the layout: the loss scaler, clipping, and so on.
    optimizer_state: dict[str, Any] = field(default_factory=dict)
    #: The top level of the optimizer files, around `optimizer_state_dict`.
    optimizer_wrapper: dict[str, Any] = field(default_factory=dict)
    #: What the files themselves show. None where they cannot tell.
    round_robin: bool | None = None
    parameter_alignment: bool | None = None
    elastic: bool = False
    #: Each parameter's working type, which ZeRO-3 keeps only in empty placeholders.
    working_dtypes: dict[str, str] = field(default_factory=dict)
    #: Weights that the model has and the checkpoint never stored.
    missing: list[str] = field(default_factory=list)
    #: Whether the frozen weights are known to be all there. DeepSpeed's loader wants all of them or none.
    has_all_frozen: bool = False
    #: Whether the user said in which order the resuming job holds the parameters.
    order_given: bool = False
    #: Whether masters and states are to be written as float32. Other formats may keep them in 16 bits.
    widen: bool = False
    rules: Rules = field(default_factory=Rules)
    pipeline: Pipeline | None = None
    experts: Experts = NO_EXPERTS
    #: Each model-parallel rank as a checkpoint of its own, whose `module` has its layers and experts too. Empty
    #: without PP, TP and experts. Otherwise `tensors` are whole, and `model_state` is the first rank's.
    ranks: list["DeepSpeedCheckpoint"] = field(default_factory=list)
    #: Each tensor as the tensor-parallel ranks hold it.
    shards: dict[tuple[Role, str, str], list[Tensor]] = field(default_factory=dict)
    #: Copies that must be equal, which only their values can show. None are listed if the user chose among them.
    replicas: list[list[Tensor]] = field(default_factory=list)
    tp_replicas: str | None = None

    @property
    def step(self) -> int | None:
        return self._count("global_steps")

    @property
    def samples(self) -> int | None:
        return self._count("global_samples")

    def _count(self, key: str) -> int | None:
        value = self.model_state.get(key)
        return value if isinstance(value, int) else None

    @property
    def precision(self) -> str:
        """The type that the model computes in."""
        declared = self.config.precision if self.config else None
        dtypes = set(self.working_dtypes.values())
        return declared or next((name for name in ("bfloat16", "float16") if name in dtypes), "float32")
