"""safetensors and torch files as sources, as the real libraries save them."""

import argparse
import json
import struct

import pytest
import torch
from safetensors.torch import save_file

import shardflow
from shardflow.errors import IncompleteCheckpointError
from tests.support import cases
from tests.support.cases import assert_same_bits, files_in, load_folder, root_of


def weights():
    generator = torch.Generator().manual_seed(0)
    tensors = {f"model.layers.{i}.weight": torch.randn(5, 7, generator=generator) for i in range(4)}
    return tensors | {
        "lm_head.weight": torch.randn(3, 7, generator=generator).bfloat16(),
        "codes": torch.randn(4, 4, generator=generator).to(torch.float8_e4m3fn),
        "count": torch.tensor(7),
        "mask": torch.tensor([True, False]),
        "nothing": torch.empty(0, 3),
    }


def save_shards(folder, format, tensors):
    stem, suffix = ("model", "safetensors") if format == "safetensors" else ("pytorch_model", "bin")
    folder.mkdir(exist_ok=True)
    weight_map = {name: f"{stem}-{i % 3 + 1:05d}-of-00003.{suffix}" for i, name in enumerate(tensors)}
    for shard in set(weight_map.values()):
        part = {name: tensors[name] for name in tensors if weight_map[name] == shard}
        (save_file if format == "safetensors" else torch.save)(part, folder / shard)
    index = folder / f"{stem}.{suffix}.index.json"
    index.write_text(json.dumps({"weight_map": weight_map}))
    return index


def exported(source, tmp_path, **options):
    shardflow.export(source, tmp_path / "out", overwrite=True, **options)
    return load_folder(tmp_path / "out")


@pytest.mark.parametrize(
    ("format", "name"),
    [
        ("safetensors", "model.safetensors"),
        ("safetensors", "my weights.SAFETENSORS"),
        ("torch", "pytorch_model.bin"),
        ("torch", "epoch=3.ckpt"),
        ("torch", "best.pth.tar"),
    ],
)
def test_one_file_by_its_folder_and_by_its_path(format, name, tmp_path):
    (tmp_path / "in").mkdir()
    (save_file if format == "safetensors" else torch.save)(weights(), tmp_path / "in" / name)
    torch.save(argparse.Namespace(lr=1), tmp_path / "in" / "training_args.bin")
    for source in (tmp_path / "in", tmp_path / "in" / name):
        assert shardflow.inspect(source).format == format
        assert_same_bits(exported(source, tmp_path), weights())


@pytest.mark.parametrize("save", [save_file, torch.save])
def test_a_file_is_known_by_its_bytes_and_exports_beside_itself(save, tmp_path):
    save(weights(), tmp_path / "download")
    assert_same_bits(exported(tmp_path / "download", tmp_path), weights())


@pytest.mark.parametrize("format", ["safetensors", "torch"])
def test_shards_with_any_spelling_of_their_index_or_none(format, tmp_path):
    index = save_shards(tmp_path / "in", format, weights())
    assert_same_bits(exported(index, tmp_path), weights())
    index.write_bytes(json.dumps(json.loads(index.read_text()), indent=1).replace("\n", "\r\n").encode("utf-16"))
    assert_same_bits(exported(index.parent, tmp_path, max_shard_size=200), weights())
    index.unlink()
    assert_same_bits(exported(index.parent, tmp_path), weights())
    next(index.parent.glob("*00002-of*")).unlink()
    with pytest.raises(shardflow.CheckpointError, match="not the 3 of one save"):
        shardflow.inspect(index.parent)


@pytest.mark.parametrize("format", ["safetensors", "torch"])
def test_missing_and_damaged_shards_are_reported_at_once(format, tmp_path):
    folder = save_shards(tmp_path / "in", format, weights()).parent
    next(folder.glob("*00001-of*")).unlink()
    cut = next(folder.glob("*00003-of*"))
    cut.write_bytes(cut.read_bytes()[:-9])
    with pytest.raises(shardflow.CheckpointError, match=r"(?s)00001-of.*missing.*layers.0.weight.*00003-of.*cut short"):
        shardflow.inspect(folder)


