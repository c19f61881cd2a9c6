"""An export loads in the library that it is for."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import shardflow
from tests.support import cases
from tests.support.cases import assert_same_bits, edited, files_in, load_folder
from tests.support.hub import REPORTED, config_in, download, download_files, save_model

ONE = {"weight": torch.ones(2)}
LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}


@pytest.mark.parametrize("case", ["checkpoint-wrapper", "compiled-names", "resized-vocabulary"])
def test_transformers_loads_what_was_wrapped_or_resized(case, tmp_path):
    from transformers import AutoModelForCausalLM

    result = shardflow.export(REPORTED / case / "input", tmp_path)
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True, dtype=torch.float32)
    assert not any(report.values()) and not result.warnings
    assert_same_bits(dict(model.named_parameters()), load_file(REPORTED / case / "expected.safetensors"))
    assert shardflow.verify(REPORTED / case / "input", tmp_path).equal


def test_the_master_is_taken_where_the_state_dict_holds_a_copy_under_the_bare_name(tmp_path):
    """Under ZeRO-2 the optimizer's names have the wrapper, and the state dict has whole working weights."""
    case = "z2_bf16_dp3"
    root, tag = cases.copy_of(case, tmp_path)
    wrapped = lambda name: name.replace(".", "._checkpoint_wrapped_module.", 1)  # noqa: E731
    with edited(cases.model_file(tag)) as saved:
        saved["param_shapes"] = [{wrapped(name): shape for name, shape in g.items()} for g in saved["param_shapes"]]
    for rank in range(3):
        with edited(cases.optimizer_file(tag, rank)) as saved:
            groups = saved["optimizer_state_dict"]["param_slice_mappings"]
            groups[:] = [{wrapped(name): place for name, place in group.items()} for group in groups]
    for source, out in ((root, "out"), (cases.root_of(case), "wanted")):
        shardflow.export(source, tmp_path / out, with_optimizer=True, exclude=["layers.0.mlp"])
    for folder in ("", "optimizer"):
        assert_same_bits(load_folder(tmp_path / "out" / folder), load_folder(tmp_path / "wanted" / folder))


def test_nested_wrappers_go_and_a_compiled_model_s_is_named_where_no_config_shows_its_use(tmp_path):
    name = "_orig_mod.layers.0._fsdp_wrapped_module._checkpoint_wrapped_module._orig_mod.weight"
    for config, wanted in ((LLAMA, "layers.0.weight"), (None, "_orig_mod.layers.0._orig_mod.weight")):
        source = save_model(tmp_path / f"source-{wanted}", {name: torch.ones(2)}, config)
        result = shardflow.export(source, tmp_path / wanted)
        assert list(load_folder(tmp_path / wanted)) == [wanted]
        assert ("--rename _orig_mod.=" in " ".join(result.warnings)) == (config is None)


def test_two_tensors_that_differ_only_in_a_wrapper_are_refused(tmp_path):
    source = save_model(tmp_path / "source", {"_orig_mod.weight": torch.zeros(2), **ONE}, LLAMA)
    with pytest.raises(shardflow.CheckpointError, match="would both be weight"):
        shardflow.export(source, tmp_path / "out")


@pytest.mark.parametrize(("format", "suffix"), [("safetensors", "safetensors"), ("torch", "bin")])
def test_diffusers_names_are_kept_in_shards_and_back(format, suffix, tmp_path):
    case = REPORTED / "diffusers-file-name"
    shardflow.export(case / "input", tmp_path / "shards", format=format, max_shard_size="4kB")
    index = json.loads((tmp_path / "shards" / f"diffusion_pytorch_model.{suffix}.index.json").read_text())
    assert all(name.startswith("diffusion_pytorch_model-000") for name in index["weight_map"].values())
    shardflow.export(tmp_path / "shards", tmp_path / "out", dtype="bf16")
    found = load_file(tmp_path / "out" / "diffusion_pytorch_model.safetensors")
    assert_same_bits(found, load_file(case / "expected.safetensors"))


def test_an_adapter_that_was_saved_without_its_name_loads_in_peft(tmp_path):
    from peft import PeftModel, get_peft_model_state_dict
    from transformers import AutoConfig, AutoModelForCausalLM

    case = REPORTED / "fsdp-lora"
    shardflow.export(case / "input", tmp_path / "first")
    (tmp_path / "first" / "model.safetensors").unlink()  # What is left is a folder as PEFT saves it.
    shardflow.export(tmp_path / "first", tmp_path / "second")
    base = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(REPORTED / "compiled-names" / "input"))
    loaded = get_peft_model_state_dict(PeftModel.from_pretrained(base, tmp_path / "second"))
    assert_same_bits(loaded, load_file(case / "expected.safetensors"))


