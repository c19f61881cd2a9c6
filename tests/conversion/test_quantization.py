"""Dequantizing and quantizing, against transformers and torch."""

import json
import os
import re
import shutil
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import shardflow
from shardflow.checkpoint.casting import values_of
from tests.support import kills
from tests.support.cases import assert_same_bits, files_in, load_folder
from tests.support.hub import REPORTED, TORCH_NATIVE, config_in, save_model
from tests.support.orchestration import dask_cluster

CASE = TORCH_NATIVE / "qwen3_moe_fp8_block"
NAME = "model.layers.0.mlp.up_proj.weight"
SCALES = f"{NAME}_scale_inv"
FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
BUDGETS = [{"memory": "300KiB", "workers": 3}, {"memory": "256MiB", "workers": 1}]


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def random_bytes(low, high, *shape):
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(0), dtype=torch.uint8)


def fp8_weight(rows, columns):
    """Every code but NaN."""
    codes = random_bytes(0, 256, rows, columns)
    codes[codes & 127 == 127] = 1
    return {NAME: codes.view(torch.float8_e4m3fn), SCALES: normal(-(-rows // 128), -(-columns // 128)).abs()}


def transformers_fp8(operation, **settings):
    from transformers import FineGrainedFP8Config
    from transformers.integrations import finegrained_fp8

    return getattr(finegrained_fp8, operation)(SimpleNamespace(quantization_config=FineGrainedFP8Config(**settings)))


def read_with_torch(folder, shape):
    from torch.distributed.checkpoint.quantized_hf_storage import QuantizedHuggingFaceStorageReader

    index = {"weight_map": dict.fromkeys([NAME, SCALES], "model.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    state = {NAME: torch.empty(shape)}
    dcp.load(state, storage_reader=QuantizedHuggingFaceStorageReader(str(folder)), no_dist=True)
    return state[NAME]


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e8m0fnu"])
def test_every_byte_has_torch_s_value(dtype):
    every = np.arange(256, dtype=np.uint8)
    for codes in (every, every[every & 127 != 127]):
        wanted = torch.from_numpy(codes).view(getattr(torch, dtype)).float().numpy()
        np.testing.assert_array_equal(values_of(codes, dtype), wanted)
        assert (np.signbit(values_of(codes, dtype)) == np.signbit(wanted))[~np.isnan(wanted)].all()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_real_fp8_model_dequantizes_as_in_transformers(dtype, tmp_path):
    shardflow.export(CASE / "checkpoint", tmp_path, dtype=dtype)
    wanted = load_file(CASE / "hf_expected.safetensors")
    assert_same_bits(load_folder(tmp_path), {name: t.to(getattr(torch, dtype)) for name, t in wanted.items()})
    assert "quantization_config" not in config_in(tmp_path) and config_in(tmp_path)["dtype"] == dtype
    assert shardflow.verify(CASE / "checkpoint", tmp_path).equal


def test_it_goes_to_a_training_format_in_one_pass(tmp_path):
    options = {"format": "dcp", "dp": 3}
    with pytest.raises(shardflow.UsageError, match=r"is quantized.*--dtype"):
        shardflow.reshape(CASE / "checkpoint", tmp_path / "job", hf="auto", **options)
    assert "--dtype" in shardflow.reshape(CASE / "checkpoint", tmp_path / "codes", **options).warnings[-1]
    assert shardflow.verify(CASE / "checkpoint", tmp_path / "codes").equal
    shardflow.reshape(CASE / "checkpoint", tmp_path / "job", dtype="fp32", **options)
    assert shardflow.verify(CASE / "checkpoint", tmp_path / "job").equal
    shardflow.export(tmp_path / "job", tmp_path / "out")
    assert_same_bits(load_folder(tmp_path / "out"), load_file(CASE / "hf_expected.safetensors"))
    assert "quantization_config" not in config_in(tmp_path / "out")


@pytest.mark.parametrize("budget", BUDGETS)
def test_blocks_that_do_not_divide_the_shape_are_read_as_torch_reads_them(budget, tmp_path):
    source = save_model(tmp_path / "source", fp8_weight(576, 1100), FP8)
    shardflow.export(source, tmp_path / "out", dtype="fp32", **budget)
    assert_same_bits(load_folder(tmp_path / "out"), {NAME: read_with_torch(source, (576, 1100))})


@pytest.mark.parametrize("stored", [torch.uint8, torch.float8_e8m0fnu])
@pytest.mark.parametrize("packed", [False, True])
def test_scales_may_be_bytes_and_codes_may_be_four_bits(stored, packed, tmp_path):
    codes = random_bytes(0, 256, 256, 64).view(torch.int8) if packed else fp8_weight(256, 384)[NAME]
    scales = random_bytes(100, 140, *((256, 4) if packed else (2, 3))).view(stored)
    unused = {NAME.replace("weight", "activation_scale"): torch.ones(1)}
    source = save_model(tmp_path / "source", {NAME: codes, SCALES: scales, **unused}, FP8)
    shardflow.export(source, tmp_path / "out", dtype="bf16")
    wanted = transformers_fp8("Fp8Dequantize")._dequantize_one(codes, scales, torch.bfloat16)
    assert_same_bits(load_folder(tmp_path / "out"), {NAME: wanted})


@pytest.mark.parametrize("budget", BUDGETS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_mxfp4_dequantizes_as_in_transformers(dtype, budget, tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    name = "model.layers.0.mlp.experts.down_proj"
    blocks, scales = random_bytes(0, 256, 3, 500, 11, 16), random_bytes(0, 250, 3, 500, 11)
    stored = {f"{name}_blocks": blocks, f"{name}_scales": scales}
    source = save_model(tmp_path / "source", stored, {"quantization_config": {"quant_method": "mxfp4"}})
    shardflow.export(source, tmp_path / "out", dtype=dtype, **budget)
    wanted = convert_moe_packed_tensors(blocks, scales, dtype=getattr(torch, dtype))
    assert_same_bits(load_folder(tmp_path / "out"), {name: wanted})
    assert shardflow.verify(source, tmp_path / "out").equal


def test_a_real_gpt_oss_gives_transformers_logits(tmp_path):
    from transformers import AutoModelForCausalLM

    with mock.patch.dict(os.environ):  # The script sets variables for itself.
        from tests.oracle import make_hf_checkpoint

    make_hf_checkpoint.make_quantized(tmp_path, "mxfp4")
    shardflow.export(tmp_path / "checkpoint", tmp_path / "out", dtype="fp32")
    assert_same_bits(load_folder(tmp_path / "out"), load_file(tmp_path / "hf_expected.safetensors"))
    model, recorded = AutoModelForCausalLM.from_pretrained(tmp_path / "out"), load_file(tmp_path / "logits.safetensors")
    torch.testing.assert_close(model(recorded["input_ids"]).logits, recorded["logits"], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({SCALES: None}, "codes without their scales"),
        ({SCALES: torch.ones(3, 2)}, r"shape \[3, 2\].*needs \[2, 3\]"),
        ({SCALES: torch.full((2, 3), 1e3)}, "overflows"),
        ({SCALES: torch.full((2, 3), torch.nan)}, "NaN"),
        ({NAME: torch.full((256, 300), torch.nan).to(torch.float8_e4m3fn)}, "NaN"),
        ({"other.weight_scale_inv": torch.ones(1)}, "scales without quantized codes"),
    ],
)
def test_a_faulty_quantized_model_is_refused_by_name(change, message, tmp_path):
    tensors = {name: tensor for name, tensor in (fp8_weight(256, 300) | change).items() if tensor is not None}
    with pytest.raises(shardflow.CheckpointError, match=message) as raised:
        shardflow.export(save_model(tmp_path / "source", tensors, FP8), tmp_path / "out", dtype="fp16")
    assert ".weight" in str(raised.value) and not files_in(tmp_path / "out", manifest=True)


@pytest.mark.parametrize("budget", BUDGETS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float16])
def test_codes_and_scales_are_those_of_transformers(dtype, budget, tmp_path):
    weight = (normal(384, 1280) * normal(384, 1).mul(2).exp()).to(dtype)
    weight[128:256, :128] = 0
    result = shardflow.export(
        save_model(tmp_path / "source", {NAME: weight}), tmp_path / "out", quantize="fp8", **budget
    )
    wanted = transformers_fp8("Fp8Quantize").convert({NAME: weight})
    assert_same_bits(load_folder(tmp_path / "out"), wanted)
    restored = transformers_fp8("Fp8Dequantize")._dequantize_one(wanted[NAME], wanted[SCALES])
    assert f"The largest error of quantization is {(restored - weight).abs().max():.6g}, in {NAME}." in result.notes


def test_ties_and_tiny_values_are_rounded_as_torch_rounds_them(tmp_path):
    every = torch.arange(2**16, dtype=torch.int32).short().view(torch.bfloat16).view(512, 128)
    weight = torch.where(every.abs() <= 448, every, 0)
    weight[:, 1] = 448  # Then the factor is 1.
    shardflow.export(save_model(tmp_path / "source", {NAME: weight}), tmp_path / "out", quantize="fp8")
    assert_same_bits(load_folder(tmp_path / "out"), transformers_fp8("Fp8Quantize").convert({NAME: weight}))


def test_smaller_last_blocks_are_written_as_if_padded_and_torch_reads_them(tmp_path):
    weight = normal(576, 200)
    source = save_model(tmp_path / "source", {NAME: weight}, {"model_type": "llama"})
    (warning,) = shardflow.export(source, tmp_path / "out", quantize="fp8", memory="400KiB").warnings
    wanted = transformers_fp8("Fp8Quantize").convert({NAME: torch.nn.functional.pad(weight, (0, 56, 0, 64))})
    assert_same_bits(load_folder(tmp_path / "out"), wanted | {NAME: wanted[NAME][:576, :200]})
    assert NAME in warning and shardflow.verify(source, tmp_path / "out").equal
    assert ((read_with_torch(tmp_path / "out", weight.shape) - weight).abs() <= weight.abs() / 16 + 1e-4).all()


def test_transformers_loads_a_quantized_model_and_only_projections_have_changed(tmp_path):
    from transformers import AutoModelForCausalLM
    from transformers.quantizers.quantizers_utils import should_convert_module

    source = tmp_path / "source"
    shardflow.export(CASE / "checkpoint", source, dtype="bf16")
    shardflow.export(source, tmp_path / "fp8", quantize="fp8", keep_dtype=["layers.1.self_attn.o_proj"])
    before, after = load_folder(source), load_folder(tmp_path / "fp8")
    projections = {name for name in before if re.search(r"(?<!1\.self_attn\.o)_proj", name)}
    assert {name for name in after if after[name].dtype == torch.float8_e4m3fn} == projections
    assert_same_bits(*({name: side[name] for name in before.keys() - projections} for side in (after, before)))

    shardflow.export(tmp_path / "fp8", tmp_path / "back", dtype="fp32")
    model, report = AutoModelForCausalLM.from_pretrained(
        tmp_path / "fp8", dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    assert_same_bits(model.state_dict(), AutoModelForCausalLM.from_pretrained(tmp_path / "back").state_dict())
    listed = config_in(tmp_path / "fp8")["quantization_config"]["modules_to_not_convert"]
    for name in (name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)):
        assert should_convert_module(name, listed) == (f"{name}.weight" in projections)

    shardflow.export(
        CASE / "checkpoint", tmp_path / "anew", dtype="bf16", quantize="fp8", keep_dtype=["1.self_attn.o_proj"]
    )
    assert files_in(tmp_path / "anew") == files_in(tmp_path / "fp8")


def test_both_go_with_a_family_s_names(tmp_path):
    case = REPORTED / "fp8-cast"
    shardflow.export(case / "input", tmp_path / "plain", dtype="bf16", hf="llama")
    assert_same_bits(load_folder(tmp_path / "plain"), load_file(case / "expected.safetensors"))
    assert "quantization_config" not in config_in(tmp_path / "plain")
    shardflow.export(case / "input", tmp_path / "fp8", dtype="bf16", hf="llama", quantize="fp8")
    assert config_in(tmp_path / "fp8")["quantization_config"]["weight_block_size"] == [128, 128]
    assert all(shardflow.verify(case / "input", tmp_path / name).equal for name in ("plain", "fp8"))


def test_stacked_experts_are_quantized_unless_they_are_transposed(tmp_path):
    stacked = {
        "layers.0.mlp.experts.gate_up_proj": normal(3, 256, 384),
        "layers.0.mlp.experts.down_proj": normal(3, 384, 128),
    }
    transposed = {name.replace("0", "1"): tensor.mT for name, tensor in stacked.items()}
    source = save_model(tmp_path / "source", stacked | transposed, {"model_type": "x"})
    shardflow.export(source, tmp_path / "out", quantize="fp8", memory="500KiB")
    wanted = transformers_fp8("Fp8Quantize").convert(stacked)
    assert_same_bits(load_folder(tmp_path / "out"), wanted | transposed)
    assert config_in(tmp_path / "out")["quantization_config"]["modules_to_not_convert"] == [
        "layers.1.mlp.experts",
        "lm_head",
    ]
    shardflow.export(tmp_path / "out", tmp_path / "back", dtype="fp32", include=["layers.0."])
    restore = transformers_fp8("Fp8Dequantize")._dequantize_one
    assert_same_bits(load_folder(tmp_path / "back"), {n: restore(wanted[n], wanted[f"{n}_scale_inv"]) for n in stacked})


def test_what_cannot_be_quantized_is_refused(tmp_path):
    with pytest.raises(shardflow.CheckpointError, match="quantized already"):
        shardflow.export(CASE / "checkpoint", tmp_path / "out", quantize="fp8")
    with pytest.raises(shardflow.UsageError, match="all of that layer's experts"):
        shardflow.export(CASE / "checkpoint", tmp_path / "out", quantize="fp8", dtype="bf16", keep_dtype=["experts.0."])
    with pytest.raises(shardflow.UsageError, match="dequantizes them all"):
        shardflow.export(CASE / "checkpoint", tmp_path / "out", dtype="bf16", keep_dtype=["q_proj"])
    for index, (name, value, message) in enumerate([(NAME, torch.inf, "NaN"), ("embed.weight", 1.0, "no projection")]):
        source = save_model(tmp_path / str(index), {name: torch.full((4, 4), value)})
        with pytest.raises(shardflow.CheckpointError, match=message):
            shardflow.export(source, tmp_path / "out", quantize="fp8")


def test_verify_notices_a_changed_scale(tmp_path):
    source = save_model(tmp_path / "source", tensors := fp8_weight(256, 300), FP8)
    shardflow.export(source, tmp_path / "out", dtype="bf16")
    shutil.rmtree(source)
    tensors[SCALES][1, 2] *= 2
    with pytest.raises(shardflow.CheckpointError, match=rf"{NAME}.*values differ"):
        shardflow.verify(save_model(source, tensors, FP8), tmp_path / "out")


@pytest.mark.slow
def test_a_killed_quantization_resumes_and_still_reports_its_largest_error(tmp_path):
    source = save_model(tmp_path / "source", {NAME: normal(1024, 256) / torch.arange(1, 1025)[:, None]}, {"a": 1})
    wanted = shardflow.export(source, tmp_path / "wanted", quantize="fp8")
    options = {"quantize": "fp8", "memory": "32KiB", "workers": 1}
    assert kills.outcome_of(kills.start("export", source, tmp_path / "out", options, 12, ["put_part"])) == "killed"
    resumed = shardflow.export(source, tmp_path / "out", quantize="fp8")
    assert (resumed.units_resumed > 0, resumed.notes) == (True, wanted.notes)
    assert files_in(tmp_path / "out") == files_in(tmp_path / "wanted")


@pytest.mark.slow
def test_dask_dequantizes_and_quantizes_to_the_same_bytes(server, tmp_path):
    options = {"dtype": "bf16", "quantize": "fp8"}
    wanted = shardflow.export(CASE / "checkpoint", tmp_path / "wanted", prefect=False, **options)
    places = {"source": CASE / "checkpoint", "destination": tmp_path / "out"}
    with dask_cluster(tmp_path, 1) as (address, _, _):
        assert shardflow.run({"flow": "export"} | places | options, dask_scheduler=address).notes == wanted.notes
        moved = shardflow.run({"flow": "diff"} | places, dask_scheduler=address)
    assert files_in(tmp_path / "out") == files_in(tmp_path / "wanted")
    assert moved.tensors == shardflow.diff(**places, prefect=False).tensors
