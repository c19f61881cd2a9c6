"""What frameworks add: the real Trainer resumes a reshape, real PEFT loads an adapter, and Lightning's state stays."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import shardflow
from tests.support import cases
from tests.support.cases import DATA, assert_same_bits, describe, expected, root_of
from tests.support.paths import TESTS

TRAINER, LORA = "hf_trainer_z3_bf16_dp2", "hf_trainer_z3_bf16_dp2_lora"
ADAPTER = "adapter_model.safetensors"
TOKENS = torch.tensor([[3, 36, 0, 17, 17, 8, 25]])


def resume_in_trainer(folder, targets):
    """`targets` are a case and a reshape's options. No options resume the case itself, for its next losses."""
    jobs = []
    for index, (case, options) in enumerate(targets):
        source = folder / str(index) / "checkpoint-4" if options else root_of(case)
        job = {"resume": str(source), "out": str(folder / f"{index}-live"), "dp": 2, "stage": 3} | options
        job |= {"lora_base": str(DATA / LORA / "expected.safetensors")} if case == LORA else {}
        if job.get("universal"):
            shardflow.reshape(root_of(case), source, format="universal")
        elif options:
            shardflow.reshape(root_of(case), source, dp=job["dp"], zero_stage=job["stage"])
        jobs.append(job)
    script = TESTS / "oracle" / "run_trainer.py"
    done = subprocess.run([sys.executable, script, json.dumps(jobs)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]

    losses = {}
    for (case, _), job in zip(targets, jobs, strict=True):
        live = json.loads(Path(job["out"], "case.json").read_text())
        state = load_file(Path(job["out"], "expected.safetensors"))
        wanted = load_file(DATA / case / "expected.safetensors")
        if job["stage"] < 3:  # Only zero.Init leaves PEFT's adapters in fp32.
            wanted |= {key: tensor.bfloat16() for key, tensor in wanted.items() if key.startswith("weight/")}
        assert_same_bits(state, wanted)
        groups = [{key: group[key] for key in ("lr", "weight_decay")} for group in describe(case)["param_groups"]]
        assert (live["step"], live["param_groups"], len(live["losses"])) == (4, groups, 6)
        assert live["losses"] == pytest.approx(losses.setdefault(case, live["losses"]), abs=0.02)


def test_the_trainer_resumes_at_another_size(tmp_path):
    resume_in_trainer(tmp_path, [(TRAINER, {}), (TRAINER, {"dp": 3}), (LORA, {"dp": 1})])


@pytest.mark.slow
@pytest.mark.parametrize("case", [TRAINER, LORA])
def test_the_trainer_resumes_at_every_stage(case, tmp_path):
    targets = [{}, {"dp": 1}, {"dp": 4}, {"dp": 3, "stage": 2}, {"dp": 1, "stage": 1}]
    targets += [{"dp": 3, "stage": stage, "universal": True} for stage in (2, 3)]
    resume_in_trainer(tmp_path, [(case, options) for options in targets])


def llama(weights=None):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig.from_pretrained(root_of(TRAINER), attention_bias=not weights)).float()
    if weights:
        assert model.load_state_dict(weights, strict=False).missing_keys == ["lm_head.weight"]
    return model


def peft_names(tensors):
    return {name.replace(".default", ""): tensor for name, tensor in tensors.items()}


def spoiled_lora(folder, how):
    root, _ = cases.copy_of(LORA, folder)
    saved = load_file(root / ADAPTER)
    if how == "absent":
        (root / ADAPTER).unlink()
    else:
        save_file({key: t.new_empty(0) if how == "empty" else t + 1 for key, t in saved.items()}, root / ADAPTER)
    return root


@pytest.mark.parametrize("how", ["stale", "empty", "absent"])
def test_the_adapter_file_is_built_from_the_masters_and_never_copied(how, tmp_path):
    source = spoiled_lora(tmp_path, how)
    shardflow.export(source, tmp_path / "export")
    shardflow.reshape(source, tmp_path / "reshape", dp=3)
    for folder in (tmp_path / "export", tmp_path / "reshape"):
        assert_same_bits(load_file(folder / ADAPTER), peft_names(expected(LORA, "fp32")))
        assert (folder / "adapter_config.json").read_bytes() == (source / "adapter_config.json").read_bytes()


