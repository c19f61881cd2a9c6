"""What Prefect costs: whole processes on a running server, an empty flow beside conversions of a tiny checkpoint."""

import argparse
import os
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import SHARDFLOW, Measurement, measure
from tests.support.environment import isolate
from tests.support.servers import prefect_server

_CHECKPOINT = Path(__file__).parents[1] / "tests" / "data" / "checkpoints" / "z3_bf16_dp4_subgroups" / "checkpoint"
_EMPTY_FLOW = "from prefect import flow\n@flow\ndef empty(): pass\nempty()"


def commands(out: Path) -> dict[str, list[str | Path]]:
    return {
        "an empty flow": [sys.executable, "-c", _EMPTY_FLOW],
        "export as a flow": [*SHARDFLOW, "export", _CHECKPOINT, out / "export", "--prefect"],
        "reshape as a flow": [*SHARDFLOW, "reshape", _CHECKPOINT, out / "reshape", "--dp", "3", "--prefect"],
        "reshape, no Prefect": [*SHARDFLOW, "reshape", _CHECKPOINT, out / "direct", "--dp", "3", "--no-prefect"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    runs: dict[str, list[Measurement]] = {}
    with tempfile.TemporaryDirectory(prefix="shardflow-overhead-") as scratch:
        folder = Path(scratch)
        isolate(folder / "client")
        with prefect_server(folder) as api:
            os.environ["PREFECT_API_URL"] = api
            for index in range(rounds + 1):  # The first round warms the server up.
                for name, command in commands(folder / str(index)).items():
                    runs.setdefault(name, []).append(measure(command))
    medians = {name: Measurement(*map(statistics.median, zip(*each[1:], strict=True))) for name, each in runs.items()}
    empty = medians["an empty flow"]
    print(f"Medians of {rounds} interleaved rounds, and what each adds to the empty flow. CPU time is the client's.")
    for name, median in medians.items():
        print(f"{name:20}{median}   {median.wall_s - empty.wall_s:+.1f} s wall {median.cpu_s - empty.cpu_s:+.1f} s CPU")


if __name__ == "__main__":
    main()
