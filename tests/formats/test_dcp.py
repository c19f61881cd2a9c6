"""DCP as a source and as a target, against torch's own writer and reader."""

import argparse
import dataclasses
import io
import itertools
import json
import os
import pickle
import shutil
import subprocess
import sys
import zipfile
import zlib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

import shardflow
from shardflow.errors import IncompleteCheckpointError
from tests.support import cases, dcp
from tests.support.cases import DATA, assert_same_bits, files_in, load_folder, plain
from tests.support.hub import download

CASE = "fsdp2_dcp_fp32_dp3"
FSDP2 = DATA / CASE / "checkpoint"


def exported(source, tmp_path, **options):
    shardflow.export(source, tmp_path / "out", overwrite=True, **options)
    return load_folder(tmp_path / "out")


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(FSDP2, tmp_path / "source")


def test_a_real_fsdp2_checkpoint_exports_with_its_optimizer(tmp_path):
    wanted = cases.expected(CASE, "fp32", "buffer")
    wanted["lm_head.weight"] = wanted["model.embed_tokens.weight"]
    assert_same_bits(exported(FSDP2, tmp_path, with_optimizer=True), wanted)
    moments = {f"{k}/{name}": t for k in ("exp_avg", "exp_avg_sq") for name, t in cases.expected(CASE, k).items()}
    assert_same_bits(load_folder(tmp_path / "out" / "optimizer"), moments)
    info = shardflow.inspect(FSDP2)
    assert (info.format, info.topology.dp, info.optimizer_steps, info.warnings) == ("dcp", 3, (3,), ())
    assert info.aliases == {"lm_head.weight": "model.embed_tokens.weight"}
    assert [group["weight_decay"] for group in info.param_groups] == [0.1, 0.0]


def test_neither_side_imports_torch(tmp_path):
    code = f"import shardflow, sys; shardflow.reshape({str(FSDP2)!r}, 'new', dp=2); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


@st.composite
def tilings(draw):
    """Every axis is cut anywhere, so chunks are uneven and some are empty."""
    shape = draw(st.lists(st.integers(1, 6), min_size=1, max_size=3))
    edges = [[0, *sorted(draw(st.sets(st.integers(1, size), max_size=2))), size] for size in shape]
    boxes = [
        (tuple(low for low, _ in box), tuple(high - low for low, high in box))
        for box in itertools.product(*map(itertools.pairwise, edges))
    ]
    return shape, draw(st.permutations(boxes))


@settings(max_examples=20)
@given(tilings())
def test_chunks_of_any_mesh(tmp_path_factory, tiling):
    shape, boxes = tiling
    folder = tmp_path_factory.mktemp("mesh")
    weight = torch.arange(torch.Size(shape).numel(), dtype=torch.float32).view(shape)
    source = dcp.save_in_boxes(weight, boxes, folder / "source")
    assert_same_bits({"weight": shardflow.read_tensor(source, "weight")}, {"weight": weight})


@pytest.mark.parametrize(
    ("boxes", "message"),
    [
        ([((0,), (2,)), ((3,), (3,))], "6 elements in shape .6., but its pieces hold 5"),
        ([((0,), (4,)), ((3,), (2,))], "overlap"),
    ],
)
def test_chunks_that_do_not_fill_their_tensor(boxes, message, tmp_path):
    with pytest.raises(shardflow.CheckpointError, match=rf"model\.weight.*{message}"):
        shardflow.inspect(dcp.save_in_boxes(torch.ones(6), boxes, tmp_path / "source"))


def everything():
    generator = torch.Generator().manual_seed(0)
    state = dcp.training_state()
    state["model"] |= {
        "codes": torch.randn(4, 4, generator=generator).to(torch.float8_e4m3fn),
        "turned": torch.randn(3, 5, generator=generator).bfloat16().t(),
        "nothing": torch.empty(0, 3),
        "mask": torch.tensor([True, False]),
        "block._extra_state": b"opaque",
    }
    return state | {
        "lr_scheduler": {"last_epoch": 2, "base_lrs": [0.01, 0.01], "lr_lambdas": [None, None]},
        "train_state": {"step": torch.tensor(2), "seen": [{"tokens": 7}, {"tokens": torch.arange(3)}]},
        "args": argparse.Namespace(name="é", sizes=(1, 2)),
    }


