"""The ranks that DeepSpeed writes into its file names."""

import functools
import posixpath
import re
from typing import Literal, NamedTuple

Kind = Literal["model", "optimizer", "layer", "expert"]

_N = "[0-9]{1,7}"
_PATTERNS: tuple[tuple[Kind, str], ...] = (
    ("model", rf"(?:zero_pp_rank_(?P<dp>{_N})_)?mp_rank_(?P<mp>{_N})_model_states\.pt"),
    ("optimizer", rf"(?:bf16_|fp16_)?zero_pp_rank_(?P<dp>{_N})_mp_rank_(?P<mp>{_N})_optim_states\.pt"),
    ("layer", rf"layer_(?P<layer>{_N})(?:-model_(?P<mp>{_N}))?-model_states\.pt"),
    ("expert", rf"(?:layer_(?P<layer>{_N})_)?expert_(?P<expert>{_N})_mp_rank_(?P<mp>{_N})_model_states\.pt"),
    ("expert", rf"expp_rank_(?P<ep>{_N})_mp_rank_(?P<mp>{_N})_optim_states\.pt"),
)


class RankFile(NamedTuple):
    """`dp_rank` is None in a file that all data-parallel ranks share. A layer file's `mp_rank` is its TP rank."""

    kind: Kind
    dp_rank: int | None
    mp_rank: int
    layer: int | None = None
    expert: int | None = None
    ep_rank: int | None = None


def parse_rank_file(path: str) -> RankFile | None:
    return _parse_name(posixpath.basename(path))


@functools.lru_cache(maxsize=4096)  # Detection, discovery and the reader each ask several times for every file.
def _parse_name(name: str) -> RankFile | None:
    for kind, pattern in _PATTERNS if name.endswith("_states.pt") else ():
        if match := re.fullmatch(pattern, name):
            numbers = {key: int(digits) for key, digits in match.groupdict().items() if digits}
            return RankFile(kind, numbers.get("dp"), numbers.get("mp", 0), *map(numbers.get, ("layer", "expert", "ep")))
    return None


def model_file_name(dp_rank: int | None, mp_rank: int = 0) -> str:
    return ("" if dp_rank is None else f"zero_pp_rank_{dp_rank}_") + f"mp_rank_{mp_rank:02d}_model_states.pt"


def optimizer_file_name(dp_rank: int, prefix: str, mp_rank: int = 0) -> str:
    return f"{prefix}zero_pp_rank_{dp_rank}_mp_rank_{mp_rank:02d}_optim_states.pt"


def layer_file_name(layer: int, tp_rank: int | None) -> str:
    return f"layer_{layer:02d}{'' if tp_rank is None else f'-model_{tp_rank:02d}'}-model_states.pt"


def expert_file_name(layer: int, expert: int, mp_rank: int) -> str:
    return f"layer_{layer}_expert_{expert}_mp_rank_{mp_rank:02d}_model_states.pt"


def expert_optimizer_file_name(ep_rank: int, mp_rank: int) -> str:
    return f"expp_rank_{ep_rank}_mp_rank_{mp_rank:02d}_optim_states.pt"
