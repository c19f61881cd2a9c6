"""What is named as the cause of lost time, in recorded runs and in scripted ones whose truth is known."""

import random

import pytest

from tests.profiling.test_stragglers import pipeline
from tests.support.planted import PLANTED, mistakes
from tests.support.traces import MS, Script, data_parallel, report_on, simulate


def told(report):
    return [(cause.cause, cause.ranks, cause.steps) for cause in report.causes]


@pytest.mark.parametrize("folder", sorted(PLANTED.iterdir()), ids=lambda folder: folder.name)
def test_a_planted_cause_comes_first_and_alone(folder):
    report = report_on(folder)
    assert mistakes(report, folder) == []
    assert len(report.causes) == (folder.name != "healthy")
    assert [finding.title for finding in report.findings if finding.remedy] == [one.title for one in report.causes]


def test_a_stall_costs_what_was_planted_and_is_placed_between_its_ranges():
    report = report_on(PLANTED / "checkpoint-stall")
    (cause,) = report.causes
    assert (cause.hosts, cause.lost_ns) == (["node-a"], pytest.approx(2289.6 * MS, rel=0.01))
    longest = cause.evidence.longest
    assert (longest.after, longest.before) == ("Optimizer.zero_grad#SGD.zero_grad", "gloo:barrier")
    assert all(sum(rank.activities_ns.values()) == rank.total.step_ns for rank in report.ranks)


def test_waiting_for_a_rank_is_not_called_communication(tmp_path):
    report = report_on(simulate(tmp_path, 4, data_parallel(4, {1: 140 * MS}, transfer=9 * MS)))
    assert [(one.level, one.title) for one in report.findings if one.level != "note"] == [
        ("problem", "Rank 1 on node0 stalls outside any operator in every step"),
        ("fine", "Transfers that nothing hides take 4.5% of a step"),
    ]


def tensor_and_data_parallel(slow_ranks=(), slow_group=None, jitter=0.02):
    """TP 8 inside each of four hosts, and DP 4 across them."""
    chance = random.Random(1)

    def program(rank, step):
        for _ in range(2):
            yield "gemm", round(20 * MS * (1.3 if rank in slow_ranks else 1) * chance.uniform(1, 1 + jitter))
            yield "allreduce", MS, tuple(range(rank & ~7, (rank | 7) + 1))
        yield "allreduce", (25 if rank % 8 == slow_group else 5) * MS, tuple(range(rank % 8, 32, 8))

    return program


def test_eight_slow_ranks_on_one_host_are_one_finding(tmp_path):
    report = report_on(simulate(tmp_path, 32, tensor_and_data_parallel(range(16, 24))))
    (cause,) = report.causes
    assert (cause.cause, cause.hosts, cause.ranks) == ("host", ["node2"], [*range(16, 24)])
    assert cause.lost_ns == pytest.approx(5 * 12 * MS, rel=0.05)
    assert [one.title for one in report.findings if one.level == "problem"] == [cause.title]


def test_one_slow_gpu_is_not_its_host(tmp_path):
    (cause,) = report_on(simulate(tmp_path, 32, tensor_and_data_parallel([9]), steps=3)).causes
    assert (cause.cause, cause.ranks, cause.evidence.suspects_hardware) == ("computation", [9], True)


def test_a_slow_group_is_a_finding_about_its_links(tmp_path):
    report = report_on(simulate(tmp_path, 32, tensor_and_data_parallel(slow_group=3)))
    assert (told(report), report.stragglers) == ([("link", [3, 11, 19, 27], [0, 1, 2, 3, 4])], [])
    evidence = report.causes[0].evidence
    # 4,000 bytes, times 2 × 3 / 4, in 25 and in 5 ms.
    assert (evidence.bus_bytes_per_s, evidence.peers_bus_bytes_per_s) == (240_000, 1_200_000)
    assert not evidence.suspects_hardware


def test_groups_of_another_axis_are_no_peers(tmp_path):
    """TP 4 x DP 4: all groups have one size and move as much, but only those of TP have NVLink."""

    def program(rank, step):
        yield "gemm", 20 * MS
        yield "allreduce", MS, tuple(range(rank & ~3, (rank | 3) + 1))
        yield "allreduce", 9 * MS, tuple(range(rank % 4, 16, 4))

    assert told(report_on(simulate(tmp_path, 16, program))) == []


@pytest.mark.parametrize(("slow", "cause"), [("transfer", "link"), ("computing", "computation")])
def test_a_step_that_is_slow_on_all_ranks_names_none(tmp_path, slow, cause):
    def program(rank, step):
        return data_parallel(4, **{slow: (310 if step == 2 else 10) * MS})(rank, step)

    report = report_on(simulate(tmp_path, 4, program))
    assert (told(report), report.causes[0].lost_ns) == ([(cause, [], [2])], 300 * MS)


def test_a_stage_of_one_rank_is_compared_with_its_own_steps(tmp_path):
    def program(rank, step):
        return pipeline(3, 1, slow=1 if step == 2 else None)(rank, step)

    cause = report_on(simulate(tmp_path, 3, program)).causes[0]
    assert (cause.cause, cause.ranks, cause.steps, cause.lost_ns) == ("computation", [1], [2], 8 * 12 * MS)


def test_waiting_for_a_rank_without_a_trace_is_no_slow_link(tmp_path):
    program = tensor_and_data_parallel([9])
    assert told(report_on(simulate(tmp_path, 32, program, steps=3, traced=set(range(32)) - {9}))) == []