@pytest.mark.parametrize("writer", [{}, {"single_file_per_rank": False}, {"thread_count": 3}])
@pytest.mark.parametrize("ranks", [1, 4])
def test_torch_reads_back_all_that_it_saved(writer, ranks, tmp_path):
    source = dcp.save(everything(), tmp_path / "source", **writer)
    shardflow.reshape(source, tmp_path / "new", dp=ranks)
    assert plain(dcp.load(tmp_path / "new")) == plain(dcp.load(source)) == plain(everything())


@pytest.mark.parametrize("case", ["z2_bf16_dp3_roundrobin", "z3_bf16_dp3_frozen_buffers", "sgd_z2_bf16_dp3"])
def test_torch_reads_what_deepspeed_held(case, tmp_path):
    shardflow.reshape(cases.root_of(case), tmp_path / "new", format="dcp", dp=4)
    state, saved = dcp.load(tmp_path / "new"), cases.describe(case)
    wanted = cases.expected(case, "fp32", "frozen", "buffer")
    assert_same_bits(
        state["model"],
        wanted | {"lm_head.weight": next(t for n, t in wanted.items() if "word_emb" in n or "embed_tokens" in n)},
    )
    for key in ("momentum_buffer",) if "sgd" in case else ("exp_avg", "exp_avg_sq"):
        assert_same_bits({name: s[key] for name, s in state["optimizer"]["state"].items()}, cases.expected(case, key))
    steps = {int(s["step"]) for s in state["optimizer"]["state"].values() if "step" in s}
    assert sorted(steps) == saved.get("adam_steps", [])
    assert [g["lr"] for g in state["optimizer"]["param_groups"]] == [g["lr"] for g in saved["param_groups"]]
    assert (state["global_steps"], state.get("lr_scheduler")) == (saved["step"], saved.get("lr_scheduler"))


def test_every_archive_has_true_crcs_whatever_the_part_size(tmp_path):
    """Small parts cut archives in two."""
    shardflow.reshape(FSDP2, tmp_path / "new", dp=2)
    files = files_in(tmp_path / "new")
    for place in pickle.loads(files[".metadata"]).storage_data.values():
        assert zipfile.ZipFile(io.BytesIO(files[place.relative_path][place.offset :][: place.length])).testzip() is None
    for memory in (8192, 20_000):
        shardflow.reshape(FSDP2, tmp_path / str(memory), dp=2, memory=memory, workers=2)
        assert files_in(tmp_path / str(memory)) == files
        manifest = json.loads((tmp_path / str(memory) / "shardflow-manifest.json").read_text())
        digests = {file["path"]: int(file["crc32"], 16) for file in manifest["files"]}
        assert digests == {path: zlib.crc32(data) for path, data in files.items()}


def test_from_bucket_to_bucket(s3, tmp_path):
    """The result's one data file takes several parts."""
    state = {"model": {f"w{i}": torch.arange(700_000, dtype=torch.float32) + i for i in range(5)}}
    source = dcp.save(state, tmp_path / "source")
    for path in source.iterdir():
        s3.put_file(str(path), f"{s3.bucket}/old/{path.name}")
    shardflow.reshape(f"s3://{s3.bucket}/old", f"s3://{s3.bucket}/new", memory="12MiB", model_prefix="net")
    s3.get(f"{s3.bucket}/new", str(tmp_path / "new"), recursive=True)
    assert plain(dcp.load(tmp_path / "new")) == plain({"net": state["model"]})


def test_prefixes_can_be_set_and_are_found_again(tmp_path):
    state = dcp.training_state()
    source = dcp.save({"app": {"model": state["model"], "optim": state["optimizer"]}}, tmp_path / "source")
    shardflow.reshape(source, tmp_path / "new", model_prefix="", optimizer_prefix="opt.main")
    assert plain(dcp.load(tmp_path / "new")) == plain({**state["model"], "opt": {"main": state["optimizer"]}})
    assert shardflow.inspect(tmp_path / "new").param_groups == shardflow.inspect(source).param_groups != ()
    with pytest.raises(shardflow.UsageError, match="--optimizer-prefix"):
        shardflow.reshape(source, tmp_path / "bad", model_prefix="a", optimizer_prefix="a.b")


def test_the_model_is_found_under_any_key_that_has_the_optimizer_s_names(tmp_path):
    state = dcp.training_state()
    source = dcp.save({"policy": state["model"], "adam": state["optimizer"]}, tmp_path / "source")
    shardflow.reshape(source, tmp_path / "new", model_prefix="model")
    assert plain(dcp.load(tmp_path / "new")) == plain(state)


