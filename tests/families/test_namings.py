"""Namings run both ways: writing gives what the framework itself stores, and reading that gives the model back."""

import json
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

import shardflow
from shardflow.families import translation
from shardflow.families.config import Evidence
from shardflow.families.loading import load_family
from shardflow.families.presets import preset_names
from shardflow.families.reading import read_model
from shardflow.families.settings import Recorded
from shardflow.families.values import Values
from shardflow.families.writing import write_model
from tests.families.test_hf import assert_same_logits, loaded
from tests.support import cases
from tests.support.lookalikes import TOKENS, VOCAB, bloom, megatron_llama, neox, neox_llama

MIXTRAL = Path(__file__).parents[1] / "data" / "families" / "mixtral.yaml"
MEGATRON, NEOX, BIGSCIENCE = "Megatron-DeepSpeed", "GPT-NeoX", "BigScience Megatron-DeepSpeed"
#: The family, the framework, its look-alike, and the settings that decide how it stores the model.
RUNS = {
    "megatron": ("llama", MEGATRON, megatron_llama, {"kv_heads": 2, "bias": True}, {}),
    "megatron, tied": ("llama", MEGATRON, megatron_llama, {"tied": True}, {}),
    "bigscience's gate": ("llama", MEGATRON, megatron_llama, {"gate_last": True}, {"glu_activation": "swiglu"}),
    "neox's llama": ("llama", NEOX, neox_llama, {"tied": True}, {}),
    "neox's llama, grouped": ("llama", NEOX, neox_llama, {"kv_heads": 2, "qkv_order": "by_kind"}, {}),
    "pythia": ("neox", NEOX, neox, {"mlp": "linear1", "parallel_residual": True}, {}),
    "bloom": ("bloom", BIGSCIENCE, bloom, {}, {}),
}
FACTORS = {"exp_avg": 2, "exp_avg_sq": 3}


def export_as(framework, source, destination, family, args, and_back=False, with_optimizer=True):
    """Export in a framework's naming, which no format asks for yet. `and_back` reads that and writes the hub's."""

    def write(model, hub, *_):
        (naming,) = (naming for naming in model.family.namings if naming.framework == framework)
        written = write_model(model, naming, args)
        if and_back:
            evidence = Evidence.of(written.url, Recorded(args, False, model.config), None)
            notes = []
            written = write_model(read_model(written, model.family, evidence, Values(None), notes, []), hub, {})
            assert f"The tensors are read in {framework}'s layout." in notes
        written.unpadded_rows.clear()  # An export would remove the padding again.
        return written

    with mock.patch.object(translation, "write_model", write):
        shardflow.export(source, destination, hf=family, with_optimizer=with_optimizer, dtype="fp32")
    return destination


def contents(folder):
    """The weights and moments, and the names that the optimizer's groups and step counts are under."""
    saved = json.loads((folder / "optimizer" / "param_groups.json").read_text())
    groups = [group | {"params": sorted(group["params"])} for group in saved["param_groups"]]
    return cases.load_folder(folder) | cases.load_folder(folder / "optimizer"), groups, saved["state"]


def assert_same_contents(folder, other):
    (tensors, *rest), (other_tensors, *other_rest) = contents(folder), contents(other)
    cases.assert_same_bits(tensors, other_tensors)
    assert rest == other_rest


def with_moments(weights, trained=None):
    trained = weights if trained is None else trained
    return weights | {f"{state}/{name}": n * t for state, n in FACTORS.items() for name, t in trained.items()}


def test_every_built_in_pair_of_family_and_naming_is_tested():
    pairs = {(name, naming.framework) for name in preset_names("families") for naming in load_family(name, {}).namings}
    others = {pair for pair in pairs if pair[1] in ("Megatron-Core", "torchtitan")}  # See test_frameworks.py.
    assert pairs - others == {run[:2] for run in RUNS.values()}


