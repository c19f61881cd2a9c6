"""Reshapes the large checkpoint on a Dask cluster, kills a worker halfway, and compares the result tensor by tensor."""

import os
import re
from pathlib import Path

import shardflow
from benchmarks.rounds import Bench, require_equal
from shardflow.text import format_size
from tests.support.interference import midway
from tests.support.orchestration import configured, dask_cluster
from tests.support.servers import prefect_server


def peak_and_read(pid: int) -> str:
    """Linux keeps a process's peak memory, and the bytes that it has read from files."""
    facts = dict(re.findall(r"(\w+):\s+(\d+)", "".join(Path(f"/proc/{pid}/{n}").read_text() for n in ("status", "io"))))
    return f"{int(facts['VmHWM']) / 1024:5.0f} MiB at most, {format_size(int(facts['rchar']))} read"


def dask(bench: Bench) -> None:
    source, out = bench.checkpoint(), bench.scratch / "out"
    config = {"flow": "reshape", "source": source, "destination": out, "dp": 6, "memory": "256MiB"}
    with (
        prefect_server(bench.scratch) as api,
        configured(api),
        dask_cluster(bench.scratch, workers=2, threads=2) as (address, scheduler, workers),
    ):
        with midway(workers[0].kill):
            result = shardflow.run(config, dask_scheduler=address)
        print(f"\nDask, two workers: {format_size(result.size)} in {result.units} units and {result.seconds:.0f} s")
        for name, pid in (("flow", os.getpid()), ("scheduler", scheduler.pid), ("surviving worker", workers[1].pid)):
            print(f"  {name:18}{peak_and_read(pid)}", flush=True)
        status = workers[0].wait()
    require_equal(source, out)
    bench.target("the result equals the source, though a worker was killed", status == -9, f"its status is {status}")
