"""Megatron's checkpoints as transformers' models and back, against the logits of both."""

import json
import math
import pickle
import shutil
import zlib

import msgspec
import pytest
import torch
import yaml
from safetensors.torch import load_file

import shardflow
from shardflow.checkpoint.model import Role, Tensor
from shardflow.checkpoint.pieces import Whole
from shardflow.errors import CheckpointError, UsageError
from shardflow.formats.megatron.keys import Box
from shardflow.formats.megatron.slicing import Boxes
from shardflow.transforms.steps import Unstack
from tests.support.cases import assert_same_bits, load_folder
from tests.support.hub import TORCH_NATIVE, config_in, download_files, save_model
from tests.support.megatron import CASES, assert_verifies, printed_flags

SAVED = sorted(path.parent.name for path in CASES.glob("*/hf_config.json"))
LLAMA, MIXTRAL, DEEPSEEK = "llama_tied_tp2_pp2", "mixtral_ep2_weights", "deepseek_v3_ep2_weights"

TEXT = {"vocab_size": 37, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 12}
TEXT |= {"num_key_value_heads": 2, "max_position_embeddings": 64, "bos_token_id": None, "eos_token_id": None}
QWEN_MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 4}
MLA = {"num_key_value_heads": 4, "q_lora_rank": 10, "kv_lora_rank": 6, "qk_nope_head_dim": 2, "qk_rope_head_dim": 8}
MLA |= {"v_head_dim": 3, "n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1}
MLA |= {"moe_intermediate_size": 4, "n_shared_experts": 2, "first_k_dense_replace": 1}
WINDOW = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}
YARN = {"rope_type": "yarn", "rope_theta": 700.0, "factor": 4.0, "original_max_position_embeddings": 16}
MLA_YARN = YARN | {"original_max_position_embeddings": 4096, "factor": 40.0, "mscale": 0.9, "mscale_all_dim": 1.2}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500000.0, "factor": 8.0, "original_max_position_embeddings": 8192}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
#: Each model's config, and the options of its reshape.
MODELS = {
    "llama": ({"rope_parameters": LLAMA3, "head_dim": 16, "max_position_embeddings": 65536}, {"tp": 2}),
    "llama, biases, tied": ({"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}, {"pp": 2}),
    "mistral": ({"sliding_window": 3}, {}),
    "qwen2": (WINDOW | {"tie_word_embeddings": True}, {}),
    "qwen3": ({"head_dim": 8, "rope_parameters": YARN}, {"layer_spec": "local"}),
    "mixtral": ({"num_local_experts": 4}, {"ep": 2, "layer_spec": "local"}),
    "qwen2_moe": (QWEN_MOE | WINDOW | {"shared_expert_intermediate_size": 10, "decoder_sparse_step": 2}, {}),
    "qwen3_moe": (QWEN_MOE | WINDOW | {"norm_topk_prob": True, "head_dim": 4}, {"tp": 2}),
    "deepseek_v3": (MLA | {"rope_parameters": MLA_YARN, "max_position_embeddings": 163840}, {}),
    "deepseek_v3, local": (MLA | {"first_k_dense_replace": 0}, {"layer_spec": "local", "ep": 2}),
}
IN_CI = ("deepseek_v3",)


def logits_of(folder, tokens):
    from transformers import AutoModelForCausalLM

    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True, **eager)
    assert not any(report.values()), report
    with torch.no_grad():
        return model(tokens).logits


def assert_logits(folder, job):
    wanted = load_file(job / "logits.safetensors")
    torch.testing.assert_close(logits_of(folder, wanted["tokens"]), wanted["logits"], atol=1e-4, rtol=0)


def hub_folder(case, folder, **changes):
    config = json.loads((CASES / case / "hf_config.json").read_text()) | changes
    return save_model(folder / "hub", load_file(CASES / case / "hf_expected.safetensors"), config)


def with_args(case, folder, **changes):
    """A checkpoint that has only the job's own `args` to describe it, with some of them changed."""
    shardflow.reshape(CASES / case / "checkpoint", folder / "source", format_settings={"weights_only": True})
    path = folder / "source" / "iter_0000003" / "common.pt"
    args = shardflow.inspect(folder / "source").architecture
    plain = {key: value for key, value in args.items() if isinstance(value, int | float | str)}
    torch.save({"args": plain | {"moe_layer_freq": args["moe_layer_freq"]} | changes, "iteration": 3}, path)
    return folder / "source"


@pytest.mark.parametrize("case", SAVED)
def test_a_saved_job_becomes_the_hub_s_folder_with_megatron_s_logits(case, tmp_path):
    source = CASES / case / "checkpoint"
    shardflow.export(source, tmp_path, hf="auto")
    assert_same_bits(load_folder(tmp_path), load_file(CASES / case / "hf_expected.safetensors"))
    assert config_in(tmp_path)["model_type"] == json.loads((CASES / case / "hf_config.json").read_text())["model_type"]
    assert_logits(tmp_path, CASES / case)
    assert_verifies(source, tmp_path, weights_only=True)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in IN_CI)) for name in MODELS]
)
def test_megatron_starts_from_the_hub_s_folder_with_the_printed_flags_and_its_save_comes_back(name, megatron, tmp_path):
    import transformers

    fields, options = MODELS[name]
    config = transformers.AutoConfig.for_model(name.partition(",")[0], **json.loads(json.dumps(TEXT | fields)))
    model = transformers.AutoModelForCausalLM.from_config(config)
    for key, tensor in model.state_dict().items():
        tensor.normal_("norm" in key, 0.3, generator=torch.Generator().manual_seed(zlib.crc32(key.encode())))
    hub, start, job, back = (tmp_path / part for part in ("hub", "start", "job", "back"))
    model.save_pretrained(hub)

    result = shardflow.reshape(hub, start, format="megatron", **options)
    assert result.warnings == ()
    assert_verifies(hub, start)
    sizes = [part for axis in ("tp", "pp", "ep") for part in (f"--{axis}", options.get(axis, 1))]
    sizes += ["--dp", options.get("ep", 1), "--spec", options.get("layer_spec", "te_layout")]
    sizes += ["--tied"] * config.tie_word_embeddings
    on_cpu = ["--moe-token-dispatcher-type", "alltoall", "--moe-router-load-balancing-type", "none", "--no-save-optim"]
    run = ["--model", "bare", "--dtype", "fp32", "--no-hf", "--resume", start, "--save", *sizes]
    megatron.run(job, *run, "--", *on_cpu, *printed_flags(result))
    assert_logits(hub, job)

    shardflow.export(job / "checkpoint", back, hf="auto")
    assert_same_bits(load_folder(back), load_folder(hub))
    assert config_in(back)["model_type"] == config.model_type
    assert_logits(back, job)


