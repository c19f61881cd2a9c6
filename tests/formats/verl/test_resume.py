"""Real verl resumes from reshaped rank files, with the state that it had when it saved."""

import json

import pytest
import torch
from safetensors.torch import load_file

import shardflow
from tests.support import cases
from tests.support.oracle import SCRIPT, slow, start_oracle
from tests.support.rank_files import FLAT, FSDP2, ORIGINAL, actor_of, recorded


@pytest.fixture(scope="module")
def verl(tmp_path_factory):
    with start_oracle(tmp_path_factory.mktemp("verl"), SCRIPT.with_name("make_fsdp_rank_files.py")) as oracle:
        yield oracle


def assert_resumes(verl, case, folder, dp, *flags):
    tensors, facts = verl.run(folder.with_name("resumed"), "--like", case, "--resume", folder, "--dp", dp, *flags)
    wanted = json.loads((case / "case.json").read_text())
    cases.assert_same_bits(tensors, recorded(case))
    for key in ("step", "adam_steps", "param_groups"):
        assert facts[key] == wanted[key]
    assert facts["next_losses"] == pytest.approx(wanted["next_losses"], abs=1e-4)


@pytest.mark.parametrize(
    ("case", "dp", "replicas", "settings", "flags"),
    [
        pytest.param(FSDP2, 3, 1, {}, (), id="fsdp2-2x2-to-3"),
        slow(FSDP2, 6, 2, {}, (), id="fsdp2-2x2-to-2x3"),
        slow(FSDP2, 2, 2, {}, (), id="fsdp2-2x2-to-2x1"),
        slow(FSDP2, 1, 1, {}, (), id="fsdp2-2x2-to-1"),
        slow(FSDP2, 3, 1, {"fsdp_version": 1}, ("--fsdp", 1), id="fsdp2-to-fsdp1"),
        slow(FLAT, 2, 1, {}, (), id="fsdp1-3-to-2"),
        slow(FLAT, 6, 1, {}, (), id="fsdp1-3-to-6"),
        slow(FLAT, 4, 2, {}, (), id="fsdp1-3-to-2x2"),
        slow(FLAT, 1, 1, {}, (), id="fsdp1-3-to-1"),
        slow(FLAT, 2, 1, {"fsdp_version": 2}, ("--fsdp", 2), id="fsdp1-to-fsdp2"),
        slow(ORIGINAL, 3, 1, {"param_dtype": "fp32"}, (), id="sharded-tensors-2-to-3"),
        slow(ORIGINAL, 1, 1, {}, (), id="sharded-tensors-2-to-1"),
    ],
)
def test_verl_resumes_at_another_size(verl, tmp_path, case, dp, replicas, settings, flags):
    shardflow.reshape(actor_of(case), tmp_path / "out", dp=dp, replicas=replicas, format_settings=settings)
    assert_resumes(verl, case, tmp_path / "out", dp, "--fsdp-size", dp // replicas, *flags)
    assert shardflow.verify(actor_of(case), tmp_path / "out").equal


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "--fsdp 1 --dp 4 --fsdp-size 2 --tied",
        "--fsdp 1 --dp 1 --model qwen3",
        "--fsdp 1 --dp 2 --use-orig-params --dim 12 --model qwen3_moe",
        "--fsdp 1 --dp 2 --lora all --tied",
        "--fsdp 1 --dp 2 --lora only",
        "--fsdp 2 --dp 2 --lora all",
        "--fsdp 2 --dp 2 --lora only",
    ],
)
def test_what_verl_saves_is_exported_and_resumed(verl, tmp_path, flags):
    case = tmp_path / "case"
    verl.run(case, *flags.split())
    shardflow.export(actor_of(case), tmp_path / "export", with_optimizer=True)
    states = cases.load_folder(tmp_path / "export/optimizer")
    cases.assert_same_bits(states, {key: t for key, t in recorded(case).items() if not key.startswith("fp32/")})
    if "--lora" in flags:
        adapter = load_file(tmp_path / "export/adapter_model.safetensors")
        cases.assert_same_bits(adapter, load_file(case / "hf_expected.safetensors"))
        assert json.loads((tmp_path / "export/adapter_config.json").read_text())["lora_alpha"] == 6
    shardflow.reshape(actor_of(case), tmp_path / "out", dp=3)
    assert_resumes(verl, case, tmp_path / "out", 3, "--fsdp-size", -1)


@pytest.mark.slow
@pytest.mark.parametrize(("through", "fsdp", "replicas"), [("dcp", 2, 2), ("deepspeed", 1, 1), ("deepspeed", 2, 1)])
def test_verl_resumes_from_another_format(verl, tmp_path, through, fsdp, replicas):
    stage = {"zero_stage": 3} if through == "deepspeed" else {}
    shardflow.reshape(actor_of(FSDP2), tmp_path / "other", format=through, dp=3, **stage)
    options = {"dp": 2 * replicas, "replicas": replicas, "format_settings": {"fsdp_version": fsdp}}
    shardflow.reshape(tmp_path / "other", tmp_path / "out", format="verl", **options)
    assert_resumes(verl, FSDP2, tmp_path / "out", 2 * replicas, "--fsdp-size", 2, "--fsdp", fsdp)
    steps = torch.load(tmp_path / f"out/extra_state_world_size_{2 * replicas}_rank_1.pt")["lr_scheduler"]["last_epoch"]
    assert steps == 3


@pytest.mark.slow
@pytest.mark.parametrize(("model", "fsdp"), [("qwen3_moe", 1), ("mixtral", 2)])
def test_verl_resumes_from_an_export_under_the_hub_s_names(verl, tmp_path, model, fsdp):
    case = tmp_path / "case"
    verl.run(case, "--model", model, "--tied")
    shardflow.export(actor_of(case), tmp_path / "hub", hf="auto", with_optimizer=True)
    cases.assert_same_bits(cases.load_folder(tmp_path / "hub"), load_file(case / "hf_expected.safetensors"))
    shardflow.reshape(tmp_path / "hub", tmp_path / "out", format="verl", dp=3, format_settings={"fsdp_version": fsdp})
    assert_resumes(verl, case, tmp_path / "out", 3, "--fsdp", fsdp)
