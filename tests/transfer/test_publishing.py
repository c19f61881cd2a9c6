"""The destination: never the source, never half a result, and never another's files without --overwrite."""

import errno
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import tracemalloc

import pytest
import torch

import shardflow
from shardflow.conversion import stages
from shardflow.options.checkpoints import ReshapeOptions
from shardflow.options.jobs import job_for
from shardflow.storage.local import LocalStore
from shardflow.transfer.running.run import Run
from tests.support import cases
from tests.support.cases import files_in, optimizer_file, root_of
from tests.support.interference import midway
from tests.support.synthetic import Model, Settings

SOURCE = root_of("hf_trainer_z3_bf16_dp2")
SMALL_UNITS = {"dp": 3, "memory": "32KiB", "workers": 1}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    shardflow.reshape(SOURCE, folder, dp=3)
    return files_in(folder)


def visible(folder):
    return [path for path in files_in(folder, manifest=True) if not path.startswith(".shardflow")]


def test_other_content_needs_overwrite_and_is_not_touched(clean, tmp_path):
    (tmp_path / "thesis.txt").write_text("mine")
    with pytest.raises(shardflow.DestinationError, match=r"(?s)thesis\.txt.*--overwrite"):
        shardflow.reshape(SOURCE, tmp_path, dp=3)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.txt"]
    shardflow.reshape(SOURCE, tmp_path, dp=3, overwrite=True)
    assert files_in(tmp_path) == clean | {"thesis.txt": b"mine"}


@pytest.mark.parametrize("keep_manifest", [True, False])
def test_overwrite_leaves_no_stale_rank_or_shard(keep_manifest, tmp_path):
    for verb, old, new in (
        (shardflow.reshape, {"dp": 5}, {"dp": 1, "zero_stage": 2}),
        (shardflow.export, {"max_shard_size": "2kB", "with_optimizer": True}, {"format": "torch"}),
    ):
        used, fresh = tmp_path / verb.__name__, tmp_path / f"fresh-{verb.__name__}"
        verb(SOURCE, used, **old)
        if not keep_manifest:
            next(used.rglob("shardflow-manifest.json")).unlink()
        with pytest.raises(shardflow.DestinationError, match="--overwrite"):
            verb(SOURCE, used, **new)
        verb(SOURCE, used, overwrite=True, **new)
        verb(SOURCE, fresh, **new)
        assert files_in(used) == files_in(fresh)


def test_a_second_run_does_nothing_unless_the_result_was_touched(clean, tmp_path):
    first = shardflow.reshape(SOURCE, tmp_path, dp=3)
    times = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    again = shardflow.reshape(SOURCE, tmp_path, **SMALL_UNITS)
    assert (first.status, again.status, again.files) == ("written", "unchanged", first.files)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == times
    (tmp_path / "latest").write_text("global_step5")
    os.utime(tmp_path / "latest", (2**31, 2**31))
    assert shardflow.reshape(SOURCE, tmp_path, dp=3, overwrite=True).status == "written"
    assert files_in(tmp_path) == clean


@pytest.mark.parametrize("inside", ["", "global_step3", "global_step3/new", "new", "../link", "../linked-tag"])
def test_the_source_is_never_a_destination(inside, tmp_path):
    root, tag = cases.copy_of("z2_bf16_dp3", tmp_path)
    (tmp_path / "link").symlink_to(root)
    (tmp_path / "linked-tag").mkdir()
    (tmp_path / "linked-tag" / tag.name).symlink_to(tag)
    before = files_in(root)
    with pytest.raises(shardflow.DestinationError, match="never written to"):
        shardflow.reshape(root, root / inside, dp=2, overwrite=True)
    with pytest.raises(shardflow.DestinationError, match="never written to"):
        shardflow.reshape(tag, root, dp=2, overwrite=True)
    assert files_in(root) == before


def test_a_dry_run_writes_nothing_and_foresees_the_files(tmp_path):
    planned = shardflow.reshape(root_of("z2_bf16_dp4_dsadam"), tmp_path / "out", dp=3, dry_run=True)
    assert not (tmp_path / "out").exists()
    shardflow.reshape(root_of("z2_bf16_dp4_dsadam"), tmp_path / "out", dp=3)
    assert {f.path: f.size for f in planned.files} == {
        path: len(data) for path, data in files_in(tmp_path / "out").items()
    }
    for rank, sources in shardflow.Topology(dp=4).source_ranks(shardflow.Topology(dp=3)).items():
        names = [f"global_step3/bf16_zero_pp_rank_{source}_mp_rank_00_optim_states.pt" for source in sources]
        assert list(planned.files[rank].reads) == names