@pytest.mark.parametrize(
    ("shard", "message"),
    [
        ("../other.safetensors", "outside its folder"),
        ("/other.safetensors", "outside its folder"),
        ("model-00002-of-00003.safetensors", "puts model.layers.0.weight in model-00002-of-00003.safetensors, which"),
        (3, "no weight_map"),
    ],
)
def test_a_wrong_index(shard, message, tmp_path):
    index = save_shards(tmp_path / "in", "safetensors", weights())
    save_file(weights(), tmp_path / "other.safetensors")
    document = json.loads(index.read_text())
    document["weight_map"]["model.layers.0.weight"] = shard
    index.write_text(json.dumps(document))
    with pytest.raises(shardflow.CheckpointError, match=message):
        shardflow.inspect(index.parent)


def entry(start, stop, dtype="U8", shape=None):
    return {"dtype": dtype, "shape": [stop - start] if shape is None else shape, "data_offsets": [start, stop]}


@pytest.mark.parametrize(
    ("header", "size", "message"),
    [
        ({"a": entry(0, 4), "b": entry(3, 8)}, 8, "b overlaps"),
        ({"a": entry(0, 4), "b": entry(5, 8)}, 8, "b follows 1 bytes of no tensor"),
        ({"a": entry(0, 4)}, 5, "bytes after its last tensor"),
        ({"a": entry(0, 4)}, 3, "cut short"),
        ({"a": entry(0, 4, "F32", [2])}, 4, r"a has 4 bytes, but \[2\] in float32 takes 8"),
        ({"a": entry(0, 4, "F4")}, 4, "a has the type 'F4'"),
        ({"a": entry(0, 4, shape=[-2, -2])}, 4, "not whole numbers"),
        ({"a": entry(0, 0, shape=[0, 2**70])}, 0, "impossible shape"),
        ({"\ud800": entry(0, 4)}, 4, "not valid Unicode"),
        ('{"a": 1, "a": 2}', 0, "lists 'a' twice"),
        ('{"a": ' + "[" * 100_000, 0, "not valid"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 60 else "",
)
def test_a_bad_safetensors_header(header, size, message, tmp_path):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    (tmp_path / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + bytes(size))
    with pytest.raises(shardflow.CheckpointError, match=f"model.safetensors: .*{message}"):
        shardflow.inspect(tmp_path)


def test_a_header_over_the_limit_is_not_read(tmp_path):
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", 100_000_001) + b"{")
        file.truncate(200_000_000)
    with pytest.raises(shardflow.CheckpointError, match="at most 100,000,000"):
        shardflow.inspect(tmp_path)


def test_views_and_shared_storages(tmp_path):
    base = torch.arange(4 * 6 * 5, dtype=torch.float32).reshape(4, 6, 5)
    views = {
        "base": base,
        "tied": base,
        "turned": base.permute(2, 0, 1),
        "stepped": base[1:, ::2, 3],
        "spread": base[2, 1].expand(3, 5),
        "narrow": base.to(torch.float8_e5m2).transpose(0, 2),
        "parameter": torch.nn.Parameter(base[3]),
    }
    torch.save(views, tmp_path / "views.pt")
    assert shardflow.inspect(tmp_path / "views.pt").aliases == {"tied": "base"}
    assert_same_bits(exported(tmp_path / "views.pt", tmp_path), views)
    halved = {name: view if name == "narrow" else view.half() for name, view in views.items()}
    assert_same_bits(exported(tmp_path / "views.pt", tmp_path, dtype="fp16"), halved)


def test_a_cast_that_overflows_names_the_tensor(tmp_path):
    save_file({"fine": torch.ones(2), "large": torch.tensor([1.0, 7e4])}, tmp_path / "a.safetensors")
    with pytest.raises(shardflow.CheckpointError, match="large holds 70000"):
        exported(tmp_path / "a.safetensors", tmp_path, dtype="fp16")


def test_a_flipped_bit_in_a_torch_file_is_found(tmp_path):
    path, tensor = tmp_path / "a.pt", weights()["model.layers.2.weight"]
    torch.save(weights(), path)
    data = bytearray(path.read_bytes())
    data[data.index(tensor.numpy().tobytes()) + 9] ^= 1
    path.write_bytes(data)
    with pytest.raises(shardflow.CheckpointError, match="does not match the CRC32"):
        exported(path, tmp_path)


def trained():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 3))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(4, 3)).square().sum().backward()
    optimizer.step()
    return model, optimizer


