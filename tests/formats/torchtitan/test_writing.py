"""`--format torchtitan`, read back with torch's own loader, and torchtitan's row and column of the table of formats."""

import json
import pickle
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import shardflow
from tests.conversion.test_conversions import BY_FAMILY, READERS, read_export, table
from tests.support import cases, dcp
from tests.support.cases import assert_same_bits, plain
from tests.support.rank_files import CASES
from tests.support.titan import LLAMA, MOMENTS, llama_in_titan, recorded, under, unpack

ZERO = "llama_z3_bf16_dp2_hf"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return unpack(LLAMA, tmp_path_factory.mktemp("llama"))


def weights_in(state):
    return {key: value for key, value in state.items() if isinstance(value, torch.Tensor)}


def moments_in(state, moment):
    saved = state["optimizer"].items()
    return {key.removeprefix("state.").rpartition(".")[0]: t for key, t in saved if key.endswith(f".{moment}")}


def assert_holds(state, weights, moments):
    assert_same_bits(weights_in(state), weights)
    for moment, wanted in moments.items():
        assert_same_bits(moments_in(state, moment), wanted)
    assert ("optimizer" in state) == bool(moments)


def layout_for(target):
    one_rank = {
        "deepspeed": {"zero_stage": 2},
        "verl": {"format_settings": {"fsdp_version": 1, "use_orig_params": True}},
    }
    return {"format": target} | (one_rank[target] | {"dp": 1} if target in one_rank else {})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "cell"), [cell[1:] for cell in table() if cell[0] == "torchtitan" and cell[1] not in BY_FAMILY]
)
def test_the_row_of_the_table(llama, target, cell, tmp_path):
    if target in READERS:
        shardflow.reshape(llama, tmp_path / "out", hf="auto", **layout_for(target))
    else:
        shardflow.export(llama, tmp_path / "out", hf="auto", format=target, with_optimizer=True)
    found, live = READERS.get(target, read_export)(tmp_path / "out"), recorded(LLAMA)[0]
    assert cell == "all"
    assert_same_bits(found.get("fp32") or found["model"], load_file(LLAMA / "hf_expected.safetensors"))
    for moment in MOMENTS:
        assert_same_bits(llama_in_titan(found[moment], fused=True), under(moment, live))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "cell"), [cell[::2] for cell in table() if cell[1] == "torchtitan" and cell[0] != "Megatron"]
)
def test_the_column_of_the_table(llama, kind, cell, tmp_path):
    """Each source is made from torchtitan's own checkpoint, whose values must come back."""
    source, format, live, options = tmp_path / "source", kind.split()[0].lower(), recorded(LLAMA)[0], {}
    if format == "safetensors_shards":
        case = CASES / "titan_qwen3_moe_hf_shards"
        source, live = case / "checkpoint/step-3/sharded", recorded(case)[0]
        options = {"model_config": case / "hf_config.json"}
    elif format == "torchtitan":
        source = llama
    elif format in READERS:
        shardflow.reshape(llama, source, hf="auto", **layout_for(format))
    else:
        shardflow.export(llama, source, hf="auto", format=format, with_optimizer="optimizer" in kind)
    shardflow.reshape(source, tmp_path / "out", format="torchtitan", **options)
    state = dcp.load(tmp_path / "out")
    zeros = {name: torch.zeros(4) for name in state if name.endswith("expert_bias_E")}
    assert_holds(state, under("fp32", live) | zeros, {key: under(key, live) for key in MOMENTS if cell == "all"})
    if cell == "all":
        assert (state["train_state"]["step"], state["lr_scheduler"]["last_epoch"]) == (3, 3)
        assert {step.item() for step in moments_in(state, "step").values()} == {3}
        assert shardflow.verify(source, tmp_path / "out").equal


@pytest.mark.parametrize("settings", [{"split_qkv": True}, {"version": "0.2.2", "lr": 0.5}], ids=["split", "0.2"])
def test_jobs_that_train_the_query_key_and_value_apart(settings, tmp_path):
    result = shardflow.reshape(cases.root_of(ZERO), tmp_path / "out", format="torchtitan", format_settings=settings)
    assert [warning for warning in result.warnings if "2 parameter groups" in warning]

    def wanted(kind):
        tensors = llama_in_titan(cases.expected(ZERO, kind), fused=False)
        return {name.replace("qkv_linear.", "") if "lr" in settings else name: t for name, t in tensors.items()}

    state, head = dcp.load(tmp_path / "out"), "output.weight" if "lr" in settings else "lm_head.weight"
    weights = wanted("fp32") | {head: wanted("fp32")["tok_embeddings.weight"]}
    assert_holds(state, weights, {moment: wanted(moment) for moment in MOMENTS})
    assert state["lr_scheduler"].get("base_lrs") == ([0.5] if "lr" in settings else None)
    shardflow.reshape(tmp_path / "out", tmp_path / "newer", format="torchtitan", format_settings={"version": 0.3})
    fused = llama_in_titan(cases.expected(ZERO, "exp_avg"), fused=True)
    assert_same_bits(moments_in(dcp.load(tmp_path / "newer"), "exp_avg"), fused)


