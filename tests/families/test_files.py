"""A mistake in a family or naming file is reported with its file, its line and a remedy."""

import subprocess
import sys
from pathlib import Path

import pytest

import shardflow
from shardflow.families.loading import load_family
from shardflow.families.naming_files import naming_file
from shardflow.families.presets import preset, preset_names
from shardflow.families.schema import Blocks
from tests.families.test_hf import assert_same_logits, export, loaded
from tests.support import cases
from tests.support.lookalikes import neox_llama

CONFIGS = Path(__file__).parents[2] / "configs"


def copies(folder, file, old, new):
    """Copy the Llama family and its GPT-NeoX naming, with a change to one of them. Return the changed line."""
    family = (CONFIGS / "families" / "llama.yaml").read_text().replace("gpt_neox]", "naming.yaml]")
    texts = {"family.yaml": family, "naming.yaml": (CONFIGS / "namings" / "gpt_neox.yaml").read_text()}
    line = texts[file][: texts[file].index(old)].count("\n") + 1
    texts[file] = texts[file].replace(old, new, 1)
    for name, text in texts.items():
        (folder / name).write_text(text)
    return line


def test_a_copied_family_finds_its_naming_beside_it(tmp_path):
    copies(tmp_path, "naming.yaml", "framework: GPT-NeoX", "framework: Mine")
    source = neox_llama()
    assert "The tensors are read in Mine's layout." in export(source, tmp_path, tmp_path / "family.yaml").notes
    assert_same_logits(tmp_path / "out", source)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("gated_mlp", "gated_mpl", "no block 'gated_mpl'. Did you mean 'gated_mlp'"),
        ("gated_mlp", "gated_mlp, mlp", "gated_mlp and mlp both have the part"),
        (", head]", "]", "blocks must include head"),
        ("megatron_deepspeed", "megatron_deepsped", "no naming 'megatron_deepsped'. Did you mean"),
        ("naming.yaml", "other.yaml", r"there is no file .*other\.yaml"),
        ("model_type: llama, ", "", "config needs a model_type"),
        ("from: layers", "from: layres", "uses layres, which the family does not define. Did you mean 'layers'"),
        ("that: num_attention_heads", "that: num_atention_heads", "uses num_atention_heads"),
        ("optional:", "optoinal:", "unknown key 'optoinal'. Did you mean 'optional'"),
    ],
)
def test_a_mistake_in_a_family_is_shown(old, new, message, tmp_path):
    line = copies(tmp_path, "family.yaml", old, new)
    with pytest.raises(shardflow.UsageError, match=rf"family\.yaml, line {line}: .*{message}"):
        load_family(str(tmp_path / "family.yaml"), {})


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("parts: [up, gate]", "parts: [up, gaet]", "gated_mlp has no part 'gaet'. Did you mean 'gate'"),
        ("parts: [up, gate]", "parts: [up, up]", "is repeated"),
        ("parts: [up, gate]", "parts: [up, down]", "same sizes on every axis but 0"),
        (", steps: [{split: 0}]", "", "needs one split step"),
        ("[{split: 0}]", "[{split: 1}]", "no axis 1"),
        ("[{split: 0}]", "[{splti: 0}]", "unknown key .*splti.*Did you mean 'split'"),
        ("[{split: 0}]", "[{split: 0, pad: 3}]", "exactly one of"),
        ("[{split: 0}]", "[{split: 0}, {pad: 3, groups: 2}]", "`groups` belongs to split"),
        ("[{split: 0}]", "[{split: 0}, {pad: 3}]", "pad cannot be combined"),
        ("[{split: 0}]", "[{split: 0}, {unstack: layer}]", "must come first"),
        ("[{split: 0}]", "[{unstack: layer}, {split: 0}]", "one up per layer, which does not fit"),
        ("[{split: 0}]", "[{unpair_rotary: 2, only: up}, {split: 0}]", "after the split"),
        ("[{split: 0}]", "[{split: 0, groups: n_heads}]", "uses n_heads"),
        ("[{split: 0}]", "[{split: 0}], role: moments", "must be 'weights' or 'optimizer'"),
        ("[{split: 0}]", "[{split: 0}], number: 3", "`number` must be given exactly if"),
        ("'{layer}mlp.w1.*'", "'mlp.w1.*'", "one gate per layer, which does not fit"),
        ("'{layer}mlp.w1.*'", "'{block}mlp.w1.*'", "nothing else in braces"),
        ("'{layer}mlp.w2.*'", "'{layer}mlp.w2.weight'", r"must have a \*, or none"),
        ("{rms_norm_eps: args", "{rms_eps: args", "rms_eps is not a field of llama. Did you mean 'rms_norm_eps'"),
        ("not args.gpt_j_residual", "not arg.gpt_j_residual", "uses arg, "),
    ],
)
def test_a_mistake_in_a_naming_is_shown(old, new, message, tmp_path):
    line = copies(tmp_path, "naming.yaml", old, new)
    with pytest.raises(shardflow.UsageError, match=rf"naming\.yaml, line {line}: .*{message}"):
        load_family(str(tmp_path / "family.yaml"), {})


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("  serial_residual:", "  serial:", "llama has the block serial_residual, which this naming does not describe"),
        ("      - *attention_output\n", "", "no rule of grouped_attention stores attention_output"),
        ("layer: ['sequential.{i}.', '{i}.']", "", "the key `layer` does not say"),
    ],
)
def test_what_a_naming_lacks_is_shown(old, new, message, tmp_path):
    copies(tmp_path, "naming.yaml", old, new)
    with pytest.raises(shardflow.UsageError, match=message):
        load_family(str(tmp_path / "family.yaml"), {})


@pytest.mark.parametrize(
    ("step", "message"),
    [("{split: 0, groups: 3}", "which are not 3 groups"), ("{split: 0}, {unpair_rotary: 8}", "not heads of 8 rows")],
)
def test_a_step_that_does_not_fit_the_tensors_is_refused(step, message, tmp_path):
    copies(tmp_path, "naming.yaml", "[{split: 0}]", f"[{step}]")
    with pytest.raises(shardflow.CheckpointError, match=rf"mlp\.linear1\.weight has .*{message}"):
        export(neox_llama(), tmp_path, tmp_path / "family.yaml")


def test_the_manual_s_new_family_extends_a_built_in_one(tmp_path):
    changes = (CONFIGS.parent / "docs" / "families.md").read_text().split("```yaml")[1].partition("```")[0]
    (tmp_path / "mistral.yaml").write_text(changes)
    source = neox_llama(kv_heads=2, qkv_order="by_kind")
    export(source, tmp_path, tmp_path / "mistral.yaml")
    assert type(loaded(tmp_path / "out")).__name__ == "MistralForCausalLM"
    assert_same_logits(tmp_path / "out", source)


def test_an_export_without_hf_imports_neither_pydantic_nor_jinja(tmp_path):
    code = "import shardflow, sys; shardflow.export(*sys.argv[1:]); print({'pydantic', 'jinja2'} & set(sys.modules))"
    command = [sys.executable, "-c", code, cases.root_of("z3_fp32_dp2"), tmp_path]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip() == "set()"


def test_the_shipped_files_pass_the_checks_that_are_skipped_when_they_load():
    for name in preset_names("namings"):
        naming_file(preset("namings", name))
    preset("families/shared", "blocks").validate(Blocks)
    for name in preset_names("families"):
        by_address = load_family(str(CONFIGS / "families" / f"{name}.yaml"), {})
        assert by_address == load_family(name, {})
