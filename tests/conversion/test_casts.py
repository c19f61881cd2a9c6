"""What --dtype leaves alone."""

import json
from importlib import resources

import pytest
import torch
from safetensors.torch import load_file

import shardflow
from tests.oracle import keep_in_fp32
from tests.support import released
from tests.support.cases import assert_same_bits, files_in, load_folder
from tests.support.hub import REPORTED, config_in, save_model

LAYER, BIAS = "model.layers.0.mlp.up_proj", "model.layers.0.mlp.gate.e_score_correction_bias"


def floats(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(sum(shape)))


def codes(dtype):
    return (floats(4, 4) * 100).to(dtype)


#: A quantized layer's tensors, under the names that each library saves.
QUANTIZED = {
    "gptq": {"qweight": codes(torch.int32), "qzeros": codes(torch.int32), "scales": floats(1, 4).half()},
    "awq": {"qweight": codes(torch.int32), "scales": floats(1, 4)},
    "bitsandbytes": {"weight": codes(torch.int8), "SCB": floats(4), "weight_format": torch.tensor(0).byte()},
    "bitsandbytes, packed in floats": {
        "weight": floats(2, 1),
        "weight.absmax": floats(1),
        "weight.quant_map": floats(16),
    },
    "compressed-tensors": {"weight_packed": codes(torch.int32), "weight_scale": floats(4, 1), "input_scale": floats(1)},
    "compressed-tensors, fp8": {"weight": codes(torch.float8_e4m3fn), "weight_scale": floats(4, 1)},
    "fp8, with one scale": {"weight": codes(torch.float8_e4m3fn), "weight_scale": floats(1)},
    "fp8, widened": {"weight": floats(4, 4), "weight_scale_inv": floats(1, 1)},
    "quanto": {"weight._data": codes(torch.int8), "weight._scale": floats(4, 1), "output_scale": floats(1)},
}


@pytest.mark.parametrize("described", [True, False])
@pytest.mark.parametrize("method", QUANTIZED)
def test_a_quantized_layer_keeps_its_bits(method, described, tmp_path):
    state = {f"{LAYER}.{name}": tensor for name, tensor in QUANTIZED[method].items()}
    state["model.layers.0.self_attn.k_scale"] = floats(1)
    plain = {
        f"{LAYER}.bias": floats(4),
        "model.norm.weight": floats(4),
        "model.layers.0.mlp.down_proj.weight": floats(4, 4),
    }
    config = {"quantization_config": {"quant_method": method.partition(",")[0]}}
    source = save_model(tmp_path / "source", state | plain, config if described else None)
    result = shardflow.export(source, tmp_path / "out", dtype="bf16")
    assert_same_bits(load_folder(tmp_path / "out"), state | {name: t.bfloat16() for name, t in plain.items()})
    assert "stay quantized" in result.warnings[0]
    assert not described or config_in(tmp_path / "out") == config


def test_integer_buffers_do_not_make_a_layer_quantized(tmp_path):
    buffers = {"layer.num_blocks": torch.tensor(3, dtype=torch.int32), "layer.codes": codes(torch.int64)}
    source = save_model(tmp_path / "source", buffers | {"layer.weight": floats(4, 4)})
    assert not shardflow.export(source, tmp_path / "out", dtype="bf16").warnings
    assert_same_bits(load_folder(tmp_path / "out"), buffers | {"layer.weight": floats(4, 4).bfloat16()})


def test_a_real_nf4_model_keeps_its_code_books(tmp_path):
    shardflow.export(REPORTED / "nf4-cast" / "input", tmp_path, dtype="bf16")
    assert_same_bits(load_folder(tmp_path), load_file(REPORTED / "nf4-cast" / "expected.safetensors"))


