"""Who is named as a straggler and what a baseline explains, in runs whose truth is known."""

import dataclasses
import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import shardflow
from shardflow import CheckpointError, UsageError
from tests.support.paths import TESTS
from tests.support.traces import GLOO, MS, data_parallel, recorded, report_on, simulate


def named(report):
    return [one.rank for one in report.stragglers]


def test_the_rank_that_slept_is_named_alone_with_its_cost():
    report = report_on(GLOO)
    assert named(report) == [2]
    assert report.stragglers[0].cost_ns_per_step == pytest.approx(60 * MS, rel=0.1)
    assert [(one.cause, one.ranks, one.evidence.longest.inside) for one in report.causes] == [
        ("host_stall", [2], "slow_input")
    ]


def test_nobody_is_named_when_the_straggler_left_no_trace(tmp_path):
    for rank in (0, 1, 3):
        shutil.copy(GLOO / f"rank-{rank}.json.gz", tmp_path)
    report = report_on(tmp_path)
    assert (named(report), report.missing_ranks) == ([], [2])


@pytest.mark.parametrize(
    ("case", "ranks"), [("paddle-gpu-synthetic", [1]), ("dlrm-8rank-v100", [7]), ("sendrecv-2of128", [])]
)
def test_recorded_runs(case, ranks):
    assert named(report_on(recorded(case)[0])) == ranks


