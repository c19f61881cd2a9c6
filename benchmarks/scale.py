"""Planning for a model of 405 billion parameters, from headers alone, and the command's start-up."""

import json
import sys
from pathlib import Path
from typing import Any

from benchmarks.buckets import service
from benchmarks.delay import delayed
from benchmarks.measure import SHARDFLOW, Measurement, measure, measure_output
from benchmarks.rounds import Bench, shardflow
from benchmarks.simulated import SHAPES, save_llama_405b
from tests.support.synthetic import Model, Settings

_RANK_FILES = 1024


def dry_run(title: str, verb: str, root: Path, *flags: str) -> tuple[Measurement, dict[str, Any]]:
    used, output = measure_output(shardflow(verb, root, root.with_name("out"), *flags, "--dry-run", "--json"))
    plan = json.loads(output[output.index("{\n") :])
    reads = f"{plan['read_requests']:,} reads, {plan['read_bytes'] / plan['size']:.3f} × the output"
    print(f"  {title:44}{used}  {plan['size'] / 1e12:.2f} TB in {reads}", flush=True)
    return used, plan


def scale(bench: Bench) -> None:
    print("\nDry runs for Llama 405B")
    root = save_llama_405b(bench.scratch / "1024", 1024)
    usual, _ = dry_run("DP 1,024 to 768", "reshape", root, "--dp", "768")
    roomy, plan = dry_run("DP 1,024 to 768, --memory 16GB", "reshape", root, "--dp", "768", "--memory", "16GB")
    root = save_llama_405b(bench.scratch / "16384", 16_384)
    widest, export = dry_run("export from 16,384 ranks, --memory 16GB", "export", root, "--memory", "16GB")
    seconds, mib = max(usual.wall_s, roomy.wall_s), max(usual.peak_mib, roomy.peak_mib)
    bench.target("a plan in under 60 s and 2 GiB", seconds < 60 and mib < 2048, f"{seconds:.0f} s, {mib:.0f} MiB")
    bench.target("the export from 16,384 ranks planned in 60 s", widest.wall_s <= 60, f"{widest.wall_s:.0f} s")
    per_gb = plan["read_requests"] / plan["size"] * 1e9
    bench.target("at most 200 reads per GB", per_gb <= 200, f"{per_gb:.0f}")
    share = export["read_requests"] / (len(SHAPES) * 16_384)
    bench.target("far fewer reads than one per tensor and rank", share < 0.5, f"{share:.2f} for each")


def many_files(bench: Bench) -> None:
    root = Model([[(64, 64), (64,)]]).save(bench.scratch / "source", Settings(_RANK_FILES // 2, 3))
    with service(bench.scratch, "first") as store, delayed(store.endpoint, 0.030) as far:
        url = store.upload(root, "source")
        contenders = {
            "validate": shardflow("validate", url, *store.options("source")),
            "with 30 ms a request": shardflow("validate", url, *store.options("source", endpoint=far)),
        }
        near, slow = bench.race("1,024 rank files on MinIO", contenders, lambda: None)
    added, in_turn = slow.wall_s - near.wall_s, _RANK_FILES * 0.030
    found = f"latency adds {added:.1f} s, where one request after another would add {in_turn:.0f} s"
    bench.target("rank files are opened concurrently", added < in_turn / 4, found)


def start_up(bench: Bench) -> None:
    def best(*command: str) -> Measurement:
        return min(measure(command) for _ in range(3))

    contenders = {
        "shardflow --help": lambda: best(*SHARDFLOW, "--help"),
        "importing typer and its help": lambda: best(sys.executable, "-c", "import typer, typer.rich_utils"),
    }
    mine, library = bench.race("Start-up", contenders, lambda: None)
    slower = mine.wall_s / library.wall_s
    bench.target("--help in about the time that importing the library takes", slower <= 1.5, f"{slower:.2f} times")
