"""The ranks that DeepSpeed writes into its file names."""

import posixpath
import re
from typing import Literal, NamedTuple

Kind = Literal["model", "optimizer", "layer", "expert"]

_N = "[0-9]{1,7}"
_PATTERNS: tuple[tuple[Kind, str], ...] = (
    ("model", rf"(?:zero_pp_rank_(?P<dp>{_N})_)?mp_rank_(?P<mp>{_N})_model_states\.pt"),
    ("optimizer", rf"(?:bf16_|fp16_)?zero_pp_rank_(?P<dp>{_N})_mp_rank_(?P<mp>{_N})_optim_states\.pt"),
    ("layer", rf"layer_{_N}(?:-model_(?P<mp>{_N}))?-model_states\.pt"),
    ("expert", rf"(?:layer_{_N}_)?expert_{_N}_mp_rank_(?P<mp>{_N})_model_states\.pt"),
    ("expert", rf"expp_rank_{_N}_mp_rank_(?P<mp>{_N})_optim_states\.pt"),
)


class RankFile(NamedTuple):
    """`dp_rank` is None in a file that all data-parallel ranks share."""

    kind: Kind
    dp_rank: int | None
    mp_rank: int


def parse_rank_file(path: str) -> RankFile | None:
    for kind, pattern in _PATTERNS:
        if match := re.fullmatch(pattern, posixpath.basename(path)):
            dp_rank = match.groupdict().get("dp")
            return RankFile(kind, None if dp_rank is None else int(dp_rank), int(match["mp"] or 0))
    return None


def model_file_name(dp_rank: int | None) -> str:
    return ("" if dp_rank is None else f"zero_pp_rank_{dp_rank}_") + "mp_rank_00_model_states.pt"


def optimizer_file_name(dp_rank: int, prefix: str) -> str:
    return f"{prefix}zero_pp_rank_{dp_rank}_mp_rank_00_optim_states.pt"
