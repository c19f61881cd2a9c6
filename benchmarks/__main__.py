"""Runs shardflow and its peers in turn, checks that their outputs agree, and prints ratios."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import (
    averaging,
    bucket_memory,
    dask_reshape,
    dcp_export,
    dcp_metadata,
    differences,
    flow_overhead,
    listing,
    local,
    mapped,
    megatron,
    merging,
    quantization,
    rank_files,
    regression,
    remote,
    scale,
    scale_out,
)
from benchmarks.deepseek import jobs as deepseek
from benchmarks.rounds import Bench
from tests.support.environment import isolate

_LOCAL = local.export, local.cast, local.reshape, local.memory, local.tensor_parallel, dcp_export.dcp
_RANK_FILES = rank_files.verl_export, rank_files.shards_export, megatron.megatron, mapped.mapped
_COMPUTED = quantization.quantization, merging.merging, differences.differences, averaging.averaging
_REMOTE = remote.bucket_export, remote.migrate, listing.listing, remote.tls
_OTHERS = scale.scale, scale.many_files, scale.start_up, flow_overhead.flow, dask_reshape.dask
_DASK = scale_out.scale_out, scale_out.unit_cost
_FRONTIER = dcp_metadata.dcp_metadata, deepseek.deepseek_plans
_MEMORY = deepseek.deepseek_slice, bucket_memory.bucket_memory
_RELEASE = (
    regression.release_on_disk,
    regression.release_on_minio,
    regression.release_in_memory,
    regression.release_at_scale,
)
BENCHMARKS = {
    benchmark.__name__: benchmark
    for benchmark in (*_LOCAL, *_RANK_FILES, *_COMPUTED, *_REMOTE, *_OTHERS, *_DASK, *_FRONTIER, *_RELEASE, *_MEMORY)
}


def meets_targets(name: str, folder: Path, rounds: int, fraction: float) -> bool:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        isolate(Path(scratch, "prefect-home"))
        os.environ["PREFECT_LOGGING_LEVEL"] = "ERROR"
        bench = Bench(folder, Path(scratch), rounds, fraction)
        BENCHMARKS[name](bench)
    return not bench.missed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="keeps the checkpoints between runs; needs 70 GB free")
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(BENCHMARKS)}; by default all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--fraction", type=float, default=1.0, help="shrinks dcp_metadata and the deepseek benchmarks")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in BENCHMARKS]:
        parser.error(f"there is no benchmark {unknown[0]}")
    folder = options.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    if len(options.names) == 1:
        sys.exit(not meets_targets(options.names[0], folder, options.rounds, options.fraction))
    # A process each, so that none inherits another's peak memory or environment, and one that fails stops no other.
    alone = [sys.executable, "-m", "benchmarks", f"--rounds={options.rounds}", f"--fraction={options.fraction}", folder]
    failed = [name for name in options.names or BENCHMARKS if subprocess.run([*alone, name]).returncode]
    if failed:
        sys.exit(f"\nThese failed or missed a target: {', '.join(failed)}")
    print("\nEvery target was met.")


main()
