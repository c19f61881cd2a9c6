"""What a relaunch makes of a profile report, of excluded hosts, and of the GPUs' memory."""

import json

import numpy as np
import pytest

import shardflow
from shardflow import PlacementError
from shardflow.placement import stages
from shardflow.placement.solver.ordering import in_order
from shardflow.placement.solver.problem import Problem
from shardflow.relaunching.profile_advice import block_costs
from tests.profiling.test_causes import tensor_and_data_parallel
from tests.profiling.test_stragglers import pipeline
from tests.support.cases import root_of
from tests.support.clusters import cluster_file, op, ops_file
from tests.support.paths import TESTS
from tests.support.planted import PLANTED
from tests.support.traces import simulate

PIPELINE = "pipe_z1_bf16opt_pp2_tp2_dp2"


def relaunch(folder, hosts, gpus=1, case="z2_fp32_dp4", memory_gb=None, **options):
    cluster = cluster_file(folder, hosts, gpus, gpu_memory_gb=memory_gb)
    return shardflow.relaunch(root_of(case), folder / "next", cluster=cluster, **{"dry_run": True, **options})


def hosts_of(result):
    return sorted({rank.host for rank in result.placement.ranks})


@pytest.mark.parametrize(
    "options",
    [
        {"exclude_hosts": "gpu[02-03],gpu05"},
        {"exclude_hosts": ["gpu02", "", " gpu[03,05].example.org "]},
        {"free_devices": "gpu[01,04]:0@gpu06"},
    ],
)
def test_hosts_are_left_out_by_ranges(tmp_path, options):
    assert hosts_of(relaunch(tmp_path, ["gpu[01-06]"], **options)) == ["gpu01", "gpu04", "gpu06"]


def test_a_misspelt_host_is_refused(tmp_path):
    with pytest.raises(PlacementError, match=r"--exclude-hosts: .* has no host 'gpu2'"):
        relaunch(tmp_path, ["gpu[01-06]"], exclude_hosts="gpu2")


def test_the_host_that_a_report_blames_is_left_out(tmp_path):
    traces = simulate(tmp_path / "traces", 32, tensor_and_data_parallel(range(16, 24)), steps=3)
    report = shardflow.profile(traces, tmp_path / "report", workers=1).destination
    assert hosts_of(relaunch(tmp_path, ["node[0-3]"], profile=report)) == ["node0", "node1", "node3"]
    assert "blames the host 'node2', which" in relaunch(tmp_path, ["a", "b"], profile=report).warnings[0]


@pytest.mark.parametrize(("slow", "kept"), [(range(8, 16), ["node0", "node2"]), ([9], ["node0", "node1"])])
def test_two_steps_are_enough_against_a_host_but_not_against_one_gpu(tmp_path, slow, kept):
    traces = simulate(tmp_path / "traces", 32, tensor_and_data_parallel(slow), steps=2)
    report = shardflow.profile(traces, tmp_path / "report", workers=1)
    assert hosts_of(relaunch(tmp_path, ["node[0-2]"], profile=report.destination, dp=2)) == kept
    assert ("leaves the host out" in report.causes[0].remedy) == ("node1" not in kept)


@pytest.mark.parametrize("case", ["checkpoint-stall", "pipeline-slow-stage", None])
def test_no_host_is_left_out_for_what_the_program_does(tmp_path, case):
    report = shardflow.profile(PLANTED / case, tmp_path / "report").destination if case else None
    result = relaunch(tmp_path, ["node-a", "node-b"], profile=report or TESTS / "data" / "stored" / "report-1")
    assert hosts_of(result) == ["node-a", "node-b"]
    assert sum(text.startswith("--profile") for text in (*result.notes, *result.warnings)) == 1


def test_layers_move_off_the_heavy_stage(tmp_path):
    traces = simulate(tmp_path / "traces", 2, pipeline(2, 1, slow=1), steps=3)
    report = shardflow.profile(traces, tmp_path / "report").destination
    relaunch(tmp_path, ["a"], 4, PIPELINE, profile=report, dry_run=False)
    before, after = (shardflow.inspect(root).stage_starts for root in (root_of(PIPELINE), tmp_path / "next"))
    assert after == (0, before[1] + 1)
    assert shardflow.verify(root_of(PIPELINE), tmp_path / "next").equal


def test_the_head_stays_with_the_last_block():
    assert block_costs([0, 0, 1, 1, 2, 2], [22, 20, 50]) == [12, 10, 10, 10, 10, 40]