@pytest.mark.parametrize("key", ["model", "state_dict", "model_state_dict"])
def test_a_training_checkpoint_gives_its_model_and_asks_for_its_optimizer_s_names(key, tmp_path):
    model, optimizer = trained()
    path = tmp_path / "last.pt"
    torch.save({key: model.state_dict(), "optimizer": optimizer.state_dict(), "step": 1}, path)
    assert_same_bits(exported(path, tmp_path), model.state_dict())
    with pytest.raises(shardflow.CheckpointError, match=r"(?s)by position.*--param-groups"):
        exported(path, tmp_path, with_optimizer=True)
    parameters = dict(model.named_parameters())
    (tmp_path / "groups.json").write_text(json.dumps([{"params": list(parameters)}]))
    exported(path, tmp_path, with_optimizer=True, param_groups=tmp_path / "groups.json")
    moments = {f"{k}/{n}": optimizer.state[p][k] for n, p in parameters.items() for k in ("exp_avg", "exp_avg_sq")}
    assert_same_bits(load_folder(tmp_path / "out" / "optimizer"), moments)


def test_other_tensors_beside_the_model_are_named_and_can_be_picked(tmp_path):
    path, ema = tmp_path / "last.pt", {"w": torch.ones(2)}
    torch.save({"model": {"w": torch.zeros(2)}, "ema": ema}, path)
    assert "under ema" in shardflow.inspect(path).warnings[0]
    assert_same_bits(exported(path, tmp_path, source_model_prefix="ema"), ema)
    assert sorted(exported(path, tmp_path, source_model_prefix="")) == ["ema.w", "model.w"]
    with pytest.raises(shardflow.CheckpointError, match=r"no key under 'net'. It has: model.w, ema.w"):
        exported(path, tmp_path, source_model_prefix="net")


def looped():
    value = {"w": torch.ones(2)}
    value["again"] = value
    return value


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (weights, {"_use_new_zipfile_serialization": False}, "old non-zip format; load it and save it again"),
        (lambda: torch.nn.Linear(2, 2), {}, r"whole torch.nn.modules.linear.Linear; .* state_dict\(\)"),
        (lambda: {"w": torch.ones(2), "s": torch.eye(2).to_sparse()}, {}, "not plain dense ones: s"),
        (lambda: {"epoch": 3}, {}, "no model's tensors, only: epoch"),
        (lambda: {"a.b": torch.ones(1), "a": {"b": torch.ones(1)}}, {}, "both named a.b"),
        (lambda: {"w": torch.ones(1).expand(2**40)}, {}, "w expands 4 B"),
        (looped, {}, "holds itself"),
    ],
)
def test_a_torch_file_that_is_not_a_state_dict(make, options, message, tmp_path):
    torch.save(make(), tmp_path / "pytorch_model.bin", **options)
    with pytest.raises(shardflow.CheckpointError, match=message):
        shardflow.inspect(tmp_path)


@pytest.mark.parametrize(("format", "size"), [("safetensors", "5GB"), ("safetensors", 3000), ("torch", 3000)])
def test_an_export_reads_back_with_its_optimizer(format, size, tmp_path):
    case = "z3_bf16_dp3_frozen_buffers"
    shardflow.export(root_of(case), tmp_path / "first", format=format, max_shard_size=size, with_optimizer=True)
    info, source = shardflow.inspect(tmp_path / "first"), shardflow.inspect(root_of(case))
    assert (info.format, info.param_groups, info.optimizer_steps) == (format, source.param_groups, (3,))
    found = exported(tmp_path / "first", tmp_path, with_optimizer=True)
    del found["lm_head.weight"]
    assert_same_bits(found, cases.expected(case, "fp32", "frozen", "buffer"))
    moments = {f"{k}/{name}": t for k in ("exp_avg", "exp_avg_sq") for name, t in cases.expected(case, k).items()}
    assert_same_bits(load_folder(tmp_path / "out" / "optimizer"), moments)
    assert "optimizer/param_groups.json" in files_in(tmp_path / "out")


