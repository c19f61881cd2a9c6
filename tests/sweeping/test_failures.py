"""Which failures a sweep remembers, and what it tells others by events and alerts."""

import json
import shutil

import httpx
import pytest
from prefect.blocks.notifications import CustomWebhookNotificationBlock

import shardflow
from shardflow.flows.config.loading import load
from shardflow.flows.sweep import sweep
from shardflow.storage.urls import open_store
from shardflow.sweeping.failures import Failures
from tests.support.buckets import upload
from tests.support.cases import DATA, model_file, optimizer_file
from tests.support.damage import flip_largest_record
from tests.support.environment import ISOLATED
from tests.support.orchestration import eventually
from tests.support.proxy import proxy
from tests.support.webhook import webhook
from tests.sweeping.test_list import listed
from tests.sweeping.test_sweep import saves, swept


@pytest.fixture
def hook():
    with webhook() as receiver:
        yield receiver


def test_damage_is_reported_once_and_tried_again_on_a_change_or_on_request(server, hook, tmp_path):
    sound, damaged, unfinished = saves(tmp_path / "root", 1, 2, 3)
    flip_largest_record(model_file(damaged))
    for rank in range(3):  # No header shows this.
        flip_largest_record(optimizer_file(damaged, rank))
    optimizer_file(unfinished, 0).unlink()
    keys = {"on_failure": hook.url, "on_success": hook.url, "with_optimizer": True}

    def statuses(**section):
        return list(swept(tmp_path, sweep=section, **keys).values())

    assert statuses() == ["written", "failed", "waiting"]
    assert statuses(give_up_after=0) == ["unchanged", "skipped", "failed"]
    assert statuses(give_up_after=0) == ["unchanged", "skipped", "skipped"]
    assert len(server.runs_to(tmp_path / "out/global_step2")) == 1
    assert list(listed(tmp_path, "state").values()) == ["incomplete", "damaged", "whole"]
    assert statuses(retry_failed=True, exclude="*3") == ["unchanged", "failed", "skipped"]
    shutil.copytree(sound, damaged, dirs_exist_ok=True)
    shutil.rmtree(unfinished)
    assert statuses() == ["unchanged", "written"]
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["global_step1", "global_step2"]

    told = [("failed", damaged), ("converted", sound), ("given-up", unfinished), ("converted", damaged)]
    wanted = [(what, str(path), str(tmp_path / "out" / path.name)) for what, path in told]
    assert [(one["status"], one["source"], one["destination"]) for one in hook.received] == wanted
    events = eventually(lambda: len(found := server.events_under(tmp_path)) >= len(told) and found)
    assert [
        (
            one["event"].removeprefix("shardflow.checkpoint."),
            one["resource"]["prefect.resource.id"],
            one["payload"]["destination"],
        )
        for one in events
    ] == wanted
    assert "unguessable" not in json.dumps([events, server.runs_to(tmp_path / "out"), hook.received])


@pytest.mark.slow
def test_a_store_s_failure_is_tried_again_and_no_secret_is_told(server, hook, s3, s3_endpoint, tmp_path):
    saves(tmp_path, 1)
    secret, down = ISOLATED["AWS_SECRET_ACCESS_KEY"], True
    config = {"flow": "export", "source": upload(s3, tmp_path, "root"), "destination": f"s3://{s3.bucket}/out"}

    def refuse(request):
        return (403, secret) if down and "_states.pt" in request.path else None

    with proxy(s3_endpoint, refuse) as (endpoint, _):
        config |= {"on_failure": hook.url, "source_options": {"endpoint_url": endpoint, "secret": secret}}
        config["source_options"]["key"] = ISOLATED["AWS_ACCESS_KEY_ID"]
        for _ in range(2):
            with pytest.raises(shardflow.ShardflowError, match="1 of 1 checkpoint failed"):
                shardflow.sweep(config)
        down = False
        assert shardflow.sweep(config).summary == "1 written"
    (alert,) = hook.received
    assert "the store answered ***" in alert["text"]
    events = eventually(lambda: len(found := server.events_under(config["source"])) == 2 and found)
    assert secret not in json.dumps([alert, events])
    assert s3.ls(f"{s3.bucket}/out") == [f"{s3.bucket}/out/global_step1"]