@pytest.mark.parametrize("name", RUNS)
def test_writing_gives_the_framework_s_own_tensors(name, tmp_path):
    family, framework, make, options, args = RUNS[name]
    source = make(**options)
    shardflow.export(source.save(tmp_path / "run"), tmp_path / "hub", hf=family, with_optimizer=True)
    export_as(framework, tmp_path / "hub", tmp_path / "out", family, args | {"padded_vocab_size": source.padded})

    own = {prefix + key: shards[0].clone() for _, prefix, layer in source._layers() for key, shards in layer.items()}
    for key in own:
        # GPT-NeoX does not record which rows are padding, so the hub's copy has them all.
        if key.endswith(("word_embeddings.weight", "output_layer.weight")) and not source.neox:
            own[key][VOCAB:] = 0
    tensors, groups, scalars = contents(tmp_path / "out")
    cases.assert_same_bits(tensors, with_moments(own))
    assert groups[0]["params"] == sorted(own)
    assert scalars == {key: {"step": 5} for key in own}


@pytest.mark.parametrize(
    ("name", "framework"),
    [
        (name, framework)
        for name, run in RUNS.items()
        for framework in ([MEGATRON, NEOX] if run[0] == "llama" else [run[1]])
    ],
)
def test_a_model_survives_a_round_trip_through_each_naming(name, framework, tmp_path):
    family, _, make, options, args = RUNS[name]
    source = make(**options)
    shardflow.export(source.save(tmp_path / "run"), tmp_path / "hub", hf=family, with_optimizer=True)
    export_as(framework, tmp_path / "hub", tmp_path / "there", family, args | {"padded_vocab_size": 48})
    (tmp_path / "args.json").write_text(json.dumps(args))
    given = {"model_config": tmp_path / "args.json"} if args else {}
    result = shardflow.export(tmp_path / "there", tmp_path / "back", hf=family, with_optimizer=True, **given)
    assert f"The tensors are read in {framework}'s layout." in result.notes
    assert_same_contents(tmp_path / "back", tmp_path / "hub")
    assert_same_logits(tmp_path / "back", source)


@pytest.fixture
def llama_on_the_hub(tmp_path):
    shardflow.export(megatron_llama().save(tmp_path / "run"), tmp_path / "hub", hf="llama", with_optimizer=True)
    return tmp_path / "hub"


@pytest.mark.parametrize("difference", ["step counts", "parameter groups", "both frozen"])
def test_parameters_that_are_trained_differently_are_not_fused(difference, llama_on_the_hub, tmp_path):
    file, key = llama_on_the_hub / "optimizer" / "param_groups.json", "model.layers.1.self_attn.k_proj.weight"
    saved = json.loads(file.read_text())
    if difference == "step counts":
        saved["state"][key]["step"] = 4
    elif difference == "parameter groups":
        saved["param_groups"][0]["params"].remove(key)
        saved["param_groups"].append({"lr": 0.5, "params": [key]})
    else:
        saved["param_groups"][0]["params"].remove(key)
        del saved["state"][key]
        moments = {name: t.clone() for name, t in cases.load_folder(file.parent).items() if not name.endswith(key)}
        save_file(moments, file.parent / "optimizer.safetensors")
    file.write_text(json.dumps(saved))
    (llama_on_the_hub / "shardflow-manifest.json").unlink()
    with pytest.raises(
        shardflow.CheckpointError, match=rf"{key} cannot be joined into .*query_key_value.*{difference}"
    ):
        export_as(MEGATRON, llama_on_the_hub, tmp_path / "out", "llama", {})


def test_padding_that_would_cut_off_tokens_is_refused(llama_on_the_hub, tmp_path):
    with pytest.raises(shardflow.CheckpointError, match="has 37 rows, which cannot be padded to 32"):
        export_as(MEGATRON, llama_on_the_hub, tmp_path / "out", "llama", {"padded_vocab_size": 32})


