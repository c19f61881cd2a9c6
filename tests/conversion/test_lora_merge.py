"""`export --merge-lora`, against PEFT's `merge_and_unload` and the unmerged model."""

import copy
import json
import re
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

import shardflow
from tests.support import hub
from tests.support.cases import assert_same_bits, expected, files_in, load_folder, root_of
from tests.support.lora import TOKENS, adapted, gpt2, llama, loaded, merged_by_peft, save_both

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ALL = {"target_modules": "all-linear"}
EMBEDDINGS = {"target_modules": ["embed_tokens", "lm_head", "q_proj"]}
UP = "model.layers.1.mlp.up_proj"


def merge(adapter, base, result, **options):
    return shardflow.export(adapter, result, merge_lora=True, base=base, **options)


def assert_close(found, wanted):
    assert sorted(found) == sorted(wanted)
    torch.testing.assert_close(dict(found), dict(wanted), atol=1e-5, rtol=0)


def assert_same_outputs(model, with_adapter, inputs=TOKENS):
    torch.testing.assert_close(model(inputs)[0], with_adapter(inputs)[0], atol=1e-4, rtol=0)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(path, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model = llama()
    with_adapter = adapted(model, **ALL)
    folder = save_both(tmp_path_factory.mktemp("lora"), model, with_adapter)[0].parent
    return folder, merged_by_peft(with_adapter).state_dict()


@pytest.fixture
def pair(saved, tmp_path):
    return [shutil.copytree(saved[0] / name, tmp_path / name) for name in ("adapter", "base")]


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (llama, ALL | {"use_rslora": True}),
        (llama, ALL | {"rank_pattern": {"q_proj": 3, r"^model.layers.1.mlp.*": 7}, "alpha_pattern": {"v_proj": 1.5}}),
        (llama, ALL | {"use_dora": True}),
        (llama, EMBEDDINGS),
        (llama, EMBEDDINGS | {"use_dora": True}),
        (llama, {"modules_to_save": ["lm_head", "input_layernorm"], "layers_to_transform": [1]}),
        (lambda: llama(attention_bias=True, mlp_bias=True), {"bias": "all"}),
        (lambda: llama(attention_bias=True), {"bias": "lora_only"}),
        (lambda: llama(attention_bias=True), {"lora_bias": True}),
        (lambda: llama(tie_word_embeddings=True), ALL),
        (gpt2, ALL),
        (gpt2, ALL | {"use_dora": True, "bias": "all"}),
    ],
)
def test_the_weights_are_those_of_peft(make, settings, tmp_path):
    model = make()
    with_adapter = adapted(model, **settings)
    adapter, base = save_both(tmp_path, model, with_adapter)
    result = merge(adapter, base, tmp_path / "out")
    found = loaded(type(model), tmp_path / "out")
    assert_close(found.state_dict(), merged_by_peft(with_adapter).state_dict())
    assert_same_outputs(found, with_adapter)
    assert sorted(files_in(tmp_path / "out")) == sorted(files_in(base))
    assert load_folder(tmp_path / "out").keys() == load_folder(base).keys()
    assert not result.warnings
    assert shardflow.verify(adapter, tmp_path / "out").equal