def test_nested_parts_export_under_their_whole_keys(tmp_path):
    a, b, c = torch.rand(3, 2)
    state = {"encoder": {"model": {"w": a.clone()}}, "heads": [{"w": b.clone()}, c.clone()], "step": 3}
    wanted = {"encoder.model.w": a, "heads.0.w": b, "heads.1": c}
    assert_same_bits(exported(dcp.save(state, tmp_path / "source"), tmp_path), wanted)


def test_replacing_a_result_leaves_no_older_rank_s_file(tmp_path):
    shardflow.reshape(FSDP2, tmp_path / "new", dp=4)
    shardflow.reshape(FSDP2, tmp_path / "new", dp=1, overwrite=True)
    assert sorted(files_in(tmp_path / "new")) == [".metadata", "__0_0.distcp"]


@pytest.mark.parametrize(
    ("weights", "others", "layout"),
    [
        (
            {"tok_embeddings.weight": torch.ones(4, 2), "layers.0.attention.wq.weight": torch.eye(2)},
            {"train_state": {"step": torch.tensor(5)}, "dataloader": {"dp_rank_0": b"x"}},
            "torchtitan",
        ),
        (
            {"decoder.layers.self_attention.linear_qkv.weight": torch.ones(2, 6, 2)},
            {"optimizer.state.exp_avg.decoder.layers.self_attention.linear_qkv.weight": torch.zeros(2, 6, 2)},
            "Megatron-Core",
        ),
    ],
)
def test_other_frameworks_export_under_their_own_names_but_not_to_transformers(weights, others, layout, tmp_path):
    source = dcp.save(weights | others, tmp_path / "source")
    assert_same_bits(exported(source, tmp_path), weights)
    with pytest.raises(shardflow.CheckpointError, match=layout):
        shardflow.export(source, tmp_path / "hf", hf="llama")


def test_the_two_folders_that_accelerate_saves_are_one_checkpoint(tmp_path):
    state, source = dcp.training_state(), tmp_path / "run" / "checkpoint-2"
    dcp.save({"model": state["model"]}, source / "pytorch_model_fsdp_0")
    dcp.save({"optimizer": state["optimizer"]}, source / "optimizer_0")
    (source / "trainer_state.json").write_text("{}")
    shardflow.reshape(source.parent, tmp_path / "new")
    assert plain(dcp.load(tmp_path / "new")) == plain(state)
    assert (tmp_path / "new" / "trainer_state.json").read_text() == "{}"
    (source / "optimizer_0" / ".metadata").unlink()
    with pytest.raises(IncompleteCheckpointError, match="optimizer_0"):
        shardflow.inspect(source)


def test_missing_and_short_files_are_reported_at_once_as_unfinished(copy):
    (copy / "__0_0.distcp").unlink()
    os.truncate(copy / "__2_0.distcp", 5000)
    with pytest.raises(IncompleteCheckpointError, match=r"(?s)__0_0.distcp is missing.*__2_0.distcp is cut short"):
        shardflow.inspect(copy)
    (copy / ".metadata").unlink()
    with pytest.raises(IncompleteCheckpointError, match=r"no \.metadata"):
        shardflow.inspect(copy)


def test_a_flipped_bit_is_found_and_nothing_is_published(copy, tmp_path):
    data = bytearray((copy / "__1_0.distcp").read_bytes())
    data[data.index(cases.expected(CASE, "fp32")["model.layers.1.mlp.up_proj.weight"][8].numpy().tobytes())] ^= 1
    (copy / "__1_0.distcp").write_bytes(data)
    with pytest.raises(shardflow.CheckpointError, match=r"layers\.1\.mlp\.up_proj\.weight.*CRC32"):
        shardflow.export(copy, tmp_path / "out")
    assert not (tmp_path / "out" / "model.safetensors").exists()


def test_a_data_file_of_another_rank_is_damage(copy):
    shutil.copy(max(copy.glob("*.distcp"), key=os.path.getsize), min(copy.glob("*.distcp"), key=os.path.getsize))
    with pytest.raises(shardflow.CheckpointError, match=r"Cannot read .*\.distcp") as caught:
        shardflow.inspect(copy)
    assert not isinstance(caught.value, IncompleteCheckpointError)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"relative_path": "../other.distcp"}, "outside its folder"),
        ({"offset": -1}, "not a whole number"),
        ({"transform_descriptors": ["stream.zstd/1"]}, "stream.zstd/1"),
    ],
)
def test_metadata_that_points_elsewhere(change, message, copy):
    with dcp.edited_metadata(copy) as metadata:
        metadata.storage_data = {
            index: dataclasses.replace(at, **change) for index, at in metadata.storage_data.items()
        }
    with pytest.raises(shardflow.CheckpointError, match=message):
        shardflow.inspect(copy)


