"""Conversions from disk to disk, beside DeepSpeed's own converters and beside cp."""

import sys
import tempfile
from pathlib import Path

import torch
from safetensors import safe_open

from benchmarks.measure import SHARDFLOW, measure
from benchmarks.rounds import Bench, remove, require_equal, shardflow, warm

MEMORY_LIMIT_MIB = 512


def require_same_weights(ours: Path, theirs: Path) -> None:
    with safe_open(ours / "model.safetensors", "pt") as found, safe_open(theirs / "model.safetensors", "pt") as wanted:
        names = sorted(wanted.keys())
        if sorted(found.keys()) != names or not all(
            torch.equal(*(file.get_tensor(name).view(torch.int32) for file in (found, wanted))) for name in names
        ):
            sys.exit("The two exports differ.")


def zero_to_fp32(root: Path, output: Path) -> list[str | Path]:
    return [sys.executable, root / "zero_to_fp32.py", root, output, "--safe_serialization"]


def export(bench: Bench) -> None:
    root, (ours, theirs, copy) = bench.checkpoint(), (bench.scratch / name for name in "abc")

    def after_round() -> None:
        require_same_weights(ours, theirs)
        remove(ours, theirs, copy)

    warm(root)
    contenders = {
        "shardflow export": shardflow("export", root, ours),
        "zero_to_fp32.py": zero_to_fp32(root, theirs),
        "cp of the output": ["cp", "-R", theirs, copy],
    }
    mine, peer, cp = bench.race("Export, local", contenders, after_round)
    faster, slower = peer.wall_s / mine.wall_s, mine.wall_s / cp.wall_s
    found = f"{faster:.1f} times as fast, and {slower:.2f} times cp's time"
    bench.target(
        "export 3 times as fast as zero_to_fp32.py, or within 1.3 times cp", faster >= 3 or slower <= 1.3, found
    )


def cast(bench: Bench) -> None:
    """Into memory, so that the processor is the limit and not the disk."""
    warm(root := bench.checkpoint())
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        outputs = {name: Path(folder, name) for name in ("fp16", "bf16", "alone")}

        def after_round() -> None:
            require_equal(outputs["fp16"], outputs["alone"])
            remove(*outputs.values())

        contenders = {
            "export --dtype fp16": shardflow("export", root, outputs["fp16"], "--dtype", "fp16"),
            "export --dtype bf16": shardflow("export", root, outputs["bf16"], "--dtype", "bf16"),
            "fp16 with one worker": shardflow("export", root, outputs["alone"], "--dtype", "fp16", "--workers", "1"),
        }
        several, _, one = bench.race("Casts, into memory", contenders, after_round)
    found = f"{several.cpu_s / several.wall_s:.1f} cores, {one.wall_s / several.wall_s:.1f} times as fast as one worker"
    bench.target("a cast uses more than one core", one.wall_s > 1.15 * several.wall_s, found)


def reshape(bench: Bench) -> None:
    root, (ours, theirs, copy) = bench.checkpoint(), (bench.scratch / name for name in "abc")
    tag = root / (root / "latest").read_text()

    def after_round() -> None:
        require_equal(ours, theirs / tag.name)
        remove(ours, theirs, copy)
        warm(root)

    warm(root)
    converter = [sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal"]
    contenders = {
        "shardflow reshape --dp 3": shardflow("reshape", root, ours, "--dp", "3"),
        "cp of the checkpoint": ["cp", "-R", root, copy],
        "ds_to_universal": [*converter, "--input_folder", tag, "--output_folder", theirs / tag.name],
    }
    mine, cp, peer = bench.race("Reshape DP 4 to 3, local", contenders, after_round)
    faster, slower = peer.wall_s / mine.wall_s, mine.wall_s / cp.wall_s
    found = f"{faster:.1f} times as fast, and {slower:.2f} times cp's time"
    bench.target(
        "reshape 5 times as fast as ds_to_universal, or within 1.3 times cp", faster >= 5 or slower <= 1.3, found
    )


def memory(bench: Bench) -> None:
    roots = {size: bench.checkpoint(size) for size in ("0.6 GB", "5.9 GB")}
    print("\nPeak memory, local")

    def peak(size: str, verb: str, *flags: str) -> float:
        used = measure(shardflow(verb, roots[size], bench.scratch / "out", *flags))
        remove(bench.scratch / "out")
        print(f"  {' '.join((verb, *flags, 'of', size)):44}{used}", flush=True)
        return used.peak_mib

    peaks = [peak(size, *job) for job in (("export",), ("reshape", "--dp", "3")) for size in roots]
    bench.target("at most 512 MiB at either size", max(peaks) <= MEMORY_LIMIT_MIB, f"{max(peaks):.0f} MiB")
    bare = measure([*SHARDFLOW, "inspect", roots["5.9 GB"]]).peak_mib
    over = max(peak("5.9 GB", "reshape", "--dp", "3", "--memory", f"{mib}MiB") - bare - mib for mib in (32, 1024))
    bench.target("--memory is honoured", over < 32, f"at most {over:.0f} MiB above it and the headers' {bare:.0f} MiB")


def tensor_parallel(bench: Bench) -> None:
    source = bench.scratch / "tp2"
    layout = ("--tp", "2", "--dp", "2", "--zero-stage", "1", "--rules", "llama")
    measure(shardflow("reshape", bench.checkpoint("2.0 GB"), source, *layout))
    jobs = {
        "DP 2 to 3": ("--dp", "3"),
        "TP 2 to 6": ("--tp", "6"),
        "TP 2 to 3": ("--tp", "3"),
        "TP 2 to 1": ("--tp", "1"),
    }

    def after_round() -> None:
        for name in jobs:
            require_equal(source, bench.scratch / name)
            remove(bench.scratch / name)

    warm(source)
    size = sum(path.stat().st_size for path in source.rglob("*.pt"))
    contenders = {name: shardflow("reshape", source, bench.scratch / name, *flags) for name, flags in jobs.items()}
    by_dp, *by_tp = bench.race(f"Changes of TP, local, {size / 1e9:.1f} GB", contenders, after_round)
    worst = max(result.wall_s for result in by_tp) / by_dp.wall_s
    bench.target("a change of TP within twice a change of DP", worst <= 2, f"{worst:.2f} times at worst")
