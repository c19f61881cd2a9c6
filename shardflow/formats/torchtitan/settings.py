"""What the torchtitan writer takes in `format_settings`."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    #: The release that will load the result: 0.2, or by default 0.3.
    version: str | float | None = None
    #: Whether the job's model trains wq, wk and wv apart. Those of 0.2 always do.
    split_qkv: bool | None = None
    #: Leave the optimizer and the trainer's state out.
    weights_only: bool = False
    #: For 0.2, which loads it: the peak learning rate of a source that does not record one.
    lr: float | None = None

    def __post_init__(self) -> None:
        if self.version is not None and not re.fullmatch(r"0\.[23](\.[0-9]+)?", str(self.version)):
            raise ValueError(f"version must be 0.2 or 0.3, not {self.version}")

    @property
    def is_older(self) -> bool:
        return str(self.version).startswith("0.2")
