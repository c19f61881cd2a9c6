"""A sweep's globs, and the files of settings that it watches."""

import json
import shutil

import pytest

import shardflow
from shardflow.sweeping.candidates import matches, may_match_under
from tests.support.cases import load_folder, root_of
from tests.sweeping.test_sweep import saves, swept, versions


@pytest.mark.parametrize(
    ("glob", "wanted"),
    [
        *((glob, True) for glob in ("team", "gpt/", " step_* ", "team/*", "./team/gpt", "/team", "**/gpt", "*/step_5")),
        *((glob, True) for glob in ("team/**/step_5", "**/team", "team/**/gpt")),
        *((glob, False) for glob in ("tea", "gpt/step_5", "step_50", "/gpt", "Team")),
    ],
)
def test_a_glob_names_a_path_or_a_folder_above_it(glob, wanted):
    assert matches([glob], "team/gpt/step_5") == wanted
    assert may_match_under([glob], "team/gpt") or not wanted


def test_the_sweep_s_globs_pick_checkpoints_and_the_export_s_pick_tensors(server, tmp_path, caplog):
    saves(tmp_path / "root" / "a", 1, 2)
    saves(tmp_path / "root" / "b", 1)
    section = {"include": ["a/*", "c"], "exclude": "*step2", "newest": 1}
    chosen = swept(tmp_path, sweep=section, include="lm_head")
    assert chosen == {"a/global_step1": "written", "a/global_step2": "skipped", "b/global_step1": "skipped"}
    assert list(load_folder(tmp_path / "out/a/global_step1")) == ["lm_head.weight"]
    assert "No checkpoint matches the include c." in caplog.text


@pytest.mark.parametrize("earlier", ["sweep", pytest.param("command", marks=pytest.mark.slow)])
def test_an_edited_deepspeed_config_converts_again_and_a_comment_does_not(earlier, server, tmp_path):
    (tag,), config, result = saves(tmp_path / "root", 1), tmp_path / "ds.json", tmp_path / "out" / "global_step1"
    config.write_text(json.dumps({"zero_optimization": {"stage": 2}}))

    def status():
        return swept(tmp_path, "reshape", dp=2, ds_config=config)["global_step1"]

    def data():
        return {path: time for path, time in versions(result).items() if path.suffix == ".pt"}

    if earlier == "command":
        shardflow.reshape(tag.parent, result, tag=tag.name, dp=2, ds_config=config, prefect=False)
    assert status() == {"sweep": "written", "command": "unchanged"}[earlier]
    before = data()
    config.write_text(f"// For the next job.\n{config.read_text()}")
    assert (status(), data()) == ("unchanged", before)
    config.write_text(json.dumps({"zero_optimization": {"stage": 3}}))
    assert status() == "written"
    assert shardflow.inspect(result).zero_stage == 3
    before = versions(result)
    assert (status(), versions(result)) == ("unchanged", before)
    assert shardflow.verify(result, prefect=False).equal


@pytest.mark.slow
def test_an_edited_rules_file_is_noticed(server, tmp_path):
    shutil.copytree(root_of("megatron_z1_fp32_tp2_dp2"), tmp_path / "root")
    rules = tmp_path / "rules.yaml"
    rules.write_text("preset: megatron\n")
    assert list(swept(tmp_path, rules=rules).values()) == ["written"]
    rules.write_text("preset: megatorn\n")
    assert list(swept(tmp_path, rules=rules).values()) == ["failed"]
    rules.write_text("preset: megatron\n")
    assert list(swept(tmp_path, rules=rules).values()) == ["unchanged"]
