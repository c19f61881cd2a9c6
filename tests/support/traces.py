"""Recorded traces, and torch traces with scripted times."""

import gzip
import itertools
import json
from collections import defaultdict
from pathlib import Path

import pytest

import shardflow

OWN = Path(__file__).parents[1] / "data" / "traces"
#: Other people's traces, which are not part of the project.
OTHERS = Path(__file__).parents[3] / "shared" / "data" / "traces"
GLOO = OWN / "gloo-ddp-4rank-straggler"
MS = 1_000_000
NCCL = "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgsStorage<4096ul>)"


def recorded(name):
    """A case's folder, and the answers beside it."""
    for root in (OWN, OTHERS):
        if (root / name).is_dir():
            return root / name, json.loads((root / name / "expected.json").read_text())
    pytest.skip(f"{name} is not part of the project.")


def report_on(source, **options):
    return shardflow.profile(source, "memory://report", overwrite=True, **{"workers": 1, **options})


def gloo_text(rank):
    return gzip.decompress((GLOO / f"rank-{rank}.json.gz").read_bytes())


def parts(figures):
    return figures.communication_ns, figures.computation_ns, figures.overlap_ns


def _microseconds(ns):
    return f"{ns // 1000}.{ns % 1000:03}"


class Script:
    """One rank's trace, with times in nanoseconds."""

    def __init__(self, rank=None, world_size=None, groups=(), host="node", process=1):
        self.header = {"schemaVersion": 1, "host_name": host}
        if rank is not None:
            listed = [{"pg_name": str(group), "pg_size": len(group), "ranks": list(group)} for group in groups]
            self.header["distributedInfo"] = {"rank": rank, "world_size": world_size, "pg_config": listed}
        self.events, self._links, self._process = [], itertools.count(1), process

    def event(self, category, name, start, end, thread=1, arguments=None):
        self.events.append(
            f'{{"ph": "X", "cat": "{category}", "name": {json.dumps(name)}, "pid": {self._process}, "tid": {thread}, '
            f'"ts": {_microseconds(start)}, "dur": {_microseconds(end - start)}, '
            f'"args": {json.dumps(arguments or {})}}}'
        )
        return self

    def step(self, number, start, end):
        return self.event("user_annotation", f"ProfilerStep#{number}", start, end)

    def kernel(self, name, start, end, launched=None, arguments=None):
        link, launched = {"correlation": next(self._links)}, start if launched is None else launched
        self.event("cuda_runtime", "cudaLaunchKernel", launched, launched + 1, arguments=link)
        return self.event("kernel", name, start, end, 7, link | (arguments or {}))

    def collective(self, kind, group, start, end, elements=1000, recorded=True):
        """Older versions of torch record neither sizes nor groups."""
        arguments = {
            "Collective name": kind,
            "In msg nelems": elements,
            "Out msg nelems": elements * len(group) if kind == "allgather" else elements,
            "dtype": "Float",
            "Group size": len(group),
            "Process Group Name": str(group),
            "Process Group Ranks": str(list(group)),
        }
        self.event("user_annotation", f"nccl:{kind}", start, start + 2)
        return self.kernel(NCCL, start, end, arguments=arguments if recorded else None)

    def text(self):
        return f'{json.dumps(self.header)[:-1]}, "traceEvents": [\n' + ",\n".join(self.events) + "\n]}"

    def save(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(self.text())
        return path


def simulate(folder, world_size, program, steps=5, clock_of=lambda rank: 0, recorded=True, traced=None):
    """Runs `program(rank, step)` on every rank, and saves the traces.

    It yields `("compute", ns)`, `("idle", ns)`, or `(kind, ns, group)` for a collective, which ends `ns` after its last
    rank has joined. A send and its receive have the same group of two.
    """

    def run(rank):
        now = 0
        for step in range(steps):
            began = now
            for kind, length, *group in program(rank, step):
                end = (yield group[0], now) + length if group else now + length
                times = now + clock_of(rank), end + clock_of(rank)
                if group:
                    scripts[rank].collective(kind, *group, *times, recorded=recorded)
                elif kind != "idle":
                    scripts[rank].kernel(kind, *times)
                now = end
            scripts[rank].step(step, began + clock_of(rank), now + clock_of(rank))

    scripts = [Script(rank, world_size, host=f"node{rank // 8}", process=rank + 1) for rank in range(world_size)]
    runs, arrived = [run(rank) for rank in range(world_size)], defaultdict(dict)
    ready = [(rank, None) for rank in range(world_size)]
    while ready:
        rank, moment = ready.pop()
        try:
            group, now = runs[rank].send(moment)
        except StopIteration:
            continue
        arrived[group][rank] = now
        if len(arrived[group]) == len(group):
            last = max(arrived.pop(group).values())
            ready += [(member, last) for member in group]
    assert not arrived, "The program deadlocks."
    for rank in range(world_size) if traced is None else traced:
        scripts[rank].save(folder / f"rank-{rank}.json")
    return folder


def data_parallel(world_size, late=None, computing=50 * MS, transfer=10 * MS):
    """A program in which each rank of `late` idles for its time before it computes."""
    everyone = tuple(range(world_size))

    def program(rank, step):
        yield "idle", (late or {}).get(rank, 0) + MS
        yield "gemm", computing
        yield "allreduce", transfer, everyone

    return program
