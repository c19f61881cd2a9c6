"""From a checkpoint and a cluster file to a job that resumes."""

import dataclasses
import inspect
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

import shardflow
from shardflow.checkpoint.topology import Topology
from shardflow.conversion import stages
from shardflow.formats.deepspeed.config import Config
from shardflow.options.formats import Reshape
from shardflow.placement.cluster.files import read_cluster
from shardflow.placement.traffic.estimate import Model, Training, estimated_traffic
from shardflow.relaunching import job_config
from shardflow.relaunching.sizes import choose_sizes
from tests.support import cases
from tests.support.buckets import download, upload
from tests.support.cases import files_in, root_of
from tests.support.clusters import cluster_file, op, ops_file, volumes
from tests.support.paths import TESTS

CASE = "z2_fp32_dp4"
THREE_GPUS = [{"name": "a", "address": "127.0.0.1"}, {"name": "b", "busy": 0}]
BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")


def relaunch(folder, gpus=3, case=CASE, **options):
    cluster = cluster_file(folder, ["a"], gpus)
    return shardflow.relaunch(root_of(case), folder / "next", cluster=cluster, **options)


def config_in(folder):
    return json.loads((folder / "next" / "launch" / "ds_config.json").read_text())


def given_config(folder, **values):
    (folder / "given.json").write_text(json.dumps(values))
    return folder / "given.json"


