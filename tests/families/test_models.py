"""Each family against the installed transformers: its names in memory and on the hub, its order, and its logits."""

import functools
import json
import zlib
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

import shardflow
from shardflow.checkpoint.model import Role
from shardflow.conversion import exported
from shardflow.families.presets import preset_names
from shardflow.formats import registry
from tests.families.test_hf import loaded
from tests.families.test_namings import FACTORS, contents, with_moments
from tests.support import cases

TOKENS = torch.arange(9).view(1, 9)
SMALL = {"vocab_size": 37, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
SMALL |= {"bos_token_id": None, "eos_token_id": None}
TEXT = SMALL | {"intermediate_size": 12, "num_key_value_heads": 2}
QWEN_MOE = TEXT | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 4}
DEEPSEEK = TEXT | {"num_key_value_heads": 4, "kv_lora_rank": 6, "qk_nope_head_dim": 2, "qk_rope_head_dim": 4}
DEEPSEEK |= {"v_head_dim": 3, "n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1}
DEEPSEEK |= {"moe_intermediate_size": 4, "n_shared_experts": 2}
YARN = {"rope_type": "yarn", "rope_theta": 700.0, "factor": 4.0, "original_max_position_embeddings": 8}
VIT = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 4}
VIT |= {"patch_size": 2, "model_type": "clip_vision_model"}
MODELS = {
    "llama": TEXT | {"attention_bias": True, "mlp_bias": True, "rope_parameters": YARN},
    "mistral": TEXT | {"sliding_window": 3},
    "mistral, no window": TEXT | {"sliding_window": None},
    "qwen2": TEXT
    | {"tie_word_embeddings": True, "use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1},
    "qwen3": TEXT | {"head_dim": 6},
    "mixtral": TEXT | {"num_local_experts": 3},
    "qwen2_moe": QWEN_MOE | {"shared_expert_intermediate_size": 10, "decoder_sparse_step": 2},
    "qwen3_moe": QWEN_MOE | {"mlp_only_layers": [1], "norm_topk_prob": True},
    "deepseek_v3": DEEPSEEK | {"q_lora_rank": 10, "first_k_dense_replace": 1, "rope_parameters": YARN},
    "deepseek_v3, full queries": DEEPSEEK | {"q_lora_rank": None, "first_k_dense_replace": 0},
    "gpt_oss": TEXT | {"head_dim": 4, "num_local_experts": 3, "num_experts_per_tok": 2, "sliding_window": 3},
    "gpt_neox": SMALL | {"intermediate_size": 12},
    "bloom": SMALL,
}
WITHOUT_FAMILY = {
    "olmoe": QWEN_MOE,
    "gemma": TEXT | {"head_dim": 4},
    "llava": {"text_config": MODELS["mixtral"] | {"model_type": "mixtral"}, "vision_config": VIT},
}


@pytest.fixture(scope="module")
def run_of(tmp_path_factory):
    @functools.cache
    def make(name):
        """The model, and a folder with what it saves as `pretrained` and what a training loop saves as `run`."""
        import transformers

        fields = json.loads(json.dumps((MODELS | WITHOUT_FAMILY)[name]))
        auto = transformers.AutoModelForImageTextToText if name == "llava" else transformers.AutoModelForCausalLM
        model = auto.from_config(transformers.AutoConfig.for_model(name.partition(",")[0], **fields)).eval()
        for key, tensor in model.state_dict().items():
            tensor.normal_(0, 0.3, generator=torch.Generator().manual_seed(zlib.crc32(key.encode())))
        folder = tmp_path_factory.mktemp("model")
        model.save_pretrained(folder / "pretrained")
        trained = {key: tensor.detach() for key, tensor in model.named_parameters()}
        state = {key: {"step": 5} | {kind: n * t for kind, n in FACTORS.items()} for key, t in trained.items()}
        optimizer = {"state": state, "param_groups": [{"lr": 0.1, "betas": (0.9, 0.99), "params": sorted(trained)}]}
        (folder / "run").mkdir()
        torch.save({"model": model.state_dict(), "optimizer": optimizer}, folder / "run" / "run.pt")
        (folder / "run" / "config.json").write_bytes((folder / "pretrained" / "config.json").read_bytes())
        return model, folder

    return make


def test_every_family_is_tested():
    assert set(preset_names("families")) == {name.partition(",")[0].replace("gpt_neox", "neox") for name in MODELS}


@pytest.mark.parametrize("name", [*MODELS, *WITHOUT_FAMILY])
def test_a_run_becomes_what_save_pretrained_writes_and_comes_back(name, run_of, tmp_path):
    model, folder = run_of(name)
    shardflow.export(folder / "run", tmp_path / "hub", hf="auto", with_optimizer=True)
    saved = cases.load_folder(folder / "pretrained")
    trained = {key: tensor for key, tensor in saved.items() if "e_score" not in key}
    cases.assert_same_bits(contents(tmp_path / "hub")[0], with_moments(saved, trained))
    if name in MODELS:
        torch.testing.assert_close(loaded(tmp_path / "hub")(TOKENS).logits, model(TOKENS).logits)

    shardflow.reshape(tmp_path / "hub", tmp_path / "dcp", hf="auto", format="dcp")
    shardflow.export(tmp_path / "dcp", tmp_path / "plain", format="torch", with_optimizer=True)
    held = {key: t for key, t in model.state_dict().items() if name != "gemma" or key != "lm_head.weight"}
    parameters = {key: tensor.detach() for key, tensor in model.named_parameters()}
    cases.assert_same_bits(contents(tmp_path / "plain")[0], with_moments(held, parameters))
    if name in MODELS:
        groups = json.loads((tmp_path / "plain" / "optimizer" / "param_groups.json").read_text())["param_groups"]
        assert groups[0]["params"] == list(parameters)


def test_zero_gets_the_model_s_order_and_a_config(run_of, tmp_path):
    model, folder = run_of("deepseek_v3")
    shardflow.export(folder / "run", tmp_path / "hub", hf="auto", with_optimizer=True)
    shardflow.reshape(tmp_path / "hub", tmp_path / "zero", hf="auto", format="deepspeed", zero_stage=2, dp=2)
    saved = cases.load(cases.model_file(tmp_path / "zero" / "global_step5"))
    assert list(saved["param_shapes"][0]) == [name for name, _ in model.named_parameters()]
    assert list(saved["module"]) == list(model.state_dict())
    cases.assert_same_bits(saved["module"], model.state_dict())
    shardflow.verify(tmp_path / "hub", tmp_path / "zero")
    shardflow.export(tmp_path / "zero", tmp_path / "again", hf="auto", with_optimizer=True)
    cases.assert_same_bits(contents(tmp_path / "again")[0], contents(tmp_path / "hub")[0])


def test_real_zero_s_fused_experts_get_the_hub_s_names_or_a_warning(tmp_path):
    case = Path(__file__).parents[1] / "data" / "torch_native" / "mixtral_z3_bf16_dp2_fused"
    given = {"model_config": case / "hf_config.json"}
    assert not shardflow.export(case / "checkpoint", tmp_path / "hub", hf="auto", **given).warnings
    cases.assert_same_bits(cases.load_folder(tmp_path / "hub"), load_file(case / "hf_expected.safetensors"))
    shardflow.verify(case / "checkpoint", tmp_path / "hub")
    assert "--hf auto" in shardflow.export(case / "checkpoint", tmp_path / "own", **given).warnings[0]


def changed(folder, source, tensors=(), **config):
    folder.mkdir()
    save_file(cases.load_folder(source) | dict(tensors), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | config))
    return folder


