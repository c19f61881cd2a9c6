"""Conversions to and from Megatron-Core, each beside a direct write of as many bytes."""

from pathlib import Path

from benchmarks.local import MEMORY_LIMIT_MIB
from benchmarks.measure import Measurement, measure
from benchmarks.rounds import Bench, remove, require_equal, shardflow, warm

_BLOCK = 2**22


def _direction(bench: Bench, title: str, verb: str, source: Path, result: Path, *flags: str) -> None:
    """The last round's output stays at `result`, and is compared with the source."""
    bare = bench.scratch / "bare"

    def convert() -> Measurement:
        remove(*[result] * result.exists())
        warm(source)
        return measure(shardflow(verb, source, result, *flags))

    def write() -> Measurement:
        blocks = sum(path.stat().st_size for path in result.rglob("*") if path.is_file()) // _BLOCK
        taken = measure(["dd", "if=/dev/zero", f"of={bare}", f"bs={_BLOCK}", f"count={blocks}", "oflag=direct"])
        remove(bare)
        return taken

    mine, dd = bench.race(title, {f"shardflow {verb}": convert, "dd of as many bytes": write}, lambda: None)
    require_equal(source, result)
    slower = mine.wall_s / dd.wall_s
    bench.target(f"{title} within 1.5 times dd", slower <= 1.5, f"{slower:.2f} times")
    bench.target(f"{title} in at most 512 MiB", mine.peak_mib <= MEMORY_LIMIT_MIB, f"{mine.peak_mib:.0f} MiB")


def megatron(bench: Bench, size: str = "5.9 GB") -> None:
    run, hub, zero, start = (bench.scratch / name for name in ("run", "hub", "zero", "start"))
    to_megatron = "--format", "megatron", "--tp", "2", "--pp", "2"
    _direction(bench, "ZeRO-3 to Megatron", "reshape", bench.checkpoint(size), run, *to_megatron)
    _direction(bench, "Megatron to ZeRO-3", "reshape", run, zero, "--hf", "auto", "--format", "deepspeed", "--dp", "4")
    remove(zero)
    _direction(bench, "Megatron to the hub", "export", run, hub, "--hf", "auto")
    remove(run)
    _direction(bench, "The hub to Megatron", "reshape", hub, start, *to_megatron)
