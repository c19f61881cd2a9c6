"""What Prefect costs: whole processes on a running server, beside an empty flow and beside the direct call."""

import os
import sys

from benchmarks.measure import SHARDFLOW, measure
from benchmarks.rounds import Bench, remove, require_equal, shardflow, warm
from tests.support.servers import prefect_server

_EMPTY_FLOW = (sys.executable, "-c", "from prefect import flow\n@flow\ndef empty(): pass\nempty()")


def flow(bench: Bench) -> None:
    root, direct, as_flow = bench.checkpoint(), bench.scratch / "direct", bench.scratch / "flow"

    def after_round() -> None:
        require_equal(direct, as_flow)
        remove(direct, as_flow)

    with prefect_server(bench.scratch) as api:
        os.environ["PREFECT_API_URL"] = api
        measure(_EMPTY_FLOW)  # The server's first run is slow.
        warm(root)
        contenders = {
            "export as a flow": [*SHARDFLOW, "export", root, as_flow, "--prefect"],
            "export, called directly": shardflow("export", root, direct),
            "an empty flow": _EMPTY_FLOW,
        }
        whole, work, empty = bench.race("Prefect, with a server running", contenders, after_round)
    added = whole.wall_s - work.wall_s - empty.wall_s
    bench.target("the flow adds at most 2 s to an empty flow and the work", added <= 2, f"{added:.1f} s")
