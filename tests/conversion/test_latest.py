"""`--tag latest` is the newest whole checkpoint, in every format and for every verb."""

import os
import shutil

import pytest
import torch
from safetensors.torch import save_file

import shardflow
from tests.support.cases import files_in, load_folder, model_file, optimizer_file
from tests.support.damage import cut
from tests.support.runs import SAVES, largest_file, save


@pytest.mark.parametrize("kind", SAVES)
def test_the_newest_whole_save_is_picked_in_any_format(kind, tmp_path, caplog):
    # The highest step is written first, as by a copy in the order of names.
    unfinished, wanted, _ = (save(kind, tmp_path, step) for step in (100, 20, 9))
    cut(largest_file(unfinished))
    assert shardflow.validate(tmp_path, tag="latest").url.startswith(str(wanted))
    assert f"--tag latest passes over {unfinished}. It is incomplete" in caplog.text


def test_every_verb_takes_it_whatever_the_pointer_says(tmp_path):
    run = tmp_path / "run"
    _, wanted, damaged = (save("deepspeed", run, step) for step in (1, 2, 3))
    model_file(damaged).write_text("not a checkpoint")
    (run / "latest").write_text("global_step1")
    assert shardflow.export(run, tmp_path / "export", tag="latest").source == str(wanted)
    assert shardflow.export(run, tmp_path / "export", tag="global_step2").status == "unchanged"
    assert shardflow.reshape(run, tmp_path / "reshape", tag="latest", dp=2).source == str(wanted)
    assert shardflow.inspect(run, tag="latest") == shardflow.inspect(run, tag="global_step2")
    assert shardflow.verify(run, tmp_path / "reshape", tag="latest").equal
    assert shardflow.verify(tmp_path / "reshape", tag="latest").equal
    assert shardflow.diff(run, wanted, tag="latest").source == str(wanted)
    shardflow.migrate(run, tmp_path / "copy", tag="latest")
    assert files_in(tmp_path / "copy") == {f"global_step2/{name}": data for name, data in files_in(wanted).items()}


@pytest.mark.parametrize(
    "names",
    [
        ["model-9.safetensors", "model-10.safetensors"],
        ["epoch=9-val_loss=0.75.ckpt", "epoch=10-val_loss=0.25.ckpt"],
        ["ckpt_9_loss0.75.pt", "ckpt_10_loss0.25.pt"],
        ["step_9/state.pt", "step_10/state.pt"],
        ["9/weights-9.safetensors", "10/weights-10.safetensors"],
    ],
)
def test_single_files_are_ordered_by_their_numbers(names, tmp_path):
    for value, name in enumerate(names):
        path = tmp_path / "run" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        (save_file if name.endswith("safetensors") else torch.save)({"w": torch.full((2,), float(value))}, path)
        os.utime(path, (2000 - value, 2000 - value))
    shardflow.export(tmp_path / "run", tmp_path / "out", tag="latest")
    assert load_folder(tmp_path / "out")["w"].tolist() == [1, 1]


def test_it_never_guesses_among_runs_and_a_folder_of_that_name_is_itself(tmp_path):
    first, second = save("deepspeed", tmp_path / "a", 1), save("deepspeed", tmp_path / "b", 2)
    with pytest.raises(shardflow.CheckpointError, match="holds 2 runs: a, b"):
        shardflow.inspect(tmp_path, tag="latest")
    optimizer_file(second, 1).unlink()
    with pytest.raises(shardflow.CheckpointError, match="holds no whole checkpoint for --tag latest"):
        shardflow.inspect(tmp_path / "b", tag="latest")
    shutil.copytree(first, tmp_path / "a" / "latest")
    save("deepspeed", tmp_path / "a", 5)
    assert shardflow.validate(tmp_path / "a", tag="latest").url == str(tmp_path / "a" / "latest")
