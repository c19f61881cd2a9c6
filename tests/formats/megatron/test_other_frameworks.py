"""A run goes from DeepSpeed, FSDP or verl to Megatron and back, with its optimizer."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

import shardflow
from shardflow.errors import CheckpointError
from tests.conversion.test_conversions import table
from tests.support import cases, rank_files
from tests.support.cases import assert_same_bits, load_folder
from tests.support.hub import TORCH_NATIVE
from tests.support.megatron import CASES, assert_verifies, printed_flags, recorded
from tests.support.paths import TESTS

TRAINER, MOE = "hf_trainer_z3_bf16_dp2", CASES / "qwen3_moe_ep2_dp2"
MOMENTS = ("exp_avg", "exp_avg_sq")


def state_of(source, folder, with_optimizer=True):
    """Masters and moments under the hub's names."""
    shardflow.export(source, folder, hf="auto", with_optimizer=with_optimizer)
    return load_folder(folder) | load_folder(folder / "optimizer")


def live_state(folder):
    """What a job that is not Megatron's held, in the same form."""
    live = load_file(folder / "expected.safetensors").items()
    return {key.removeprefix("fp32/"): tensor for key, tensor in live if key.startswith(("fp32/", "exp_avg"))}


def llama_as(kind, folder):
    """The Trainer's Llama in one of the formats of the manual's table."""
    root, name = cases.root_of(TRAINER), kind.split()[0].lower()
    if name in ("safetensors", "torch"):
        shardflow.export(root, folder, format=name, with_optimizer="optimizer" in kind)
    else:
        shardflow.reshape(root, folder, format=name)
    return folder


@pytest.mark.parametrize(("kind", "cell"), [(kind, cell) for kind, target, cell in table() if target == "megatron"])
def test_megatron_s_column_of_the_table(kind, cell, tmp_path):
    options, wanted = {}, live_state(cases.DATA / TRAINER)
    if kind == "safetensors_shards":
        case = TORCH_NATIVE / "titan_qwen3_moe_hf_shards"
        source, wanted = case / "checkpoint/step-3/sharded", load_file(case / "hf_expected.safetensors")
        options = {"model_config": case / "hf_config.json"}
    elif kind == "verl":
        source, wanted = rank_files.actor_of(rank_files.FLAT), live_state(rank_files.FLAT)
    else:
        source = cases.root_of(TRAINER) if kind == "DeepSpeed" else llama_as(kind, tmp_path / "source")
    shardflow.reshape(source, tmp_path / "out", format="megatron", **options)
    assert bool(shardflow.inspect(tmp_path / "out").param_groups) == (cell == "all")
    wanted = {name: tensor for name, tensor in wanted.items() if cell == "all" or "/" not in name}
    assert_same_bits(state_of(tmp_path / "out", tmp_path / "back", cell == "all"), wanted)
    assert kind == "Megatron" or shardflow.verify(source, tmp_path / "out").tensors >= len(wanted)


@pytest.mark.parametrize("target", [target for kind, target, cell in table() if (kind, cell) == ("Megatron", "all")])
def test_megatron_s_row_of_the_table(target, tmp_path):
    source, out = MOE / "checkpoint", tmp_path / "out"
    if target in ("safetensors", "torch"):
        shardflow.export(source, out, hf="auto", format=target, with_optimizer=True)
    else:
        shardflow.reshape(source, out, format=target, **{"hf": "auto"} if target != "megatron" else {})
    assert shardflow.inspect(out).format == ("dcp" if target == "torchtitan" else target)
    assert_verifies(source, out)
    shardflow.reshape(out, tmp_path / "again", format="megatron", layer_spec="te")
    shardflow.export(tmp_path / "again", tmp_path / "keys", with_optimizer=True)
    found = {f"fp32/{name}": tensor for name, tensor in load_folder(tmp_path / "keys").items()}
    wanted = {key: tensor for key, tensor in recorded(MOE)[0].items() if not key.startswith("weight/")}
    assert_same_bits(found | load_folder(tmp_path / "keys" / "optimizer"), wanted)


