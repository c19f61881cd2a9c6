"""The flows on a real Dask scheduler, with workers in processes of their own."""

import dataclasses

import distributed
import pytest
import torch
from safetensors.torch import load_file, save_file

import shardflow
from tests.support.buckets import download, upload
from tests.support.cases import DATA, files_in
from tests.support.environment import ISOLATED
from tests.support.interference import midway
from tests.support.orchestration import dask_cluster, eventually
from tests.support.proxy import proxy
from tests.support.servers import free_port
from tests.support.synthetic import Model, Settings
from tests.sweeping.test_sweep import CONFIGS


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Its workers have the test keys, and an endpoint that refuses. The last two tests use it up."""
    with dask_cluster(tmp_path_factory.mktemp("dask"), workers=2) as started:
        yield started


@pytest.fixture
def job(tmp_path):
    root = Model([[(300, 100)] * 4]).save(tmp_path / "source", Settings(4, 3))
    shardflow.reshape(root, tmp_path / "direct", dp=3, prefect=False)
    return {"flow": "reshape", "source": root, "destination": tmp_path / "out", "dp": 3, "memory": "128KiB"}


def bytes_asked_for(requests):
    spans = [span.removeprefix("bytes=").split("-") for request in requests if (span := request.headers["Range"])]
    return sum(int(last) - int(first) for first, last in spans)


def test_workers_read_blocks_and_move_every_tensor_themselves(cluster, server, s3, s3_endpoint, tmp_path, monkeypatch):
    root = Model([[(1000, 1000)] * 3]).save(tmp_path / "source", Settings(4, 3))
    shardflow.reshape(root, tmp_path / "direct", dp=2, prefect=False)
    server.save_secret("bucket-secret", ISOLATED["AWS_SECRET_ACCESS_KEY"])
    config = {"flow": "reshape", "source": upload(s3, root, "run"), "destination": f"s3://{s3.bucket}/new", "dp": 2}
    options = {"endpoint_url": "env:STORE", "key": "env:AWS_ACCESS_KEY_ID", "secret": "block:secret/bucket-secret"}
    config |= {"source_options": options, "destination_options": options, "dask_scheduler": cluster[0]}

    with distributed.Client(cluster[0], set_as_default=False) as client:
        client.run(lambda: __import__("os").environ.update(STORE=s3_endpoint))
        with proxy(s3_endpoint) as (endpoint, log):
            monkeypatch.setenv("STORE", endpoint)  # Only the flow's own requests pass here.
            result = shardflow.run(config | {"memory": "48MiB"})
        kept = client.run(
            lambda: len(__import__("shardflow.transfer.running.tickets").transfer.running.tickets.workers)
        )
    assert download(s3, "new") == files_in(tmp_path / "direct")
    assert 0 < bytes_asked_for(request for request in log if "/run/" in request.path) < result.size / 20
    assert not [request for request in log if "partNumber" in request.path]
    assert set(kept.values()) == {0}


def test_workers_do_the_reading_of_every_check(cluster, server, s3, s3_endpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("shardflow.transfer.reading.sharing.LEAST_SHARE_BYTES", 2**20)
    root = Model([[(1001, 500), (7,), (300, 301)]]).save(tmp_path / "source", Settings(4, 3))
    shardflow.export(root, tmp_path / "model", prefect=False)
    weights = load_file(tmp_path / "model" / "model.safetensors")
    name = max(weights, key=lambda name: weights[name].numel())
    weights[name][[2, 900], 5] = torch.tensor([-1.0, torch.nan])
    save_file(weights, tmp_path / "model" / "model.safetensors")
    first, second = upload(s3, root, "run"), upload(s3, tmp_path / "model", "model")
    options = {"source_options": {"endpoint_url": "env:STORE"}}
    both = options | {"source": first, "destination": second, "destination_options": options["source_options"]}

    def outcome(verb, parameters, **settings):
        try:
            result = shardflow.run({"flow": verb} | parameters, **settings)
        except shardflow.CheckpointError as error:
            result = error.report
        return dataclasses.replace(result, seconds=0, flow_run=None)

    with distributed.Client(cluster[0], set_as_default=False) as client:
        client.run(lambda: __import__("os").environ.update(STORE=s3_endpoint))
    found = []
    for job in [("verify", both), ("diff", both), ("validate", options | {"source": second, "deep": True})]:
        with proxy(s3_endpoint) as (endpoint, log):
            monkeypatch.setenv("STORE", endpoint)  # Only the flow's own requests pass here.
            found.append(outcome(*job, dask_scheduler=cluster[0]))
        assert bytes_asked_for(log) < 2**20
        monkeypatch.setenv("STORE", s3_endpoint)
        assert found[-1] == outcome(*job)
    assert [(one.name, one.elements, one.first) for one in found[0].differences] == [(name, 2, (2, 5))]
    assert found[1].tensors[0].name == name
    assert "1 NaN" in found[2].findings[0]


@pytest.mark.slow
def test_steps_run_on_the_cluster_of_the_flow_above(cluster, server, job, tmp_path, monkeypatch):
    monkeypatch.setattr("shardflow.transfer.running.worker.Worker.carry_out", None)
    config = {"flow": "post_training", "source": job["source"], "destination": tmp_path / "out", "reshape": {"dp": 3}}
    config |= {"migrate": True, "profile": {"source": DATA.parent / "traces" / "gloo-ddp-4rank-straggler"}}
    assert shardflow.run(config, dask_scheduler=cluster[0]).summary == "1 valid, 3 written"
    assert files_in(tmp_path / "out" / "reshape") == files_in(tmp_path / "direct")
    assert files_in(tmp_path / "out" / "migrate") == files_in(job["source"])


@pytest.mark.parametrize("on_dask", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_cancelled_run_stops_and_resumes(on_dask, cluster, server, job, tmp_path):
    from shardflow.transfer.progress import stop_requests

    def cancel():
        server.cancel(*server.runs_to(tmp_path / "out"))
        assert stop_requests.get()[-1].wait(60)

    with midway(cancel), pytest.raises(shardflow.ShardflowError, match="The run was cancelled"):
        shardflow.run(job, dask_scheduler=cluster[0] if on_dask else None)
    (run,) = server.runs_to(tmp_path / "out")
    assert run["state_type"] == "CANCELLED"
    assert 50 <= server.artifacts(run)["progress"]["data"] < 100
    assert [path.name for path in (tmp_path / "out").iterdir()] == [".shardflow"]
    resumed = shardflow.reshape(job["source"], tmp_path / "out", dp=3, prefect=False)
    assert 0 < resumed.units_resumed < resumed.units
    assert files_in(tmp_path / "out") == files_in(tmp_path / "direct")


def test_a_worker_is_killed_midway(cluster, server, job, tmp_path, monkeypatch):
    for name, value in {"SOURCE": job["source"], "DESTINATION": job["destination"], "SCHEDULER": cluster[0]}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("DP", "3")
    assert shardflow.run(CONFIGS / "dask.yaml", dry_run=True).status == "planned"
    with midway(cluster[2][0].kill):
        assert shardflow.run(job | {"dask_scheduler": cluster[0]}).units >= 8
    assert eventually(cluster[2][0].poll) == -9
    assert files_in(tmp_path / "out") == files_in(tmp_path / "direct")


def test_a_scheduler_that_dies_or_is_not_there_is_named(cluster, server, job, tmp_path, monkeypatch):
    monkeypatch.setattr("shardflow.flows.runtime.dask_cluster._CONNECT_TIMEOUT_S", 3)
    with (
        midway(cluster[1].kill),
        pytest.raises(shardflow.ShardflowError, match=f"reach the Dask scheduler at {cluster[0]}"),
    ):
        shardflow.run(job, dask_scheduler=cluster[0])
    assert shardflow.reshape(job["source"], tmp_path / "out", dp=3, prefect=False).units_resumed
    assert files_in(tmp_path / "out") == files_in(tmp_path / "direct")
    with pytest.raises(shardflow.ShardflowError, match=r"Cannot reach the Dask scheduler at tcp://127\.0\.0\.1:"):
        shardflow.run(job, dask_scheduler=f"127.0.0.1:{free_port()}")
