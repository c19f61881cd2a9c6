"""torchtitan's own files as a source: exports, the job's dumped config, a run's root, and the released results."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import shardflow
from shardflow.families.job_config import transformers_config
from tests.support import dcp, released
from tests.support.cases import assert_same_bits, load_folder
from tests.support.oracle import slow
from tests.support.reported import run
from tests.support.titan import (
    GPT_OSS,
    LLAMA,
    MOMENTS,
    QWEN3,
    TRAINED,
    assert_is_the_model,
    llama_in_titan,
    recorded,
    under,
    unpack,
)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return unpack(LLAMA, tmp_path_factory.mktemp("llama"))


@pytest.mark.slow
@pytest.mark.parametrize("case", TRAINED, ids=lambda case: case.name)
def test_an_export_under_its_own_names_has_the_live_moments(case, tmp_path):
    step = unpack(case, tmp_path / "job")
    live = recorded(case)[0]
    (warning,) = shardflow.export(step, tmp_path / "own", with_optimizer=True).warnings
    assert "--hf auto" in warning
    assert_same_bits(load_folder(tmp_path / "own"), under("fp32", live) | under("buffer", live))
    assert_same_bits(load_folder(tmp_path / "own/optimizer"), {k: t for k, t in live.items() if k.startswith(MOMENTS)})


def test_the_dumped_config_is_found_and_fused_moments_are_cut_by_it(llama, tmp_path):
    result = shardflow.export(llama.parents[1], tmp_path, hf="auto", with_optimizer=True)
    assert "job_config.json" in result.notes[0]
    assert_is_the_model(tmp_path, LLAMA)
    rope = json.loads((LLAMA / "hf_config.json").read_text())["rope_parameters"]
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["rope_scaling"] | {"rope_theta": config["rope_theta"]} == rope
    for moment in MOMENTS:
        found = under(moment, load_folder(tmp_path / "optimizer"))
        assert_same_bits(llama_in_titan(found, fused=True), under(moment, recorded(LLAMA)[0]))


def test_inspect_counts_the_split_weights_as_trained(llama):
    info = shardflow.inspect(llama)
    assert (info.format, info.step, info.warnings) == ("dcp", 3, ())
    assert (
        info.trainable_parameters
        == info.parameters
        == sum(t.numel() for t in under("fp32", recorded(LLAMA)[0]).values())
    )


@pytest.mark.slow
def test_a_config_is_needed_and_must_fit(llama, tmp_path):
    alone = shutil.copytree(llama, tmp_path / "alone")
    with pytest.raises(shardflow.CheckpointError, match=r"(?s)num_attention_heads.*--model-config"):
        shardflow.export(alone, tmp_path / "out", hf="auto")
    shardflow.export(alone, tmp_path / "out", hf="auto", model_config=LLAMA / "job_config.json")
    assert_same_bits(load_folder(tmp_path / "out"), load_file(LLAMA / "hf_expected.safetensors"))

    def export(source, config):
        (tmp_path / "given.json").write_text(json.dumps(config))
        return shardflow.export(
            source, tmp_path / "other", hf="auto", model_config=tmp_path / "given.json", dry_run=True
        )

    config = json.loads((LLAMA / "hf_config.json").read_text())
    with pytest.raises(shardflow.CheckpointError, match="hidden_size is 32"):
        export(alone, config | {"hidden_size": 32})
    with pytest.raises(shardflow.CheckpointError, match=r"num_attention_heads is 2 .* 4 according to .*job_config"):
        export(llama, config | {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8})  # The shapes fit.
    config["rope_parameters"]["factor"] = 32.0
    assert [warning for warning in export(llama, config).warnings if "rope_scaling" in warning]
    with pytest.raises(shardflow.CheckpointError, match="llama3 8B, but not its settings"):
        export(alone, {"model": {"name": "llama3", "flavor": "8B"}})  # What 0.2 dumps.


def test_a_model_that_transformers_computes_otherwise_is_refused():
    dump = json.loads((LLAMA / "job_config.json").read_text())
    dump["model_spec"]["model"]["layers"][1]["attention"]["rope"]["theta"] = 7
    with pytest.raises(shardflow.CheckpointError, match="differ in rope"):
        transformers_config(dump, "dump.json")


@pytest.mark.slow
def test_a_root_gives_its_newest_whole_step(llama, tmp_path):
    for step in (9, 10, 11):
        shutil.copytree(llama, tmp_path / f"step-{step}")
    (tmp_path / "step-11" / ".metadata").unlink()
    info = shardflow.inspect(tmp_path)
    assert info.url.endswith("step-10")
    assert "unfinished: step-11" in info.warnings[0]
    assert shardflow.inspect(tmp_path, tag="step-9").url.endswith("step-9")
    with pytest.raises(shardflow.CheckpointError, match=r"no \.metadata"):
        shardflow.inspect(tmp_path, tag="step-11")
    shutil.copytree(llama, tmp_path / "best")
    with pytest.raises(shardflow.CheckpointError, match="Pick one with --tag"):
        shardflow.inspect(tmp_path)


@pytest.mark.parametrize(
    ("case", "verb", "options", "is_superseded"),
    [
        slow(QWEN3, "reshape", {"dp": 2}, True, id="resized"),
        slow(QWEN3, "export", {}, False, id="export"),
        slow(QWEN3, "reshape", {}, False, id="copy"),
        slow(LLAMA, "reshape", {"dp": 3, "format": "dcp"}, False, id="dcp"),
        slow(LLAMA, "reshape", {"model_prefix": "model"}, False, id="prefix"),
        slow(TRAINED[2], "export", {}, False, id="export-unfused"),
        slow(TRAINED[2], "reshape", {"dp": 4}, False, id="same-size"),
    ],
)
def test_a_released_result_is_unchanged(case, verb, options, is_superseded, tmp_path):
    root = unpack(case, tmp_path / "job").parent
    released.run(verb, root, tmp_path / "out", **options)
    result = getattr(shardflow, verb)(root, tmp_path / "out", **options)
    assert result.status == "unchanged"
    assert any("earlier release" in warning for warning in result.warnings) == is_superseded


def test_a_trained_expert_bias_stops_the_export(tmp_path):
    state = under("fp32", recorded(GPT_OSS)[0])
    source = dcp.save(state | {"layers.1.moe.expert_bias_E": torch.tensor([0, 0, 1e-3, 0])}, tmp_path / "step-3")
    command = f"shardflow export {source} {tmp_path}/out --hf auto --model-config {GPT_OSS}/hf_config.json"
    code, said = run(command)
    assert (code, "expert_bias" in said, (tmp_path / "out").exists()) == (1, True, False)
    assert run(f"{command} --drop-expert-bias")[0] == 0
    assert_same_bits(load_folder(tmp_path / "out"), load_file(GPT_OSS / "hf_expected.safetensors"))
