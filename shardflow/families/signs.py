"""What a checkpoint's names show at a glance, without loading any family."""

import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from shardflow.errors import CheckpointError

#: What wrappers put before a model's names: DDP, torch.compile and Lightning.
_WRAPPERS = re.compile(r"^((module|_forward_module)\.)+|(?<![^.])(_orig_mod|_checkpoint_wrapped_module)\.")


class Sign(NamedTuple):
    """Names that show a naming whose tensors would be wrong if they were only renamed."""

    naming: str
    pattern: re.Pattern[str]
    layout: str
    reason: str


_SIGNS = (
    Sign(
        "torchtitan",
        re.compile(r"(^|\.)(tok_embeddings\.weight|layers\.\d+\.(attention\.w[qkvo]|feed_forward\.w[123])\.)"),
        "torchtitan's or Meta's Llama layout",
        "Its rotary embedding can pair neighbouring rows, so renaming would give wrong attention.",
    ),
    Sign(
        "megatron",
        re.compile(r"(^|\.)decoder\.layers\.(\d+\.)?(self_attention\.linear_(qkv|proj)|mlp\.linear_fc[12])\."),
        "Megatron-Core's layout",
        "It can stack all layers in one tensor, and fuses QKV and the MLP in ways that renaming would get wrong.",
    ),
)


def unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name)


def sign_in(names: Collection[str]) -> Sign | None:
    return next((sign for sign in _SIGNS if any(map(sign.pattern.search, names))), None)


def refuse_adapter(url: str, names: Iterable[str]) -> None:
    if any(".lora_" in name for name in names):
        raise CheckpointError(f"{url} holds a LoRA adapter. Export it without --hf, and load or merge it with PEFT.")
