"""`list`, and a sweep with nothing to do, over 1,000 checkpoints on MinIO with 30 ms added to each request."""

import functools
import json
import os
import sys
from pathlib import Path

import shardflow
from benchmarks.buckets import Service, rclone, service
from benchmarks.delay import delayed
from benchmarks.measure import SHARDFLOW, Command, Measurement, measure, measure_output
from benchmarks.rounds import Bench
from shardflow.checkpoint.file_names import MANIFEST_NAME
from shardflow.threads import in_parallel
from tests.support.servers import prefect_server

_CHECKPOINTS = int(os.environ.get("CHECKPOINTS", "1000"))
_RUNS, _DELAY_S, _TARGET_S = 10, 0.030, 30
#: What real DeepSpeed saved on three ranks. Only headers are read, so small tensors do not flatter it much.
_SAVE = Path(__file__).parents[1] / "tests/data/checkpoints/z2_bf16_dp3/checkpoint/global_step3"


def _fill(store: Service) -> list[str]:
    """Every checkpoint gets its export. One is converted, and its manifest is rewritten for the other addresses."""
    paths = [f"run{index % _RUNS}/global_step{index}" for index in range(_CHECKPOINTS)]
    options = {"endpoint_url": store.endpoint}
    source = {file.name: file.read_bytes() for file in _SAVE.iterdir()}
    store.files.pipe({f"bench/training/{path}/{name}": data for path in paths for name, data in source.items()})
    shardflow.export(
        "s3://bench/training/run0", "s3://bench/first", tag="global_step0", prefect=False,
        source_options=options, destination_options=options,
    )  # fmt: skip
    result = {key.rpartition("/")[2]: store.files.cat_file(key) for key in store.files.find("bench/first")}
    manifest = json.loads(result.pop(MANIFEST_NAME))

    def add_result(path: str) -> None:
        store.files.pipe({f"bench/models/{path}/{name}": data for name, data in result.items()})
        text, (run, tag) = json.dumps(manifest), path.split("/")
        text = text.replace("training/run0", f"training/{run}").replace("global_step0", tag)
        store.files.pipe_file(f"bench/models/{path}/{MANIFEST_NAME}", text.encode())

    in_parallel(add_result, paths)
    return paths


def listing(bench: Bench) -> None:
    with (
        service(bench.scratch, "first") as store,
        delayed(store.endpoint, _DELAY_S) as far,
        prefect_server(bench.scratch) as api,
    ):
        paths, requests, config = _fill(store), {}, bench.scratch / "sweep.yaml"
        config.write_text("flow: export\nsource: s3://bench/training\ndestination: s3://bench/models\n")
        os.environ |= {"AWS_ENDPOINT_URL": far, "RCLONE_CONFIG_FIRST_ENDPOINT": far, "PREFECT_API_URL": api}
        measure([sys.executable, "-c", "from prefect import flow\nflow(lambda: None, name='warm')()"])

        def checked(name: str, command: Command, rows: str, key: str, wanted: dict[str, object]) -> Measurement:
            before = store.traffic().requests
            measured, printed = measure_output([*SHARDFLOW, *command, "--json"])
            requests[name] = store.traffic().requests - before
            found = json.loads(printed)[rows]
            if sorted(row[key] for row in found) != sorted(paths) or any(wanted.items() - row.items() for row in found):
                sys.exit(f"{name} did not find every checkpoint {wanted}.")
            return measured

        plain = ["list", "s3://bench/training", "--no-prefect"]
        jobs = {
            "list": (plain, "checkpoints", "path", {"state": "whole"}),
            "list --destination": (
                [*plain, "--destination", "s3://bench/models"], "checkpoints", "path", {"result": "current"}
            ),
            "a sweep with nothing to do": (["sweep", config], "outcomes", "name", {"status": "unchanged"}),
        }  # fmt: skip
        contenders = {name: functools.partial(checked, name, *job) for name, job in jobs.items()}
        peer = {"rclone lsf -R, which opens no file": rclone("lsf", "-R", store.remote("training"))}
        title = f"{len(paths):,} checkpoints, {_DELAY_S * 1000:.0f} ms away"
        timed = bench.race(title, contenders | peer, lambda: None)
    for name, measured in zip(jobs, timed, strict=False):
        found = f"{measured.wall_s:.1f} s, with {requests[name]:,.0f} requests"
        bench.target(f"{name} takes under {_TARGET_S} s", measured.wall_s < _TARGET_S, found)
    ratio = timed[2].wall_s / timed[0].wall_s
    bench.target("the sweep takes no longer than list", ratio <= 1, f"{ratio:.2f} ×")