def test_the_table_is_what_transformers_keeps_in_fp32():
    shipped = json.loads((resources.files("shardflow") / "configs" / "keep_in_fp32.json").read_text())
    assert shipped == keep_in_fp32.table(), "Run `python -m tests.oracle.keep_in_fp32 > configs/keep_in_fp32.json`."


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("model_type", ["deepseek_v3", "t5"])
def test_each_tensor_has_the_type_that_transformers_loads_it_in(model_type, dtype, tmp_path):
    import transformers

    sizes = {"vocab_size": 8, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    moe = {"first_k_dense_replace": 0, "n_routed_experts": 4, "moe_intermediate_size": 4, "num_key_value_heads": 1}
    routing = {"n_group": 1, "topk_group": 1, "num_experts_per_tok": 2, "q_lora_rank": 4, "kv_lora_rank": 4}
    config = transformers.AutoConfig.for_model(model_type, **sizes | (moe | routing) if model_type != "t5" else sizes)
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path / "source")
    loaded = transformers.AutoModel.from_pretrained(tmp_path / "source", dtype=getattr(torch, dtype))
    wanted = loaded.state_dict()
    shardflow.export(tmp_path / "source", tmp_path / "out", dtype=dtype)
    found = {name: tensor for name, tensor in load_folder(tmp_path / "out").items() if ".experts." not in name}
    assert_same_bits(found, {name: wanted[name] for name in found})
    assert any(t.dtype == torch.float32 for t in found.values()) == ((model_type, dtype) != ("t5", "bfloat16"))


def test_router_biases_and_asked_names_stay_without_a_config(tmp_path):
    kept = {BIAS: floats(4), "layers.0.moe.expert_bias_E": floats(3), "model.norm.weight": floats(5)}
    kept |= {name: floats(3) for name in ("layers.1.moe.router_bias", "layers.2.mlp.gate.bias")}
    source = save_model(tmp_path / "source", kept | {"other": floats(4)})
    result = shardflow.export(source, tmp_path / "out", dtype="bf16", keep_dtype=["norm"])
    assert_same_bits(load_folder(tmp_path / "out"), kept | {"other": floats(4).bfloat16()})
    assert any("router bias" in note and "4 tensors" in note for note in result.notes)
    assert shardflow.verify(source, tmp_path / "out").equal
    with pytest.raises(shardflow.CheckpointError, match=r"--keep-dtype 'nrom' matches no"):
        shardflow.export(source, tmp_path / "typo", dtype="bf16", keep_dtype=["nrom"])


def test_each_part_s_config_gives_the_new_type(tmp_path):
    config = {"model_type": "llava", "dtype": "float32", "text_config": {"model_type": "glm4_moe", "dtype": "float32"}}
    source = save_model(tmp_path / "source", {"mlp.gate.weight": floats(4, 4)}, config)
    shardflow.export(source, tmp_path / "out", dtype="bf16")
    assert json.dumps(config_in(tmp_path / "out")) == json.dumps(config).replace("float32", "bfloat16")
    assert_same_bits(load_folder(tmp_path / "out"), load_folder(source))


@pytest.mark.parametrize("stop", [None, "publishing"])
def test_the_first_release_s_export_is_recognised_and_can_be_corrected(stop, tmp_path):
    source, out = (
        save_model(tmp_path / "source", {f"_orig_mod.{BIAS}": floats(4)}, {"model_type": "x"}),
        tmp_path / "out",
    )
    (source / "README.md").write_text("A model card")
    released.run("export", source, out, stop, dtype="bf16")
    result = shardflow.export(source, out, dtype="bf16")
    assert result.status == ("written" if stop else "unchanged") and "--overwrite" in result.warnings[-1]
    assert_same_bits(load_folder(out), {f"_orig_mod.{BIAS}": floats(4).bfloat16()})
    with pytest.raises(shardflow.CheckpointError, match=rf"_orig_mod.{BIAS}.*values differ"):
        shardflow.verify(source, out)
    shardflow.export(source, out, dtype="bf16", overwrite=True)
    assert_same_bits(load_folder(out), {BIAS: floats(4)})
    assert "README.md" in files_in(out)