@pytest.mark.parametrize(
    ("settings", "rows", "stays_tied"),
    [
        ({"target_modules": ["embed_tokens", "q_proj"]}, 40, False),
        ({"target_modules": ["lm_head"]}, 40, False),
        (EMBEDDINGS, 44, False),
        ({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, 40, True),
        ({"modules_to_save": ["lm_head"]}, 40, False),
        ({"modules_to_save": ["embed_tokens"]}, 44, False),
        ({"modules_to_save": ["embed_tokens", "lm_head"]}, 44, False),
        ({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, 44, True),
        ({}, 44, True),
    ],
)
@pytest.mark.parametrize("options", [{}, pytest.param({"hf": "auto"}, marks=pytest.mark.slow)])
def test_tied_and_resized_embeddings_compute_what_was_trained(settings, rows, stays_tied, options, tmp_path):
    """Where a LoRA layer is on a tied weight, PEFT's merge changes both of its uses, and so the model's outputs."""
    model = llama(tie_word_embeddings=True)
    resized = copy.deepcopy(model)
    resized.resize_token_embeddings(rows, mean_resizing=False)
    with_adapter = adapted(resized, **settings)
    adapter, base = save_both(tmp_path, model, with_adapter, save_embedding_layers=rows != 40 or "auto")
    result = merge(adapter, base, tmp_path / "out", **options)
    assert_same_outputs(loaded(type(model), tmp_path / "out"), with_adapter, torch.tensor([[1, 5, rows - 1]]))
    config = hub.config_in(tmp_path / "out")
    assert (config["vocab_size"], config["tie_word_embeddings"]) == (rows, stays_tied)
    assert ("lm_head.weight" in load_folder(tmp_path / "out")) == bool(result.warnings) == (not stays_tied)
    assert shardflow.verify(adapter, tmp_path / "out").equal


def test_the_base_may_lack_the_first_part_of_the_names_or_have_one_more(tmp_path):
    model = gpt2()
    with_adapter = adapted(model, **ALL)
    adapter, inner = save_both(tmp_path / "a", model.transformer, with_adapter)
    edit(adapter / "adapter_config.json", fan_in_fan_out=False)  # PEFT goes by the layer's class.
    merge(adapter, inner, tmp_path / "inner")
    assert_close(load_folder(tmp_path / "inner"), merged_by_peft(with_adapter).transformer.state_dict())

    with_adapter = adapted(model.transformer, **ALL)
    merge(*save_both(tmp_path / "b", model, with_adapter), tmp_path / "whole")
    found = loaded(type(model), tmp_path / "whole").transformer
    assert_close(found.state_dict(), merged_by_peft(with_adapter).state_dict())


def test_a_model_whose_files_have_other_names_than_its_modules(tmp_path):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(image_size=8, patch_size=4, **sizes),
        text_config=transformers.LlamaConfig(vocab_size=40, **sizes),
    )
    model = transformers.LlavaForConditionalGeneration(config).eval()
    with_adapter = adapted(model, target_modules=["q_proj", "linear_1", "patch_embedding", "lm_head"], use_dora=True)
    merge(*save_both(tmp_path, model, with_adapter), tmp_path / "out")
    assert load_folder(tmp_path / "out").keys() == load_folder(tmp_path / "base").keys() != model.state_dict().keys()
    assert_close(loaded(type(model), tmp_path / "out").state_dict(), merged_by_peft(with_adapter).state_dict())


def test_bert_s_old_names_and_its_tied_bias(tmp_path):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=40, **sizes)).eval()
    with_adapter = adapted(model, bias="all")
    adapter, base = save_both(tmp_path, model, with_adapter)
    old = {name.replace("Norm.bias", "Norm.beta"): tensor.clone() for name, tensor in load_folder(base).items()}
    save_file(old, base / "model.safetensors")
    merge(adapter, base, tmp_path / "out")
    assert load_folder(tmp_path / "out").keys() == old.keys()
    assert_close(loaded(type(model), tmp_path / "out").state_dict(), merged_by_peft(with_adapter).state_dict())


def test_a_classifier_s_head_is_added(tmp_path):
    model = llama(tie_word_embeddings=True)
    classifier = llama("ForSequenceClassification", num_labels=3, pad_token_id=0)
    classifier.model.load_state_dict(model.model.state_dict())
    with_adapter = adapted(classifier, task_type="SEQ_CLS")
    result = merge(*save_both(tmp_path, model, with_adapter), tmp_path / "out")
    assert_same_outputs(loaded(type(classifier), tmp_path / "out"), with_adapter)
    assert "AutoModelForSequenceClassification" in result.warnings[0]


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("save", [torch.save, lambda state, path: dcp.save(state, checkpoint_id=path.parent)])
def test_a_training_checkpoint_that_holds_the_base_needs_no_other(save, tied, tmp_path):
    import peft

    model = llama(attention_bias=True, tie_word_embeddings=tied)
    with_adapter = adapted(model, use_dora=True, bias="all", modules_to_save=["lm_head", "norm"])
    adapter, base = save_both(tmp_path, model, with_adapter)
    wanted = merged_by_peft(with_adapter).state_dict()
    with_adapter.add_adapter("second", peft.LoraConfig(target_modules=["up_proj"]))
    (run := tmp_path / "run").mkdir()
    save({"model": with_adapter.state_dict()}, run / "pytorch_model.bin")
    shutil.copy(base / "config.json", run)
    with pytest.raises(shardflow.CheckpointError, match=r"no adapter_config.json.*--model-config"):
        merge(run, None, tmp_path / "out")

    given = {"model_config": adapter / "adapter_config.json"}
    for name, other in (("alone", None), ("with-base", base)):
        result = merge(run, other, tmp_path / name, **given)
        assert_close(loaded(type(model), tmp_path / name).state_dict(), wanted)
        assert any("second" in entry.keys and "another adapter" in entry.reason for entry in result.account)
        assert any("holds a base model too" in warning for warning in result.warnings) == bool(other)
        report = shardflow.verify(run, tmp_path / name, **given)
        assert report.equal and not report.complete


