"""The command, its files, its child processes, buckets and the flow."""

import csv
import dataclasses
import inspect
import json
import os
import shutil
import subprocess

import httpx
import pytest

import shardflow
from shardflow import CheckpointError, DestinationError, UsageError
from shardflow.profiling import workers
from shardflow.storage.s3 import S3Store
from tests.support.buckets import download, upload
from tests.support.traces import GLOO, Script, report_on

FILES = ["report.html", "report.json", "steps.csv", "timeline.json.gz"]
STEP_KEYS = {"step_ns", "communication_ns", "computation_ns", "overlap_ns", "others_ns"}
STEP_KEYS |= {"cpu_communication_calls", "gpu_communication_calls"}


def rows_of(folder):
    with open(folder / "steps.csv", newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def in_children(monkeypatch):
    """Even these small traces are shared out, whatever the machine."""
    monkeypatch.setattr(workers, "_WORTH_A_PROCESS_BYTES", 0)
    monkeypatch.setattr(workers, "cores", lambda: 2)


def test_the_command_prints_findings_and_writes_files_that_agree(cli, tmp_path):
    done = cli("profile", GLOO, tmp_path)
    assert (done.stdout.splitlines()[0], done.stderr) == (
        "! Rank 2 on node0 stalls outside any operator in every step.",
        "",
    )
    assert sorted(os.listdir(tmp_path)) == FILES
    report = json.loads((tmp_path / "report.json").read_text())
    assert [one["rank"] for one in report["stragglers"]] == [2]
    assert report["ranks"][0]["steps"][0]["communication_ns"] == 84_915_395
    assert all(rank["total"].keys() >= STEP_KEYS for rank in report["ranks"])
    steps = [{"rank": rank["rank"], **step, "host": "node0"} for rank in report["ranks"] for step in rank["steps"]]
    assert rows_of(tmp_path) == [{key: str(value) for key, value in step.items()} for step in steps]


def test_an_unreadable_file_gives_exit_1_and_a_result(cli, tmp_path):
    traces = shutil.copytree(GLOO, tmp_path / "traces")
    (traces / "rank-1.json.gz").write_bytes(b"")
    done = cli("profile", traces, tmp_path / "report", "--json", status=1)
    assert [rank["rank"] for rank in json.loads(done.stdout)["ranks"]] == [0, 2, 3]
    assert "rank-1.json.gz is empty" in done.stderr and "no readable trace of rank 1" in done.stderr
    with pytest.raises(CheckpointError, match="is empty"):  # The same run again is no success either.
        shardflow.profile(traces, tmp_path / "report")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"definitions": "hta"}, "--definitions"),
        ({"communication": "*reduce*"}, "regular expression"),
        ({"communication": [".*"]}, "matches every name"),
        ({"workers": 0}, "--workers"),
    ],
)
def test_wrong_options_are_named(options, words):
    with pytest.raises(UsageError, match=words):
        report_on(GLOO, **options)


def test_a_report_is_kept_finished_or_replaced_only_when_asked(tmp_path):
    planned = shardflow.profile(GLOO, tmp_path / "report", dry_run=True)
    assert (planned.status, planned.traces[-1], os.listdir(tmp_path)) == ("planned", "rank-3.json.gz", [])
    first = shardflow.profile(GLOO, tmp_path)
    again = shardflow.profile(GLOO, tmp_path)
    assert (first.status, again.status, again.ranks) == ("written", "unchanged", first.ranks)
    for lost in FILES:
        (tmp_path / lost).unlink()
        assert (shardflow.profile(GLOO, tmp_path).status, sorted(os.listdir(tmp_path))) == ("written", FILES)
    with pytest.raises(DestinationError, match="--overwrite"):
        shardflow.profile(GLOO, tmp_path, definitions="visualdl")
    shardflow.profile(GLOO, tmp_path, definitions="visualdl", overwrite=True)
    assert json.loads((tmp_path / "report.json").read_text())["definitions"] == "visualdl"


def test_somebody_elses_file_is_not_replaced(tmp_path):
    (tmp_path / "steps.csv").write_text("mine")
    with pytest.raises(DestinationError, match=r"steps\.csv"):
        shardflow.profile(GLOO, tmp_path)
    assert (tmp_path / "steps.csv").read_text() == "mine"


