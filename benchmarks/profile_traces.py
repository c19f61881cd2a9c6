"""`shardflow profile` beside HolisticTraceAnalysis, and on traces of up to 2 GB."""

import argparse
import gzip
import json
import re
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import SHARDFLOW, Measurement, measure

_RANKS, _AIM = 8, 8
_LARGE_BYTES = 2_000_000_000
# The least that gives a rank's computation, communication and overlap.
_HTA = """
import json, sys
from hta.trace_analysis import TraceAnalysis
analysis = TraceAnalysis(trace_dir=sys.argv[1], include_last_profiler_step=True)
breakdown = analysis.get_temporal_breakdown(visualize=False)
analysis.get_comm_comp_overlap(visualize=False)
json.dump(breakdown["compute_time(us)"].tolist(), open(sys.argv[2], "w"))
"""
_SHIFTED = re.compile(rb'("ts": ?|"correlation": ?|ProfilerStep#)(\d+)')


def copies(text: bytes, folder: Path) -> None:
    folder.mkdir()
    for rank in range(_RANKS):
        mine = re.sub(rb'"rank": ?\d+, "world_size": ?\d+', b'"rank": %d, "world_size": %d' % (rank, _RANKS), text)
        (folder / f"rank-{rank}.json.gz").write_bytes(gzip.compress(mine, 6))


def lengthened(text: bytes, times: int, path: Path) -> None:
    """The same steps again and again. As in a real trace, all of the host's operators come before any kernel."""
    start, end = text.index(b"[", text.index(b'"traceEvents"')) + 1, text.rindex(b"]")
    middle = text.rindex(b"{", 0, re.search(rb'"cat": ?"(kernel|cuda_runtime)"', text).start())
    values: dict[bytes, list[int]] = {}
    for key, value in _SHIFTED.findall(text):
        values.setdefault(key, []).append(int(value))
    shifts = {key: max(found) - min(found) + 1 for key, found in values.items()}
    with path.open("wb") as file:
        file.write(text[:start])
        for part in (text[start:middle], text[middle:end] + b","):
            pieces = _SHIFTED.split(part)
            numbers = [(int(value), shifts[key]) for key, value in zip(pieces[1::3], pieces[2::3], strict=True)]
            for turn in range(times):
                pieces[2::3] = [b"%d" % (value + turn * shift) for value, shift in numbers]
                file.write(b"".join(pieces))
        file.write(b"{}" + text[end:])


def profile(source: Path, report: Path, *flags: str) -> tuple[Measurement, list[int]]:
    """The measurement, and each rank's nanoseconds of computation."""
    shutil.rmtree(report, ignore_errors=True)
    result = measure([*SHARDFLOW, "profile", source, report, "--no-prefect", *flags])
    return result, [
        rank["total"]["computation_ns"] for rank in json.loads((report / "report.json").read_text())["ranks"]
    ]


def median(results: list[Measurement]) -> Measurement:
    return Measurement(*map(statistics.median, zip(*results, strict=True)))


def beside_hta(text: bytes, scratch: Path, python: Path, rounds: int) -> None:
    traces, answer = scratch / "ranks", scratch / "hta.json"
    copies(text, traces)
    ours, theirs = [], []
    for _ in range(rounds):
        result, computation = profile(traces, scratch / "report")
        ours.append(result)
        theirs.append(measure([python, "-c", _HTA, traces, answer]))
        # HTA does not clip kernels to steps, so the two need not be equal to the microsecond.
        pairs = zip(computation, json.loads(answer.read_text()), strict=True)
        if any(abs(ns / 1000 - us) > 0.01 * us for ns, us in pairs):
            sys.exit("The two disagree on the time of computation.")
    mine, other = median(ours), median(theirs)
    print(f"{_RANKS} ranks of {len(text) / 1e6:.0f} MB, gzipped. Median of {rounds}.")
    print(f"  shardflow profile     {mine}\n  HolisticTraceAnalysis {other}")
    cpu, wall = other.cpu_s / mine.cpu_s, other.wall_s / mine.wall_s
    print(f"  HTA takes {cpu:.1f} × the CPU time and {wall:.1f} × the wall time.")
    print(f"  The aim is {_AIM} × the CPU time, with causes and the timeline: {'met' if cpu >= _AIM else 'MISSED'}.")


def growth(text: bytes, scratch: Path) -> None:
    few = -(-_LARGE_BYTES // (10 * len(text)))
    results, computed = [], []
    for times in (few, 10 * few):
        lengthened(text, times, path := scratch / "long.json")
        result, (computation,) = profile(path, scratch / "report")
        results.append(result)
        computed.append(computation)
        print(f"One rank of {path.stat().st_size / 1e6:5,.0f} MB  {result}")
    if computed[1] != 10 * computed[0]:
        sys.exit("Ten times the steps did not give ten times the computation.")
    print(f"  Ten times the events take {results[1].cpu_s / results[0].cpu_s:.1f} × the CPU time.")
    print(f"  With --definitions visualdl {profile(path, scratch / 'report', '--definitions', 'visualdl')[0]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for scratch files; needs 3 GB free")
    parser.add_argument("trace", type=Path, help="one rank's trace from torch's profiler on a GPU, with steps")
    parser.add_argument("--hta", type=Path, default=Path(".tools/hta/bin/python"), help="a Python that has HTA")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    data = options.trace.read_bytes()
    text = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    options.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        if options.rounds:
            beside_hta(text, Path(scratch), options.hta, options.rounds)
        growth(text, Path(scratch))


if __name__ == "__main__":
    main()
