"""Conversions and migrations from bucket to bucket on MinIO, beside rclone."""

import functools
import json
import os
import sys
from typing import NamedTuple

from benchmarks.buckets import Service, rclone, service
from benchmarks.delay import delayed
from benchmarks.local import require_same_weights, zero_to_fp32
from benchmarks.measure import Measurement, measure, measure_output
from benchmarks.rounds import Bench, remove, require_equal, shardflow

BOTH = ("source", "destination")
_DELAY_S = 0.030
_THREADS_OF_A_RESHAPE = """
import threading, time, psutil, shardflow.verbs.convert, shardflow.storage.s3
process, busy = psutil.Process(), {}
def times():
    return {thread.id: thread.user_time + thread.system_time for thread in process.threads()}
before, start = times(), time.process_time()
job = threading.Thread(target=shardflow.reshape, args=("s3://bench/source", "s3://bench/out"), kwargs={"dp": 3})
job.start()
while job.is_alive():
    busy |= times()
    time.sleep(0.1)
print(max(spent - before.get(thread, 0) for thread, spent in busy.items()) / (time.process_time() - start))
"""


class _Cost(NamedTuple):
    #: Bytes read for each byte of the output.
    read: float
    requests_per_gb: float

    def __str__(self) -> str:
        return f"{self.requests_per_gb:.0f} per GB, for {self.read:.3f} × the output"


def bucket_export(bench: Bench) -> None:
    download, theirs, ours = (bench.scratch / name for name in ("download", "theirs", "ours"))
    with service(bench.scratch, "first") as store:
        source = store.upload(bench.checkpoint(), "source")

        def by_download() -> Measurement:
            down = measure(rclone("copy", store.remote("source"), download))
            converted = measure(zero_to_fp32(download, theirs))
            return down.then(converted).then(measure(rclone("copy", theirs, store.remote("theirs"))))

        def after_round() -> None:
            measure(rclone("copy", store.remote("ours"), ours))
            require_same_weights(ours, theirs)
            remove(download, theirs, ours)
            store.remove("ours", "theirs", "copy")

        export = shardflow("export", source, "s3://bench/ours", *store.options(*BOTH))
        contenders = {
            "shardflow export": functools.partial(measure, export, may_write_files=False),
            "rclone, zero_to_fp32.py, rclone": by_download,
            "rclone's copy of the output": rclone(
                "copy", store.remote("theirs"), store.remote("copy"), "--disable", "copy"
            ),
        }
        mine, peer, _ = bench.race("Export, MinIO to MinIO", contenders, after_round)
        faster = peer.wall_s / mine.wall_s
        bench.target("a bucket's export 2.5 times as fast as by download", faster >= 2.5, f"{faster:.1f} times")
        _latency(bench, store, source)
        _traffic(bench, store, source)


def _latency(bench: Bench, store: Service, source: str) -> None:
    def after_round() -> None:
        require_equal("s3://bench/near", "s3://bench/far", *store.options(*BOTH))
        store.remove("near", "far")

    with delayed(store.endpoint, 0) as near, delayed(store.endpoint, _DELAY_S) as far:
        contenders = {
            title: shardflow("export", source, f"s3://bench/{name}", *store.options(*BOTH, endpoint=endpoint))
            for title, name, endpoint in (("through the relay", "near", near), ("with 30 ms a request", "far", far))
        }
        quick, slow = bench.race("Export with latency", contenders, after_round)
    slower = slow.wall_s / quick.wall_s
    bench.target("30 ms a request make an export at most 1.5 times as long", slower <= 1.5, f"{slower:.2f} times")


def _traffic(bench: Bench, store: Service, source: str) -> None:
    """No run here may write to a local file."""
    print("\nRequests and bytes, counted by the server")

    def cost(title: str, verb: str, start: str, end: str, *flags: str) -> _Cost:
        before = store.traffic()
        command = shardflow(verb, start, f"s3://bench/{end}", *flags, *store.options(*BOTH), "--json")
        used, output = measure_output(command, may_write_files=False)
        size, after = json.loads(output[output.index("{\n") :])["size"], store.traffic()
        read, requests = (after.sent_bytes - before.sent_bytes) / size, after.requests - before.requests
        found = _Cost(read, requests / size * 1e9)
        print(f"  {title:20}{used} {requests:7.0f} requests, {found}", flush=True)
        return found

    export = cost("export", "export", source, "out")
    store.remove("out")
    by_dp = cost("DP 4 to 3", "reshape", source, "out", "--dp", "3")
    store.remove("out")
    grown = cost("DP 4 to 64", "reshape", source, "wide", "--dp", "64")
    shrunk = cost("DP 64 to 48", "reshape", "s3://bench/wide", "out", "--dp", "48")
    require_equal(source, "s3://bench/out", *store.options(*BOTH))
    store.remove("out", "wide")
    worst = max(job.read for job in (export, by_dp, grown, shrunk))
    bench.target("at most 1.05 times the output's bytes are read", worst <= 1.05, f"{worst:.3f} times at worst")
    split = store.upload(bench.checkpoint("2.0 GB"), "split")
    layout = "--tp", "6", "--dp", "1", "--zero-stage", "1", "--rules", "llama"
    by_tp = cost("TP 1 to 6", "reshape", split, "out", *layout)
    require_equal(split, "s3://bench/out", *store.options(*BOTH))
    cheap = by_tp.read <= 1.05 and by_tp.requests_per_gb <= 2 * by_dp.requests_per_gb
    bench.target("a column split reads the source once, in at most twice a DP change's requests", cheap, str(by_tp))


def migrate(bench: Bench) -> None:
    with service(bench.scratch, "first") as first, service(bench.scratch, "second") as second:
        source = first.upload(bench.checkpoint(), "source")

        def after_round() -> None:
            measure(rclone("check", "--download", "--one-way", second.remote("theirs"), second.remote("ours")))
            second.remove("ours", "theirs")

        sides = [*first.options("source"), *second.options("destination")]
        contenders = {
            "shardflow migrate": shardflow("migrate", source, "s3://bench/ours", *sides),
            "rclone copy": rclone("copy", first.remote("source"), second.remote("theirs")),
        }
        mine, peer = bench.race("Migrate between two MinIO servers", contenders, after_round)
    faster = peer.wall_s / mine.wall_s
    bench.target("migrate as fast as rclone", faster >= 1, f"{faster:.2f} times")


def tls(bench: Bench) -> None:
    """MinIO takes its share of the same cores, so what counts is that no one thread does the work."""
    with service(bench.scratch, "secure", tls=True) as store:
        os.environ |= {"AWS_ENDPOINT_URL": store.endpoint}
        measure(shardflow("migrate", bench.checkpoint("2.0 GB"), "s3://bench/source"))
        used, output = measure_output([sys.executable, "-c", _THREADS_OF_A_RESHAPE])
        require_equal(bench.checkpoint("2.0 GB"), "s3://bench/out")
    print(f"\nReshape of 2.0 GB over TLS\n  {used}")
    share = float(output.split()[-1])
    bench.target("TLS is spread over threads", share < 0.5, f"the busiest did {share:.0%} of the work")