@pytest.mark.parametrize("has_groups", [True, False])
def test_stragglers_come_worst_first_whatever_the_clocks_say(tmp_path, has_groups):
    program = data_parallel(8, {5: 30 * MS, 2: 25 * MS})
    report = report_on(simulate(tmp_path, 8, program, clock_of=lambda rank: rank * 777 * MS, recorded=has_groups))
    assert [(one.rank, one.cost_ns_per_step) for one in report.stragglers] == [(5, 30 * MS), (2, 25 * MS)]
    assert [rank.total.waiting_ns // (5 * MS) for rank in report.ranks] == [30, 30, 5, 30, 30, 0, 30, 30]


def test_a_slow_node_is_named_even_as_half_of_the_run(tmp_path):
    program = data_parallel(16, dict.fromkeys(range(8, 16), 20 * MS))
    assert named(report_on(simulate(tmp_path, 16, program))) == list(range(8, 16))


def test_most_ranks_being_slow_names_nobody(tmp_path):
    program = data_parallel(8, dict.fromkeys(range(1, 8), 20 * MS))
    assert named(report_on(simulate(tmp_path, 8, program))) == []


@pytest.mark.parametrize(("world_size", "steps"), [(2, 3), (2, 10), (4, 2), (8, 1), (8, 10), (64, 1), (64, 3)])
def test_jitter_names_nobody(tmp_path, world_size, steps):
    chance = random.Random(0)

    def program(rank, step):
        yield "gemm", chance.randrange(40 * MS, 60 * MS)
        yield "allreduce", 5 * MS, tuple(range(world_size))

    report = report_on(simulate(tmp_path, world_size, program, steps=steps))
    assert named(report) == []
    assert not any(cause.ranks for cause in report.causes)
    verdict = "No clear straggler" if steps > 2 else "Too few steps to tell whether a rank is slow"
    assert verdict in [finding.title for finding in report.findings]


def test_one_bad_step_is_a_cause_and_makes_no_straggler(tmp_path):
    def program(rank, step):
        return data_parallel(4, {1: 900 * MS} if step == 2 else {})(rank, step)

    report = report_on(simulate(tmp_path, 4, program))
    assert named(report) == []
    assert [(one.cause, one.ranks, one.steps, one.lost_ns) for one in report.causes] == [
        ("host_stall", [1], [2], 900 * MS)
    ]


def test_a_rank_that_is_late_again_and_again_is_named(tmp_path):
    def program(rank, step):
        return data_parallel(4, {1: 200 * MS} if step % 4 == 1 else {})(rank, step)

    (one,) = report_on(simulate(tmp_path, 4, program, steps=20)).stragglers
    assert (one.rank, one.late_steps, one.compared_steps, one.cost_ns_per_step) == (1, 5, 20, 50 * MS)


@pytest.mark.parametrize("slow", [None, 5])
def test_a_rank_that_only_passes_a_delay_on_is_not_named(tmp_path, slow):
    def program(rank, step):
        for _ in range(3):
            yield "gemm", (30 if rank == slow else 20) * MS
            yield "allreduce", MS, (rank & ~1, rank | 1)
        yield "allreduce", 5 * MS, tuple(range(rank % 2, 8, 2))

    report = report_on(simulate(tmp_path, 8, program))
    assert [(one.rank, one.cost_ns_per_step) for one in report.stragglers] == ([(5, 30 * MS)] if slow else [])


def pipeline(stages, replicas, slow=None):
    """GPipe with stages of unequal length. The first and the last share an embedding, and all agree on a norm."""
    world_size = stages * replicas

    def program(rank, step):
        stage, before, after = rank // replicas, rank - replicas, rank + replicas
        length = (10 + 2 * stage) * MS * (2 if rank == slow else 1)
        for source, target in [(before, after)] * 4 + [(after, before)] * 4:
            if 0 <= source < world_size:
                yield "recv", MS // 10, tuple(sorted((rank, source)))
            yield "gemm", length
            if 0 <= target < world_size:
                yield "send", MS // 10, tuple(sorted((rank, target)))
        yield "allreduce", 3 * MS, tuple(range(stage * replicas, (stage + 1) * replicas))
        if stage in (0, stages - 1):
            yield (
                "allreduce",
                MS,
                (
                    rank % replicas,
                    world_size - replicas + rank % replicas,
                ),
            )
        yield "allreduce", MS // 10, tuple(range(world_size))

    return program


@pytest.mark.parametrize("has_groups", [True, False])
@pytest.mark.parametrize(("stages", "replicas"), [(3, 1), (4, 2), (3, 4)])
def test_a_pipelines_bubbles_make_no_stage_guilty(tmp_path, stages, replicas, has_groups):
    traces = simulate(tmp_path, stages * replicas, pipeline(stages, replicas), recorded=has_groups)
    assert named(report_on(traces)) == []


@pytest.mark.parametrize(("stages", "replicas", "slow"), [(4, 2, 3), (4, 2, 6), (3, 4, 1), (3, 4, 6), (3, 4, 11)])
def test_a_slow_rank_in_a_pipeline_is_named_alone(tmp_path, stages, replicas, slow):
    report = report_on(simulate(tmp_path, stages * replicas, pipeline(stages, replicas, slow)))
    assert named(report) == [slow]
    assert (report.causes[0].cause, report.causes[0].ranks) == ("computation", [slow])


def test_longer_bubbles_are_waiting_and_not_transfers(tmp_path):
    old = shardflow.profile(simulate(tmp_path / "before", 3, pipeline(3, 1)), tmp_path / "old")
    change = report_on(simulate(tmp_path / "after", 3, pipeline(3, 1, slow=2)), baseline=old.destination).baseline
    # The last stage runs eight times for 14 ms longer, and the other two wait for it.
    assert dataclasses.astuple(change.difference) == pytest.approx((112 * MS, 112 * MS / 3, 0, 224 * MS / 3, 0), abs=2)


@pytest.mark.slow
def test_windows_and_the_straggler_of_a_live_torch_run(tmp_path):
    script = TESTS / "oracle" / "make_traces.py"
    subprocess.run([sys.executable, script, tmp_path], check=True, timeout=240)
    report = report_on(tmp_path)
    assert [(rank.rank, len(rank.files)) for rank in report.ranks] == [(0, 2), (1, 2)]
    assert [[step.step for step in rank.steps] for rank in report.ranks] == [[1, 2, 3, 5, 6, 7]] * 2
    assert [(row.type, row.group, row.count, row.bytes) for row in report.collectives] == [
        ("all_reduce", [0, 1], 12, 12 * 4 * (32 * 8 + 8))
    ]
    assert (named(report), report.warnings) == ([1], [])


@pytest.fixture
def baseline(tmp_path):
    return shardflow.profile(simulate(tmp_path / "before", 4, data_parallel(4)), tmp_path / "old").destination


@pytest.mark.parametrize(
    ("program", "milliseconds", "words"),
    [
        (data_parallel(4, computing=58 * MS), (8, 8, 0, 0, 0), "in kernels"),
        (data_parallel(4, transfer=16 * MS), (6, 0, 6, 0, 0), "in transfers"),
        (data_parallel(4, {3: 20 * MS}), (20, 0, 0, 15, 5), "in waiting"),
        (data_parallel(4, dict.fromkeys(range(4), 7 * MS)), (7, 0, 0, 0, 7), "in idle time"),
        (data_parallel(4, computing=40 * MS), (-10, -10, 0, 0, 0), "less than in the baseline"),
        (data_parallel(4), (0, 0, 0, 0, 0), "as long as in the baseline"),
    ],
)
def test_a_baseline_shares_the_difference_out(tmp_path, baseline, program, milliseconds, words):
    report = report_on(simulate(tmp_path / "after", 4, program, steps=3), baseline=baseline)
    assert dataclasses.astuple(report.baseline.difference) == tuple(value * MS for value in milliseconds)
    assert words in report.findings[0].title
    changes = [
        (one.name, one.after_ns - one.before_ns) for one in report.baseline.kernels + report.baseline.collectives
    ]
    assert changes == [
        (name, ms * MS) for name, ms in zip(("gemm", "all_reduce"), milliseconds[1:3], strict=True) if ms
    ]


def test_a_baseline_is_a_folder_its_json_or_its_page(tmp_path, baseline):
    resaved = tmp_path / "last week.json"
    resaved.write_text(Path(baseline, "report.json").read_text(), encoding="utf-16")
    for given in (f"{baseline}/", f"{baseline}/report.json", f"{baseline}/report.html", resaved):
        assert report_on(tmp_path / "before", baseline=given).baseline.before.step_ns == 61 * MS


def test_a_baseline_that_does_not_fit_is_refused_or_doubted(tmp_path, baseline):
    traces, newer = tmp_path / "before", tmp_path / "newer.json"
    newer.write_text(json.dumps({"format_version": 99}))
    for given, words in [
        (traces, "Found no report"),
        (traces / "rank-0.json", "not a profile report"),
        (newer, "newer"),
    ]:
        with pytest.raises(CheckpointError, match=words):
            report_on(traces, baseline=given)
    with pytest.raises(UsageError, match="was made with --definitions wall"):
        report_on(traces, baseline=baseline, definitions="visualdl")
    report = report_on(simulate(tmp_path / "after", 2, data_parallel(2)), baseline=baseline)
    assert report.warnings == ["The baseline ran on 4 ranks, and this run on 2."]
