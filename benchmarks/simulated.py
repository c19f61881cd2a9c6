"""The headers of a Llama 405B checkpoint under ZeRO-3, saved by torch into sparse files that take no space."""

import io
import math
import os
from collections import OrderedDict
from pathlib import Path

import torch
from torch._subclasses import FakeTensorMode

_HIDDEN, _INNER, _KEYS, _LAYERS, _VOCABULARY = 16_384, 53_248, 1_024, 126, 128_256
_SUB_GROUP_ELEMENTS = 10**9
_LAYER = {
    **{f"self_attn.{name}_proj": (_HIDDEN if name in "qo" else _KEYS, _HIDDEN) for name in "qkvo"},
    **{f"mlp.{name}_proj": (_INNER, _HIDDEN) for name in ("gate", "up")},
    "mlp.down_proj": (_HIDDEN, _INNER),
    "input_layernorm": (_HIDDEN,),
    "post_attention_layernorm": (_HIDDEN,),
}
SHAPES = {
    "model.embed_tokens.weight": (_VOCABULARY, _HIDDEN),
    **{f"model.layers.{index}.{name}.weight": shape for index in range(_LAYERS) for name, shape in _LAYER.items()},
    "model.norm.weight": (_HIDDEN,),
    "lm_head.weight": (_VOCABULARY, _HIDDEN),
}


def save_llama_405b(root: Path, ranks: int) -> Path:
    """Every rank's headers are alike, so the files are links to one. Each is still opened and read on its own."""
    groups: list[OrderedDict[str, torch.Size]] = []
    widths: list[int] = []
    for name, shape in SHAPES.items():
        if not widths or widths[-1] >= _SUB_GROUP_ELEMENTS:
            groups.append(OrderedDict())
            widths.append(0)
        groups[-1][name] = torch.Size(shape)
        widths[-1] += -(-math.prod(shape) // ranks)
    tag = root / "global_step1"
    tag.mkdir(parents=True)
    (root / "latest").write_text(tag.name)

    with FakeTensorMode():
        masters, first, second = ([torch.empty(width) for width in widths] for _ in range(3))
    state = {index: {"step": 1, "exp_avg": first[index], "exp_avg_sq": second[index]} for index in range(len(widths))}
    inner = {"state": state, "param_groups": [{"lr": 1e-4, "params": list(state)}]}
    optimizer = {"zero_stage": 3, "partition_count": ranks, "fp32_flat_groups": masters, "optimizer_state_dict": inner}
    with torch.serialization.skip_data(materialize_fake_tensors=True):
        torch.save({"optimizer_state_dict": optimizer}, root / "optimizer.tmp")
    model = io.BytesIO()
    empty = torch.empty(0, dtype=torch.bfloat16)
    config = {"bf16": {"enabled": True}, "zero_optimization": {"stage": 3}}
    facts = {"dp_world_size": ranks, "mp_world_size": 1, "global_steps": 1, "ds_config": config, "buffer_names": []}
    torch.save(
        {"module": OrderedDict((name, empty.clone()) for name in SHAPES), "param_shapes": groups, **facts}, model
    )
    (root / "model.tmp").write_bytes(model.getvalue())
    for rank in range(ranks):
        os.link(root / "optimizer.tmp", tag / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
        os.link(root / "model.tmp", tag / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")
    return root