@pytest.mark.slow
def test_another_size_keeps_the_data_position_for_the_way_back(llama, tmp_path):
    result = shardflow.reshape(llama, tmp_path / "three", dp=3)
    assert "exclude_from_loading dataloader" in result.warnings[0]
    state, saved = dcp.load(tmp_path / "three"), dcp.load(llama)
    assert state["dataloader"].keys() == {"world_size", "dp_rank_0", "dp_rank_1", "dp_rank_2"}
    assert state["train_state"] == {"step": 3, "ntokens_seen": 96}
    assert shardflow.verify(llama, tmp_path / "three").equal
    shardflow.reshape(tmp_path / "three", tmp_path / "back", dp=2)
    assert plain(dcp.load(tmp_path / "back")) == plain(saved)
    kept = shardflow.reshape(llama, tmp_path / "chunks", dp=3, format="dcp", dry_run=True)
    assert "exclude_from_loading dataloader" in kept.warnings[0]


@pytest.mark.slow
def test_an_optimizer_that_torchtitan_lacks_is_refused_or_left_out(llama, tmp_path):
    weights = load_file(LLAMA / "hf_expected.safetensors")
    states = {name: {"momentum_buffer": tensor + 1} for name, tensor in weights.items()}
    optimizer = {"state": states, "param_groups": [{"params": list(weights), "lr": 0.1, "momentum": 0.9}]}
    source = dcp.save({"model": weights, "optimizer": optimizer}, tmp_path / "source")
    shutil.copy(LLAMA / "hf_config.json", source / "config.json")
    with pytest.raises(shardflow.CheckpointError, match=r"(?s)Adam.*weights_only=true"):
        shardflow.reshape(source, tmp_path / "out", format="torchtitan")
    for one in (source, llama):
        settings = {"weights_only": True}
        shardflow.reshape(one, tmp_path / "out", format="torchtitan", format_settings=settings, overwrite=True)
        assert_holds(dcp.load(tmp_path / "out"), under("fp32", recorded(LLAMA)[0]), {})
    with pytest.raises(shardflow.UsageError, match=r"0\.2 or 0\.3"):
        shardflow.reshape(source, tmp_path / "out", format="torchtitan", format_settings={"version": "1"})


def test_another_size_gets_a_loader_of_that_size(llama, tmp_path):
    assert "exclude_from_loading dataloader" in shardflow.reshape(llama, tmp_path, dp=3).warnings[0]
    loader = {"world_size": 0, "dp_rank_2": None}
    with pytest.warns(UserWarning, match="single process"):
        torch.distributed.checkpoint.load({"dataloader": loader}, checkpoint_id=tmp_path)
    assert (loader["world_size"], pickle.loads(loader["dp_rank_2"])) == (3, {})


def test_a_bias_that_torchtitan_would_pass_over_is_warned_of(tmp_path):
    weights, config = load_file(LLAMA / "hf_expected.safetensors"), json.loads((LLAMA / "hf_config.json").read_text())
    weights |= {name.replace("weight", "bias"): t[:, 0].clone() for name, t in weights.items() if "self_attn" in name}
    (hub := tmp_path / "hub").mkdir()
    save_file(weights, hub / "model.safetensors")
    (hub / "config.json").write_text(json.dumps(config | {"attention_bias": True}))
    (warning,) = shardflow.reshape(hub, tmp_path / "out", format="torchtitan", dry_run=True).warnings
    assert "has biases" in warning


@pytest.mark.slow
def test_deepspeed_gets_transformers_names_unasked(llama, tmp_path):
    shardflow.reshape(llama, tmp_path, zero_stage=2, dp=1)
    assert_same_bits(READERS["deepspeed"](tmp_path)["fp32"], load_file(LLAMA / "hf_expected.safetensors"))
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == "llama"