def test_a_part_that_the_framework_lacks_is_refused(tmp_path):
    shardflow.export(bloom().save(tmp_path / "run"), tmp_path / "hub", hf="bloom")
    weights = cases.load_folder(tmp_path / "hub")
    (tmp_path / "untied").mkdir()
    weights["lm_head.weight"] = -weights["transformer.word_embeddings.weight"]
    save_file(weights, tmp_path / "untied" / "model.safetensors")
    (tmp_path / "hub" / "config.json").rename(tmp_path / "untied" / "config.json")
    with pytest.raises(shardflow.CheckpointError, match=r"has no place for head\.weight"):
        export_as(BIGSCIENCE, tmp_path / "untied", tmp_path / "out", "bloom", {}, with_optimizer=False)


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    """The real model, its logits, and its own state dict with an optimizer's, exported under the hub's names."""
    from transformers import MixtralConfig, MixtralForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 24, "intermediate_size": 20, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = MixtralConfig(**sizes, vocab_size=VOCAB, num_hidden_layers=2, num_local_experts=3, initializer_range=0.3)
    model, folder = MixtralForCausalLM(config).eval(), tmp_path_factory.mktemp("mixtral")
    model.save_pretrained(folder / "pretrained")
    weights = model.state_dict()
    state = {
        name: {"step": torch.tensor(5.0)} | {key: n * t for key, n in FACTORS.items()} for name, t in weights.items()
    }
    optimizer = {"state": state, "param_groups": [{"lr": 0.1, "params": list(weights)}]}
    torch.save({"model": weights, "optimizer": optimizer}, folder / "run.pt")
    given = folder / "pretrained" / "config.json"
    shardflow.export(folder / "run.pt", folder / "hub", hf=MIXTRAL, model_config=given, with_optimizer=True)
    return model, folder


def test_stacked_experts_are_read_as_transformers_saves_them(mixtral):
    model, folder = mixtral
    cases.assert_same_bits(contents(folder / "hub")[0], with_moments(cases.load_folder(folder / "pretrained")))
    with torch.no_grad():
        torch.testing.assert_close(loaded(folder / "hub")(TOKENS).logits, model(TOKENS).logits)


def test_experts_are_stacked_as_transformers_holds_them(mixtral, tmp_path):
    model, folder = mixtral
    export_as("transformers in memory", folder / "hub", tmp_path, MIXTRAL, {})
    cases.assert_same_bits(contents(tmp_path)[0], with_moments(dict(model.state_dict())))


def test_every_step_and_a_rule_for_one_role_write_what_torch_does(mixtral, tmp_path):
    model, folder = mixtral

    def stacked(name):
        return torch.stack([layer.get_parameter(name).detach() for layer in model.model.layers])

    def paired(rows):
        return rows.view(2, -1, 2, 3, 24).transpose(2, 3).reshape(rows.shape)

    q, k, v, o = (stacked(f"self_attn.{letter}_proj.weight") for letter in "qkvo")
    apart = {"q": paired(q), "k": paired(k), "v": v}
    fused = {"qkv": torch.cat([rows.view(2, 2, -1, 24) for rows in apart.values()], 2).flatten(1, 2)}
    rest = {name: t for name, t in model.state_dict().items() if "self_attn" not in name and ".mlp." not in name}
    rest |= {"o": o, "router": stacked("mlp.gate.weight"), "fc2": stacked("mlp.experts.down_proj").transpose(0, 1)}
    rest["fc1"] = torch.cat(stacked("mlp.experts.gate_up_proj").chunk(2, 2), 3)

    tensors, groups, scalars = contents(export_as("Stacker", folder / "hub", tmp_path, MIXTRAL, {}))
    cases.assert_same_bits(tensors, {n: t.contiguous() for n, t in with_moments(apart | rest, fused | rest).items()})
    assert groups[0]["params"] == sorted(scalars) == sorted(fused | rest)


def test_every_step_and_a_rule_for_one_role_survive_a_round_trip(mixtral, tmp_path):
    _, folder = mixtral
    assert_same_contents(export_as("Stacker", folder / "hub", tmp_path, MIXTRAL, {}, and_back=True), folder / "hub")