def test_peft_loads_the_trainer_s_adapter_and_computes_with_it(tmp_path):
    from peft import PeftModel

    shardflow.export(root_of(LORA), tmp_path)
    frozen = expected(LORA, "frozen")
    base = {name.removeprefix("base_model.model.").replace(".base_layer", ""): t.float() for name, t in frozen.items()}
    masters = {name.removeprefix("base_model.model."): tensor for name, tensor in expected(LORA, "fp32").items()}
    merged = dict(base)
    for module in {name.partition(".lora_")[0] for name in masters}:
        down, up = (masters[f"{module}.lora_{part}.default.weight"] for part in "AB")
        merged[f"{module}.weight"] = base[f"{module}.weight"] + 2 * up @ down  # lora_alpha over r.
    with torch.no_grad():
        logits = PeftModel.from_pretrained(llama(base), tmp_path)(TOKENS).logits
        torch.testing.assert_close(logits, llama(merged)(TOKENS).logits, atol=1e-5, rtol=0)
        assert (logits - llama(base)(TOKENS).logits).abs().max() > 1e-2


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("default", {"use_dora": True, "rank_pattern": {"v_proj": 3}}),
        ("default", {"modules_to_save": ["norm"], "bias": "lora_only"}),
        ("default", {"target_modules": ["embed_tokens", "o_proj"], "bias": "all"}),
        ("default", {"trainable_token_indices": [1, 5], "lora_bias": True}),
        ("chat", {}),
    ],
)
def test_peft_s_variants_give_the_logits_of_the_model_that_was_saved(name, settings, tmp_path):
    from peft import LoraConfig, PeftModel, get_peft_model

    config = LoraConfig(**{"r": 2, "target_modules": ["q_proj", "v_proj"]} | settings)
    model = get_peft_model(llama(), config, adapter_name=name).eval()
    for param in model.parameters():
        if param.requires_grad:
            param.data += 0.2 * torch.randn_like(param)
    config.save_pretrained(tmp_path / "source")
    torch.save({f"module.{key}": t for key, t in model.state_dict().items()}, tmp_path / "source/pytorch_model.bin")
    assert not shardflow.export(tmp_path / "source", tmp_path / "out").warnings
    with torch.no_grad():
        assert torch.equal(PeftModel.from_pretrained(llama(), tmp_path / "out")(TOKENS).logits, model(TOKENS).logits)


def test_an_adapter_without_its_config_is_not_guessed(tmp_path):
    root, _ = cases.copy_of(LORA, tmp_path)
    config = (root / "adapter_config.json").rename(tmp_path / "adapter_config.json")
    assert "alone records lora_alpha" in "".join(shardflow.export(root, tmp_path / "a").warnings)
    assert not (tmp_path / "a" / ADAPTER).exists()
    shardflow.export(root, tmp_path / "b", model_config=config, dtype="bf16")
    rounded = {name: tensor.bfloat16() for name, tensor in expected(LORA, "fp32").items()}
    assert_same_bits(load_file(tmp_path / "b" / ADAPTER), peft_names(rounded))
    config.write_text(json.dumps(json.loads(config.read_text()) | {"r": 8}))
    with pytest.raises(shardflow.UsageError, match="gives r = 8, but its tensors have rank 2"):
        shardflow.export(root, tmp_path / "c", model_config=config)


def test_half_an_adapter_is_not_written_and_an_older_one_is_removed(tmp_path):
    shardflow.export(root_of(LORA), tmp_path)
    result = shardflow.export(root_of(LORA), tmp_path, exclude=["v_proj"], overwrite=True)
    assert "part of the adapter is left out" in "".join(result.warnings)
    assert not (tmp_path / ADAPTER).exists()


def test_a_lightning_folder_keeps_its_tag_and_all_of_its_state(tmp_path):
    source, target = root_of("lightning_like_z2_bf16_dp2"), tmp_path / "last.ckpt"
    shardflow.reshape(source.parent, target, dp=3)
    assert (target / "latest").read_text() == "checkpoint"
    found, wanted = (cases.load(cases.model_file(root / "checkpoint")) for root in (target, source))
    assert {"loops", "callbacks", "lr_schedulers", "hyper_parameters"} < wanted.keys()
    wanted |= {"dp_world_size": 3, "ds_config": found["ds_config"]}
    assert cases.plain(found) == cases.plain(wanted)
