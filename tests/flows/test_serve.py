"""`shardflow serve`, started from outside by every route, with MinIO and a real Prefect server."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys

import httpx
import psutil
import pytest

import shardflow
from shardflow.storage.urls import open_store
from shardflow.transfer.running.lease import Lease
from tests.support.browser import chromium
from tests.support.buckets import download, upload
from tests.support.cases import files_in, optimizer_file, root_of
from tests.support.orchestration import FINAL, Api, eventually, postgres, serving
from tests.support.servers import free_port
from tests.support.synthetic import Model, Settings
from tests.support.webhook import webhook
from tests.sweeping.test_sweep import CASE, TRACES, saves

TAG = root_of(CASE) / "global_step3"
ACTIVE = ("PENDING", "RUNNING")


def config_for(name, s3, **keys):
    root = f"s3://{s3.bucket}/{name}"
    return {"name": name, "flow": "export", "source": f"{root}/", "destination": f"{root}-out"} | keys


def assert_converted_once(api, s3, prefix, tmp_path):
    shardflow.export(TAG, tmp_path / "direct", prefect=False)
    assert download(s3, prefix) == files_in(tmp_path / "direct")
    runs = api.runs_to(f"s3://{s3.bucket}/{prefix}")
    summaries = [api.artifacts(run).get("markdown", {}).get("data", "") for run in runs]
    assert ["| status | written |" in summary for summary in summaries].count(True) == 1


def test_a_schedule_leaves_half_a_checkpoint_and_converts_it_once_when_whole(server, s3, tmp_path):
    missing = optimizer_file(TAG, 2)
    upload(s3, TAG, "timed/step1")
    s3.rm_file(key := f"{s3.bucket}/timed/step1/{missing.name}")
    config = config_for("timed", s3, schedule={"interval": "5s", "timezone": "Asia/Tokyo"})
    log = tmp_path / "serve.log"
    with serving(tmp_path, config, env={"PREFECT_RUNNER_PROCESS_LIMIT": "1"}):
        eventually(lambda: "timed: 1 waiting" in log.read_text())
        assert s3.find(f"{s3.bucket}/timed-out") == []
        s3.pipe_file(key, missing.read_bytes())
        eventually(lambda: "timed: 1 unchanged" in log.read_text())
    assert_converted_once(server, s3, "timed-out/step1", tmp_path)
    assert server.get("/deployments/name/shardflow/timed")["paused"]


def test_events_and_calls_convert_once_and_only_under_the_roots(server, s3, cli, tmp_path):
    missing, log = optimizer_file(TAG, 2), tmp_path / "serve.log"
    early, called = upload(s3, TAG, "saved/early"), upload(s3, TAG, "saved/called")
    s3.rm_file(key := f"{s3.bucket}/saved/early/{missing.name}")
    with serving(tmp_path, config_for("saved", s3, trigger=True)):
        assert shardflow.notify(upload(s3, TAG, "saved-elsewhere/step1"))
        assert shardflow.notify(early)
        sent = cli("notify", "--", f"{early}/")
        assert sent.stdout == f"Sent shardflow.checkpoint.saved for {early}.\nIt starts shardflow/saved.\n"
        mistyped = cli("notify", early.replace("saved", "svaed"))
        assert not mistyped.stdout
        assert "No deployment listens for" in mistyped.stderr
        assert f"shardflow/saved takes s3://{s3.bucket}/saved/*" in mistyped.stderr
        for run in eventually(lambda: len(runs := server.runs_of("saved", "RUNNING")) == 2 and runs):
            eventually(lambda run=run: "early: waiting" in server.log_of(run))
        assert s3.find(f"{s3.bucket}/saved-out") == []
        s3.pipe_file(key, missing.read_bytes())
        run = server.finished(server.start("saved", key="retried", source=called))
        assert server.start("saved", key="retried", source=called)["id"] == run["id"]
        assert (run["state_type"], run["name"]) == ("COMPLETED", "saved saved/called")
        refused = server.finished(server.start("saved", source=called, destination=f"s3://{s3.bucket}/other"))
        assert refused["state_type"] == "FAILED"
        assert f"is not under s3://{s3.bucket}/saved-out, and this" in refused["state"]["message"]
        eventually(lambda: not server.runs_of("saved", *ACTIVE))
        # Before it stops: Prefect's runner then marks a run as cancelled whose process is still on its way out.
        assert sorted(run["state_type"] for run in server.runs_of("saved", *FINAL)) == [*["COMPLETED"] * 3, "FAILED"]
    assert sorted(re.findall("saved/early: (.*)", log.read_text())) == ["1 unchanged", "1 written"]
    assert s3.ls(f"{s3.bucket}/saved-out") == [f"{s3.bucket}/saved-out/{name}" for name in ("called", "early")]
    for name in ("early", "called"):
        assert_converted_once(server, s3, f"saved-out/{name}", tmp_path)


def test_notify_never_raises_and_imports_nothing_heavy():
    script = "import shardflow, sys; print(shardflow.notify('run/step1'), {'prefect', 'numpy'} & set(sys.modules))"
    api = f"http://127.0.0.1:{free_port()}/api"
    environment = os.environ | {"PREFECT_API_URL": api}
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment, check=True)
    assert done.stdout == "False set()\n"
    assert f"Cannot send the event to the Prefect API at {api}" in done.stderr


def test_notify_returns_when_the_server_is_silent_or_the_address_is_none(monkeypatch, caplog):
    monkeypatch.setattr("shardflow.events._LONGEST_CALL_S", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        api = f"http://127.0.0.1:{silent.getsockname()[1]}/api"
        assert shardflow.notify("run/step1", api_url=api) is False
        assert "Prefect has not answered" in caplog.text
        assert shardflow.notify(None, api_url=api) is False


@pytest.mark.slow
def test_a_served_run_waits_for_a_busy_destination_and_then_alerts(server, tmp_path):
    config = {"name": "in-turn", "flow": "export", "source": TAG, "destination": tmp_path / "out", "sweep": False}
    with webhook() as hook, serving(tmp_path, config | {"on_failure": hook.url, "on_success": hook.url}):
        with Lease(open_store(str(tmp_path / "out"))).held():
            run = server.start("in-turn")
            eventually(lambda: "This one waits for it" in server.log_of(run))
        assert server.finished(run)["state_type"] == "COMPLETED"
    assert [(one["status"], one["destination"]) for one in hook.received] == [("converted", str(tmp_path / "out"))]


@pytest.mark.slow
def test_cancelling_a_served_run_leaves_it_resumable(server, tmp_path):
    root = Model([[(1000, 1000)] * 4]).save(tmp_path / "root", Settings(4, 3))
    config = {"name": "slowly", "flow": "reshape", "source": root, "destination": tmp_path / "out", "dp": 3}
    with serving(tmp_path, config | {"memory": "10KiB", "workers": 1}):
        run = server.start("slowly")
        eventually(lambda: list(tmp_path.glob("out/step7/.shardflow/receipts/0")))
        server.cancel(run)
        assert server.finished(run)["state_type"] == "CANCELLED"
        assert server.finished(*server.runs_to(tmp_path / "out/step7"))["state_type"] == "CANCELLED"
    assert [path.name for path in (tmp_path / "out/step7").iterdir()] == [".shardflow"]
    assert shardflow.reshape(root, tmp_path / "out/step7", dp=3, prefect=False).units_resumed
    shardflow.reshape(root, tmp_path / "direct", dp=3, prefect=False)
    assert files_in(tmp_path / "out/step7") == files_in(tmp_path / "direct")


@contextlib.contextmanager
def own_server(folder, *configs, env=None):
    with serving(folder, *configs, env={"PREFECT_HOME": str(folder / "home")} | (env or {})) as process:
        yield process, Api(re.search(r"Prefect API: (\S+)", (folder / "serve.log").read_text())[1])


@pytest.mark.slow
@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
def test_every_event_of_a_burst_becomes_a_run_on_its_own_server(database, tmp_path):
    config = {"name": "burst", "flow": "export", "source": tmp_path / "root", "destination": tmp_path / "out"}
    tags = saves(tmp_path / "root", *range(6))
    with contextlib.ExitStack() as stack:
        env = {"PREFECT_RUNNER_PROCESS_LIMIT": "2"}
        if database == "postgresql":
            env["PREFECT_API_DATABASE_CONNECTION_URL"] = stack.enter_context(postgres())
        process, api = stack.enter_context(own_server(tmp_path, config | {"trigger": True}, env=env))
        assert api.url.startswith("http://127.0.0.1:")
        assert all(shardflow.notify(tag, api_url=api.url) for tag in tags)
        eventually(lambda: len(api.runs_of("burst", "COMPLETED")) == len(tags), 900)
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGINT if database == "sqlite" else signal.SIGKILL)
        assert process.wait(90) == (0 if database == "sqlite" else -9)
        with pytest.raises(httpx.TransportError):
            eventually(lambda: not api.get("/health"), 60)
        psutil.wait_procs(children, 30)
    assert len(list(tmp_path.glob("out/*/model.safetensors"))) == len(tags)
    assert (tmp_path / "home" / "prefect.db").exists() == (database == "sqlite")


@pytest.mark.slow
def test_prefect_s_own_commands_start_a_run_and_its_ui_shows_it(s3, tmp_path):
    """With SCREENSHOT=docs/images/prefect-run.png it renews the manual's picture."""
    for bucket in ("training", "models"):
        s3.mkdir(bucket)
    s3.put(
        str(Model([[(2000, 1000)] * 4]).save(tmp_path / "run", Settings(4, 3)) / "step7"), "training/gpt/step7", True
    )
    s3.put(str(TRACES), "training/traces", True)
    config = {"name": "after-training", "flow": "post_training", "source": "s3://training/gpt", "sweep": False}
    config |= {"destination": "s3://models/gpt", "export": {"dtype": "bf16"}, "reshape": {"dp": 8}, "migrate": True}
    config |= {"profile": {"source": "s3://training/traces"}, "trigger": "training.finished"}
    with own_server(tmp_path, config) as (_, api), chromium() as browser:
        prefect = [sys.executable, "-m", "prefect"]
        environment = os.environ | {"PREFECT_API_URL": api.url}
        subprocess.run([*prefect, "deployment", "run", "shardflow/after-training"], env=environment, check=True)
        (run,) = eventually(lambda: api.runs_of("after-training", *FINAL))
        assert run["state_type"] == "COMPLETED"
        address = api.url.removesuffix("/api")
        page = browser.new_page(viewport={"width": 1400, "height": 1000})
        page.route(lambda url: not url.startswith(address), lambda route: route.abort())
        page.set_default_timeout(60_000)
        page.goto(f"{address}/v2/runs/flow-run/{run['id']}?tab=Logs")
        page.get_by_text("reshape: written to s3://models/gpt/reshape").wait_for()
        page.wait_for_timeout(8000)  # The graph is a canvas.
        page.screenshot(path=os.environ.get("SCREENSHOT", tmp_path / "run.png"))
        page.goto(f"{address}/v2/artifacts/artifact/{api.artifacts(run)['markdown']['id']}")
        page.get_by_role("cell", name="s3://models/gpt/export", exact=True).wait_for()
        subprocess.run([*prefect, "event", "emit", "training.finished", "--resource-id", "job.1"], env=environment)
        eventually(lambda: len(api.runs_of("after-training", "COMPLETED")) == 2)
