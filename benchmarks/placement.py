"""Places a 3D-parallel job whose best layout is known and hidden, beside scipy's own QAP solver.

Hosts have 8 GPUs and stand in racks. The planted layout gives each tensor-parallel group a host and each pipeline
stage a rack, with the stages in order. Then the ranks are renumbered at random, and the hosts listed in random order.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import quadratic_assignment

from benchmarks.measure import SHARDFLOW, measure

TP = 8
RATES = {"inside_host": 235, "between_hosts": 25, "between_racks": 6.25}
CPU_LIMIT_S, COST_LIMIT = 30, 1.05


def plant(folder: Path, pp: int, dp: int, seed: int) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
    """Writes cluster.json and ops.json. Gives the seconds per byte between GPUs, and each rank's planted GPU."""
    random = np.random.default_rng(seed)
    grid = random.permutation(pp * dp * TP).reshape(pp, dp, TP)
    listed_at = random.permutation(pp * dp)
    planted = np.empty(grid.size, np.intp)
    planted[grid.ravel()] = (listed_at[:, None] * TP + np.arange(TP)).ravel()
    racks = np.argsort(listed_at) // dp
    hosts = [{"name": f"gpu{index}", "rack": f"r{rack}"} for index, rack in enumerate(racks)]
    (folder / "cluster.json").write_text(json.dumps({"hosts": hosts, "gpus_per_host": TP, "bandwidth": RATES}))

    activations = {"shape": [4, 2048, 4096], "dtype": "float16"}
    ranks: dict[str, list[dict[str, Any]]] = {}
    for (stage, replica, shard), rank in np.ndenumerate(grid):
        gradients = {"shape": [48, 1024, 1024], "dtype": "float32", "group": grid[stage, :, shard].tolist()}
        peers = [int(grid[other, replica, shard]) for other in (stage - 1, stage + 1) if 0 <= other < pp]
        ranks[str(rank)] = [
            {"type": "all_reduce", **activations, "group": grid[stage, replica].tolist(), "count": 64},
            {"type": "all_reduce", **gradients, "count": 4},
            *({"type": "send", **activations, "peer": peer} for peer in peers),
        ]
    (folder / "ops.json").write_text(json.dumps({"world_size": grid.size, "ranks": ranks}))

    host = np.arange(grid.size) // TP
    near = [host[:, None] == host, racks[host][:, None] == racks[host]]
    slowness = 1e-9 / np.select(near, [RATES["inside_host"], RATES["between_hosts"]], RATES["between_racks"])
    np.fill_diagonal(slowness, 0)
    return slowness, planted


def score(volumes: NDArray[np.int64], slowness: NDArray[np.float64], placement: Any) -> float:
    where = np.asarray(placement)
    return float(volumes[:, 2] @ slowness[where[volumes[:, 0]], where[volumes[:, 1]]])


def compare(folder: Path, pp: int, dp: int, volumes: str, seed: int) -> bool:
    slowness, planted = plant(folder, pp, dp, seed)
    out = folder / "out"
    inputs = (folder / "cluster.json", out, "--ops", folder / "ops.json")
    used = measure([*SHARDFLOW, "place", *inputs, "--volumes", volumes, "--overwrite", "--no-prefect"])
    found = json.loads((out / "placement.json").read_text())
    sent = np.array(found["volumes"])
    best = score(sent, slowness, planted)
    ratio = score(sent, slowness, found["rank_to_device"]) / best

    traffic = np.zeros_like(slowness)
    traffic[sent[:, 0], sent[:, 1]] = sent[:, 2]
    started = time.process_time()
    peer = quadratic_assignment(traffic / traffic.max(), slowness / slowness.max()).col_ind
    peer_s = time.process_time() - started
    print(
        f"{len(planted):,} ranks, PP {pp} × TP {TP} × DP {dp}, {volumes} volumes, seed {seed}. Cost over planted: "
        f"shardflow {ratio:.3f} ({used.cpu_s:.1f} s CPU, {used.peak_mib:.0f} MiB), "
        f"scipy's FAQ {score(sent, slowness, peer) / best:.3f} ({peer_s:.1f} s CPU), "
        f"rank order {found['identity_cost_s'] / best:.3f}",
        flush=True,
    )
    return used.cpu_s < CPU_LIMIT_S and ratio <= COST_LIMIT


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pp", type=int, default=8)
    parser.add_argument("--dp", type=int, default=16)
    parser.add_argument("--seed", type=int, default=0, help="of the shuffle")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        passed = [compare(Path(folder), given.pp, given.dp, volumes, given.seed) for volumes in ("ring", "paddle")]
    if not all(passed):
        sys.exit(f"The limits are {CPU_LIMIT_S} CPU-seconds and {COST_LIMIT} times the planted cost.")


if __name__ == "__main__":
    main()
