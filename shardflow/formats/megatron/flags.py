"""Spells a model's settings as Megatron-LM's command line takes them."""

from collections.abc import Mapping
from typing import Any

#: The model's settings that a job can get wrong and still load, and that --use-checkpoint-args does not restore.
_NOT_RESTORED = (
    *("layernorm_epsilon", "qk_layernorm", "layernorm_zero_centered_gamma", "use_rope_scaling"),
    *("moe_shared_expert_gate", "moe_router_num_groups", "moe_router_group_topk", "multi_latent_attention"),
    *("window_size", "window_attn_skip_freq"),
)
_MLA = ("q_lora_rank", "kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim", "rope_type")
_MLA_YARN = ("rotary_scaling_factor", "mscale", "mscale_all_dim")
#: Written `args` that have no flag, or that a job works out for itself.
_NO_FLAG = (
    *("hf_config", "padded_vocab_size", "make_vocab_size_divisible_by"),
    *("original_max_position_embeddings", "beta_fast", "beta_slow"),
)
_FLAG_NAMES = {"layernorm_epsilon": "norm_epsilon", "layernorm_zero_centered_gamma": "apply_layernorm_1p"}
#: Settings that are on by default, with the flags that turn them off.
_TURNED_OFF = {
    "add_bias_linear": "--disable-bias-linear",
    "yarn_correction_range_round_to_int": "--no-yarn-correction-range-round-to-int",
    "apply_rope_fusion": "--no-rope-fusion",
}


def flags_not_restored(architecture: Mapping[str, Any]) -> list[str]:
    """For a model that a Megatron job saved, and whose other flags its owner has."""
    names = [*_NOT_RESTORED]
    if architecture.get("multi_latent_attention"):
        names += [*_MLA, *_MLA_YARN * (architecture.get("rope_type") != "rope")]
    return as_flags({name: architecture.get(name) for name in names})


def model_flags(args: Mapping[str, Any]) -> list[str]:
    """For a model that is new to Megatron. `args` are those that its naming worked out."""
    return as_flags({name: value for name, value in args.items() if name not in _NO_FLAG})


def as_flags(values: Mapping[str, Any]) -> list[str]:
    flags = []
    for name, value in values.items():
        if name in _TURNED_OFF:
            flags += [_TURNED_OFF[name]] * (value is False)
        elif value is not None and value is not False:
            text = str(value).replace(" ", "")
            text = text[1:-1] if name == "window_size" else text
            flags += [f"--{_FLAG_NAMES.get(name, name).replace('_', '-')}", *[text] * (value is not True)]
    return flags