def test_metadata_is_never_run(copy, tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with dcp.edited_metadata(copy) as metadata:
        metadata.storage_meta = Marker()
    assert shardflow.inspect(copy).parameters == 4330
    (copy / ".metadata").write_bytes(pickle.dumps(Marker()))
    with pytest.raises(shardflow.CheckpointError, match="not the metadata of a DCP checkpoint"):
        shardflow.inspect(copy)
    assert not (tmp_path / "ran").exists()


def test_a_head_that_transformers_left_out_is_asked_for(tmp_path):
    (tmp_path / "source").mkdir()
    save_file({"model.embed_tokens.weight": torch.rand(4, 2)}, tmp_path / "source" / "model.safetensors")
    (tmp_path / "source" / "config.json").write_text(json.dumps({"architectures": ["LlamaForCausalLM"]}))
    tie = "lm_head.weight=model.embed_tokens.weight"
    (warning,) = shardflow.reshape(tmp_path / "source", tmp_path / "bare", format="dcp").warnings
    assert f"--tie {tie}" in warning
    assert not shardflow.reshape(tmp_path / "source", tmp_path / "tied", format="dcp", tie=[tie]).warnings
    weights = load_folder(tmp_path / "source")
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"]
    assert_same_bits(dcp.load(tmp_path / "tied")["model"], weights)


def tiny_gpt2(folder):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=50, n_embd=8, n_layer=2, n_head=2, n_positions=16, bos_token_id=0, eos_token_id=0)
    GPT2LMHeadModel(config).save_pretrained(folder)
    return "4KB"


def distilgpt2(folder):
    download("distilbert/distilgpt2", folder, "model.safetensors", "config.json", "tokenizer.json")
    return "100MB"


@pytest.mark.parametrize("fetch", [tiny_gpt2, pytest.param(distilgpt2, marks=pytest.mark.slow)])
def test_a_model_gives_the_same_logits_after_dcp_and_back(fetch, tmp_path):
    from transformers import AutoModelForCausalLM

    shard_size = fetch(tmp_path / "source")
    shardflow.reshape(tmp_path / "source", tmp_path / "dcp", format="dcp", dp=3)
    shardflow.export(tmp_path / "dcp", tmp_path / "back", max_shard_size=shard_size)
    assert len(list((tmp_path / "back").glob("model-*.safetensors"))) > 2
    assert_same_bits(load_folder(tmp_path / "back"), load_folder(tmp_path / "source"))
    with torch.no_grad():
        before, after = (
            AutoModelForCausalLM.from_pretrained(tmp_path / name)(torch.arange(12)[None]).logits
            for name in ("source", "back")
        )
    assert torch.equal(before, after)
    shutil.rmtree(tmp_path)


def test_data_files_in_safetensors_are_not_called_damaged(tmp_path):
    filesystem = torch.distributed.checkpoint.filesystem
    dcp.save({"w": torch.ones(3, 2)}, tmp_path, serialization_format=filesystem.SerializationFormat.SAFETENSORS)
    with pytest.raises(torch.distributed.checkpoint.CheckpointException):
        dcp.load(tmp_path)
    with pytest.raises(shardflow.CheckpointError, match=r"SerializationFormat\.SAFETENSORS.*default format\.$"):
        shardflow.inspect(tmp_path)


def test_it_is_the_one_that_is_read_after_it_replaces_a_deepspeed_result(tmp_path):
    shardflow.reshape(cases.root_of("z2_bf16_dp3"), tmp_path, dp=2)
    shardflow.reshape(cases.root_of("z1_fp32_dp3"), tmp_path, format="dcp", overwrite=True)
    assert shardflow.inspect(tmp_path).format == "dcp"
    assert shardflow.verify(cases.root_of("z1_fp32_dp3"), tmp_path).equal


def test_metadata_that_is_cut_anywhere_is_incomplete_and_other_damage_is_not(copy):
    data = (copy / ".metadata").read_bytes()
    for size in (1, 7, data.index(b"layers.0.") + 9, *range(100, len(data), len(data) // 12), len(data) - 1):
        (copy / ".metadata").write_bytes(data[:size])
        with pytest.raises(IncompleteCheckpointError, match="cut short"):
            shardflow.inspect(copy)
    (copy / ".metadata").write_bytes(data[:2] + b"\xff" + data[3:])
    with pytest.raises(shardflow.CheckpointError, match="malformed") as caught:
        shardflow.inspect(copy)
    assert not isinstance(caught.value, IncompleteCheckpointError)
