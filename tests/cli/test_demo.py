"""`shardflow demo` without its flows. `tests/flows/test_flows.py` runs it with them."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

import shardflow
from shardflow.cli.main import make_app
from shardflow.demo.training import ToyJob


def run(*arguments):
    make_app(arguments[:2])(list(arguments), standalone_mode=False)


def test_the_commands_can_be_typed_as_they_are_printed(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "my demo"
    for _ in range(2):  # `make demo` uses its folder again.
        capsys.readouterr()
        run("demo", folder.name, "--no-prefect", "--json")
    lines = json.loads(capsys.readouterr().out)["steps"]
    assert lines[-1] == (folder / "report" / "report.html").as_uri()
    commands = [shlex.split(line)[2:] for line in lines if line.startswith("   $ shardflow ")]
    assert [words[0] for words in commands] == ["inspect", "reshape", "verify", "reshape", "export", "profile"]

    for result in ("reshaped", "fsdp", "exported", "report"):
        shutil.rmtree(folder / result)
    for words in commands:
        run(*words)
    assert shardflow.inspect(folder / "fsdp").format == "dcp"
    assert (ToyJob(20).check_dcp(folder / "fsdp"), ToyJob(20).check_export(folder / "exported")) == (18, 6)
    with pytest.raises(shardflow.ShardflowError, match=r"differs from the trained model in model\.0\.weight"):
        ToyJob(19).check_dcp(folder / "fsdp")


def test_a_folder_with_other_files_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(shardflow.DestinationError, match="is not empty"):
        run("demo", str(tmp_path))
    assert [file.name for file in Path(tmp_path).iterdir()] == ["notes.txt"]
