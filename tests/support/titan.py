"""The checkpoints that real torchtitan saved, and its layout worked out without shardflow."""

import json
import shutil
import tarfile

import torch
from safetensors.torch import load_file

from tests.support.cases import assert_same_bits, load_folder
from tests.support.rank_files import CASES

LLAMA, QWEN3 = CASES / "titan_llama3_dp2_tp2", CASES / "titan_qwen3_tied_dp3"
DEEPSEEK, GPT_OSS = CASES / "titan_deepseek_v3_dp4_ep2", CASES / "titan_gpt_oss_dp2_ep2"
TRAINED = [LLAMA, QWEN3, DEEPSEEK, GPT_OSS]
MOMENTS = ("exp_avg", "exp_avg_sq")
_LLAMA_NAMES = {
    "model.embed_tokens": "tok_embeddings",
    "model.": "",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attention.wo",
    **{f"self_attn.{part}_proj": f"attention.qkv_linear.w{part}" for part in "qkv"},
    **{f"mlp.{part}_proj": f"feed_forward.w{number}" for part, number in (("gate", 1), ("up", 3), ("down", 2))},
}


def unpack(case, folder):
    """Lay out the job's folder, and return its step's."""
    with tarfile.open(case / "checkpoint.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    if (case / "job_config.json").exists():
        shutil.copy(case / "job_config.json", folder)
    return folder / "checkpoint" / "step-3"


def recorded(case):
    return load_file(case / "expected.safetensors"), json.loads((case / "case.json").read_text())


def under(kind, tensors):
    return {key.partition("/")[2]: tensor for key, tensor in tensors.items() if key.startswith(f"{kind}/")}


def llama_in_titan(tensors, fused, head_dim=4):
    """transformers' Llama tensors as torchtitan holds them: rotary rows in pairs, and QKV `fused` or not."""
    result = {}
    for name, tensor in tensors.items():
        for old, new in _LLAMA_NAMES.items():
            name = name.replace(old, new)
        if ".wq." in name or ".wk." in name:
            tensor = tensor.view(-1, 2, head_dim // 2, tensor.shape[1]).transpose(1, 2).reshape(tensor.shape)
        result[name] = tensor
    for name in [name for name in result if ".wq." in name and fused]:
        parts = [result.pop(name.replace("wq", part)) for part in ("wq", "wk", "wv")]
        groups, width = len(parts[1]) // head_dim, parts[0].shape[1]
        joined = torch.cat([part.view(groups, -1, width) for part in parts], dim=1)
        result[name.replace("wq", "wqkv")] = joined.reshape(-1, width)
    return result


def assert_is_the_model(folder, case):
    """The folder has what `save_pretrained` writes for the case, and transformers gives the job's logits from it."""
    from transformers import AutoModelForCausalLM

    assert_same_bits(load_folder(folder), load_file(case / "hf_expected.safetensors"))
    wanted, model = load_file(case / "logits.safetensors"), AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        torch.testing.assert_close(model(wanted["input_ids"]).logits, wanted["logits"], atol=1e-3, rtol=0)