def test_a_failed_overwrite_leaves_the_old_result_whole(clean, tmp_path):
    root, tag = cases.copy_of("hf_trainer_z3_bf16_dp2", tmp_path)
    shardflow.reshape(root, tmp_path / "out", dp=3)
    replaced = optimizer_file(tag, 1)
    with (
        midway(lambda: os.utime(replaced, (1, 1))),
        pytest.raises(shardflow.CheckpointError, match=f"{replaced.name} was replaced"),
    ):
        shardflow.reshape(root, tmp_path / "out", overwrite=True, **SMALL_UNITS | {"dp": 4})
    assert files_in(tmp_path / "out") == clean


def test_a_full_disk_keeps_finished_work(clean, tmp_path, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with (
        midway(lambda: monkeypatch.setattr(os, "pwrite", full)),
        pytest.raises(shardflow.StorageError, match="Free some space"),
    ):
        shardflow.reshape(SOURCE, tmp_path, **SMALL_UNITS)
    assert visible(tmp_path) == []
    monkeypatch.undo()
    result = shardflow.reshape(SOURCE, tmp_path, dp=3)
    assert 0 < result.units_resumed < result.units
    assert files_in(tmp_path) == clean


KILLED = """
import os, sys, shardflow
from shardflow.storage.local import LocalStore
calls = 0
def counted(method):
    def call(*arguments):
        global calls
        calls += 1
        if calls == int(sys.argv[4]):
            os.kill(os.getpid(), 9)
        return method(*arguments)
    return call
setattr(LocalStore, sys.argv[3], counted(getattr(LocalStore, sys.argv[3])))
shardflow.reshape(sys.argv[1], sys.argv[2], dp=3, memory="32KiB", workers=2)
"""


@pytest.mark.parametrize(
    ("method", "call"), [("begin", 3), ("put_part", 15), ("write", 6), ("complete", 1), ("complete", 7), ("delete", 6)]
)
def test_after_a_kill_the_same_command_finishes(method, call, clean, tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED, SOURCE, tmp_path, method, str(call)]).returncode == -9
    if (tmp_path / "latest").exists():
        assert {path: data for path, data in files_in(tmp_path).items() if path in clean} == clean
    result = shardflow.reshape(SOURCE, tmp_path, dp=3)
    assert result.units_resumed > 0 or method in ("begin", "delete")
    assert files_in(tmp_path) == clean
    assert not (tmp_path / ".shardflow").exists()


def test_other_options_start_over(tmp_path):
    subprocess.run([sys.executable, "-c", KILLED, SOURCE, tmp_path / "out", "put_part", "15"])
    assert shardflow.reshape(SOURCE, tmp_path / "out", dp=2).units_resumed == 0
    shardflow.reshape(SOURCE, tmp_path / "fresh", dp=2)
    assert files_in(tmp_path / "out") == files_in(tmp_path / "fresh")


def test_of_two_runs_the_first_wins(clean, tmp_path):
    def rival():
        with pytest.raises(shardflow.DestinationError, match=f"Another run \\(process {os.getpid()}"):
            shardflow.export(SOURCE, tmp_path, overwrite=True)

    with midway(rival):
        shardflow.reshape(SOURCE, tmp_path, **SMALL_UNITS)
    assert files_in(tmp_path) == clean


def test_another_host_s_lease_holds_until_it_expires(clean, tmp_path):
    holder = {"host": "elsewhere", "process_space": "", "pid": 1, "started": 0, "run": "x"}
    store = LocalStore(str(tmp_path))
    store.write(".shardflow/lease/1", json.dumps(holder | {"expires": 2**40}).encode())
    with pytest.raises(shardflow.DestinationError, match="on elsewhere"):
        shardflow.reshape(SOURCE, tmp_path, dp=3)
    store.write(".shardflow/lease/1", json.dumps(holder | {"expires": 1}).encode())
    shardflow.reshape(SOURCE, tmp_path, dp=3)
    assert files_in(tmp_path) == clean


def test_a_run_whose_lease_was_taken_publishes_nothing(tmp_path):
    take = (tmp_path / ".shardflow" / "lease" / "2").touch
    with midway(take), pytest.raises(shardflow.DestinationError, match="took over"):
        shardflow.reshape(SOURCE, tmp_path, **SMALL_UNITS)
    assert visible(tmp_path) == []


def merge_elsewhere(*arguments):
    from shardflow.tasks.merge import merge

    return merge.fn(*arguments)


