"""`list`, held against the files that are there and the results that sweeps wrote."""

import json
import shutil
import sys

import pytest
import torch

import shardflow
from shardflow.sweeping import listing
from tests.support.buckets import upload
from tests.support.cases import files_in, model_file, optimizer_file
from tests.support.damage import cut
from tests.support.proxy import proxy
from tests.support.runs import SAVES, largest_file, save
from tests.sweeping.test_sweep import saves, swept, versions


def listed(folder, *fields):
    found = shardflow.list_checkpoints(folder / "root", destination=folder / "out", prefect=False).checkpoints
    return {one.path: " ".join(str(getattr(one, field)) for field in fields) for one in found}


def size_of(path):
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())


def test_every_format_is_listed_newest_first_and_nothing_is_written(cli, tmp_path):
    wanted = []
    for kind in sorted(SAVES):
        for step, state in ((10, "incomplete"), (9, "whole")):
            path = save(kind, tmp_path / "root" / kind, step)
            path = path / "actor" if kind == "verl" else path
            if state == "incomplete":
                cut(largest_file(path))
            wanted.append([str(path.relative_to(tmp_path / "root")), SAVES[kind][2], step, size_of(path), state])
    before = versions(tmp_path)
    printed = json.loads(cli("list", tmp_path / "root", "--destination", tmp_path / "out", "--json").stdout)
    assert [
        [one[key] for key in ("path", "format", "step", "size", "state")] for one in printed["checkpoints"]
    ] == wanted
    assert {one["result"] for one in printed["checkpoints"]} == {"missing"}
    assert versions(tmp_path) == before
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("child_dies", [False, True])
def test_child_processes_give_the_same_list(child_dies, monkeypatch, tmp_path):
    folders = saves(tmp_path / "root" / "run", 1, 2, 3, 4, 5)
    cut(largest_file(folders[1]))
    fields = "format", "step", "size", "state", "result", "detail"
    alone, here, describe = listed(tmp_path, *fields), [], listing._Lister.describe
    monkeypatch.setattr(listing._Lister, "describe", lambda self, one: here.append(one) or describe(self, one))
    monkeypatch.setattr(listing, "_WORTH_A_PROCESS", 2)
    monkeypatch.setattr(listing, "cores", lambda: 2)
    if child_dies:
        monkeypatch.setattr(sys, "executable", shutil.which("false"))
    assert list(listed(tmp_path, *fields).items()) == list(alone.items())
    assert len(here) == (5 if child_dies else 3)


@pytest.mark.parametrize("kind", ["dcp", "megatron"])
def test_a_quick_look_misses_no_absent_or_overwritten_file(kind, tmp_path):
    folder = save(kind, tmp_path / "root", 1)
    for file in (largest_file(folder), folder / ".metadata"):
        data = file.read_bytes()
        for spoiled in (bytes(len(data)), bytes(64) + data[64:]):
            file.write_bytes(spoiled)
            assert listed(tmp_path, "state") == {folder.name: "damaged"}
        file.unlink()
        assert listed(tmp_path, "state") == {folder.name: "incomplete"}
        file.write_bytes(data)
    assert listed(tmp_path, "state") == {folder.name: "whole"}


def test_a_trainer_s_other_files_are_no_checkpoints(tmp_path):
    step, run = save("verl", tmp_path / "root" / "rl", 3), saves(tmp_path / "root" / "run", 1)[0].parent
    for path in (step / "data.pt", run / "dataloader.pt", run / "training_args.bin"):
        torch.save({"position": 7}, path)
    for name in ("final.pt", "pytorch_model.bin"):
        torch.save({"w": torch.ones(2)}, run / name)
    assert listed(tmp_path, "state") == dict.fromkeys(
        ["rl/global_step_3/actor", "run/global_step1", "run/final.pt"], "whole"
    )
    assert shardflow.validate(run, tag="latest").url == str(run / "global_step1")


