"""The kinds of value that a descriptor's fields hold."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, StrictInt, StrictStr

_INT32_MAX, _FLOAT32_MAX = 2**31 - 1, 3.4028234663852886e38

Positive = Annotated[StrictInt, Field(ge=1, le=_INT32_MAX)]
Index = Annotated[StrictInt, Field(ge=0, le=_INT32_MAX)]
#: Paddle writes -1 for "none".
IndexOrNone = Annotated[StrictInt, Field(ge=-1, le=_INT32_MAX)]
Float = Annotated[float, Field(strict=True, allow_inf_nan=False, ge=-_FLOAT32_MAX, le=_FLOAT32_MAX)]
Name = Annotated[StrictStr, Field(min_length=1)]


@dataclass(frozen=True)
class Tag:
    """A field's number in `paddle.framework.TrainerDesc`, and its protobuf type where Python's does not tell."""

    number: int
    type: str | None = None


class Message(BaseModel):
    """None is left out of the descriptor. Any other value is written, even one that equals protobuf's default."""

    model_config = ConfigDict(extra="forbid", frozen=True)
