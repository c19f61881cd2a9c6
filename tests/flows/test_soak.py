"""`serve` over three trainers that save and prune, while it is killed and restarted twice (`make test-soak`)."""

import collections
import contextlib
import json
import os
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import shardflow
from tests.support.buckets import download
from tests.support.cases import files_in
from tests.support.orchestration import eventually, running, wait_for_output
from tests.support.proxy import proxy
from tests.support.runs import SAVES
from tests.support.webhook import webhook

pytestmark = pytest.mark.skipif(not os.environ.get("SOAK_SAVES"), reason="It runs with `make test-soak`.")
STEPS = range(1, int(os.environ.get("SOAK_SAVES") or 0) + 1)
KINDS, KEPT, PATIENCE_S = ("deepspeed", "dcp", "megatron"), 2, 900
#: It is written once, and pruned by nobody.
DAMAGED = "deepspeed/global_step2"
MANIFEST = "/shardflow-manifest.json"


def path_of(kind, step):
    return f"{kind}/{SAVES[kind][1].format(step)}"


def train(kind, s3, ended):
    """Like a real job, it writes and removes one file after another, and tells Prefect of each save."""
    files = files_in(SAVES[kind][0])
    for step in STEPS:
        path = path_of(kind, step)
        for name in sorted(files, key=lambda name: "metadata" in name):
            is_spoiled = path == DAMAGED and "model_states" in name
            s3.pipe_file(f"{s3.bucket}/training/{path}/{name}", b"\xff" * 999 if is_spoiled else files[name])
            time.sleep(0.5)
        shardflow.notify(f"s3://{s3.bucket}/training/{path}")
        if step > KEPT and path_of(kind, step - KEPT) != DAMAGED:
            for name in files:
                s3.rm_file(f"{s3.bucket}/training/{path_of(kind, step - KEPT)}/{name}")
                time.sleep(0.2)
        # Even steps wait for their result, so that the test has the same course on a slow machine. Odd ones race.
        if step % 2 == 0 and path != DAMAGED:
            eventually(
                lambda path=path: s3.exists(f"{s3.bucket}/models/{path}{MANIFEST}") or ended.is_set(), PATIENCE_S
            )


def kill(process):
    """With its runs, as when the machine goes down."""
    for one in [parent := psutil.Process(process.pid), *parent.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            one.send_signal(signal.SIGKILL)
    process.wait()


@pytest.mark.slow
def test_each_whole_checkpoint_is_converted_once_and_one_alert_is_sent(server, s3, s3_endpoint, tmp_path):
    root, models = f"s3://{s3.bucket}/training", f"s3://{s3.bucket}/models"
    staying = {path_of(kind, step): kind for kind in KINDS for step in STEPS[-KEPT:]}

    def states():
        found = shardflow.list_checkpoints(root, destination=models, prefect=False).checkpoints
        return {one.path: (one.format, one.size, one.state, one.result) for one in found}

    with contextlib.ExitStack() as stack:
        hook, (endpoint, requests) = stack.enter_context(webhook()), stack.enter_context(proxy(s3_endpoint))
        pool, ended = stack.enter_context(ThreadPoolExecutor(len(KINDS))), threading.Event()
        stack.callback(ended.set)
        config = {"name": "soak", "flow": "export", "source": root, "destination": models, "trigger": True}
        config |= {"schedule": "90s", "sweep": {"wait": "10s"}, "on_failure": hook.url}
        (tmp_path / "soak.json").write_text(json.dumps(config))
        env = {"AWS_ENDPOINT_URL": endpoint, "PREFECT_RUNNER_POLL_FREQUENCY": "2", "PREFECT_RUNNER_PROCESS_LIMIT": "3"}
        trainers = []
        for life in range(3):
            log = tmp_path / f"serve{life}.log"
            with running(log, "shardflow", "serve", tmp_path / "soak.json", env=env) as process:
                wait_for_output(process, log, "Serving shardflow/soak")
                trainers = trainers or [pool.submit(train, kind, s3, ended) for kind in KINDS]
                if life < 2:
                    # It dies in the middle of a conversion: once while it uploads, and once as it publishes.
                    start, sign = len(requests), ("partNumber=", "/.shardflow/publishing")[life]
                    while not any(one.method == "PUT" and sign in one.path for one in requests[start:]):
                        assert not all(trainer.done() for trainer in trainers), log.read_text()
                        time.sleep(0.03)
                    kill(process)
                    continue
                for trainer in trainers:
                    trainer.result()
                # A sweep of the whole root that has nothing left to do.
                settled = f"soak: {len(staying)} unchanged, 1 skipped|soak: 1 skipped, {len(staying)} unchanged"
                start = len(log.read_text())
                eventually(lambda: re.search(settled, log.read_text()[start:]), PATIENCE_S)  # noqa: B023

    published = collections.Counter(
        one.path.removeprefix(f"/{s3.bucket}/models/").removesuffix(MANIFEST)
        for one in requests
        if one.method == "PUT" and one.path.endswith(MANIFEST)
    )
    print(f"\n{len(published)} of {len(KINDS) * len(STEPS)} saves were converted, with {len(requests):,} requests.")
    assert published.keys() >= staying.keys()
    assert set(published.values()) == {1}
    for kind in KINDS:
        shardflow.export(SAVES[kind][0], tmp_path / kind, prefect=False)
    for path, kind in staying.items():
        assert download(s3, f"models/{path}") == files_in(tmp_path / kind)
    assert [(one["status"], one["source"]) for one in hook.received] == [("failed", f"{root}/{DAMAGED}")]
    sizes = {path: s3.du(f"{s3.bucket}/training/{path}/") for path in (*staying, DAMAGED)}
    assert sum(sizes.values()) == s3.du(f"{s3.bucket}/training")
    wanted = {path: (kind, sizes[path], "whole", "current") for path, kind in staying.items()}
    assert states() == wanted | {DAMAGED: ("deepspeed", sizes[DAMAGED], "damaged", "missing")}