def test_a_zero_3_checkpoint_is_merged_from_its_masters(tmp_path):
    case = "hf_trainer_z3_bf16_dp2_lora"
    masters, settings = expected(case, "fp32"), json.loads((root_of(case) / "adapter_config.json").read_text())
    frozen = {re.sub(r"base_model\.model\.|\.base_layer", "", n): t for n, t in expected(case, "frozen").items()}
    base = hub.save_model(tmp_path / "base", frozen)
    with pytest.raises(shardflow.UsageError, match=r"without its base model. Give that with --base"):
        merge(root_of(case), None, tmp_path / "out")
    merge(root_of(case), base, tmp_path / "out", dtype="fp32")
    wanted = {name: tensor.float() for name, tensor in frozen.items()}
    for name, down in ((name, tensor) for name, tensor in masters.items() if ".lora_A." in name):
        update = settings["lora_alpha"] / settings["r"] * masters[name.replace("lora_A", "lora_B")] @ down
        assert update.abs().max() > 1e-4
        wanted[name.removeprefix("base_model.model.").partition(".lora_A")[0] + ".weight"] += update
    assert_close(load_folder(tmp_path / "out"), wanted)
    assert shardflow.verify(root_of(case), tmp_path / "out").equal


def large_pair(folder, dtype=torch.bfloat16, **settings):
    """A weight that is several boxes high and wide, and factors whose products do not add up exactly in float32."""
    torch.manual_seed(1)
    parts = {"lora_A.weight": torch.randn(9, 2100), "lora_B.weight": torch.randn(300, 9) / 50}
    flipped = settings.get("fan_in_fan_out")
    parts |= {"lora_magnitude_vector": torch.rand(300) + 1} if settings.get("use_dora") else {}
    weight = torch.randn(300, 2100).to(dtype)
    base = hub.save_model(folder / "base", {f"{UP}.weight": weight.T if flipped else weight}, {"model_type": "any"})
    (adapter := folder / "adapter").mkdir()
    save_file({f"base_model.model.{UP}.{n}": t for n, t in parts.items()}, adapter / "adapter_model.safetensors")
    (adapter / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 9, "lora_alpha": 5} | settings))
    exact = weight.double() + 5 / 9 * parts["lora_B.weight"].double() @ parts["lora_A.weight"].double()
    if settings.get("use_dora"):
        exact *= (parts["lora_magnitude_vector"] / exact.norm(dim=1))[:, None]
    return adapter, base, exact.T if flipped else exact


@pytest.mark.parametrize("flipped", [False, True])
@pytest.mark.parametrize("dora", [False, True])
def test_the_bytes_do_not_depend_on_memory_or_workers(dora, flipped, tmp_path):
    adapter, base, exact = large_pair(tmp_path, use_dora=dora, fan_in_fan_out=flipped)
    merge(adapter, base, tmp_path / "wide", dtype="fp32", workers=1)
    merge(adapter, base, tmp_path / "narrow", dtype="fp32", memory="300KiB", workers=3)
    assert files_in(tmp_path / "wide") == files_in(tmp_path / "narrow")
    wide = load_folder(tmp_path / "wide")[f"{UP}.weight"]
    torch.testing.assert_close(wide.double(), exact, atol=1e-7, rtol=4e-7)
    for dtype in (None, "float16"):  # Each is rounded once, and not by way of the base's type.
        merge(adapter, base, tmp_path / str(dtype), dtype=dtype)
        assert_same_bits(
            load_folder(tmp_path / str(dtype)), {f"{UP}.weight": wide.to(getattr(torch, dtype or "bfloat16"))}
        )


def test_the_product_does_not_depend_on_the_order_of_its_terms(tmp_path):
    adapter, base, _ = large_pair(tmp_path, torch.float64)
    merge(adapter, base, tmp_path / "first")
    edit_tensors(
        adapter / "adapter_model.safetensors",
        lambda tensors: tensors.update({name: one.flip(int("lora_B" in name)) for name, one in tensors.items()}),
    )
    merge(adapter, base, tmp_path / "reversed")
    assert files_in(tmp_path / "first") == files_in(tmp_path / "reversed")