def test_a_lost_alert_fails_nothing_and_goes_to_a_block_later_as_text(server, hook, tmp_path, monkeypatch, caplog):
    name = "<!channel> @all [x](y) {{key}}"
    model_file(saves(tmp_path / "root" / name, 1, 2)[0]).write_text("not a checkpoint")
    body = {"text": "{{subject}} {{body}}"}
    CustomWebhookNotificationBlock(name="t", url=hook.url, json_data=body, secrets={"key": "k"}).save("team", True)
    keys = {"on_failure": "custom-webhook/team", "on_success": [hook.url, "slack-webhook/absent"]}
    hook.status = 500
    assert list(swept(tmp_path, **keys).values()) == ["failed", "written"]
    for words in ("the block custom-webhook/team (HTTP 500)", "the webhook at 127.0.0.1:", "has no such block"):
        assert words in caplog.text
    assert "unguessable" not in "".join(record.getMessage() for record in caplog.records if record.name != "httpx")
    hook.status = 200
    monkeypatch.setattr("shardflow.flows.runtime.sweep_failures._SENDING_S", 0)
    for _ in range(2):
        assert list(swept(tmp_path, **keys).values()) == ["skipped", "unchanged"]
    (alert,) = hook.received
    assert "/%3C!channel%3E %40all %5Bx%5D(y) %7B%7Bkey%7D%7D/global_step1" in alert["text"]
    assert set(alert["text"]).isdisjoint("<@[{")


@pytest.mark.slow
def test_a_run_of_one_checkpoint_or_of_a_missing_root_alerts_too(server, hook, tmp_path):
    (tag,) = saves(tmp_path, 1)
    keys = {"on_failure": hook.url, "on_success": hook.url}
    after = keys | {"flow": "post_training", "source": tag, "destination": tmp_path / "out", "export": True}
    shardflow.run(after, dry_run=True)
    shardflow.run(after)
    shardflow.run(after)
    with pytest.raises(shardflow.CheckpointError):
        shardflow.sweep(after | {"source": tmp_path / "absent"})
    assert [(one["status"], one["source"], one["results"]) for one in hook.received] == [
        ("converted", str(tag), {"export": str(tmp_path / "out" / "export")}),
        ("failed", str(tmp_path / "absent"), {}),
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("flow", "flags"), [("migrate", {}), ("post_training", {"export": True})])
def test_each_flow_remembers_damage_and_many_failures_share_an_alert(flow, flags, server, hook, tmp_path, monkeypatch):
    monkeypatch.setattr("shardflow.flows.runtime.sweep_failures._MOST_ALERTS", 1)
    for tag in saves(tmp_path / "root", 1, 2, 3):
        model_file(tag).write_text("not a checkpoint")
    assert set(swept(tmp_path, flow, on_failure=hook.url, **flags).values()) == {"failed"}
    assert set(swept(tmp_path, flow, on_failure=hook.url, **flags).values()) == {"skipped"}
    assert [one["detail"] for one in hook.received][1:] == ["2 more checkpoints failed: global_step2, global_step1"]
    with pytest.raises(shardflow.ShardflowError, match="1 of 1 checkpoint failed"):
        sweep(tmp_path / "root", tmp_path / "out", flow=flow, flags=flags, only="global_step1")


def test_a_locked_prefect_database_is_no_failure(server, hook, tmp_path, monkeypatch):
    def refuse(*_):
        httpx.Response(503, request=httpx.Request("POST", server.url)).raise_for_status()

    saves(tmp_path / "root", 1)
    monkeypatch.setattr("shardflow.flows.runtime.steps.run_flow", refuse)
    assert (swept(tmp_path, on_failure=hook.url), hook.received) == ({"global_step1": "busy"}, [])


def test_a_record_of_version_1_opens_and_any_other_counts_as_absent(tmp_path):
    folder = shutil.copytree(DATA.parent / "stored" / "failure-1", tmp_path / ".shardflow-failures")
    newer = json.loads((folder / "record.json").read_text()) | {"format_version": 2, "flow": "reshape"}
    (folder / "newer.json").write_text(json.dumps(newer))
    (folder / "cut.json").write_text('{"format_ver')
    (found,) = Failures(open_store(str(tmp_path))).all()
    assert (found.source, found.flow, found.kind) == ("s3://training/gpt/global_step500", "export", "content")


@pytest.mark.parametrize("receiver", ["hooks.example.com/T0/B0/unguessable", {"url": "https://a/unguessable"}])
def test_a_receiver_that_is_none_is_refused_without_being_shown(receiver):
    with pytest.raises(shardflow.UsageError, match="on_failure") as refusal:
        shardflow.run({"flow": "validate", "source": "a", "on_failure": receiver})
    assert "unguessable" not in str(refusal.value)
    config = load({"flow": "validate", "source": "a", "on_success": [" block:slack-webhook/team ", ""]})
    assert config.receivers.on_success == ("slack-webhook/team",)
