"""Today's code beside the first release, job by job. No job may have become more than 5% slower or larger."""

import compileall
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.buckets import service
from benchmarks.measure import SHARDFLOW, Measurement, measure
from benchmarks.rounds import Bench, remove, shardflow, warm
from benchmarks.simulated import save_llama_405b
from tests.support import released
from tests.support.servers import prefect_server
from tests.support.synthetic import Model, Settings

_ALLOWED = 1.05
_ON_MINIO = ["export", "reshape --dp 3"]
_ON_DISK = [*_ON_MINIO, "reshape --format dcp", "reshape --format universal", "migrate"]


def _compare(bench: Bench, title: str, arguments: list[str | Path], clear: Callable[[], None], tries: int = 1) -> None:
    """Each run clears its output at once, so that the two find the disk in the same state."""

    def contender(folder: str | Path) -> Callable[[], Measurement]:
        def run() -> Measurement:
            command = ["env", "-C", folder, f"PYTHONPATH={folder}", *arguments]
            taken = min(measure(command) for _ in range(tries))
            clear()
            return taken

        compileall.compile_dir(Path(folder, "shardflow"), quiet=2)
        return run

    contenders = {"the first release": contender(released.folder()), "today": contender(Path(__file__).parents[1])}
    old, new = bench.race(title, contenders, lambda: None)
    time, memory = new.wall_s / old.wall_s, new.peak_mib / old.peak_mib
    found = f"{time:.2f} times the time, {new.cpu_s / old.cpu_s:.2f} times the CPU time, {memory:.2f} times the memory"
    bench.target(f"{title} within 5% of the first release", max(time, memory) <= _ALLOWED, found)


def release_on_disk(bench: Bench) -> None:
    warm(root := bench.checkpoint())
    out = bench.scratch / "out"
    for job in _ON_DISK:
        verb, *flags = job.split()
        _compare(bench, f"{job} on disk", [*shardflow(verb, root, out, *flags)], lambda: remove(out))
    _compare(bench, "--help", [*SHARDFLOW, "--help"], lambda: None, tries=5)


def release_on_minio(bench: Bench) -> None:
    with service(bench.scratch, "first") as store:
        source, options = store.upload(bench.checkpoint(), "source"), store.options("source", "destination")
        for job in _ON_MINIO:
            verb, *flags = job.split()
            command = shardflow(verb, source, "s3://bench/out", *flags, *options)
            _compare(bench, f"{job} on MinIO", [*command], lambda: store.remove("out"))


def release_in_memory(bench: Bench) -> None:
    """The other kinds of job. They write into memory, so that the disk's changing speed cannot hide a cost."""
    root, split, dcp = bench.checkpoint("2.0 GB"), bench.scratch / "tp2", bench.scratch / "dcp"
    measure(shardflow("reshape", root, split, "--tp", "2", "--dp", "2", "--zero-stage", "1", "--rules", "llama"))
    measure(shardflow("reshape", root, dcp, "--format", "dcp"))
    jobs = [
        (root, "export --dtype fp16"),
        (root, "export --dtype bf16"),
        (split, "reshape --tp 1"),
        (split, "reshape --tp 3"),
        (dcp, "export --with-optimizer"),
    ]
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        out = Path(folder, "out")
        for source, job in jobs:
            verb, *flags = job.split()
            warm(source)
            _compare(bench, f"{job} of {source.name}", [*shardflow(verb, source, out, *flags)], lambda: remove(out))
        with prefect_server(bench.scratch) as api:
            os.environ["PREFECT_API_URL"] = api
            measure(as_flow := [*SHARDFLOW, "export", root, out, "--prefect"])  # The server's first run is slow.
            remove(out)
            _compare(bench, "export as a flow", as_flow, lambda: remove(out))


def release_at_scale(bench: Bench) -> None:
    """Jobs that read headers alone."""
    root = Model([[(64, 64), (64,)]]).save(bench.scratch / "ranks", Settings(512, 3))
    _compare(bench, "validate of 1,024 rank files", [*shardflow("validate", root)], lambda: None)
    root = save_llama_405b(bench.scratch / "405b", 256)
    plan = shardflow("reshape", root, bench.scratch / "out", "--dp", "192", "--dry-run")
    _compare(bench, "a dry run of Llama 405B, DP 256 to 192", [*plan], lambda: None)
