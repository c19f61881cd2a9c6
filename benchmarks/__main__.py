"""Runs shardflow and its peers in turn, checks that their outputs agree, and prints ratios."""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks import dask_reshape, dcp_export, flow_overhead, local, remote, scale
from benchmarks.rounds import Bench
from tests.support.environment import isolate

BENCHMARKS = {
    benchmark.__name__: benchmark
    for benchmark in (
        *(local.export, local.cast, local.reshape, local.memory, local.tensor_parallel, dcp_export.dcp),
        *(
            remote.bucket_export,
            remote.migrate,
            remote.tls,
            scale.scale,
            scale.many_files,
            scale.start_up,
            flow_overhead.flow,
            dask_reshape.dask,
        ),
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="keeps the checkpoints between runs; needs 45 GB free")
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(BENCHMARKS)}; by default all")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in BENCHMARKS]:
        parser.error(f"there is no benchmark {unknown[0]}")
    options.folder.mkdir(parents=True, exist_ok=True)
    missed = []
    for name in options.names or BENCHMARKS:
        with tempfile.TemporaryDirectory(dir=options.folder.resolve()) as scratch:
            isolate(Path(scratch, "prefect-home"))
            bench = Bench(options.folder.resolve(), Path(scratch), options.rounds)
            BENCHMARKS[name](bench)
            missed += bench.missed
    sys.exit("\n".join(["\nMissed:", *missed]) if missed else 0)


main()
