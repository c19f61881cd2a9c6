"""Conversions to and from Megatron-Core, each beside a direct write of as many bytes."""

from pathlib import Path

from benchmarks.direct_write import beside_dd
from benchmarks.rounds import Bench, remove


def _direction(bench: Bench, title: str, verb: str, source: Path, result: Path, *flags: str) -> None:
    beside_dd(bench, title, verb, source, result, *flags, equal_to=source)


def megatron(bench: Bench, size: str = "5.9 GB") -> None:
    run, hub, zero, start = (bench.scratch / name for name in ("run", "hub", "zero", "start"))
    to_megatron = "--format", "megatron", "--tp", "2", "--pp", "2"
    _direction(bench, "ZeRO-3 to Megatron", "reshape", bench.checkpoint(size), run, *to_megatron)
    _direction(bench, "Megatron to ZeRO-3", "reshape", run, zero, "--hf", "auto", "--format", "deepspeed", "--dp", "4")
    remove(zero)
    _direction(bench, "Megatron to the hub", "export", run, hub, "--hf", "auto")
    remove(run)
    _direction(bench, "The hub to Megatron", "reshape", hub, start, *to_megatron)