@pytest.mark.parametrize(
    ("host", "cell"),
    [("=1+1", "'=1+1"), ("\t@SUM(A1)", "'@SUM(A1)"), ("-2", "'-2"), ('a,"b";=c\n+d', 'a,"b" =c +d'), ("节点", "节点")],
)
def test_a_name_is_no_formula_in_the_csv(tmp_path, host, cell):
    shardflow.profile(Script(host=host).step(1, 0, 10).save(tmp_path / "trace.json"), tmp_path)
    assert [row["host"] for row in rows_of(tmp_path)] == [cell]


def test_a_file_name_that_is_not_text_does_not_stop_the_report(tmp_path):
    try:
        Script().step(1, 0, 10).save(tmp_path / os.fsdecode(b"tr\xe4ce.json"))
    except OSError:
        pytest.skip("This file system takes only text.")
    shardflow.profile(tmp_path, tmp_path / "report")
    assert json.loads((tmp_path / "report" / "report.json").read_text())["ranks"][0]["files"] == ["tr?ce.json"]


def test_children_give_the_same_report_from_bucket_to_bucket(s3, in_children, monkeypatch):
    source = upload(s3, GLOO, "traces")
    result = shardflow.profile(source, f"s3://{s3.bucket}/report", workers=2)
    local = report_on(GLOO)
    assert (result.ranks, result.collectives, result.findings) == (local.ranks, local.collectives, local.findings)
    assert sorted(download(s3, "report")) == FILES
    monkeypatch.setattr(S3Store, "max_read_bytes", 5000)  # Several ranges are then in flight.
    report = report_on(f"{source}/rank-2.json.gz", baseline=f"s3://{s3.bucket}/report")
    assert (report.ranks[0].total.step_ns, report.baseline.before) == (local.ranks[2].total.step_ns, local.per_step)


def test_a_child_that_is_killed_costs_one_file(in_children, monkeypatch):
    started = []

    class FirstIsKilled(subprocess.Popen):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            started.append(self)
            if started[0] is self:
                self.kill()

    monkeypatch.setattr(subprocess, "Popen", FirstIsKilled)
    with pytest.raises(CheckpointError, match=r"1 file could not be read(?s:.*)lack of memory") as raised:
        report_on(GLOO, workers=2)
    assert len(raised.value.report.ranks) == 3
    assert [child.poll() is not None for child in started] == [True] * 3


def test_the_flow_runs_the_stages_as_tasks_and_leaves_an_artifact(prefect_api, cli, tmp_path):
    traces = shutil.copytree(GLOO, tmp_path / "traces")
    for number in range(30):  # Enough files to be worth sharing out.
        (traces / f"notes-{number}.json").write_text("{}")
    environment = os.environ | {"PREFECT_API_URL": prefect_api}
    result = json.loads(cli("profile", traces, tmp_path / "report", "--json", "--workers", 2, env=environment).stdout)
    assert result["ranks"] == [dataclasses.asdict(rank) for rank in report_on(GLOO).ranks]

    def read(kind, wanted):
        return httpx.post(f"{prefect_api}/{kind}/filter", json={"flow_runs": wanted}).json()

    (run,) = read("flow_runs", {"name": {"any_": [result["flow_run"]]}})
    (artifact,) = (one for one in read("artifacts", {"id": {"any_": [run["id"]]}}) if one["type"] == "markdown")
    assert run["state_type"] == "COMPLETED"
    assert "**Rank 2 on node0 stalls outside any operator in every step.**" in artifact["data"]
    assert "| 2 | 5 | 98.2 ms |" in artifact["data"]


@pytest.mark.slow
def test_the_flow_reads_traces_on_dask_and_fails_with_its_report(prefect_api, in_children, tmp_path):
    from prefect import settings
    from prefect_dask import DaskTaskRunner

    from shardflow.flows.profile import profile

    traces = shutil.copytree(GLOO, tmp_path / "traces")
    (traces / "rank-1.json.gz").write_bytes(b"")
    cluster = {"n_workers": 1, "threads_per_worker": 2, "host": "127.0.0.1", "dashboard_address": None}
    with (
        settings.temporary_settings({settings.PREFECT_API_URL: prefect_api}),
        pytest.raises(CheckpointError, match=r"rank-1\.json\.gz is empty") as raised,
    ):
        profile.with_options(task_runner=DaskTaskRunner(cluster_kwargs=cluster))(traces, tmp_path / "report")
    assert [one.rank for one in raised.value.report.stragglers] == [2]


def test_the_flow_takes_the_functions_parameters():
    from shardflow.flows.profile import profile

    ours, theirs = (inspect.signature(function).parameters for function in (shardflow.profile, profile.fn))
    assert {name: one.default for name, one in ours.items()} == {
        **{name: one.default for name, one in theirs.items()},
        "prefect": None,
    }
