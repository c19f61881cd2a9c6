"""The peak memory of jobs on S3, GCS and Azure, which must stay within `--memory` plus 256 MiB."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

import fsspec

from benchmarks.measure import measure
from benchmarks.rounds import Bench, shardflow
from tests.support import servers

_BUDGET_MIB, _ALLOWANCE_MIB = 256, 256


@contextlib.contextmanager
def _bucket(scheme: str, folder: Path) -> Iterator[dict[str, str]]:
    """Yields the storage options of a new server that has the bucket `bench`."""
    start, option = {
        "s3": (servers.s3_server, "endpoint_url"),
        "gs": (servers.gcs_emulator, "endpoint_url"),
        "az": (servers.azurite, "connection_string"),
    }[scheme]
    with start(folder) as address:
        options = {option: address} | ({"token": "anon", "project": "tests"} if scheme == "gs" else {})
        fsspec.filesystem(scheme, skip_instance_cache=True, **options).mkdir("bench")
        yield options


def memory_on(bench: Bench, scheme: str) -> None:
    """A conversion that changes every file's bounds, a copy out of the bucket, and a comparison of the two."""
    source, wide = bench.checkpoint("2.0 GB"), f"{scheme}://bench/wide"
    print(f"\nPeak memory on {scheme}://, with --memory {_BUDGET_MIB}MiB")
    with tempfile.TemporaryDirectory(dir=bench.scratch) as folder, _bucket(scheme, Path(folder)) as options:
        reading, writing = (
            [f"--{side}-option={key}={value}" for key, value in options.items()] for side in ("source", "destination")
        )
        narrow, copy = f"{scheme}://bench/narrow", Path(folder, "copy")
        jobs = {
            "DP 4 to 64, from disk": ["reshape", source, wide, "--dp", "64", *writing],
            "DP 64 to 48": ["reshape", wide, narrow, "--dp", "48", *reading, *writing],
            "migrate to disk": ["migrate", narrow, copy, *reading],
            "verify": ["verify", narrow, source, *reading],
        }
        peaks = []
        for title, arguments in jobs.items():
            used = measure(shardflow(*arguments, "--memory", f"{_BUDGET_MIB}MiB"))
            print(f"  {title:24}{used}", flush=True)
            peaks.append(used.peak_mib)
    met = max(peaks) <= _BUDGET_MIB + _ALLOWANCE_MIB
    bench.target(f"{scheme}:// stays within --memory plus {_ALLOWANCE_MIB} MiB", met, f"{max(peaks):.0f} MiB at worst")


def bucket_memory(bench: Bench) -> None:
    for scheme in ("s3", "az", "gs"):
        memory_on(bench, scheme)
