"""Prefect's REST API as an outside caller sees it, and the processes that work for it."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import pytest

from tests.support.paths import ROOT
from tests.support.servers import free_port

FINAL = ("COMPLETED", "FAILED", "CANCELLED", "CRASHED")


def eventually(find, seconds=240):
    deadline = time.monotonic() + seconds
    while not (found := find()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.5)
    return found


class Api:
    def __init__(self, url):
        self.url, self.http = url, httpx.Client(base_url=url, timeout=60)

    def post(self, path, **body):
        def answered():  # SQLite's locks come as 503.
            return (reply := self.http.post(path, json=body)).status_code != 503 and reply

        return eventually(answered).raise_for_status().json()

    def get(self, path):
        return self.http.get(path).raise_for_status().json()

    def runs(self, **filters):
        return self.post("/flow_runs/filter", sort="START_TIME_DESC", **filters)

    def runs_to(self, destination):
        return [run for run in self.runs() if run["parameters"].get("destination") == str(destination)]

    def runs_of(self, deployment, *states):
        return self.runs(deployments={"name": {"any_": [deployment]}}, flow_runs={"state": {"type": {"any_": states}}})

    def start(self, deployment, key=None, **parameters):
        found = self.get(f"/deployments/name/shardflow/{deployment}")
        return self.post(f"/deployments/{found['id']}/create_flow_run", parameters=parameters, idempotency_key=key)

    def finished(self, run):
        return eventually(lambda: (now := self.get(f"/flow_runs/{run['id']}"))["state_type"] in FINAL and now)

    def cancel(self, run):
        self.post(f"/flow_runs/{run['id']}/set_state", state={"type": "CANCELLING"})

    def artifacts(self, run):
        found = self.post("/artifacts/filter", artifacts={"flow_run_id": {"any_": [run["id"]]}})
        return {artifact["type"]: artifact for artifact in found}

    def log_of(self, run):
        lines = self.post("/logs/filter", logs={"flow_run_id": {"any_": [run["id"]]}})
        return "\n".join(line["message"] for line in lines)

    def events_under(self, folder):
        """shardflow's own, oldest first. Prefect sends and stores them in the background."""
        wanted = {"event": {"prefix": ["shardflow."]}, "resource": {"id_prefix": [str(folder)]}, "order": "ASC"}
        return self.post("/events/filter", filter=wanted)["events"]

    def save_secret(self, name, value):
        from prefect.blocks.system import Secret

        Secret(value=value).save(name, overwrite=True)


@contextlib.contextmanager
def configured(url):
    from prefect import settings
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    api = Api(url)
    with settings.temporary_settings({settings.PREFECT_API_URL: url}), api.http:
        yield api
        APILogWorker.drain_all()
        EventsWorker.drain_all()


@contextlib.contextmanager
def running(log, *arguments, env=None, **options):
    """A Python module in a process of its own, whose output goes to `log`."""
    with open(log, "wb") as output:
        command = [sys.executable, "-m", *map(str, arguments)]
        process = subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | (env or {}), **options)
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(60)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def wait_for_output(process, log, text):
    eventually(lambda: text in log.read_text() or process.poll() is not None)
    assert text in log.read_text(), log.read_text()


@contextlib.contextmanager
def serving(folder, *configs, env=None):
    """`shardflow serve`, once all of these configs are registered. Its output is in `folder/serve.log`."""
    files, log = [folder / f"{config['name']}.json" for config in configs], folder / "serve.log"
    for file, config in zip(files, configs, strict=True):
        file.write_text(json.dumps(config, default=str))
    env = {"PREFECT_RUNNER_POLL_FREQUENCY": "2"} | (env or {})
    with running(log, "shardflow", "serve", *files, env=env) as process:
        wait_for_output(process, log, f"Serving shardflow/{configs[-1]['name']}")
        yield process
    assert "Traceback" not in log.read_text(), log.read_text()


@contextlib.contextmanager
def dask_cluster(folder, workers, threads=1):
    """Yields the scheduler's address and process, and the workers' processes."""
    port, quiet = free_port(), ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    address, logs = f"tcp://127.0.0.1:{port}", [folder / f"worker{index}.log" for index in range(workers)]
    worker = ["distributed.cli.dask_worker", address, "--no-nanny", "--nthreads", threads, "--local-directory", folder]
    with contextlib.ExitStack() as stack:
        scheduler = running(folder / "scheduler.log", "distributed.cli.dask_scheduler", "--port", port, *quiet)
        processes = [stack.enter_context(scheduler)]
        processes += [stack.enter_context(running(log, *worker, *quiet)) for log in logs]
        for process, log in zip(processes[1:], logs, strict=True):
            wait_for_output(process, log, "Registered to")
        yield address, processes[0], processes[1:]


@contextlib.contextmanager
def postgres():
    """Yields a new database's URL. PostgreSQL refuses to run as root, so root runs it as `nobody`."""
    debians = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    folders = map(str, [ROOT / ".tools" / "postgres" / "bin", os.environ["PATH"], *debians])
    if not (initdb := shutil.which("initdb", path=os.pathsep.join(folders))):
        pytest.skip("Install PostgreSQL's server, as `make postgres` does.")
    user, port = {"user": "nobody"} if os.geteuid() == 0 else {}, free_port()
    with tempfile.TemporaryDirectory(prefix="shardflow-postgres-") as data:
        if user:
            shutil.chown(data, "nobody")

        def call(program, *arguments):
            command = [Path(initdb).with_name(program), "-D", data, *arguments]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL, cwd=data, **user)

        call("initdb", "--auth", "trust", "--username", "prefect", "--encoding", "UTF8", "--no-sync")
        call("pg_ctl", "start", "--wait", "--log", f"{data}/log", "-o", f"-h 127.0.0.1 -p {port} -k {data}")
        try:
            yield f"postgresql+asyncpg://prefect@127.0.0.1:{port}/postgres"
        finally:
            call("pg_ctl", "stop", "--wait", "--mode", "fast")
