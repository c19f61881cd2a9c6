"""What the Megatron writer takes in `format_settings`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    #: Leave the optimizer out, as when it was saved corrupt.
    weights_only: bool = False
    #: The experts' tensor-parallel size in the next job.
    etp: int | None = None
    #: For a source in another format: the next job's --lr and --min-lr, by which Megatron recognizes its groups.
    lr: float | None = None
    min_lr: float | None = None
    #: For a source that does not record it. The count of consumed samples is this times the step.
    global_batch_size: int | None = None
