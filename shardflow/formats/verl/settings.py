"""What `--format-setting` can say about the job that will resume."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Settings:
    """What is None stays as in the source's rank files."""

    #: verl's strategy `fsdp` is 1, and `fsdp2` is 2. A source of another format is written for 2.
    fsdp_version: Literal[1, 2] | None = None
    use_orig_params: bool | None = None
    #: The type that the job computes in. Only `use_orig_params` depends on it.
    param_dtype: Literal["bf16", "fp16", "fp32"] | None = None
    #: A JSON file that lists the names of `model.named_parameters()`, for a source that does not show their order.
    parameter_order: str | None = None
    #: The device type of the job's mesh, such as `cuda`.
    device: str | None = None