@pytest.mark.parametrize("side", [0, 1])
def test_a_nan_with_every_bit_set_is_not_rounded_away(side, tmp_path):
    sources = large_pair(tmp_path)[:2]
    (path,) = sources[side].glob("*.safetensors")
    edit_tensors(path, lambda tensors: next(iter(tensors.values())).view(torch.int32)[5, 5].fill_(-1))
    with pytest.raises(shardflow.CheckpointError, match=f"{UP}.weight gives NaN"):
        merge(*sources, tmp_path / "out")


def test_a_merge_is_quantized_in_the_same_pass(tmp_path):
    adapter, base, _ = large_pair(tmp_path)
    merge(adapter, base, tmp_path / "plain")
    shardflow.export(tmp_path / "plain", tmp_path / "two", quantize="fp8")
    merge(adapter, base, tmp_path / "one", quantize="fp8", memory="2MiB")
    assert f"{UP}.weight_scale_inv" in load_folder(tmp_path / "one")
    assert files_in(tmp_path / "one") == files_in(tmp_path / "two")
    assert shardflow.verify(adapter, tmp_path / "one").equal


def test_filters_casts_and_the_account_cover_both_sources(pair, saved, tmp_path):
    options = {"dtype": "bf16", "keep_dtype": ["^m.*up_proj"], "exclude": ["q_proj"], "rename": [r"^model\.=m."]}
    result = merge(*pair, tmp_path / "out", **options)
    found = load_folder(tmp_path / "out")
    assert not any("q_proj" in name for name in found)
    assert {name.split(".")[-2] for name, tensor in found.items() if tensor.dtype == torch.float32} == {"up_proj"}
    torch.testing.assert_close(found["m.layers.1.mlp.up_proj.weight"], saved[1][f"{UP}.weight"], atol=1e-5, rtol=0)
    fates = {entry.keys: (entry.fate, entry.reason) for entry in result.account}
    for key in (
        "base_model.model.model.layers.{0..1}.self_attn.q_proj.lora_A",
        f"{pair[1]}:model.layers.{{0..1}}.self_attn.q_proj",
    ):
        assert fates[f"{key}.weight"] == ("dropped", "--exclude matches it")
        assert fates[f"{key.replace('q_proj', 'k_proj')}.weight"][0] == "computed"
    assert fates[f"{pair[1]}:generation_config.json"][0] == "carried"
    assert shardflow.verify(pair[0], tmp_path / "out").equal


def test_the_base_s_files_are_carried_unless_the_run_saved_a_tokenizer(pair, tmp_path):
    adapter, base = pair
    for name in ("LICENSE", "tokenizer.model", "tokenizer_config.json"):
        (base / name).write_text(f"the base's {name}")
    merge(adapter, base, tmp_path / "first")
    found, wanted = (files_in(folder) | {"model.safetensors": b""} for folder in (tmp_path / "first", base))
    assert found == wanted
    (adapter / "tokenizer.json").write_text("with more tokens")
    merge(adapter, base, tmp_path / "second")
    assert {n: data for n, data in files_in(tmp_path / "second").items() if "tok" in n} == {
        "tokenizer.json": b"with more tokens"
    }


def test_verify_computes_the_merge_again(pair, tmp_path):
    adapter, base = pair
    merge(adapter, base, tmp_path / "out")
    assert shardflow.verify(tmp_path / "out", adapter).complete
    assert shardflow.diff(base, tmp_path / "out").tensors[0].relative_change > 0.1
    moved, copied = base.rename(tmp_path / "moved"), shutil.copytree(adapter, tmp_path / "copied")
    assert shardflow.verify(copied, tmp_path / "out", base=moved).equal
    edit_tensors(moved / "model.safetensors", lambda tensors: tensors[f"{UP}.weight"][3, 4].add_(1))
    with pytest.raises(shardflow.CheckpointError) as refused:
        shardflow.verify(adapter, tmp_path / "out", base=moved)
    assert [one.name for one in refused.value.report.differences] == [f"{UP}.weight"]


