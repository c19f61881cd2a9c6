"""The ranks' clocks, and the timeline that aligns them."""

import gzip
import itertools
import json
import shutil
from collections import defaultdict
from decimal import Decimal

import pytest

import shardflow
from shardflow.profiling.model import Shares
from shardflow.profiling.report import timeline
from tests.profiling.test_stragglers import pipeline
from tests.support import released
from tests.support.planted import PLANTED
from tests.support.traces import GLOO, MS, Script, data_parallel, report_on, simulate


def slices(folder):
    """Each slice as (process, track, name, start, end), once the file is checked against Chrome's trace format."""
    events = json.loads(gzip.decompress((folder / "timeline.json.gz").read_bytes()), parse_float=Decimal)["traceEvents"]
    named = {(one["name"], one["pid"], one["tid"]): one["args"].get("name") for one in events if one["ph"] == "M"}
    found, open_ends = [], defaultdict(list)
    for one in (one for one in events if one["ph"] != "M"):
        assert one["ph"] == "X" and one["ts"] >= 0 and one["dur"] >= 0
        start, end, stack = one["ts"], one["ts"] + one["dur"], open_ends[one["pid"], one["tid"]]
        while stack and stack[-1] <= start:
            stack.pop()
        assert not stack or end <= stack[-1], "Perfetto drops the slices of a thread that overlap without nesting."
        stack.append(end)
        process, track = named["process_name", one["pid"], 0], named["thread_name", one["pid"], one["tid"]]
        found.append((process, track, one["name"], start, end))
    return found


def test_a_clock_that_is_ahead_is_set_back(tmp_path):
    report = shardflow.profile(PLANTED / "clock-offset", tmp_path)
    drawn, ends = slices(tmp_path), defaultdict(list)
    for process, track, _, _, end in drawn:
        if track == "Collectives":
            ends[process].append(end)
    assert sorted(ends) == ["rank 0 on node-a", "rank 1 on node-a", "rank 2 on node-b", "rank 3 on node-b"]
    assert [max(together) - min(together) < 30_000 for together in zip(*ends.values(), strict=True)] == [True] * 10
    assert {(one[0], one[2]) for one in drawn if one[1] == "Causes"} == {("rank 0 on node-a", report.causes[0].title)}
    loading = sum(end - start for _, _, name, start, end in drawn if name == "Data loading")
    assert loading * 1000 == sum(rank.activities_ns["data_loading"] for rank in report.ranks)


@pytest.mark.parametrize("program", [data_parallel(8, {5: 30 * MS}), pipeline(4, 2)], ids=["data", "pipeline"])
def test_exact_collectives_give_exact_offsets(tmp_path, program):
    report = report_on(simulate(tmp_path, 8, program, steps=2, clock_of=lambda rank: (rank + 3) % 8 * 777_001))
    assert [rank.clock_offset_ns for rank in report.ranks] == [((rank + 3) % 8 - 3) * 777_001 for rank in range(8)]


def test_a_send_that_only_queues_its_data_still_gives_the_offset(tmp_path):
    """Each message takes 1 ms. The sender's range lasts 40 ms on rank 0, and no time on rank 1."""
    scripts, ahead = [Script(rank, 2, [(0, 1)], host=f"node{rank}") for rank in (0, 1)], (0, 500 * MS)
    for step, sender in itertools.product(range(3), (0, 1)):
        sent = (200 * step + 100 * sender + 10) * MS
        calls = [(sender, "send", sent, sent + (40 * MS, 9)[sender]), (1 - sender, "recv", sent - 5 * MS, sent + MS)]
        for rank, kind, start, end in calls:
            start, end, peer = start + ahead[rank], end + ahead[rank], {"Concrete Inputs": ["", "", str(1 - rank), "0"]}
            scripts[rank].event(
                "cpu_op", "c10d::" + kind.replace("recv", "recv_"), start - 5, start + 5, arguments=peer
            )
            scripts[rank].event("user_annotation", f"gloo:{kind}", start, end)
        scripts[sender].step(step, 200 * step * MS + ahead[sender], 200 * (step + 1) * MS + ahead[sender])
    for rank, script in enumerate(scripts):
        script.save(tmp_path / f"rank-{rank}.json")
    assert tuple(rank.clock_offset_ns for rank in report_on(tmp_path).ranks) == ahead


def test_ranks_that_share_nothing_have_no_offset(tmp_path):
    for rank, host in enumerate("aab"):
        Script(rank, 3, host=host).step(1, 0, 100).save(tmp_path / f"rank-{rank}.json")
    assert [rank.clock_offset_ns for rank in report_on(tmp_path).ranks] == [0, 0, None]


def test_a_bounded_timeline_keeps_the_stall(tmp_path, monkeypatch):
    monkeypatch.setattr(timeline, "MOST_EVENTS", 400)
    shardflow.profile(PLANTED / "checkpoint-stall", tmp_path)
    drawn = slices(tmp_path)
    assert len(drawn) <= 400
    longest = max((one for one in drawn if one[2] == "Host stall"), key=lambda one: one[4] - one[3])
    assert (longest[0], float(longest[4] - longest[3])) == ("rank 0 on node-a", pytest.approx(2_289_600, rel=0.05))


def test_a_report_among_the_traces_is_not_read_as_one(tmp_path):
    traces = shutil.copytree(GLOO, tmp_path / "traces")
    assert [shardflow.profile(traces, traces / "report").status for _ in range(2)] == ["written", "unchanged"]


def test_a_released_report_is_finished_and_serves_as_a_baseline(tmp_path, caplog):
    traces = shutil.copytree(GLOO, tmp_path / "traces")
    (traces / "mlflow.sqlite").write_text("The first release did not look at such files.")
    released.run("profile", traces, tmp_path / "old", workers=1)
    assert shardflow.profile(traces, tmp_path / "old").status == "unchanged"
    assert "--overwrite" in caplog.text
    assert report_on(traces, baseline=tmp_path / "old").baseline.difference == Shares()