def test_another_process_can_merge_from_the_ticket_and_an_excerpt(clean, tmp_path):
    job = job_for(ReshapeOptions(SOURCE, tmp_path, **SMALL_UNITS))
    with Run(stages.partition(job, stages.validate(stages.discover(job.source)))) as run:
        with pytest.raises(shardflow.DestinationError, match="has no receipt"):
            stages.write(run)
        with multiprocessing.get_context("spawn").Pool(2) as pool:
            assert all(pool.starmap(merge_elsewhere, [(run.ticket, u, run.excerpts([u])) for u in [*run.pending, 0]]))
        stages.write(run)
    assert files_in(tmp_path) == clean


def test_too_little_memory_says_how_much_is_needed(tmp_path):
    with pytest.raises(shardflow.UsageError, match="--memory must be at least"):
        shardflow.export(SOURCE, tmp_path, memory="1kB")


def test_memory_does_not_grow_with_the_checkpoint(tmp_path):
    root = Model([[(1500, 1000), (999, 1001)]]).save(tmp_path / "source", Settings(3, 3))
    shardflow.reshape(root, tmp_path / "out", dp=2, zero_stage=2, dry_run=True)  # Imports do not count.
    tracemalloc.start()
    try:
        result = shardflow.reshape(root, tmp_path / "out", dp=2, zero_stage=2, memory="2MiB")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert result.size > 30 * 2**20
    assert peak < 3 * 2**20


def test_overwrite_spares_what_a_migration_brought_and_the_source_among_it(tmp_path):
    (tmp_path / "run" / "saves").mkdir(parents=True)
    torch.save({"w": torch.ones(3)}, tmp_path / "run" / "saves" / "last.pt")
    (tmp_path / "run" / "notes.txt").write_text("keep")
    copy = tmp_path / "copy"
    shardflow.migrate(tmp_path / "run", copy)
    shardflow.export(copy / "saves" / "last.pt", copy, overwrite=True)
    assert sorted(files_in(copy)) == ["model.safetensors", "notes.txt", "saves/last.pt"]


def test_a_part_of_the_older_result_is_no_source_for_the_new_one(tmp_path):
    shardflow.export(root_of("z2_bf16_dp3"), tmp_path, with_optimizer=True)
    before = files_in(tmp_path)
    with pytest.raises(shardflow.DestinationError, match="overlaps the source"):
        shardflow.export(tmp_path / "optimizer" / "optimizer.safetensors", tmp_path, overwrite=True)
    assert files_in(tmp_path) == before


def test_the_manifest_in_a_copied_tag_does_not_lead_to_the_original(tmp_path):
    shardflow.reshape(SOURCE.parent / "checkpoint-2", tmp_path)
    before = files_in(tmp_path / "global_step2")
    shutil.copytree(tmp_path / "global_step2", tmp_path / "global_step4")
    shardflow.reshape(SOURCE, tmp_path, overwrite=True)
    assert files_in(tmp_path / "global_step2") == before


def test_overwrite_leaves_no_empty_folders_of_a_universal_result(tmp_path):
    shardflow.reshape(root_of("z2_bf16_dp3"), tmp_path, format="universal")
    shardflow.reshape(root_of("z2_bf16_dp3"), tmp_path, overwrite=True)
    assert not (tmp_path / "global_step3" / "zero").exists()


@pytest.mark.parametrize("verb", [shardflow.reshape, shardflow.migrate])
def test_a_file_name_that_is_not_text_is_named(verb, tmp_path):
    source = shutil.copytree(root_of("z2_bf16_dp3"), tmp_path / "run")
    (source / os.fsdecode(b"caf\xe9.txt")).write_text("x")
    with pytest.raises(shardflow.CheckpointError, match=r"caf.*\.txt' is not UTF-8"):
        verb(source, tmp_path / "out")


def test_a_refusal_says_how_the_result_in_the_way_differs(tmp_path):
    def refusal(source, **options):
        with pytest.raises(shardflow.DestinationError) as raised:
            shardflow.export(source, tmp_path, **options)
        return str(raised.value)

    source = root_of("z2_bf16_dp3")
    shardflow.export(source, tmp_path)
    assert "this checkpoint with another --dtype, --exclude." in refusal(source, dtype="bf16", exclude="bias")
    assert f"`shardflow export` from {source}/global_step3." in refusal(root_of("z1_bf16_dp2"))
    (tmp_path / "model.safetensors").write_bytes(b"edited")
    assert "has changed since" in refusal(source)