@pytest.mark.parametrize("has_groups", [True, False])
def test_a_heavy_stage_is_named_with_a_better_split(tmp_path, has_groups):
    def program(rank, step):  # The stages compute for 10, 24, 14 and 16 ms.
        return pipeline(4, 2, slow=rank if rank in (2, 3) else None)(rank, step)

    (cause,) = report_on(simulate(tmp_path, 8, program, steps=3, recorded=has_groups)).causes
    assert (cause.cause, cause.ranks, cause.evidence.stage) == ("pipeline_stage", [2, 3], 1)
    assert cause.evidence.stage_ns == [8 * ms * MS for ms in (10, 24, 14, 16)]
    assert cause.evidence.balanced_starts == [0, 1.25, 1.92, 3]


@pytest.mark.parametrize("world_size", [2, 4, 32])
def test_stalls_by_turns_name_no_rank(tmp_path, world_size):
    def program(rank, step):
        return data_parallel(world_size, {step * 5 % world_size: 300 * MS})(rank, step)

    report = report_on(simulate(tmp_path, world_size, program, steps=6))
    assert (told(report), report.causes[0].lost_ns) == ([("host_stall", [], [*range(6)])], 6 * 300 * MS)


@pytest.mark.parametrize(
    ("late", "steps", "ranks"),
    [([0, 1, 2, 3], [2], []), ([0, 1, 3], [0, 1, 2, 3, 4], [0, 1, 3]), ([1, 2], [3], [1, 2]), ([2], [0, 2, 4], [2])],
)
def test_ranks_are_named_unless_all_suffer(tmp_path, late, steps, ranks):
    def program(rank, step):
        return data_parallel(4, dict.fromkeys(late, 200 * MS) if step in steps else {})(rank, step)

    assert told(report_on(simulate(tmp_path, 4, program))) == [("host_stall", ranks, steps)]


def test_two_ranks_of_three_are_named_once_with_their_whole_cost(tmp_path):
    (cause,) = report_on(simulate(tmp_path, 3, data_parallel(3, {0: 200 * MS, 2: 200 * MS}))).causes
    assert (cause.ranks, cause.lost_ns) == ([0, 2], 5 * 200 * MS)


def test_one_step_gives_only_a_tentative_cause(tmp_path):
    (cause,) = report_on(simulate(tmp_path, 4, data_parallel(4, {1: 200 * MS}), steps=1)).causes
    assert cause.evidence.tentative and "Too few steps" in cause.text


@pytest.mark.parametrize("seed", range(10))
def test_a_busy_machine_blames_no_rank(tmp_path, seed):
    """The scheduler interrupts operators and gaps alike, at random and with a long tail."""
    chance, world_size, now = random.Random(seed), 2 + seed % 4, 0
    scripts = [Script(rank, world_size) for rank in range(world_size)]
    for step in range(3 + seed):
        arrivals = []
        for script in scripts:
            moment = now
            for is_operator in [True, True, True, False] * 3:
                length = (2 * MS if is_operator else 0) + round(
                    chance.expovariate(1 / 25) * MS * (chance.random() < 0.4)
                )
                if is_operator:
                    script.event("cpu_op", "aten::mm", moment, moment + length)
                moment += length
            arrivals.append(moment)
        end = max(arrivals) + 5 * MS
        for script, arrival in zip(scripts, arrivals, strict=True):
            script.event("user_annotation", "gloo:all_reduce", arrival, end, thread=2).step(step, now, end)
        now = end
    for rank, script in enumerate(scripts):
        script.save(tmp_path / f"rank-{rank}.json")
    report = report_on(tmp_path)
    assert (told(report), report.stragglers) == ([], [])


@pytest.mark.parametrize(
    ("category", "name", "cause", "inside"),
    [
        ("user_annotation", "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__", "data_loading", None),
        ("python_function", "Python GC", "garbage_collection", None),
        ("cuda_runtime", "hipMemcpyWithStream", "blocking_copy", "hipMemcpyWithStream"),
        ("cuda_runtime", "cudaFree", "memory_allocation", "cudaFree"),
        ("cpu_op", "aten::sort", "host_computation", "aten::sort"),
        ("python_function", "torch/serialization.py(945): save", "host_stall", "torch/serialization.py(945): save"),
    ],
)
def test_an_idle_device_is_explained_by_the_hosts_range(tmp_path, category, name, cause, inside):
    script = Script().step(1, 0, 100 * MS).kernel("gemm", 0, 30 * MS).kernel("gemm", 80 * MS, 100 * MS)
    script.event(category, name, 20 * MS, 78 * MS)  # The first 10 ms cost nothing, since a kernel still runs.
    (found,) = report_on(script.save(tmp_path / "trace.json")).causes
    assert (found.cause, found.ranks, found.lost_ns) == (cause, [], (50 if cause == "host_stall" else 48) * MS)
    assert (found.evidence.longest and found.evidence.longest.inside) == inside


def test_short_gaps_are_launch_overhead_and_a_queued_kernel_is_not_the_hosts_fault(tmp_path):
    script = Script().step(1, 0, 30 * MS).kernel("late", 29 * MS, 30 * MS, launched=9 * MS)
    for start in range(0, 10 * MS, MS // 2):
        script.kernel("small", start, start + MS // 10)
    causes = report_on(script.save(tmp_path / "trace.json")).causes
    assert [(one.cause, one.lost_ns) for one in causes] == [
        ("launch_delay", 19_400_000),
        ("launch_overhead", 7_600_000),
    ]