def start(commands, log):
    """Each command is one host's, and all of a host's processes end with it."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with log.open("w") as output:
        options = {"stdout": output, "stderr": output, "start_new_session": True}
        environment = os.environ | {"PATH": path, "DS_ACCELERATOR": "cpu"}
        started = [subprocess.Popen(command, env=environment | own, **options) for command, own in commands]
        try:
            assert all(process.wait(400) == 0 for process in started), log.read_text()[-4000:]
        finally:
            for process in started:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.parametrize(
    ("launcher", "hosts"),
    [
        pytest.param("rank", THREE_GPUS, id="rank-2-hosts"),
        pytest.param(
            "deepspeed", [THREE_GPUS[0] | {"gpus": 4, "busy": 1}], marks=pytest.mark.slow, id="deepspeed-1-host"
        ),
        pytest.param("deepspeed", THREE_GPUS, marks=pytest.mark.slow, id="deepspeed-2-hosts"),
    ],
)
def test_a_job_saved_at_dp_4_resumes_at_dp_3_from_the_output_alone(launcher, hosts, tmp_path):
    result = shardflow.relaunch(root_of(CASE), tmp_path / "next", cluster=cluster_file(tmp_path, hosts))
    script = ["bash", tmp_path / "next" / "launch" / f"{launcher}.sh"]
    job = [TESTS / "oracle" / "resume_job.py", cases.DATA / CASE, tmp_path / "next", tmp_path]
    placed = [rank.host for rank in result.placement.ranks]
    if launcher == "rank":
        own = [{"SHARDFLOW_HOST": host, "RANK": str(rank)} for rank, host in enumerate(placed)]
        start([([*script, sys.executable, *job], variables) for variables in own], tmp_path / "log")
    else:
        start([([*script, *job], {"SHARDFLOW_HOST": host}) for host in set(placed)], tmp_path / "log")

    cases.assert_same_bits(
        load_file(tmp_path / "state-0.safetensors"), load_file(cases.DATA / CASE / "expected.safetensors")
    )
    ranks = [json.loads((tmp_path / f"rank-{rank}.json").read_text()) for rank in range(3)]
    assert [rank["host"] for rank in ranks] == placed
    assert (ranks[0]["steps"], ranks[0]["samples"]) == (6, 72)
    assert ranks[0]["losses"] == pytest.approx(cases.describe(CASE)["next_losses"], rel=1e-5)


@pytest.mark.parametrize(
    ("gpus", "options", "dp", "batch", "warning"),
    [
        (3, {}, 3, (12, 2, 2), None),
        (1, {}, 1, (12, 3, 4), None),
        (6, {}, 6, (12, 2, 1), None),
        (5, {}, 4, (12, 3, 1), "takes 4 of the 5 free GPUs.* --global-batch 10 or --global-batch 15"),
        (5, {"global_batch": 15}, 5, (15, 3, 1), "from 12 to 15"),
        (5, {"dp": 2}, 2, (12, 3, 2), None),
        (8, {"free_devices": "1-3"}, 3, (12, 2, 2), None),
    ],
)
def test_the_topology_fits_and_the_micro_batch_never_grows(gpus, options, dp, batch, warning, tmp_path):
    result = relaunch(tmp_path, gpus, **options)
    assert shardflow.inspect(tmp_path / "next").topology == result.topology == Topology(dp=dp)
    assert tuple(config_in(tmp_path)[key] for key in BATCH_KEYS) == batch
    assert len(result.placement.ranks) == dp
    assert re.search(warning, result.warnings[0]) if warning else not result.warnings


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (
            {"dp": 5},
            shardflow.UsageError,
            "(?s)batch of 12 at DP 5.*--global-batch 10 .*--global-batch 15 .*--dp 4 keeps",
        ),
        ({"dp": 5, "global_batch": 16}, shardflow.UsageError, "--global-batch 15 "),
        ({"dp": 6}, shardflow.PlacementError, "DP 6 needs 6, and .* has 5 free GPUs"),
        ({"tp": 8}, shardflow.PlacementError, "TP 8 needs at least 8"),
        ({"global_batch": 0}, shardflow.UsageError, "--global-batch must be"),
        ({"format": "dcp"}, shardflow.UsageError, "--format must be deepspeed or universal"),
    ],
)
def test_what_cannot_be_relaunched_is_refused_before_anything_is_written(options, error, message, tmp_path):
    with pytest.raises(error, match=message):
        relaunch(tmp_path, 5, **options)
    assert not (tmp_path / "next").exists()


def test_a_stage_that_deepspeed_lacks_is_refused(tmp_path):
    (tmp_path / "ds.json").write_text('{"zero_optimization": {"stage": 4}}')
    with pytest.raises(shardflow.UsageError, match="asks for ZeRO stage 4"):
        relaunch(tmp_path, 2, ds_config=tmp_path / "ds.json")


@pytest.mark.parametrize(
    ("case", "gpus", "options", "sizes"),
    [
        ("pipe_z1_bf16opt_pp2_tp2_dp2", 14, {}, (2, 2, 3, 1)),
        ("pipe_z1_bf16opt_pp2_tp2_dp2", 3, {}, (1, 2, 1, 1)),
        ("pipe_z1_bf16opt_pp2_tp2_dp2", 6, {"tp": 1}, (2, 1, 3, 1)),
        ("llama_autotp_z1_bf16_tp2_dp2", 1, {}, (1, 1, 1, 1)),
        ("moe_z1_bf16_ep2_dp4", 3, {}, (1, 1, 2, 2)),
        ("moe_z1_bf16_ep2_dp4", 3, {"dp": 3}, (1, 1, 3, 1)),
    ],
)
def test_model_parallel_sizes_stay_while_they_fit(case, gpus, options, sizes, tmp_path):
    result = relaunch(tmp_path, gpus, case, **options)
    assert (result.topology, result.ep) == (Topology(*sizes[:3]), sizes[3])
    assert shardflow.inspect(tmp_path / "next").topology == result.topology
    assert len(result.placement.ranks) == result.topology.world_size
    for name, root in (("before", root_of(case)), ("after", tmp_path / "next")):
        shardflow.export(root, tmp_path / name)
    cases.assert_same_bits(cases.load_folder(tmp_path / "after"), cases.load_folder(tmp_path / "before"))


def test_whole_experts_are_shared_out_over_the_tp_ranks_too(tmp_path):
    old = Training(Topology(tp=2, dp=4), 1, 12, ep=4, whole_experts=True)
    sizes = choose_sizes(old, Reshape(), 12, read_cluster(str(cluster_file(tmp_path)), None, {}), None)
    assert (sizes.topology, sizes.ep, sizes.warnings) == (Topology(tp=2, dp=2), 4, [])
    model = Model(0, 0, experts=8, hidden=4, layers=1, expert_layers=1, precision="float32", sequence_length=1)
    sent = estimated_traffic(model, dataclasses.replace(old, topology=sizes.topology), None, "ring").sent
    assert sent[0, 2] == sent[0, 3] == 4 * (6 * 4 * 4) / 2 / 4  # all-to-alls × activations / TP / EP


def test_a_universal_checkpoint_is_loaded_as_one_and_relaunches_as_a_native_one(tmp_path):
    relaunch(tmp_path, format="universal")
    assert config_in(tmp_path)["checkpoint"] == {"load_universal": True}
    (tmp_path / "next").rename(tmp_path / "universal")
    shardflow.relaunch(tmp_path / "universal", tmp_path / "next", cluster=cluster_file(tmp_path))
    assert config_in(tmp_path)["checkpoint"] == {"load_universal": False}
    found = shardflow.inspect(tmp_path / "next")
    assert (found.format, found.zero_stage, found.topology.dp, found.global_batch_size) == ("deepspeed", 2, 4, 12)


def test_relaunch_has_the_flags_of_reshape_and_place():
    given = [
        set(inspect.signature(verb).parameters) for verb in (shardflow.reshape, shardflow.place, shardflow.relaunch)
    ]
    for_other_formats = set(inspect.get_annotations(Reshape)) - {"format"}
    assert (given[0] | given[1]) - given[2] == {"checkpoint", *for_other_formats}


def test_given_traffic_decides_the_size_and_must_match_it(tmp_path):
    ops = ops_file(tmp_path, [[op("send", peer=1)], []])
    with pytest.raises(shardflow.PlacementError, match="that of 2 ranks, but the new job has 3"):
        relaunch(tmp_path, ops=ops, dp=3)
    assert relaunch(tmp_path, ops=ops).topology == Topology(dp=2)
    assert volumes(tmp_path / "next" / "launch") == {(0, 1): 1200}


def test_a_given_config_decides_the_layout_and_keeps_what_the_trainer_fills_in(tmp_path):
    zero = {"stage": 1, "round_robin_gradients": True, "reduce_bucket_size": "auto"}
    given = given_config(
        tmp_path, zero_optimization=zero, gradient_clipping="auto", **dict.fromkeys(BATCH_KEYS, "auto")
    )
    relaunch(tmp_path, ds_config=given)
    written = {"zero_optimization": zero, "gradient_clipping": "auto", **dict(zip(BATCH_KEYS, (12, 2, 2), strict=True))}
    assert config_in(tmp_path) == written
    shardflow.reshape(
        root_of(CASE), tmp_path / "plain", dp=3, ds_config=tmp_path / "next" / "launch" / "ds_config.json"
    )
    assert files_in(tmp_path / "next" / "global_step3") == files_in(tmp_path / "plain" / "global_step3")


def test_a_config_without_zero_gets_the_runs_and_cannot_change_the_batch(tmp_path):
    result = relaunch(tmp_path, ds_config=given_config(tmp_path, train_batch_size=24, train_micro_batch_size_per_gpu=4))
    assert tuple(config_in(tmp_path)[key] for key in BATCH_KEYS) == (12, 4, 1)
    assert config_in(tmp_path)["zero_optimization"]["stage"] == 2
    assert "To change it, give --global-batch" in result.warnings[0]


def test_settings_that_depend_on_the_topology_follow_it():
    saved = {
        "steps_per_print": float("inf"),
        "zero_optimization": {"stage": 3, "zero_hpz_partition_size": 8, "elastic_checkpoint": True},
        "tensor_parallel": {"autotp_size": 4},
        "elasticity": {"enabled": True},
        "checkpoint": {"load_universal": True},
    }
    file, warnings = job_config.resuming_config(Config(saved, ""), Training(Topology(1, 2, 3), 2, 12, 4), False)
    assert len(warnings) == 2
    assert json.loads(file) == dict(zip(BATCH_KEYS, (12, 1, 4), strict=True)) | {
        "steps_per_print": 10**15,
        "zero_optimization": {"stage": 2, "elastic_checkpoint": False},
        "tensor_parallel": {"autotp_size": 2},
        "elasticity": {"enabled": False},
        "checkpoint": {"load_universal": False},
    }


def test_gpus_too_small_for_the_state_are_reported(tmp_path):
    cluster = cluster_file(tmp_path, gpu_memory_gb=1e-5)
    result = shardflow.relaunch(root_of(CASE), tmp_path / "next", cluster=cluster, dry_run=True)
    assert "about 15.8 kB on each GPU" in result.warnings[0]  # 1,978 × (4 + 4 / 4 + 12 / 4)
    assert "--zero-stage 3 fits, with about 9.9 kB" in result.warnings[0]
    assert result.status == "planned" and not (tmp_path / "next").exists()


def test_an_older_config_never_stands_beside_a_newer_checkpoint(tmp_path, monkeypatch):
    assert [relaunch(tmp_path).status for _ in range(2)] == ["written", "unchanged"]
    before = files_in(tmp_path / "next")
    with pytest.raises(shardflow.DestinationError, match="--overwrite"):
        relaunch(tmp_path, 2)
    assert files_in(tmp_path / "next") == before

    def publish_and_die(run):
        run.publish()
        raise KeyboardInterrupt

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(stages, "write", publish_and_die)
        relaunch(tmp_path, 2, overwrite=True)
    assert os.listdir(tmp_path / "next" / "launch") == []
    result = relaunch(tmp_path, 2)
    assert (result.status, result.checkpoint.status, result.gradient_accumulation_steps) == ("written", "unchanged", 2)


def test_the_flow_writes_the_same_from_bucket_to_bucket(prefect_api, s3, s3_endpoint, cli, tmp_path):
    relaunch(tmp_path)
    source, destination = upload(s3, root_of(CASE), "run"), f"s3://{s3.bucket}/next"
    flags = ["--cluster", tmp_path / "cluster.yaml", "--source-option", f"endpoint_url={s3_endpoint}"]
    done = cli("relaunch", source, destination, *flags, env=os.environ | {"PREFECT_API_URL": prefect_api})
    assert download(s3, "next") == files_in(tmp_path / "next")
    assert "Prefect flow run: relaunch" in done.stdout and "DP 3 on 3 GPUs" in done.stdout


def test_advice_that_the_new_config_already_follows_is_left_out(tmp_path):
    batch, layout = shardflow.reshape(root_of(CASE), tmp_path / "reshaped", dp=2, dry_run=True).notes[:2]
    assert batch.startswith("To keep the global batch") and "zero_optimization must have" in layout
    note, memory = relaunch(tmp_path, gpus=2, dry_run=True).notes
    assert memory.startswith("At ZeRO stage")
    assert note.startswith("The config has train_micro_batch_size_per_gpu")