def test_deepseek_s_extra_layer_is_dropped_with_a_warning_and_its_bias_is_not_cast(run_of, tmp_path):
    pretrained = run_of("deepseek_v3")[1] / "pretrained"
    saved = cases.load_folder(pretrained)
    extra = {key.replace("layers.1.", "layers.2."): t.clone() for key, t in saved.items() if "layers.1." in key}
    extra["model.layers.2.eh_proj.weight"] = torch.ones(16, 32)
    source = changed(tmp_path / "source", pretrained, extra, num_nextn_predict_layers=1)
    assert "multi-token" in shardflow.export(source, tmp_path / "out", hf="auto", dtype="bf16").warnings[0]
    wanted = {key: tensor if ".mlp.gate." in key else tensor.bfloat16() for key, tensor in saved.items()}
    cases.assert_same_bits(cases.load_folder(tmp_path / "out"), wanted)
    assert json.loads((tmp_path / "out" / "config.json").read_text())["num_nextn_predict_layers"] == 0


def test_verify_finds_one_changed_value_across_two_namings(run_of, tmp_path):
    _, folder = run_of("mixtral")
    shardflow.verify(folder / "run", folder / "pretrained")
    name = "model.layers.1.block_sparse_moe.experts.2.w3.weight"
    tensor = cases.load_folder(folder / "pretrained")[name]
    tensor[-1, -1] += 1
    with pytest.raises(shardflow.CheckpointError) as caught:
        shardflow.verify(folder / "run", changed(tmp_path / "other", folder / "pretrained", {name: tensor}))
    assert [difference.name for difference in caught.value.report.differences] == [name]


