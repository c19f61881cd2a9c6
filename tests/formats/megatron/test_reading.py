"""Checkpoints that real Megatron saved, read back as the tensors that were live in the job."""

import json
import shutil

import pytest
import yaml

import shardflow
from shardflow.errors import CheckpointError, IncompleteCheckpointError
from shardflow.formats.megatron.architecture import read_architecture, stage_layers
from shardflow.storage.urls import open_store
from shardflow.sweeping.candidates import find_candidates
from tests.support import cases
from tests.support.megatron import CASES, assert_reads_as, recorded

CORRUPT = "llama_corrupt_optimizer"
SOUND = sorted(case.name for case in CASES.iterdir() if case.name != CORRUPT)
TRACKER, ITERATION = "latest_checkpointed_iteration.txt", "iter_0000003"


def copy_of(case, folder):
    return shutil.copytree(CASES / case / "checkpoint", folder / "source")


@pytest.mark.parametrize("case", SOUND)
def test_weights_masters_and_moments_are_the_jobs_own(case, tmp_path):
    source, (tensors, facts) = CASES / case / "checkpoint", recorded(CASES / case)
    assert_reads_as(source, tensors, tmp_path)
    info = shardflow.inspect(source / ITERATION)
    assert (info.format, info.step, info.warnings) == ("megatron", 3, ())
    assert vars(info.topology) == {axis: facts[axis] for axis in ("pp", "tp", "dp")}
    assert (info.expert_parallel_size or 1, info.architecture["layernorm_epsilon"]) == (facts["ep"], 1e-6)
    for group in info.param_groups:
        assert {"norm" in name or name.endswith("bias") for name in group["params"]} == {group["wd_mult"] == 0}
    assert shardflow.validate(source, deep=True).valid


def test_state_that_megatron_saved_corrupt_is_refused_and_the_weights_are_not(tmp_path):
    source, tensors = CASES / CORRUPT / "checkpoint", recorded(CASES / CORRUPT)[0]
    weights = {key: tensor for key, tensor in tensors.items() if key.startswith("weight/")}
    with pytest.raises(CheckpointError, match="saves corrupt fully_reshardable state"):
        shardflow.export(source, tmp_path / "refused", with_optimizer=True)
    with pytest.raises(CheckpointError, match="weights_only=true"):
        shardflow.reshape(source, tmp_path / "refused", pp=1)
    assert_reads_as(source, weights, tmp_path / "a")
    shardflow.reshape(source, tmp_path / "alone", pp=1, format_settings={"weights_only": True})
    assert_reads_as(tmp_path / "alone", weights, tmp_path / "b")


def test_masters_that_are_not_the_weights_are_refused(tmp_path):
    source = copy_of("legacy_qwen2_tp2_pp2", tmp_path)
    ranks = source / ITERATION
    shutil.copy(ranks / "mp_rank_00_001" / "distrib_optim.pt", ranks / "mp_rank_01_001")
    with pytest.raises(CheckpointError, match=r"optimizer .* cannot be used"):
        shardflow.export(source, tmp_path / "out", with_optimizer=True)


def test_an_export_of_weights_needs_no_optimizer_file(tmp_path):
    source = copy_of("legacy_qwen2_tp2_pp2", tmp_path)
    (source / ITERATION / "mp_rank_01_001" / "distrib_optim.pt").write_bytes(b"damaged")
    assert shardflow.export(source, tmp_path / "out").status == "written"


def test_an_export_in_fp32_is_verified_against_the_weights_and_not_the_masters(tmp_path):
    source = CASES / "qwen3_dp3_buckets" / "checkpoint"
    shardflow.export(source, tmp_path, dtype="fp32")
    assert not shardflow.verify(source, tmp_path).differences


