"""Dask workers that each have a network link of their own, and the fixed cost of a task in Prefect and Dask."""

import contextlib
import os
import socket
import socketserver
import threading
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import distributed

import shardflow
from benchmarks.buckets import service
from benchmarks.rounds import Bench, require_equal
from shardflow.transfer.reading.sharing import MOST_SHARE_BYTES
from tests.support.orchestration import configured, dask_cluster
from tests.support.servers import prefect_server
from tests.support.synthetic import Model, Settings

#: Each job's options, and its link's bytes a second each way. The links are so slow that they are the limit, and not
#: the cores that all workers share. `verify` reads twice as much, so its link is twice as fast.
_JOBS: dict[str, tuple[dict[str, Any], float]] = {
    "reshape": ({"dp": 3, "memory": "64MiB"}, 12.5e6),
    "verify": ({}, 25e6),
}
_WANTED_GAIN = 3.2
#: What a machine with a 25 Gbit/s link moves in a second, and DeepSeek-V3's weights in bfloat16.
_MACHINE, _FRONTIER_BYTES = 25e9 / 8, 2 * 671e9


class _Pace:
    """Lets bytes through at the link's rate, whichever connection they come from."""

    def __init__(self, rate: float) -> None:
        self._rate, self._free_at, self._turn = rate, 0.0, threading.Lock()

    def wait(self, size: int) -> None:
        with self._turn:
            self._free_at = until = max(self._free_at, time.monotonic() - 0.02) + size / self._rate
        time.sleep(max(until - time.monotonic(), 0))


@contextlib.contextmanager
def _link(endpoint: str, rate: float) -> Iterator[str]:
    """Yields the address of a relay on loopback, which passes connections on to the endpoint at the link's rate."""
    target, up, down = ("127.0.0.1", int(endpoint.rpartition(":")[2])), _Pace(rate), _Pace(rate)

    def pump(source: socket.socket, sink: socket.socket, pace: _Pace) -> None:
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(2**16):
                pace.wait(len(data))
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    class Relay(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            with socket.create_connection(target) as service:
                threading.Thread(target=pump, args=(self.request, service, up), daemon=True).start()
                pump(service, self.request, down)

    class Server(socketserver.ThreadingTCPServer):
        daemon_threads, request_queue_size = True, 256

    with Server(("127.0.0.1", 0), Relay) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


def _seconds(config: dict[str, Any], scheduler: str) -> float:
    started = time.monotonic()
    shardflow.run(config, dask_scheduler=scheduler)
    return time.monotonic() - started


def scale_out(bench: Bench) -> None:
    """Each worker reaches MinIO through its own link. Times are whole flows', on workers that have run one before."""
    root, taken = bench.checkpoint("2.0 GB"), dict[str, list[float]]()
    with service(bench.scratch, "first") as store, prefect_server(bench.scratch) as api, configured(api):
        os.environ["STORE"], options = store.endpoint, {"endpoint_url": "env:STORE"}
        paths = {"source": store.upload(root, "source"), "destination": "s3://bench/out"}
        common = paths | {"source_options": options, "destination_options": options}
        small = {"source": store.upload(bench.checkpoint("0.6 GB"), "small"), "flow": "export"}
        for count in (1, 4):
            (folder := bench.scratch / f"dask{count}").mkdir()
            with contextlib.ExitStack() as stack:
                scheduler = stack.enter_context(dask_cluster(folder, workers=count, threads=2))[0]
                client = stack.enter_context(distributed.Client(scheduler, set_as_default=False))
                client.run(lambda at=store.endpoint: os.environ.update(STORE=at))
                _seconds(common | small, scheduler)
                store.remove("out")
                for verb, (own, rate) in _JOBS.items():
                    for worker in client.nthreads():
                        link = stack.enter_context(_link(store.endpoint, rate))
                        client.run(lambda at=link: os.environ.update(STORE=at), workers=[worker])
                    taken.setdefault(verb, []).append(_seconds(common | own | {"flow": verb}, scheduler))
            store.remove("out")
    print("\n2.0 GB on MinIO, with a link for each Dask worker")
    for verb, (one, four) in taken.items():
        found = f"{one / four:.2f} times, {one:.1f} s against {four:.1f} s at {_JOBS[verb][1] / 1e6} MB/s"
        bench.target(
            f"{verb} on four workers {_WANTED_GAIN} times as fast as on one", one / four >= _WANTED_GAIN, found
        )


def unit_cost(bench: Bench) -> None:
    """The flow submits every task from one process, so its CPU time for a task caps the tasks in a second."""
    root, runs = Model([[(1000, 1000)]]).save(bench.scratch / "source", Settings(2, 3)), []
    with (
        prefect_server(bench.scratch) as api,
        configured(api),
        dask_cluster(bench.scratch, workers=2, threads=2) as (scheduler, *_),
        mock.patch("shardflow.flows.runtime.merging.MOST_SHARE_BYTES", 0),  # Each unit is then a task.
    ):
        for number, unit_bytes in enumerate((2**30, 2**30, 0)):  # The first run imports what the others need.
            config = {"flow": "reshape", "source": root, "destination": bench.scratch / str(number), "dp": 3}
            wall, cpu = time.monotonic(), time.process_time()
            with mock.patch("shardflow.transfer.planning.plan._UNIT_BYTES", unit_bytes):
                units = shardflow.run(config | {"memory": "256KiB"}, dask_scheduler=scheduler).units
            runs.append((units, time.monotonic() - wall, time.process_time() - cpu))
    require_equal(root, bench.scratch / "2")
    tasks, wall, cpu = (more - fewer for fewer, more in zip(runs[1], runs[2], strict=True))
    machines = MOST_SHARE_BYTES / (cpu / tasks) / _MACHINE
    print(f"\n{tasks:.0f} more tasks: {wall / tasks:.3f} s each, with {cpu / tasks:.3f} s of the flow's CPU time")
    print(f"  With tasks of 4 GiB and 25 Gbit/s each, more than {machines:.0f} machines gain nothing.")
    print(f"  They write {_FRONTIER_BYTES / 1e12:.2f} TB in {_FRONTIER_BYTES / machines / _MACHINE:.0f} s.", flush=True)