def test_a_format_gets_the_naming_that_it_declares(run_of, tmp_path):
    _, folder = run_of("qwen3_moe")
    dcp = registry.formats()["dcp"]
    with mock.patch.object(dcp, "naming", "megatron"), mock.patch.object(dcp, "lay_out", wraps=dcp.lay_out) as lay_out:
        shardflow.reshape(folder / "run", tmp_path / "first", format="dcp")
        model, options = lay_out.call_args.args
        assert (model.architecture["moe_layer_freq"], options.config["model_type"]) == ([1, 0], "qwen3_moe")
        assert model.find(Role.STATE, "decoder.layers.0.mlp.experts.experts.linear_fc1.weight", "exp_avg")
        shardflow.reshape(tmp_path / "first", tmp_path / "second", dp=2)
        assert lay_out.call_args.args[0].native is not None
    shardflow.verify(folder / "run", tmp_path / "second")


def test_a_critic_keeps_its_own_head(run_of, tmp_path):
    source = changed(tmp_path / "source", run_of("qwen3")[1] / "pretrained", {"score.weight": torch.ones(1, 16)})
    shardflow.export(source, tmp_path / "out", hf="auto")
    cases.assert_same_bits(cases.load_folder(tmp_path / "out"), cases.load_folder(source))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"mlp_only_layers": []}, r"has nothing for .*layers\.1\.mlp\.experts"),
        ({"num_local_experts": 4}, "num_experts is 4 .* but 3 according to the tensors"),
        ({"model_type": "deepseek_v4"}, "rules that shardflow does not cover"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(config, message, run_of, tmp_path):
    source = changed(tmp_path / "source", run_of("qwen3_moe")[1] / "pretrained", **config)
    with pytest.raises(shardflow.CheckpointError, match=message):
        shardflow.export(source, tmp_path / "out", hf="auto")


def test_transposed_experts_are_written_in_little_memory(run_of, tmp_path):
    _, folder = run_of("gpt_oss")
    shardflow.reshape(folder / "run", tmp_path / "zero", format="deepspeed", dp=3)

    def as_titan(selected, whole, root, _, *rest, translated=exported.translated):
        return translated(selected, whole, root, "torchtitan", *rest)

    with mock.patch.object(exported, "translated", as_titan):
        shardflow.export(tmp_path / "zero", tmp_path / "titan", hf="auto", memory="24KiB")
    shardflow.reshape(tmp_path / "titan", tmp_path / "dcp", hf="auto", format="dcp", dp=2, memory="24KiB")
    shardflow.export(tmp_path / "dcp", tmp_path / "hub")
    cases.assert_same_bits(cases.load_folder(tmp_path / "hub"), cases.load_folder(folder / "pretrained"))