def test_damage_odd_names_and_steps_from_headers(cli, tmp_path):
    root = tmp_path / "root"
    damaged, best = saves(root / "run", 1, 2)
    model_file(damaged).write_text("not a checkpoint")
    best.rename(root / "run" / "best\n\x1b[31m")
    (root / "llama-7b").mkdir()
    torch.save({"w": torch.ones(2)}, root / "llama-7b" / "pytorch_model.bin")
    shards = save("shards", root / "nemo" / "epoch_0_step_7", 7)
    shards.rename(shards.with_name("model"))
    save("dcp", shards.parent, 7).rename(shards.with_name("optim"))
    assert listed(tmp_path, "format", "step", "state") == {
        "llama-7b": "torch None whole",
        "nemo/epoch_0_step_7": "safetensors_shards 7 whole",
        "run/best\n\x1b[31m": "deepspeed 3 whole",
        "run/global_step1": "deepspeed 1 damaged",
    }
    lines = cli("list", root).stdout.splitlines()
    assert lines[0].split() == ["PATH", "FORMAT", "STEP", "SIZE", "STATE"]
    assert ["'run/best\\n\\x1b[31m'", "deepspeed", "3", "54.8", "kB", "whole"] in [line.split() for line in lines]
    assert lines[5].startswith("run/global_step1: Cannot read")
    with pytest.raises(shardflow.CheckpointError, match="does not exist"):
        shardflow.list_checkpoints(tmp_path / "rot")


@pytest.mark.parametrize(
    ("flow", "flags"),
    [
        ("export", {}),
        pytest.param("migrate", {}, marks=pytest.mark.slow),
        pytest.param("reshape", {"dp": 2, "sweep": {"exclude": "*.safetensors"}}, marks=pytest.mark.slow),
        pytest.param("post_training", {"export": True, "migrate": True}, marks=pytest.mark.slow),
    ],
)
def test_a_result_is_current_until_its_source_changes(flow, flags, server, tmp_path):
    run = tmp_path / "root" / "run"
    (tag,), files = saves(run, 1), [save("file", run.with_name("files"), step) for step in (1, 2)]
    names = ["files/step2.safetensors", "files/step1.safetensors", "run/global_step1"]
    swept(tmp_path, flow, **flags)
    of_files = "missing" if flow == "reshape" else "current"
    assert listed(tmp_path, "result") == dict(zip(names, [of_files, of_files, "current"], strict=True))
    if flow == "migrate":
        assert files_in(tmp_path / "out") == files_in(tmp_path / "root")
    assert "written" not in swept(tmp_path, flow, **flags).values()
    for path in (optimizer_file(tag, 1), files[1]):
        path.write_bytes(path.read_bytes())
    saves(run, 2)
    save("file", files[0].parent, 3)
    assert listed(tmp_path, "result") == {
        "files/step3.safetensors": "missing",
        "files/step2.safetensors": "missing" if flow == "reshape" else "outdated",
        "files/step1.safetensors": of_files,
        "run/global_step2": "missing",
        "run/global_step1": "outdated",
    }


def test_the_first_release_s_result_of_a_lone_file_still_counts(server, tmp_path):
    file = save("file", tmp_path / "root" / "run", 5)
    shardflow.export(file.parent, tmp_path / "out" / "run", prefect=False)
    assert swept(tmp_path) == {"run/step5.safetensors": "unchanged"}
    save("file", file.parent, 6)
    assert listed(tmp_path, "result") == {"run/step6.safetensors": "missing", "run/step5.safetensors": "current"}


def test_a_folder_that_cannot_be_read_is_one_row_and_requests_are_few(s3, s3_endpoint, tmp_path):
    for team in ("closed", "open", "sealed"):
        saves(tmp_path / team, 1)
    root = upload(s3, tmp_path, "root")

    def refuse(request):
        return (403, "AccessDenied") if "closed" in request.path or "sealed/global_step1/mp" in request.path else None

    with proxy(s3_endpoint, refuse) as (endpoint, log):
        found = shardflow.list_checkpoints(root, source_options={"endpoint_url": endpoint}).checkpoints
    assert [(one.path, one.state, one.readable, "AccessDenied" in one.detail) for one in found] == [
        ("open/global_step1", "whole", True, False),
        ("sealed/global_step1", "damaged", False, True),
        ("closed", "damaged", False, True),
    ]
    assert {request.method for request in log} <= {"GET", "HEAD"}
    assert sum("open" in request.path for request in log) == 2 + 4  # Each folder and each file once.


def test_it_is_a_flow_whose_table_keeps_names_as_text(server, tmp_path):
    shutil.move(saves(tmp_path, 1)[0], tmp_path / "[a](b)|<i>")
    result = shardflow.run({"flow": "list", "source": tmp_path})
    assert [(one.path, one.result) for one in result.checkpoints] == [("[a](b)|<i>", None)]
    (run,) = (run for run in server.runs() if run["name"] == result.flow_run)
    assert "| \\[a\\](b)\\|\\<i\\> | deepspeed | 3 |" in server.artifacts(run)["markdown"]["data"]