def test_an_unknown_format_lists_what_was_found_and_what_is_supported(tmp_path):
    (tmp_path / "model.gguf").write_bytes(b"GGUF" * 9)
    (tmp_path / "logs").mkdir()
    formats = r".*universal.*deepspeed.*dcp.*safetensors.*torch"
    with pytest.raises(shardflow.CheckpointError, match=rf"(?s)only: logs/, model.gguf{formats}"):
        shardflow.inspect(tmp_path)
    with pytest.raises(shardflow.CheckpointError, match=rf"(?s)model.gguf is a file in no known format{formats}"):
        shardflow.inspect(tmp_path / "model.gguf")


def test_several_sets_of_weights_are_listed(tmp_path):
    for name in ("a", "b"):
        save_file(weights(), tmp_path / f"{name}.safetensors")
    with pytest.raises(shardflow.CheckpointError, match=r"several sets of weights: a.safetensors, b.safetensors"):
        shardflow.inspect(tmp_path)


@pytest.mark.parametrize("name", ["model.safetensors", "transposed.pt"])
def test_a_tie_is_refused_if_one_value_differs_anywhere(name, tmp_path):
    embedding = torch.randn(9000, 64, generator=torch.Generator().manual_seed(0))

    def ties(head):
        if name.endswith(".pt"):
            torch.save({"embedding": embedding, "head": head.T.contiguous().T}, tmp_path / name)
        else:
            save_file({"embedding": embedding, "head": head}, tmp_path / name)
        return shardflow.inspect(tmp_path / name, tie=["head=embedding"]).aliases

    assert ties(embedding.clone()) == {"head": "embedding"}
    for row in (300, 8800):
        head = embedding.clone()
        head[row, 7] += 1
        with pytest.raises(shardflow.CheckpointError, match="different values"):
            ties(head)


def test_the_name_that_safetensors_reserves_is_refused(tmp_path):
    torch.save({"__metadata__": torch.ones(2)}, tmp_path / "model.pt")
    with pytest.raises(shardflow.CheckpointError, match="cannot hold a tensor named __metadata__"):
        shardflow.export(tmp_path / "model.pt", tmp_path / "out")


def test_a_module_that_is_named_like_training_state_is_not_lost(tmp_path):
    flat = {"body.weight": torch.ones(2), "optimizer.net.weight": torch.ones(3), "scaler.weight": torch.ones(4)}
    torch.save(flat, tmp_path / "flat.pt")
    shardflow.export(tmp_path / "flat.pt", tmp_path / "flat")
    assert_same_bits(load_folder(tmp_path / "flat"), flat)
    torch.save({"body": {"weight": torch.ones(2)}, "scaler": {"weight": torch.ones(4)}}, tmp_path / "nested.pt")
    (warning,) = shardflow.export(tmp_path / "nested.pt", tmp_path / "nested").warnings
    assert "leaves out the other tensors, under scaler" in warning


def test_an_index_or_a_header_that_is_cut_anywhere_is_incomplete(tmp_path):
    shardflow.export(root_of("z2_bf16_dp3"), tmp_path, max_shard_size="4kB")
    for path in (tmp_path / "model.safetensors.index.json", min(tmp_path.glob("model-*"))):
        data = path.read_bytes()
        for size in (0, 1, 8, 9, data.index(b"}") + 1, len(data) // 2, len(data) - 2):
            path.write_bytes(data[:size])
            with pytest.raises(IncompleteCheckpointError):
                shardflow.inspect(tmp_path)
        path.write_bytes(data)