@pytest.mark.parametrize(("stage", "bytes_each"), [(1, 4 + 4 + 3), (2, 4 + 1 + 3), (3, 1 + 1 + 3)])
def test_the_memory_is_always_told_and_counts_gradients(tmp_path, stage, bytes_each):
    result = relaunch(tmp_path, ["a"], 4, zero_stage=stage)
    assert result.memory_bytes_per_gpu == 1978 * bytes_each
    assert f"At ZeRO stage {stage}, each GPU needs about" in result.notes[1]


def test_a_pipeline_is_not_advised_a_stage_that_it_cannot_run(tmp_path):
    assert "No ZeRO stage that this job can use" in relaunch(tmp_path, ["a"], 8, PIPELINE, 1e-6).warnings[0]


def test_a_new_global_batch_draws_one_true_warning(tmp_path, caplog):
    result = relaunch(tmp_path, ["gpu[01-05]"], 4, PIPELINE, global_batch=35)
    about_batch = [warning for warning in result.warnings if "batch" in warning]
    assert len(about_batch) == 1 and about_batch[0].startswith("--global-batch changes the global batch from ")
    assert "--ds-config" not in caplog.text
    reshaped = shardflow.reshape(root_of(PIPELINE), tmp_path / "other", dp=5, dry_run=True)
    assert "on 20 GPUs" in " ".join(reshaped.warnings)


def test_equal_gpus_keep_their_order(tmp_path):
    result = relaunch(tmp_path, ["gpu[01-05]"], 8, PIPELINE, global_batch=18, dp=9, launcher="any")
    for host in hosts_of(result):
        used = [rank.local_id for rank in result.placement.ranks if rank.host == host]
        assert used == list(range(len(used)))
    assert list(dict.fromkeys(rank.host for rank in result.placement.ranks)) == hosts_of(result)


def test_ordering_never_changes_the_cost():
    random, hosts = np.random.default_rng(0), np.arange(12) // 4
    islands = np.arange(12) // 2
    slowness = np.where(islands[:, None] == islands, 1, np.where(hosts[:, None] == hosts, 3, 9)) * (1 - np.eye(12))
    problem = Problem(random.random((9, 9)) * (1 - np.eye(9)), slowness)
    for placement in (random.permutation(12)[:9] for _ in range(20)):
        ordered = in_order(placement, slowness, hosts)
        assert problem.cost(ordered) == pytest.approx(problem.cost(placement))
        assert all((np.diff(ordered[islands[ordered] == island]) > 0).all() for island in range(6))
        assert list(dict.fromkeys(hosts[ordered])) == [0, 1, 2]


def test_a_shuffled_placement_of_the_first_release_is_still_finished(tmp_path, monkeypatch):
    cluster, ops = cluster_file(tmp_path, gpus=3), ops_file(tmp_path, [[op("all_reduce")]] * 3)
    solve = stages.solve

    def shuffled(*arguments):
        solved = solve(*arguments)
        solved.placement[:] = solved.placement[::-1].copy()
        return solved

    monkeypatch.setattr(stages, "solve", shuffled)
    with monkeypatch.context() as released:
        released.setattr(stages, "in_order", lambda placement, *_: placement)
        shardflow.place(cluster, tmp_path / "out", ops=ops)
    again = shardflow.place(cluster, tmp_path / "out", ops=ops)
    assert (again.status, again.rank_to_device) == ("unchanged", (2, 1, 0))
    shardflow.place(cluster, tmp_path / "out", ops=ops, overwrite=True)
    assert json.loads((tmp_path / "out" / "placement.json").read_text())["rank_to_device"] == [0, 1, 2]


@pytest.mark.parametrize(("factor", "is_same"), [(1 + 2e-16, True), (1.001, False)])
def test_a_score_that_another_processor_rounded_is_the_same(factor, is_same, tmp_path):
    cluster, ops = cluster_file(tmp_path, gpus=3), ops_file(tmp_path, [[op("all_reduce")]] * 3)
    cost, file = shardflow.place(cluster, tmp_path / "out", ops=ops).cost_s, tmp_path / "out" / "placement.json"
    edited = file.read_text().replace(repr(cost), repr(cost * factor))
    assert edited != file.read_text()
    file.write_text(edited)
    if is_same:
        assert shardflow.place(cluster, tmp_path / "out", ops=ops).status == "unchanged"
    else:
        with pytest.raises(shardflow.DestinationError, match=r"another placement\.json"):
            shardflow.place(cluster, tmp_path / "out", ops=ops)
    assert file.read_text() == edited
