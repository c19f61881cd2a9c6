"""Reshapes, and real Megatron resuming from them."""

from dataclasses import replace

import pytest

import shardflow
from shardflow.checkpoint.model import ParameterGroup
from shardflow.checkpoint.training import TrainingState
from shardflow.errors import UsageError
from shardflow.formats.megatron import writer
from tests.support.cases import assert_same_bits
from tests.support.megatron import CASES, assert_reads_as, printed_flags, recorded
from tests.support.oracle import slow

MOE = "qwen3_moe_ep2_dp2"


def assert_resumes(megatron, case, folder, sizes, *options):
    result = shardflow.reshape(case / "checkpoint", folder / "reshaped", **sizes)
    printed = printed_flags(result)
    arguments = [part for axis, size in sizes.items() if axis != "stage_starts" for part in (f"--{axis}", size)]
    arguments += ["--like", case, "--resume", folder / "reshaped", "--no-hf", "--vpp", 1, "--format", "torch_dist"]
    tensors, facts = megatron.run(folder / "resumed", *arguments, *options, "--", *printed)
    wanted, saved = recorded(case)
    assert_same_bits(tensors, wanted)
    for key in ("step", "lr_scheduler", "consumed_train_samples"):
        assert facts[key] == saved[key]
    assert {group["step"] for group in facts["param_groups"]} == {3}
    if facts["padded_vocab_size"] == saved["padded_vocab_size"]:
        assert facts["next_losses"] == pytest.approx(saved["next_losses"], abs=0.02)


@pytest.mark.parametrize(
    ("case", "sizes"),
    [
        pytest.param("llama_tied_tp2_pp2", {"tp": 1, "pp": 1, "dp": 2}, id="TP and PP down, DP up"),
        slow(MOE, {"dp": 1, "ep": 1}, id="DP and EP down"),
        slow(MOE, {"dp": 4, "ep": 4}, id="DP and EP up"),
        slow("qwen3_dp3_buckets", {"tp": 2, "pp": 2, "dp": 1}, id="TP and PP up"),
        slow("v0.14.0_qwen3_tp2_dp2", {"dp": 1}, id="from 0.14"),
        slow("legacy_qwen2_tp2_pp2", {"pp": 1}, id="from legacy"),
        slow("qwen3_plain_tp2", {"tp": 1}, id="from the plain optimizer"),
        slow("llama_virtual_uneven_pp2", {"pp": 2, "stage_starts": "0,2"}, id="uneven stages"),
    ],
)
def test_megatron_resumes(case, sizes, megatron, tmp_path):
    assert_resumes(megatron, CASES / case, tmp_path, sizes)


@pytest.mark.slow
def test_megatron_resumes_after_a_change_of_every_size(megatron, tmp_path):
    megatron.run(tmp_path / "job", "--no-hf", "--model", "qwen3_moe", "--dp", 2, "--ep", 2)
    assert_resumes(megatron, tmp_path / "job", tmp_path, {"tp": 2, "pp": 2, "dp": 1, "ep": 1})


@pytest.mark.slow
@pytest.mark.parametrize(
    "job",
    [
        "--model deepseek_v3 --spec te_layout --tp 2 --ep 2 --etp 1",
        "--model qwen2_moe --dtype fp32 --pp 2 --vpp 2 --layers 4",
        "--model qwen2 --format torch --optimizer plain --dtype fp16",
        "--model qwen3 --format torch --dp 2 -- --overlap-grad-reduce --ddp-bucket-size 300",
    ],
)
def test_other_jobs_are_read(job, megatron, tmp_path):
    tensors, _ = megatron.run(tmp_path / "job", "--no-hf", *job.split())
    assert_reads_as(tmp_path / "job" / "checkpoint", tensors, tmp_path)


@pytest.mark.parametrize("case", [MOE, "legacy_qwen2_tp2_pp2"])
def test_a_reshape_holds_the_same_state(case, tmp_path):
    source = CASES / case / "checkpoint"
    shardflow.reshape(source, tmp_path / "out", tp=2, pp=1, ep=1)
    assert_reads_as(tmp_path / "out", recorded(CASES / case)[0], tmp_path)
    assert not shardflow.verify(source, tmp_path / "out").differences
    assert vars(shardflow.inspect(tmp_path / "out").topology)["tp"] == 2
    assert shardflow.reshape(source, tmp_path / "out", tp=2, pp=1, ep=1).status == "unchanged"


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"tp": 3}, "4 attention heads"),
        ({"format_settings": {"etp": 5}}, "cannot be split 5 ways"),
        ({"pp": 3}, "1 layers"),
        ({"ep": 3}, "4 experts"),
        ({"ep": 4, "dp": 2}, "multiple of 4"),
    ],
)
def test_sizes_that_do_not_fit_are_refused(sizes, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        shardflow.reshape(CASES / MOE / "checkpoint", tmp_path / "out", **sizes)


@pytest.mark.slow
def test_megatron_resumes_from_another_framework_s_groups(megatron, monkeypatch, tmp_path):
    def as_from_torch(source, target, settings, config, lay_out=writer.lay_out_megatron):
        adamw = {"lr": 0.003, "initial_lr": 0.004, "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0.1}
        groups = [ParameterGroup([name for group in source.groups for name in group.names], adamw)]
        known = ("num_layers", "hidden_size", "num_attention_heads", "vocab_size", "make_vocab_size_divisible_by")
        foreign = replace(source, format="dcp", native=None, groups=groups, training=TrainingState(global_batch=12))
        return lay_out(
            replace(foreign, architecture={key: source.architecture[key] for key in known}), target, settings, config
        )

    monkeypatch.setattr(writer, "lay_out_megatron", as_from_torch)
    result = shardflow.reshape(CASES / MOE / "checkpoint", tmp_path / "out", ep=2)
    printed = printed_flags(result)
    job = ("--like", CASES / MOE, "--resume", tmp_path / "out", "--no-hf")
    tensors, facts = megatron.run(tmp_path / "resumed", *job, "--", *printed)
    assert_same_bits(tensors, recorded(CASES / MOE)[0])
    assert (facts["step"], facts["consumed_train_samples"], facts["lr_scheduler"]["num_steps"]) == (3, 36, 36)


def test_a_sound_optimizer_can_be_left_out(tmp_path):
    shardflow.reshape(CASES / MOE / "checkpoint", tmp_path / "out", format_settings={"weights_only": True})
    assert set(shardflow.inspect(tmp_path / "out").size_by_role) == {"weight"}