@pytest.mark.parametrize(
    ("case", "lost"),
    [("legacy_qwen2_tp2_pp2", "mp_rank_01_001/model_optim_rng.pt"), ("qwen3_dp3_buckets", "__1_0.distcp")],
)
def test_a_missing_file_is_named(case, lost, tmp_path):
    source = copy_of(case, tmp_path)
    (source / ITERATION / lost).unlink()
    with pytest.raises(IncompleteCheckpointError, match=lost):
        shardflow.validate(source)


@pytest.mark.parametrize(("inner", "beside"), [("weights", "context"), ("dist_ckpt", "huggingface")])
def test_the_folders_of_nemo_and_verl(inner, beside, tmp_path):
    case, source = CASES / "qwen3_dp3_buckets", tmp_path / "run" / "step_3"
    shutil.copytree(case / "checkpoint" / ITERATION, source / inner)
    (source / beside).mkdir()
    assert_reads_as(source, recorded(case)[0], tmp_path)
    assert shardflow.inspect(source / inner).format == "megatron"
    assert [one.path for one in find_candidates(open_store(str(source.parent), {}))[0][0]] == ["step_3"]


def test_a_dcp_folder_with_a_metadata_json_of_its_own_is_still_dcp(tmp_path):
    source = shutil.copytree(cases.root_of("fsdp2_dcp_fp32_dp3"), tmp_path / "source")
    (source / "metadata.json").write_text(json.dumps({"step": 3}))
    assert shardflow.inspect(source).format == "dcp"


@pytest.mark.parametrize("case", ["qwen3_moe_ep2_dp2", "legacy_qwen2_tp2_pp2"])
def test_migrations_and_sweeps_follow_the_tracker_file(case, tmp_path):
    source = copy_of(case, tmp_path)
    (source / TRACKER).write_bytes(b"3\r\n")
    shardflow.migrate(source, tmp_path / "copy")
    assert (tmp_path / "copy" / TRACKER).read_bytes() == b"3\r\n"
    assert not shardflow.verify(tmp_path / "copy").differences
    assert not shardflow.verify(source, tmp_path / "copy").differences
    ((found,),) = find_candidates(open_store(str(source), {}))[0]
    assert (found.tag, found.format, found.step) == (ITERATION, "megatron", 3)

    next(path for path in sorted((source / ITERATION).rglob("*")) if path.suffix in (".pt", ".distcp")).unlink()
    with pytest.raises(CheckpointError):
        shardflow.migrate(source, tmp_path / "second")
    assert not (tmp_path / "second" / TRACKER).exists()


def test_bridge_s_settings_get_megatron_s_names(tmp_path):
    model = {"num_moe_experts": 8, "gated_linear_unit": True, "share_embeddings_and_output_weights": False}
    model |= {"activation_func": {"_target_": "torch.nn.functional.silu"}, "layernorm_epsilon": 1e-06}
    (tmp_path / "run_config.yaml").write_text(yaml.safe_dump({"model": model}))
    root = open_store(str(tmp_path), {})
    found = read_architecture(root, None, [root.stat("run_config.yaml")])
    wanted = {"num_experts": 8, "swiglu": True, "untie_embeddings_and_output_weights": True, "layernorm_epsilon": 1e-6}
    assert {key: found[key] for key in wanted} == wanted


@pytest.mark.parametrize(
    ("settings", "layers", "counts"),
    [
        ({"pipeline_model_parallel_layout": "Et*3|(tt|)*2,tmL"}, 8, [3, 2, 2, 1]),
        ({"decoder_first_pipeline_num_layers": 1, "decoder_last_pipeline_num_layers": 2}, 9, [1, 3, 3, 2]),
        (
            {"account_for_embedding_in_pipeline_split": True, "account_for_loss_in_pipeline_split": True},
            6,
            [1, 2, 2, 1],
        ),
    ],
)
def test_uneven_stages(settings, layers, counts):
    assert list(map(len, stage_layers(settings | {"pipeline_model_parallel_size": 4}, layers))) == counts