@pytest.mark.parametrize("own_groups", [False, True], ids=["the usual two groups", "one group"])
def test_torch_goes_on_with_a_megatron_run(own_groups, tmp_path):
    import torch.distributed.checkpoint as dcp
    import transformers
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    config = transformers.AutoConfig.for_model(**json.loads((MOE / "hf_config.json").read_text()))
    model = transformers.AutoModelForCausalLM.from_config(config)
    named = dict(model.named_parameters())
    groups = [[name for name in named if (named[name].dim() > 1) == decayed] for decayed in (True, False)]
    options = {}
    if own_groups:
        groups, options = [list(named)], {"param_groups": tmp_path / "groups.json"}
        options["param_groups"].write_text(json.dumps([{"params": groups[0], "weight_decay": 0.1}]))
    shardflow.reshape(MOE / "checkpoint", tmp_path / "out", hf="auto", format="dcp", **options)
    assert [group["params"] for group in shardflow.inspect(tmp_path / "out").param_groups] == groups

    optimizer = torch.optim.AdamW([{"params": [named[name] for name in names]} for names in groups])
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1.0)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    with pytest.warns(UserWarning):
        dcp.load(state, checkpoint_id=tmp_path / "out")
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    held, live = optimizer.state[named["model.layers.0.mlp.experts.gate_up_proj"]], recorded(MOE)[0]
    wanted = {kind: live[f"{kind}/decoder.layers.mlp.experts.experts.linear_fc1.weight"][0] for kind in MOMENTS}
    assert_same_bits({kind: held[kind] for kind in MOMENTS}, wanted)
    assert held["step"] == 3
    assert [group["weight_decay"] for group in optimizer.param_groups] == [0.1, 0.0][: len(groups)]


def test_the_step_and_the_count_of_samples_come_along(tmp_path):
    result = shardflow.reshape(cases.root_of(TRAINER), tmp_path, format="megatron")
    assert (tmp_path / "latest_checkpointed_iteration.txt").read_text() == "4"
    common = torch.load(tmp_path / "iter_0000004" / "common.pt", weights_only=False)
    samples = cases.load(cases.model_file(cases.root_of(TRAINER) / "global_step4", 0))["global_samples"]
    assert common["args"].consumed_train_samples == common["opt_param_scheduler"]["num_steps"] == samples
    assert "--override-opt-param-scheduler" in printed_flags(result)
    assert not {"global_steps", "global_samples"} & set(result.left_out)
    assert shardflow.read_tensor(tmp_path, "decoder.final_layernorm.weight", role="weight").dtype == torch.bfloat16


def test_parameters_that_were_trained_differently_are_fused_only_without_their_optimizer(tmp_path):
    names = [name for group in shardflow.inspect(cases.root_of(TRAINER)).param_groups for name in group["params"]]
    groups = [{"params": names[:2], "weight_decay": 0.1}, {"params": names[2:], "weight_decay": 0.0}]
    (tmp_path / "groups.json").write_text(json.dumps(groups))
    source, options = llama_as("DCP", tmp_path / "source"), {"param_groups": tmp_path / "groups.json"}
    with pytest.raises(CheckpointError, match="different parameter groups"):
        shardflow.reshape(source, tmp_path / "out", format="megatron", **options)
    shardflow.reshape(source, tmp_path / "out", format="megatron", format_settings={"weights_only": True}, **options)
    assert_same_bits(state_of(tmp_path / "out", tmp_path / "back", False), cases.expected(TRAINER, "fp32"))


def run_trainer(resume, out, **job):
    job |= {"resume": str(resume), "out": str(out), "dp": 2, "stage": 2}
    command = [sys.executable, TESTS / "oracle" / "run_trainer.py", json.dumps([job])]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads((out / "case.json").read_text())


@pytest.mark.slow
def test_a_zero_2_run_of_the_trainer_goes_to_megatron_and_back(megatron, tmp_path):
    shardflow.reshape(cases.root_of(TRAINER), tmp_path / "checkpoint-4", zero_stage=2)
    first = run_trainer(tmp_path / "checkpoint-4", tmp_path / "run", save_at=5)
    source = tmp_path / "run" / "checkpoint-5"
    wanted = state_of(source, tmp_path / "wanted")

    result = shardflow.reshape(source, tmp_path / "start", format="megatron", pp=2)
    job = ["--model", "bare", "--spec", "te_layout", "--tied", "--pp", 2, "--no-hf", "--resume", tmp_path / "start"]
    _, facts = megatron.run(tmp_path / "job", *job, "--save", "--", *printed_flags(result))
    assert (facts["step"], facts["weights_match_masters"]) == (5, True)
    shardflow.reshape(tmp_path / "job" / "checkpoint", tmp_path / "saved", hf="auto", zero_stage=2, dp=2)
    assert_same_bits(state_of(tmp_path / "saved", tmp_path / "found"), wanted)

    back = tmp_path / "checkpoint-5"
    shardflow.reshape(tmp_path / "start", back, hf="auto", format="deepspeed", zero_stage=2, dp=2)
    assert_verifies(source, back)
    second = run_trainer(back, tmp_path / "resumed")
    assert_same_bits(live_state(tmp_path / "resumed"), wanted)
    assert (second["step"], second["losses"]) == (5, pytest.approx(first["losses"], abs=0.02))
