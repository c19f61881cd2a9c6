"""Real torchtitan starts or resumes from what is written for it, and other real frameworks resume from its runs."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import shardflow
from tests.end_to_end.test_resume_across_frameworks import job as fsdp2  # noqa: F401
from tests.support import cases, megatron
from tests.support.cases import assert_same_bits
from tests.support.oracle import SCRIPT, slow, start_oracle
from tests.support.rank_files import FLAT
from tests.support.reported import run
from tests.support.titan import (
    DEEPSEEK,
    GPT_OSS,
    LLAMA,
    MOMENTS,
    QWEN3,
    assert_is_the_model,
    llama_in_titan,
    recorded,
    under,
    unpack,
)


@pytest.fixture(scope="module")
def titan(tmp_path_factory):
    with start_oracle(tmp_path_factory.mktemp("titan"), SCRIPT.with_name("make_titan_checkpoint.py")) as oracle:
        yield oracle


def test_torchtitan_resumes_a_zero_run(titan, tmp_path):
    case = "llama_z3_bf16_dp2_hf"
    shardflow.reshape(cases.root_of(case), tmp_path / "out", format="torchtitan")
    live, facts = titan.run(tmp_path / "resumed", "--resume", tmp_path / "out", "--vocab", 37, "--tied")
    weights = llama_in_titan(cases.expected(case, "fp32"), fused=False)
    assert_same_bits(under("fp32", live), weights | {"lm_head.weight": weights["tok_embeddings.weight"]})
    for moment in MOMENTS:
        assert_same_bits(under(moment, live), llama_in_titan(cases.expected(case, moment), fused=True))
    assert (facts["step"], facts["adam_steps"], facts["lr_scheduler"]) == (3, [3], {"last_epoch": 3})
    assert facts["param_groups"][0]["lr"] == cases.describe(case)["param_groups"][0]["lr"]


@pytest.mark.parametrize(
    ("case", "dp", "ep"),
    [slow(LLAMA, 3, 1, id="llama-up"), slow(QWEN3, 2, 1, id="qwen3-down"), slow(DEEPSEEK, 2, 2, id="deepseek-down")],
)
def test_torchtitan_resumes_at_another_size(titan, case, dp, ep, tmp_path):
    shardflow.reshape(unpack(case, tmp_path / "job"), tmp_path / "out", dp=dp)
    sizes = "--dp", dp, "--tp", 1, "--ep", ep
    live, facts = titan.run(tmp_path / "resumed", "--like", case, "--resume", tmp_path / "out", *sizes)
    tensors, wanted = recorded(case)
    assert_same_bits(live, tensors)
    for key in ("step", "adam_steps", "param_groups", "lr_scheduler"):
        assert facts[key] == wanted[key]
    assert (facts["ntokens_seen"] * dp, facts["data_position"]) == (wanted["ntokens_seen"] * wanted["dp"], 0)
    assert facts["next_losses"] == pytest.approx(wanted["next_losses"], abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["llama3", "qwen3", "qwen3_moe", "deepseek_v3", "gpt_oss"])
def test_a_family_goes_to_the_hub_by_its_dump_and_torchtitan_starts_from_the_hub(titan, model, tmp_path):
    job, hub = tmp_path / "job", tmp_path / "hub"
    has_no_bias = model in ("qwen3_moe", "gpt_oss")
    saved, _ = titan.run(job, "--model", model, "--dp", 1, "--job-config", *["--balance", 0] * has_no_bias)
    shardflow.export(job / "checkpoint", tmp_path / "export", hf="auto")
    assert_is_the_model(tmp_path / "export", job)

    hub.mkdir()
    shutil.copy(job / "hf_expected.safetensors", hub / "model.safetensors")
    shutil.copy(job / "hf_config.json", hub / "config.json")
    shardflow.reshape(hub, tmp_path / "out", format="torchtitan")
    flags = "--like", job, "--resume", tmp_path / "out", "--load", "weights", "--balance", 1e-3
    live, _ = titan.run(tmp_path / "started", *flags)
    zeros = {f"layers.{i}.moe.expert_bias_E": torch.zeros(4) for i in range(2) if has_no_bias}
    assert_same_bits(under("fp32", live) | under("buffer", live), under("fp32", saved) | under("buffer", saved) | zeros)


@pytest.mark.slow
def test_a_trained_expert_bias_stops_the_export(titan, tmp_path):
    titan.run(tmp_path / "job", "--like", GPT_OSS, "--dp", 1, "--ep", 1, "--balance", 1e-3, "--job-config")
    command = f"shardflow export {tmp_path}/job/checkpoint {tmp_path}/out --hf auto"
    code, said = run(command)
    assert (code, "expert_bias" in said, (tmp_path / "out").exists()) == (1, True, False)
    assert run(f"{command} --drop-expert-bias")[0] == 0
    assert_same_bits(cases.load_folder(tmp_path / "out"), load_file(tmp_path / "job/hf_expected.safetensors"))


def megatron_in_titan(tensors):
    """Megatron's stacked Qwen3 tensors under the names of torchtitan's parameters. Both fuse QKV alike."""
    result = {
        "tok_embeddings.weight": tensors.pop("embedding.word_embeddings.weight"),
        "norm.weight": tensors.pop("decoder.final_layernorm.weight"),
        "lm_head.weight": tensors.pop("output_layer.weight"),
    }
    experts = "moe.routed_experts.inner_experts"
    names = {
        "self_attention.linear_qkv.weight": ["attention.qkv_linear.wqkv.weight"],
        "self_attention.linear_qkv.layer_norm_weight": ["attention_norm.weight"],
        "self_attention.linear_proj.weight": ["attention.wo.weight"],
        **{f"self_attention.{part}_layernorm.weight": [f"attention.{part}_norm.weight"] for part in "qk"},
        **{name: ["ffn_norm.weight"] for name in ("mlp.linear_fc1.layer_norm_weight", "pre_mlp_layernorm.weight")},
        "mlp.linear_fc1.weight": ["feed_forward.w1.weight", "feed_forward.w3.weight"],
        "mlp.linear_fc2.weight": ["feed_forward.w2.weight"],
        "mlp.router.weight": ["moe.router.gate.weight"],
        "mlp.experts.experts.linear_fc1.weight": [f"{experts}.w1_EFD", f"{experts}.w3_EFD"],
        "mlp.experts.experts.linear_fc2.weight": [f"{experts}.w2_EDF"],
    }
    for key, stacked in tensors.items():
        own = names[key.removeprefix("decoder.layers.")]
        for i, layer in enumerate(stacked):
            parts = layer.chunk(2, dim=-2) if own[1:] else [layer]
            result |= {f"layers.{i}.{name}": part.contiguous() for name, part in zip(own, parts, strict=True)}
    return result


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags"),
    [("qwen3_dp3_buckets", "--model qwen3"), ("qwen3_moe_ep2_dp2", "--model qwen3_moe --layers 1 --ep 2")],
)
def test_torchtitan_resumes_a_megatron_run(titan, name, flags, tmp_path):
    case = megatron.CASES / name
    shardflow.reshape(case / "checkpoint", tmp_path / "out", format="torchtitan", dp=2)
    sizes = "--vocab 37 --dim 8 --ffn 24 --expert-ffn 16 --head-dim 4"
    live, facts = titan.run(tmp_path / "resumed", "--resume", tmp_path / "out", *f"{flags} {sizes}".split())
    saved = megatron.recorded(case)[0]
    weights = {key: t for key, t in under("fp32", live).items() if "qkv_linear" not in key} | under("fused", live)
    assert_same_bits(weights, megatron_in_titan(under("fp32", saved)))
    for moment in MOMENTS:
        assert_same_bits(under(moment, live), megatron_in_titan(under(moment, saved)))
    assert (facts["step"], facts["adam_steps"]) == (3, [3])


def assert_continues(resumed, saved, head_dim=4):
    live, facts = resumed
    assert_same_bits(llama_in_titan(under("fp32", live), False, head_dim), under("fp32", saved))
    for moment in MOMENTS:
        assert_same_bits(llama_in_titan(under(moment, live), True, head_dim), under(moment, saved))
    assert (facts["step"], facts["adam_steps"]) == (3, [3])


@pytest.mark.slow
def test_deepspeed_resumes_a_torchtitan_run(titan, oracle, tmp_path):
    saved, _ = titan.run(tmp_path / "job", "--vocab", 37, "--dp", 1, "--job-config")
    groups = [{"params": [name for name, t in under("exp_avg", saved).items() if t.ndim == axes]} for axes in (2, 1)]
    (tmp_path / "groups.json").write_text(json.dumps(groups))
    flags = "--model", "llama", "--untied", "--stage", 2, "--dp", 2, "--no-scheduler"
    options = {"ds_config": oracle.config(tmp_path / "config", *flags), "param_groups": tmp_path / "groups.json"}
    shardflow.reshape(tmp_path / "job/checkpoint", tmp_path / "out", dp=2, **options)
    assert_continues(oracle.run(tmp_path / "resumed", *flags, "--resume", tmp_path / "out"), saved)


@pytest.mark.slow
def test_verl_resumes_a_torchtitan_run(titan, tmp_path):
    sizes = "--vocab 37 --dim 8 --ffn 11 --heads 2 --kv-heads 1 --dp 1 --job-config"
    saved, _ = titan.run(tmp_path / "job", *sizes.split())
    shardflow.reshape(
        tmp_path / "job/checkpoint", tmp_path / "out", format="verl", dp=2, format_settings={"fsdp_version": 2}
    )
    with start_oracle(tmp_path, SCRIPT.with_name("make_fsdp_rank_files.py")) as verl:
        flags = "--model", "llama", "--dim", 8, "--fsdp", 2, "--dp", 2, "--resume", tmp_path / "out"
        assert_continues(verl.run(tmp_path / "resumed", *flags), saved)


@pytest.mark.slow
def test_torchtitan_resumes_a_verl_run(titan, tmp_path):
    shardflow.reshape(FLAT / "checkpoint", tmp_path / "out", format="torchtitan", dp=2)
    sizes = "--vocab 37 --dim 8 --ffn 11 --heads 2 --kv-heads 1"
    live, facts = titan.run(tmp_path / "resumed", "--resume", tmp_path / "out", *sizes.split())
    assert_continues((recorded(FLAT)[0], facts), live)


@pytest.mark.slow
def test_fsdp2_resumes_a_torchtitan_run(titan, fsdp2, tmp_path):  # noqa: F811
    saved, _ = titan.run(tmp_path / "job", "--vocab", 37, "--dp", 1, "--tied", "--job-config")
    groups = [{"params": [name for name, t in under("exp_avg", saved).items() if t.ndim == axes]} for axes in (2, 1)]
    (tmp_path / "groups.json").write_text(json.dumps(groups))
    shardflow.reshape(tmp_path / "job/checkpoint", tmp_path / "out", hf="auto", param_groups=tmp_path / "groups.json")
    live, facts = fsdp2(tmp_path / "resumed", dp=2, resume=tmp_path / "out")
    del saved["fp32/lm_head.weight"]
    assert_continues((live, {"step": 3} | facts), saved)