@pytest.mark.slow
def test_a_real_model_makes_the_round_trip(tmp_path):
    files = "config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"
    hub = download_files("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "hub", *files)
    shardflow.reshape(hub, tmp_path / "megatron", format="megatron", tp=3, pp=2)
    assert_verifies(hub, tmp_path / "megatron")
    shardflow.export(tmp_path / "megatron", tmp_path / "back", hf="auto")
    assert_same_bits(load_folder(tmp_path / "back"), load_folder(hub))
    tokens = torch.arange(100, 116)[None]
    assert logits_of(tmp_path / "back", tokens).equal(logits_of(hub, tokens))
    assert (tmp_path / "back" / "tokenizer.json").read_bytes() == (hub / "tokenizer.json").read_bytes()


def test_the_written_args_alone_give_the_model_back(tmp_path):
    hub = hub_folder(DEEPSEEK, tmp_path, rope_scaling=MLA_YARN, rope_theta=700.0)
    shardflow.reshape(hub, tmp_path / "megatron", format="megatron", tp=2)
    path = tmp_path / "megatron" / "release" / "common.pt"
    common = torch.load(path, weights_only=False)
    assert (common["args"].vocab_size, common["args"].padded_vocab_size) == (37, 256)
    del common["args"].hf_config
    torch.save(common, path)
    path.with_name("config.json").unlink()
    shardflow.export(tmp_path / "megatron", tmp_path / "back", hf="auto")
    assert_same_bits(load_folder(tmp_path / "back"), load_folder(hub))
    tokens = torch.arange(9)[None]
    assert logits_of(tmp_path / "back", tokens).equal(logits_of(hub, tokens))


@pytest.mark.parametrize(
    ("case", "setting", "value"),
    [
        (LLAMA, "layernorm_zero_centered_gamma", True),
        (LLAMA, "rotary_interleaved", True),
        (LLAMA, "rotary_percent", 0.5),
        (LLAMA, "rotary_seq_len_interpolation_factor", 2),
        (LLAMA, "rope_scaling_factor", 32.0),
        (LLAMA, "no_rope_freq", 2),
        (LLAMA, "swiglu", False),
        (LLAMA, "softmax_type", "off-by-one"),
        (LLAMA, "qk_l2_norm", True),
        (LLAMA, "use_mup", True),
        (LLAMA, "activation_func_clamp_value", 7.0),
        (LLAMA, "window_size", (3, 0)),
        (MIXTRAL, "moe_router_pre_softmax", True),
        (MIXTRAL, "moe_mlp_glu_interleave_size", 2),
        (MIXTRAL, "moe_apply_probs_on_input", True),
        (MIXTRAL, "moe_router_load_balancing_type", ["sinkhorn"]),
        (DEEPSEEK, "moe_router_topk", 1),
    ],
)
def test_a_setting_with_the_same_shapes_and_another_meaning_is_refused_by_name(case, setting, value, tmp_path):
    source = with_args(case, tmp_path, **{setting: value, "use_rope_scaling": setting == "rope_scaling_factor"})
    with pytest.raises(CheckpointError, match=f"{setting} is "):
        shardflow.export(source, tmp_path / "out", hf={LLAMA: "llama", MIXTRAL: "mixtral"}.get(case, "auto"))


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        (LLAMA, {"hidden_act": "gelu"}, "not SiLU"),
        (LLAMA, {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "rope_scaling is none of the kinds"),
        (LLAMA, {"rope_scaling": LLAMA3 | {"low_freq_factor": 2.0}}, "low_freq_factor"),
        (LLAMA, {"rope_scaling": YARN | {"attention_factor": 1.5}}, "attention_factor"),
        (LLAMA, {"rope_scaling": {"type": "linear", "factor": 2.5}}, "no whole number"),
        (DEEPSEEK, {"norm_topk_prob": False}, "norm_topk_prob"),
        (DEEPSEEK, {"n_group": 4, "topk_group": 2}, "topk_group"),
        (LLAMA, {"model_type": "gemma"}, "gemma model cannot be written for megatron"),
    ],
)
def test_a_model_that_megatron_would_compute_differently_is_refused(case, changes, message, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        shardflow.reshape(hub_folder(case, tmp_path, **changes), tmp_path / "out", format="megatron")


def test_llama_3_2_s_factor_is_kept_with_a_warning(tmp_path):
    hub = hub_folder(LLAMA, tmp_path, rope_parameters=LLAMA3 | {"factor": 32.0})
    result = shardflow.reshape(hub, tmp_path / "megatron", format="megatron")
    assert "ignores --rope-scaling-factor" in result.warnings[0]
    assert not shardflow.export(tmp_path / "megatron", tmp_path / "back", hf="auto").warnings
    assert config_in(tmp_path / "back")["rope_scaling"]["factor"] == 32


def test_bridge_s_run_config_stands_in_for_the_args(tmp_path):
    source = with_args(LLAMA, tmp_path)
    torch.save({"iteration": 3}, source / "iter_0000003" / "common.pt")
    with pytest.raises(CheckpointError, match="does not record num_attention_heads"):
        shardflow.export(source, tmp_path / "out", hf="llama")
    model = {"num_layers": 2, "hidden_size": 8, "num_attention_heads": 4, "num_query_groups": 2, "kv_channels": 4}
    model |= {"gated_linear_unit": True, "activation_func": {"_target_": "torch.nn.functional.silu"}, "vocab_size": 37}
    model |= {"normalization": "RMSNorm", "layernorm_epsilon": 1e-6, "rotary_base": 500, "seq_length": 64}
    model |= {"share_embeddings_and_output_weights": True, "make_vocab_size_divisible_by": 8}
    model |= {"position_embedding_type": "rope", "rope_scaling": False, "tensor_model_parallel_size": 2}
    (source / "iter_0000003" / "run_config.yaml").write_text(yaml.safe_dump({"model": model}))
    shardflow.export(source, tmp_path / "out", hf="auto")
    assert_logits(tmp_path / "out", CASES / LLAMA)

    model |= {"rope_scaling": True, "rope_scaling_factor": 32.0}
    (source / "iter_0000003" / "run_config.yaml").write_text(yaml.safe_dump({"model": model}))
    shardflow.export(source, tmp_path / "scaled", hf="auto")
    assert config_in(tmp_path / "scaled")["rope_scaling"] | {"rope_theta": 500000.0} == LLAMA3 | {"factor": 32.0}


def test_multi_token_prediction_is_dropped_with_its_reason(tmp_path):
    tensors = load_file(CASES / DEEPSEEK / "hf_expected.safetensors")
    last = {name: tensor for name, tensor in tensors.items() if name.startswith("model.layers.1.")}
    extra = {name.replace(".1.", ".2.", 1): tensor for name, tensor in last.items()}
    extra["model.layers.2.eh_proj.weight"] = torch.ones(8, 16)
    config = json.loads((CASES / DEEPSEEK / "hf_config.json").read_text()) | {"num_nextn_predict_layers": 1}
    hub = save_model(tmp_path / "hub", tensors | extra, config)
    result = shardflow.reshape(hub, tmp_path / "megatron", format="megatron")
    assert sum(one.count for one in result.account if "multi-token" in one.reason) == len(extra)
    assert "multi-token-prediction" in result.warnings[0]
    assert {one.name for one in shardflow.verify(hub, tmp_path / "megatron").not_compared if one.tensor} == set(extra)


@pytest.mark.slow
def test_megatron_s_multi_token_prediction_is_carried_to_megatron_and_dropped_for_the_hub(megatron, tmp_path):
    job = ["--model", "deepseek_v3", "--spec", "te_layout", "--no-hf"]
    saved, _ = megatron.run(tmp_path / "job", *job, "--", "--mtp-num-layers", 1)
    assert any(key.startswith("exp_avg/mtp.") for key in saved)
    source = tmp_path / "job" / "checkpoint"
    shardflow.reshape(source, tmp_path / "resized", ep=2)
    resumed = ["--like", tmp_path / "job", "--resume", tmp_path / "resized", "--no-hf", "--ep", 2, "--dp", 2]
    assert_same_bits(megatron.run(tmp_path / "resumed", *resumed)[0], saved)
    result = shardflow.export(source, tmp_path / "hub", hf="auto", with_optimizer=True)
    assert "multi-token-prediction" in result.warnings[0]
    shardflow.export(source, tmp_path / "weights", hf="auto")
    assert_logits(tmp_path / "weights", tmp_path / "job")


def test_a_given_vocabulary_size_wins_over_the_config_beside_the_checkpoint(tmp_path):
    hub = hub_folder(LLAMA, tmp_path)
    shardflow.reshape(hub, tmp_path / "megatron", format="megatron")
    shardflow.export(tmp_path / "megatron", tmp_path / "back", hf="auto", vocab_size=30)
    name = "model.embed_tokens.weight"
    assert load_folder(tmp_path / "back")[name].equal(load_folder(hub)[name][:30])
    assert config_in(tmp_path / "back")["vocab_size"] == 30
    assert "--hf auto" in shardflow.export(tmp_path / "megatron", tmp_path / "keys").warnings[0]


def test_an_fp8_release_is_dequantized_on_the_way(tmp_path):
    case = TORCH_NATIVE / "qwen3_moe_fp8_block"
    with pytest.raises(UsageError, match="--dtype bf16"):
        shardflow.reshape(case / "checkpoint", tmp_path / "megatron", format="megatron")
    shardflow.reshape(case / "checkpoint", tmp_path / "megatron", format="megatron", dtype="bf16", ep=2)
    assert_verifies(case / "checkpoint", tmp_path / "megatron")
    shardflow.export(tmp_path / "megatron", tmp_path / "back", hf="auto")
    wanted = load_file(case / "expected.safetensors")
    wanted = {key[5:]: tensor.bfloat16() for key, tensor in wanted.items() if key.startswith("fp32/")}
    assert_same_bits(load_folder(tmp_path / "back"), wanted)
    assert "quantization_config" not in config_in(tmp_path / "megatron" / "release")


def test_verify_finds_one_changed_value(tmp_path):
    hub = hub_folder(MIXTRAL, tmp_path)
    shardflow.reshape(hub, tmp_path / "megatron", format="megatron")
    tensors, name = load_folder(hub), "model.layers.1.block_sparse_moe.experts.3.w3.weight"
    tensors[name][-1, -1] += 1
    other = save_model(tmp_path / "other", tensors, config_in(hub))
    shutil.rmtree(hub)
    with pytest.raises(CheckpointError) as caught:
        shardflow.verify(other, tmp_path / "megatron")
    assert [one.name for one in caught.value.report.differences] == [name]


def test_each_rank_s_part_of_each_expert_is_a_chunk(tmp_path):
    shardflow.reshape(hub_folder(MIXTRAL, tmp_path), tmp_path / "out", format="megatron", tp=2, ep=2)
    metadata = pickle.loads((tmp_path / "out" / "release" / ".metadata").read_bytes())
    entry = metadata.state_dict_metadata["decoder.layers.mlp.experts.experts.linear_fc1.weight"]
    assert [tuple(chunk.sizes) for chunk in entry.chunks] == [(1, 1, 3, 8)] * (math.prod(entry.size[:2]) * 4)


def test_a_chunk_s_description_does_not_grow_with_the_number_of_experts():
    experts = [Tensor("w", Role.WEIGHT, "float32", (4, 4), Whole(0, 64 * number)) for number in range(256)]
    stacked = Unstack().join([Unstack().join(experts)] * 3)
    chunk = Boxes({"w": stacked})[Box("w", (2, 200, 0, 0), (1, 1, 2, 4))]
    assert len(msgspec.msgpack.encode(chunk.pieces)) < 100


def test_the_layer_spec_is_for_a_model_that_is_new_to_megatron(tmp_path):
    result = shardflow.reshape(CASES / MIXTRAL / "checkpoint", tmp_path / "same", layer_spec="te")
    assert "--layer-spec has no effect" in result.warnings[0]
    with pytest.raises(UsageError, match="no use for --layer-spec"):
        shardflow.reshape(hub_folder(MIXTRAL, tmp_path), tmp_path / "out", format="dcp", layer_spec="local")
