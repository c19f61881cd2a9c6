"""Judges a profile report by the expected.json of a recording with a planted cause."""

import json

from tests.support.paths import TESTS

PLANTED = TESTS / "data" / "planted_traces"
_CAUSES = {
    "data loading": "data_loading",
    "garbage collection": "garbage_collection",
    "checkpoint": "host_stall",
    "computation": "computation",
    "pipeline stage": "pipeline_stage",
}


def mistakes(report, folder):
    expected, found = json.loads((folder / "expected.json").read_text()), []
    for rank in report.ranks:
        offset = expected["clock_offset_ms"][rank.host] - expected["clock_offset_ms"]["node-a"]
        if rank.clock_offset_ns is None or abs(rank.clock_offset_ns / 1e6 - offset) > 20:
            found.append(f"the clock of rank {rank.rank} is {offset} ms ahead, not {rank.clock_offset_ns} ns")
    blamed = {rank for cause in report.causes for rank in cause.ranks} | {one.rank for one in report.stragglers}
    if innocent := blamed - set(expected["ranks"]):
        found.append(f"ranks {sorted(innocent)} are blamed: {[cause.title for cause in report.causes]}")
    if expected["cause"] != "none":
        # Without Python's events, a trace shows a collection only as a gap.
        cause = "host_stall" if expected["evidence"].startswith("A gap") else _CAUSES[expected["cause"]]
        wanted = [(cause, expected["ranks"], expected["steps"])]
        if (first := [(one.cause, one.ranks, one.steps) for one in report.causes[:1]]) != wanted:
            found.append(f"the first cause is {first}, not {wanted}")
    return found