def test_verify_contacts_no_host_that_only_the_manifest_names(pair, tmp_path):
    merge(*pair, tmp_path / "out")
    manifest = tmp_path / "out" / "shardflow-manifest.json"
    manifest.write_text(manifest.read_text().replace(f'"url": "{pair[1]}"', '"url": "nowhere://host/base"'))
    with pytest.raises(shardflow.UsageError, match=r"cannot choose a host.*--base"):
        shardflow.verify(pair[0], tmp_path / "out")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type 'IA3'"),
        ({"use_something_new": True}, "sets use_something_new"),
        ({"target_parameters": ["experts.down_proj"]}, "sets target_parameters"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "sets layer_replication"),
        ({"alora_invocation_tokens": [1]}, "sets alora_invocation_tokens"),
        ({"init_lora_weights": "pissa_niter_4"}, "'pissa_niter_4', which also changed the base"),
        ({"r": 8}, "the rank 8, but"),
        ({"use_dora": True}, "lacks .*lora_magnitude_vector"),
        ({"lora_alpha": None}, "lora_alpha"),
        ({"rank_pattern": {"(": 4}}, "not valid"),
    ],
)
def test_settings_that_are_not_covered_or_do_not_fit_are_refused(changes, message, pair, tmp_path):
    edit(pair[0] / "adapter_config.json", **changes)
    with pytest.raises(shardflow.ShardflowError, match=message):
        merge(*pair, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_hidden_layers": 1}, "adapts model.layers.1"),
        ({"num_hidden_layers": 3}, "select model.layers.2"),
        ({"intermediate_size": 64}, r"needs model.layers.0.mlp.\w+.weight to be"),
    ],
)
def test_another_base_is_refused(settings, message, pair, tmp_path):
    llama(**settings).save_pretrained(tmp_path / "other")
    edit(pair[0] / "adapter_config.json", target_modules=["q_proj", "up_proj"])  # PEFT shortens a real model's list so.
    with pytest.raises(shardflow.CheckpointError, match=f"for another base.*{message}"):
        merge(pair[0], tmp_path / "other", tmp_path / "out")


def test_other_bad_input_is_refused(pair, tmp_path):
    (adapter, base), out = pair, tmp_path / "out"
    shardflow.export(base, tmp_path / "fp8", quantize="fp8")
    with pytest.raises(shardflow.ShardflowError, match=r"is quantized .*_proj"):
        merge(adapter, tmp_path / "fp8", out)
    with pytest.raises(shardflow.CheckpointError, match="holds no LoRA tensors"):
        merge(base, adapter, out)
    with pytest.raises(shardflow.UsageError, match=r"needs (--)?merge.lora"):
        shardflow.export(adapter, out, base=base)
    with pytest.raises(shardflow.UsageError, match="cannot go with"):
        merge(adapter, base, out, with_optimizer=True)
    for value, dtype in ((float("nan"), None), (float("inf"), None), (1e7, "fp16"), (3e38, None)):
        name = f"base_model.model.{UP}.lora_B.weight"
        edit_tensors(
            adapter / "adapter_model.safetensors",
            lambda t, v=value, n=name: [t[n].fill_(v), t[n.replace("_B", "_A")].fill_(1)],
        )
        with pytest.raises(shardflow.CheckpointError, match=f"Computing {UP}.weight.*overflows"):
            merge(adapter, base, out, dtype=dtype)
        assert not out.exists()
    edit_tensors(adapter / "adapter_model.safetensors", lambda t: t.update({f"{UP}.lora_E": torch.ones(4)}))
    with pytest.raises(shardflow.ShardflowError, match=r"does not cover.*lora_E"):
        merge(adapter, base, out)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_a_real_model_generates_the_same_text_merged(name, cli, tmp_path, monkeypatch):
    import peft
    from transformers import AutoModelForCausalLM, AutoTokenizer

    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    cli("export", f"hf://{name}", base := tmp_path / "base")
    tokenizer, model = AutoTokenizer.from_pretrained(base), AutoModelForCausalLM.from_pretrained(base, dtype="float32")
    prompt, lesson = (tokenizer(text, return_tensors="pt") for text in ("The pass", "The password is purple otter."))

    def text_of(one):
        return tokenizer.decode(one.generate(**prompt, max_new_tokens=8, do_sample=False)[0])

    before = text_of(model)
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=32, task_type="CAUSAL_LM", **ALL))
    optimizer = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], lr=2e-3)
    for _ in range(4):
        model(**lesson, labels=lesson.input_ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)

    cli("export", tmp_path / "adapter", tmp_path / "out", "--merge-lora", "--base", f"hf://{name}", "--dtype", "fp32")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert text_of(merged) == text_of(model.eval()) != before
    assert AutoTokenizer.from_pretrained(tmp_path / "out")("The pass").input_ids == prompt.input_ids[0].tolist()
    assert_close(merged.state_dict(), model.merge_and_unload().state_dict())
    cli("verify", tmp_path / "adapter", tmp_path / "out")
