"""Sweeps and post_training, as flows on a real Prefect server."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest
from prefect.blocks.core import Block
from pydantic import SecretStr

import shardflow
from shardflow.flows.sweep import sweep
from shardflow.options.jobs import Source
from shardflow.storage.urls import open_store
from shardflow.sweeping.candidates import find_candidates
from shardflow.sweeping.policy import Policy
from shardflow.sweeping.results import Wanted, state_of
from shardflow.sweeping.survey import why_not_whole
from shardflow.transfer.running.lease import Lease
from tests.support import cases
from tests.support.buckets import download, upload
from tests.support.cases import DATA, assert_same_bits, expected, files_in, load_folder, optimizer_file, root_of
from tests.support.environment import ISOLATED
from tests.support.paths import ROOT
from tests.support.proxy import proxy
from tests.support.synthetic import Model, Settings

CASE, TRAINER = "z2_bf16_dp3", "hf_trainer_z3_bf16_dp2"
WEIGHTS = expected(CASE, "fp32")
WEIGHTS["lm_head.weight"] = WEIGHTS["embedding.word_embeddings.weight"]
HALVED = [CASE, "z3_fp32_dp2", "fsdp2_dcp_fp32_dp3", "universal", "safetensors"]
HALVED += [pytest.param(case, marks=pytest.mark.slow) for case in cases.MODEL_PARALLEL]
DATA_FILES = (".pt", ".distcp", ".safetensors")
CONFIGS = ROOT / "configs"
TRACES = DATA.parent / "traces" / "gloo-ddp-4rank-straggler"
CLUSTER = DATA.parent / "placement" / "tp4-dp2-2x4" / "cluster.json"


def saves(folder, *steps):
    return [Path(shutil.copytree(root_of(CASE) / "global_step3", folder / f"global_step{step}")) for step in steps]


def swept(folder, flow="export", sweep=None, **flags):
    config = {"flow": flow, "source": f"{folder}/root/", "destination": folder / "out", "sweep": sweep} | flags
    try:
        result = shardflow.sweep(config)
    except shardflow.ShardflowError as error:
        result = error.report
        assert result.having("failed"), error
    return {outcome.name: outcome.status for outcome in result.outcomes}


def versions(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


def test_a_chmod_changes_neither_the_order_of_saves_nor_a_result(tmp_path):
    for age, name in enumerate(["newer", "older"]):
        for path in Path(shutil.copytree(root_of(CASE) / "global_step3", tmp_path / "root" / name)).iterdir():
            os.utime(path, (2000 - age, 2000 - age))
    shardflow.export(tmp_path / "root", tmp_path / "out", tag="older")
    time.sleep(0.02)
    for path in (*(tmp_path / "root" / "older").iterdir(), tmp_path / "out" / "model.safetensors"):
        path.chmod(0o600)
    root = open_store(str(tmp_path / "root"))
    ((older, newer),), _ = find_candidates(root)
    assert (older.path, newer.path) == ("older", "newer")
    assert state_of(Wanted("export", open_store(str(tmp_path / "out")), {}, ""), root, older) == "current"


def test_each_framework_s_checkpoints_are_found_once(tmp_path):
    saves(tmp_path / "deep" / "er", 10, 9)
    shutil.copytree(DATA / TRAINER / "checkpoint", tmp_path / "hf")
    shutil.copytree(DATA / "lightning_like_z2_bf16_dp2" / "checkpoint", tmp_path / "lightning")
    shutil.copytree(DATA / "fsdp2_dcp_fp32_dp3" / "checkpoint", tmp_path / "fsdp" / "step_5")
    shutil.copy(DATA / CASE / "expected.safetensors", tmp_path / "hf" / "model.safetensors")
    shutil.copytree(tmp_path / "hf" / "checkpoint-4", tmp_path / "hf" / "tmp-checkpoint-6")
    (tmp_path / "deep" / "er" / "last").symlink_to("global_step10")
    (tmp_path / "deep" / "up").symlink_to("..")

    def found(only=""):
        series, unreadable = find_candidates(open_store(str(tmp_path)), only)
        assert not unreadable
        return [[(one.path, one.step, one.missing(None)) for one in candidates] for candidates in series]

    assert found() == [
        [("deep/er/global_step9", 9, []), ("deep/er/global_step10", 10, [])],
        [("fsdp/step_5", 5, [])],
        [("hf/checkpoint-2", 2, []), ("hf/checkpoint-4", 4, [])],
        [("lightning/epoch=0-step=3.ckpt", 3, [])],
    ]
    for name in ("rng_state_1.pth", "trainer_state.json"):
        (tmp_path / "hf" / "checkpoint-4" / name).unlink()
    assert found("hf/checkpoint-4/global_step4") == [
        [("hf/checkpoint-4", 4, ["trainer_state.json", "rng_state_1.pth"])]
    ]


@pytest.mark.parametrize("case", HALVED)
def test_a_checkpoint_is_not_whole_while_any_file_is_absent_or_cut(case, tmp_path):
    root = tmp_path / "root"
    if case in ("universal", "safetensors"):
        verb, flags = (shardflow.reshape, {}) if case == "universal" else (shardflow.export, {"max_shard_size": 5000})
        verb(root_of(CASE), root / "step_3", format=case, **flags)
    else:
        shutil.copytree(root_of(case), root / "step_3")
    store, policy = open_store(str(root)), Policy(None, None, 0, None, 3600, 0)

    def is_held_back():
        found = [one for series in find_candidates(store)[0] for one in series]
        sources = (Source.of(store.url(one.folder), tag=one.tag) for one in found)
        return all(policy.too_early(one) or why_not_whole(source) for one, source in zip(found, sources, strict=True))

    assert not is_held_back()
    files = sorted(path for path in root.rglob("*") if path.name.endswith(DATA_FILES))
    if case == "universal":  # Its reader needs only one of the model files.
        files = [path for path in files if "zero" in path.parts]
    for path in {*files[:3], *files[-3:], *files[:: len(files) // 6 + 1]}:
        data = path.read_bytes()
        for size in (0, len(data) // 2):
            path.write_bytes(data[:size])
            assert is_held_back(), (path, size)
        path.unlink()
        assert is_held_back(), path
        path.write_bytes(data)


def test_a_bad_checkpoint_stops_no_other_and_fails_the_run(server, cli, tmp_path):
    _, damaged, unfinished, cut = saves(tmp_path / "root" / "a", 1, 2, 3, 4)
    cases.model_file(damaged).write_text("not a checkpoint, and not the start of one")
    optimizer_file(unfinished, 1).unlink()
    optimizer_file(cut, 1).write_bytes(optimizer_file(cut, 1).read_bytes()[:999])
    (tmp_path / "job.yaml").write_text(f"flow: export\nsource: {tmp_path}/root\ndestination: {tmp_path}/out\n")
    done = cli("sweep", tmp_path / "job.yaml", "--json", status=1)
    assert [one["status"] for one in json.loads(done.stdout)["outcomes"]] == ["written", "failed", "waiting", "waiting"]
    assert done.stderr.startswith("error: 1 of 4 checkpoints failed:\n  a/global_step2: Cannot read")
    assert [path.name for path in (tmp_path / "out" / "a").iterdir()] == ["global_step1"]
    assert_same_bits(load_folder(tmp_path / "out/a/global_step1"), WEIGHTS)

    (run,) = server.runs_to(tmp_path / "out")
    assert (run["state_type"], run["name"]) == ("FAILED", f"sweep {tmp_path.name}/root")
    assert done.stderr.removeprefix("error: ").strip() in run["state"]["message"]
    assert "| a/global\\_step1 | written | 12.0 kB |" in server.artifacts(run)["markdown"]["data"]

    shutil.rmtree(damaged)
    time.sleep(0.1)
    given_up = swept(tmp_path, sweep={"give_up_after": 0.05})
    assert given_up == {"a/global_step1": "unchanged", "a/global_step3": "failed", "a/global_step4": "failed"}


def test_newest_every_and_the_quiet_period(server, tmp_path):
    *_, unfinished = saves(tmp_path / "root", 100, 200, 250, 1000)
    optimizer_file(unfinished, 0).unlink()
    assert set(swept(tmp_path, sweep={"quiet_period": "1h"}).values()) == {"waiting"}
    assert not (tmp_path / "out").exists()
    chosen = swept(tmp_path, sweep={"newest": 1, "every": 100, "quiet_period": 0.01})
    assert list(chosen.values()) == ["skipped", "written", "skipped", "waiting"]
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["global_step200"]


def test_side_files_are_waited_for_and_picked_up_but_edits_are_kept(server, tmp_path):
    source = Path(shutil.copytree(DATA / TRAINER / "checkpoint/checkpoint-4", tmp_path / "root/checkpoint-4"))
    state, result = source / "trainer_state.json", tmp_path / "out" / "checkpoint-4"
    state.rename(tmp_path / "later")
    assert swept(tmp_path) == {"checkpoint-4": "waiting"}
    (tmp_path / "later").rename(state)
    assert swept(tmp_path) == {"checkpoint-4": "written"}
    (source / "tokenizer_config.json").write_text("{}")
    assert swept(tmp_path) == {"checkpoint-4": "written"}
    assert (result / "tokenizer_config.json").read_text() == "{}"
    (result / "tokenizer_config.json").write_text('{"mine": 1}')
    (source / "special_tokens_map.json").write_text("{}")
    assert swept(tmp_path) == {"checkpoint-4": "unchanged"}
    assert swept(tmp_path, dtype="bf16") == {"checkpoint-4": "failed"}
    assert (result / "tokenizer_config.json").read_text() == '{"mine": 1}'


def test_results_may_lie_in_the_root_and_a_held_one_is_left_alone(server, tmp_path):
    saves(tmp_path / "root", 1, 2)
    inside = tmp_path / "root" / "resized"
    lease = Lease(open_store(str(inside / "global_step2")), on_lost=lambda: None)
    lease.take()
    try:
        assert swept(tmp_path, "reshape", dp=2, destination=inside) == {
            "global_step1": "written",
            "global_step2": "busy",
        }
        (run,) = server.runs_to(inside / "global_step2")
        assert (run["state_type"], run["state_name"]) == ("COMPLETED", "Busy")
        with pytest.raises(shardflow.DestinationError, match="Another run"):
            shardflow.reshape(tmp_path / "root/global_step2", inside / "global_step2", dp=2)
        run = server.runs_to(inside / "global_step2")[0]
        assert (run["state_type"], run["state_name"]) == ("CANCELLED", "Busy")
    finally:
        lease.release()
    assert list(swept(tmp_path, "reshape", dp=2, destination=inside).values()) == ["unchanged", "written"]
    assert shardflow.inspect(inside / "global_step2").topology.dp == 2


def test_a_swept_migration_is_a_mirror_and_a_late_latest_follows(server, tmp_path):
    saves(tmp_path / "root" / "a", 1)
    shutil.copytree(DATA / TRAINER / "checkpoint/checkpoint-4", tmp_path / "root/hf/checkpoint-4")
    assert set(swept(tmp_path, "migrate").values()) == {"written"}
    (tmp_path / "root" / "a" / "latest").write_text("global_step1")
    assert swept(tmp_path, "migrate") == {"a/global_step1": "written", "hf/checkpoint-4": "unchanged"}
    assert files_in(tmp_path / "out") == files_in(tmp_path / "root")
    assert len(server.runs_to(tmp_path / "out/hf/checkpoint-4")) == 1


def test_a_second_sweep_only_lists_and_no_more_for_more_ranks(server, s3, s3_endpoint, tmp_path, monkeypatch):
    requests = {}
    for name, dp, elements in (("small", 2, 10), ("large", 12, 100_000)):
        root = upload(s3, Model([[(elements,)] * dp]).save(tmp_path / name, Settings(dp, 3)), f"{name}/run")
        config = {"flow": "reshape", "source": root, "destination": f"s3://{s3.bucket}/{name}-out", "dp": dp + 1}
        assert shardflow.sweep(config).summary == "1 written"
        with proxy(s3_endpoint) as (endpoint, log), monkeypatch.context() as patch:
            patch.setenv("AWS_ENDPOINT_URL", endpoint)
            assert shardflow.sweep(config).summary == "1 unchanged"
        assert {request.method for request in log} <= {"GET", "HEAD"}
        assert not [request for request in log if "_states.pt" in request.path]
        requests[name] = len(log)
    assert 0 < requests["small"] == requests["large"] <= 8


def test_a_requested_checkpoint_that_never_becomes_whole_fails(server, tmp_path):
    optimizer_file(saves(tmp_path, 1, 2)[1], 1).unlink()
    with pytest.raises(shardflow.ShardflowError, match=r"1 of 1 checkpoint failed:\n.*Still not whole after 0 s"):
        sweep(tmp_path, tmp_path / "out", only="global_step2", wait=0)
    with pytest.raises(shardflow.CheckpointError, match="global_step9 holds no checkpoint"):
        sweep(tmp_path, tmp_path / "out", only="global_step9", wait=0)


def test_post_training_runs_every_step_and_has_one_summary(server, tmp_path, monkeypatch):
    for name, value in {"SOURCE": root_of(CASE), "TRACES": TRACES, "DESTINATION": tmp_path / "out"}.items():
        monkeypatch.setenv(name, str(value))
    result = shardflow.run(CONFIGS / "post_training.yaml")
    assert result.summary == "1 valid, 4 written"
    halved = {name: tensor.bfloat16() for name, tensor in WEIGHTS.items()}
    assert_same_bits(load_folder(tmp_path / "out" / "export"), halved)
    shardflow.reshape(root_of(CASE), tmp_path / "direct", dp=2, prefect=False)
    assert files_in(tmp_path / "out" / "reshape") == files_in(tmp_path / "direct")
    assert files_in(tmp_path / "out" / "archive") == files_in(root_of(CASE))
    assert len(json.loads((tmp_path / "out/profile/report.json").read_text())["ranks"]) == 4
    (run,) = server.runs_to(tmp_path / "out")
    rows = server.artifacts(run)["markdown"]["data"].splitlines()[4:]
    assert [row.split(" | ")[0] for row in rows] == ["| validate", "| export", "| reshape", "| migrate", "| profile"]


def test_an_invalid_checkpoint_is_profiled_but_not_converted(server, tmp_path):
    root, tag = cases.copy_of(CASE, tmp_path)
    optimizer_file(tag, 1).unlink()
    config = {"flow": "post_training", "source": root, "destination": tmp_path / "out", "export": True}
    with pytest.raises(shardflow.ShardflowError, match=r"1 of 3 steps failed:\n  validate: ") as failure:
        shardflow.run(config | {"profile": {"source": TRACES}})
    assert [outcome.status for outcome in failure.value.report.outcomes] == ["failed", "skipped", "written"]
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["profile"]


def test_a_sweep_of_post_training_does_only_the_missing_steps(server, tmp_path):
    saves(tmp_path / "root" / "a", 1)
    steps = {"export": True, "migrate": {"destination": tmp_path / "archive"}}
    assert swept(tmp_path, "post_training", **steps) == {"a/global_step1": "written"}
    assert files_in(tmp_path / "archive") == files_in(tmp_path / "root")
    before = versions(tmp_path / "out")
    assert swept(tmp_path, "post_training", **steps, reshape={"dp": 2}) == {"a/global_step1": "written"}
    assert swept(tmp_path, "post_training", **steps, reshape={"dp": 2}) == {"a/global_step1": "unchanged"}
    assert before.items() < versions(tmp_path / "out").items()
    assert shardflow.inspect(tmp_path / "out/a/global_step1/reshape").topology.dp == 2
    assert len(server.runs_to(tmp_path / "out/a/global_step1/export")) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("example", "written"),
    [
        ("export", "model.safetensors"),
        ("reshape", "global_step3/bf16_zero_pp_rank_7_mp_rank_00_optim_states.pt"),
        ("migrate", "latest"),
        ("profile", "report.html"),
        ("place", "placement.json"),
        ("relaunch", "latest"),
        ("trainer", "trainer_desc.bin"),
        ("sweep", "global_step3/model.safetensors"),
        ("average", "model.safetensors"),
        ("validate", None),
        ("verify", None),
        ("diff", None),
    ],
)
def test_an_example_runs_and_prints_its_result(example, written, server, tmp_path, monkeypatch):
    from typer.testing import CliRunner

    from shardflow.cli.main import app

    if example in ("verify", "diff"):
        shardflow.export(root_of(CASE), tmp_path, prefect=False)
    for name, value in {"SOURCE": root_of(CASE), "TRACES": TRACES, "CLUSTER": CLUSTER, "DESTINATION": tmp_path}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("LAST", "1")
    done = CliRunner().invoke(app, ["run", str(CONFIGS / f"{example}.yaml")], catch_exceptions=False)
    assert f"Prefect flow run: {example}" in done.stdout
    assert written is None or (tmp_path / written).is_file()


def test_credentials_come_from_blocks_and_reach_no_record(server, s3, s3_endpoint, monkeypatch):
    secret = ISOLATED["AWS_SECRET_ACCESS_KEY"]
    key = ISOLATED["AWS_ACCESS_KEY_ID"]
    for name in ("training", "archive"):
        server.save_secret(name, {"key": key, "secret": secret, "endpoint_url": s3_endpoint})
    monkeypatch.setenv("SOURCE", upload(s3, root_of(CASE), "run"))
    monkeypatch.setenv("DESTINATION", f"s3://{s3.bucket}/copy")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-secret")
    assert shardflow.sweep(CONFIGS / "blocks.yaml").summary == "1 written"
    assert download(s3, "copy") == files_in(root_of(CASE))
    runs = server.runs_to(f"s3://{s3.bucket}/copy")
    assert [run["parameters"]["source_options"] for run in runs] == [{"block": "secret/training"}] * 2
    assert secret not in json.dumps([runs, list(map(server.artifacts, runs))])

    class AwsCredentials(Block):
        """With the field names of prefect-aws."""

        _block_type_slug = "aws-credentials"
        aws_access_key_id: str
        aws_secret_access_key: SecretStr
        aws_client_parameters: dict

    client = {"endpoint_url": s3_endpoint, "use_ssl": True}
    AwsCredentials(aws_access_key_id=key, aws_secret_access_key=secret, aws_client_parameters=client).save("aws")
    assert shardflow.validate(f"s3://{s3.bucket}/copy", source_options={"block": "aws-credentials/aws"}).valid
    with pytest.raises(shardflow.UsageError, match=r"no block secret/trainig. Did you mean 'secret/training'"):
        shardflow.run({"flow": "validate", "source": "s3://a/b", "source_options": {"block": "secret/trainig"}})