def test_a_library_s_files_come_along_and_others_do_not(tmp_path):
    source = save_model(tmp_path / "source", ONE, LLAMA)
    wanted = dict.fromkeys(["README.md", "LICENSE", "normalizer.json", "additional_chat_templates/tools.jinja"], b"a")
    wanted |= {"1_Pooling/config.json": b"{}", "2_Dense/model.safetensors": (source / "model.safetensors").read_bytes()}
    wanted["modules.json"] = json.dumps(
        [{"path": p} for p in ("", "1_Pooling", "2_Dense", "3_Normalize", "../up")]
    ).encode()
    for path, content in (wanted | {"train.py": b"", "onnx/model.onnx": b"", "../up/secret": b""}).items():
        (source / path).parent.mkdir(exist_ok=True)
        (source / path).write_bytes(content)
    shardflow.export(source, tmp_path / "out")
    found = files_in(tmp_path / "out")
    assert found.keys() - wanted.keys() == {"config.json", "model.safetensors"} and wanted.items() <= found.items()
    assert shardflow.export(source, tmp_path / "out").status == "unchanged"

    tokenizer = tmp_path / "tokenizer"
    (tokenizer / "additional_chat_templates").mkdir(parents=True)
    (tokenizer / "additional_chat_templates" / "rag.jinja").write_text("b")
    (tokenizer / "vocab.txt").write_text("c")
    shardflow.export(source, tmp_path / "other", tokenizer=tokenizer)
    assert [path.name for path in (tmp_path / "other" / "additional_chat_templates").iterdir()] == ["rag.jinja"]


@pytest.mark.parametrize(
    "field", ["hidden_size", "intermediate_size", "num_hidden_layers", "num_key_value_heads", "tie_word_embeddings"]
)
def test_a_field_that_the_tensors_contradict_is_named(field, tmp_path):
    source = shutil.copytree(REPORTED / "checkpoint-wrapper" / "input", tmp_path / "source")
    config = config_in(source)
    (source / "config.json").write_text(json.dumps(config | {field: config[field] * 2 or True}))
    (warning,) = shardflow.export(source, tmp_path / "out").warnings
    assert f"does not fit the tensors: {field} is" in warning


def test_a_quantization_config_over_plain_weights_is_named(tmp_path):
    source = save_model(tmp_path / "source", ONE, LLAMA | {"quantization_config": {"quant_method": "bitsandbytes"}})
    (warning,) = shardflow.export(source, tmp_path / "out").warnings
    assert "has a quantization_config" in warning


def test_rows_that_a_model_adds_by_design_leave_its_vocabulary_size_alone(tmp_path):
    tensors = {"model.embed_tokens.weight": torch.ones(12, 2), "lm_head.weight": torch.ones(4, 2)}
    source = save_model(tmp_path / "source", tensors, LLAMA | {"vocab_size": 4})
    assert not shardflow.export(source, tmp_path / "out").warnings
    assert config_in(tmp_path / "out")["vocab_size"] == 4


def _embed(folder):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu").encode(["A checkpoint.", "Two words"]).tolist()


def _transcribe(folder):
    from transformers import AutoModelForSpeechSeq2Seq, AutoProcessor

    processor, model = AutoProcessor.from_pretrained(folder), AutoModelForSpeechSeq2Seq.from_pretrained(folder)
    features = processor(torch.arange(16_000.0).div(9).sin().numpy(), sampling_rate=16_000, return_tensors="pt")
    logits = model(**features, decoder_input_ids=torch.tensor([[model.config.decoder_start_token_id]])).logits
    return (
        logits.tolist(),
        model.generate(**features, max_new_tokens=4).tolist(),
        processor.tokenizer.normalize("Colour"),
    )


def _chat(folder):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], return_tensors="pt", return_dict=True)
    return model(**prompt).logits.tolist(), model.generate(**prompt, max_new_tokens=4, do_sample=False).tolist()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", _embed),
        ("openai/whisper-tiny", _transcribe),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", _chat),
    ],
)
def test_a_model_from_the_hub_gives_the_same_outputs_in_its_own_library(name, use, tmp_path):
    if use is _chat:  # Not every mirror of the hub can list this repository.
        files = "config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"
        source = download_files(name, tmp_path / "source", *files)
    else:
        source = download(name, tmp_path / "source", "*.json", "*.txt", "*.md", "*.jinja", "model.safetensors")
    result = shardflow.export(source, tmp_path / "out", max_shard_size="50MB")
    assert not result.warnings
    assert (tmp_path / "out" / "README.md").exists() == (source / "README.md").exists()
    assert use(tmp_path / "out") == use(source)
