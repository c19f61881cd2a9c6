"""Every stored key is carried, computed or dropped for a reason, or the job is refused."""

import json
import random
import re
import shutil

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

import shardflow
from shardflow.checkpoint import tiling
from shardflow.checkpoint.footprints import footprint
from shardflow.checkpoint.model import Role, Tensor
from shardflow.checkpoint.pieces import Whole
from shardflow.conversion import exported
from shardflow.conversion.account.folding import Line, entries
from shardflow.formats.dcp import writer as dcp_writer
from shardflow.formats.hub import writer as hub_writer
from shardflow.transforms.renaming import Origin, renamed
from tests.support import cases, dcp, megatron, rank_files
from tests.support.paths import TESTS

ZERO2, ZERO3 = "z2_bf16_dp2_frozen_buffers", "z3_bf16_dp3_frozen_buffers"
TARGETS = [
    (shardflow.export, {}),
    (shardflow.export, {"with_optimizer": True}),
    (shardflow.reshape, {"dp": 2}),
    (shardflow.reshape, {"format": "dcp"}),
    (shardflow.reshape, {"format": "deepspeed", "dp": 3}),
    (shardflow.reshape, {"format": "universal"}),
]


def fates(result, part):
    return {entry.fate for entry in result.account if part in entry.keys}


def linear():
    return {"fc.weight": torch.arange(12.0).view(3, 4), "fc.bias": torch.arange(3.0)}


def plant(tree, tensor, chance):
    """Put the tensor into one of the tree's dicts."""
    dicts = [tree]
    for node in dicts:
        dicts += [value for value in node.values() if isinstance(value, dict)] if len(dicts) < 8 else []
    chance.choice(dicts)["stranger"] = tensor


def with_stranger(format, folder, tensor, chance):
    if format in ("zero2", "zero3", "universal"):
        if format == "universal":
            root = shutil.copytree(TESTS / "data" / "stored" / "universal-1", folder / "source")
        else:
            root, _ = cases.copy_of(ZERO2 if format == "zero2" else ZERO3, folder)
        kind, seed = chance.choice(["*model_states.pt", "*optim*_state*.pt"]), chance.random()
        for path in root.rglob(kind):
            with cases.edited(path) as saved:
                where = random.Random(seed).choice([saved, saved.get("module", saved.get("optimizer_state_dict"))])
                (saved if where is None else where)["stranger"] = tensor
        return root
    if format == "megatron":
        root = shutil.copytree(megatron.CASES / "qwen2_tp2_fully_reshardable" / "checkpoint", folder / "source")
        key = chance.choice(["stranger", "decoder.stranger", "optimizer.stranger", "optimizer.state.stranger.weight"])
        dcp.add_tensor(root / "iter_0000003", key, tensor)
        return root
    if format == "verl":
        root = shutil.copytree(rank_files.actor_of(rank_files.FSDP2), folder / "source")
        for path in root.glob(chance.choice(["model_*.pt", "optim_*.pt", "extra_state_*.pt"])):
            torch.save(torch.load(path, weights_only=False) | {"stranger": tensor}, path)
        return root
    if format == "safetensors_shards":
        root = shutil.copytree(
            rank_files.CASES / "titan_qwen3_moe_hf_shards/checkpoint/step-3/sharded", folder / "source"
        )
        with safe_open(path := chance.choice(sorted(root.iterdir())), "pt") as file:
            held, metadata = {name: file.get_tensor(name).clone() for name in list(file.keys())}, file.metadata()
        offsets = json.loads(metadata["DCP_SHARDING_INFO"]) | {"stranger": {"saved_offsets": [0]}}
        save_file(held | {"stranger": tensor}, path, metadata | {"DCP_SHARDING_INFO": json.dumps(offsets)})
        return root
    if format == "safetensors":
        save_file(linear() | {"stranger": tensor}, folder / "model.safetensors")
        return folder / "model.safetensors"
    state = dcp.training_state()
    plant(state, tensor, chance)
    if format == "dcp":
        return dcp.save(state, folder / "source")
    torch.save(state, folder / "state.pt")
    return folder / "state.pt"


@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (0, 2, 3))])
@pytest.mark.parametrize(
    "format", ["zero2", "zero3", "universal", "dcp", "torch", "safetensors", "megatron", "verl", "safetensors_shards"]
)
def test_an_unknown_tensor_is_carried_or_reported_or_refused(format, seed, tmp_path):
    chance = random.Random(f"{format} {seed}")
    tensor = torch.tensor([chance.random() for _ in range(chance.randint(3, 9))])
    source, converted = with_stranger(format, tmp_path, tensor, chance), 0
    for number, (verb, options) in enumerate(TARGETS):
        try:
            result = verb(source, tmp_path / str(number), **options)
        except (shardflow.CheckpointError, shardflow.UsageError):
            assert not (tmp_path / str(number)).exists()
            continue
        converted += 1
        written = b"".join(cases.files_in(tmp_path / str(number)).values())
        held = sum(value.numpy().tobytes() in written for value in tensor)  # Ranks may each hold some.
        assert (fates(result, "stranger"), held) in [({"carried"}, len(tensor)), ({"dropped"}, 0)], options
        assert held or result.left_out
    assert converted


@pytest.mark.parametrize(
    ("source", "options"),
    [
        (megatron.CASES / "qwen3_dp3_buckets/checkpoint", {}),
        (megatron.CASES / "legacy_qwen2_tp2_pp2/checkpoint", {}),
        (rank_files.actor_of(rank_files.FLAT), {}),
        (rank_files.actor_of(rank_files.FLAT), {"working_weights": True}),
        (cases.root_of(ZERO2), {"working_weights": True}),
    ],
)
def test_an_optimizer_that_an_export_does_not_open_is_said_to_be_left_out(source, options, tmp_path):
    assert "optim" in " ".join(shardflow.export(source, tmp_path, **options).left_out)
    found = shardflow.verify(source, tmp_path)
    assert any(one.tensor and re.search("optim|exp_avg", one.name) for one in found.not_compared)


@pytest.mark.parametrize("case", [ZERO2, ZERO3, "llama_autotp_z1_bf16_tp2_dp2"])
@pytest.mark.parametrize("fault", ["tensor", "rows"])
def test_a_transform_that_loses_values_is_refused(case, fault, tmp_path, monkeypatch):
    def faulty(checkpoint, *_):
        tensors = checkpoint.state_dict()
        victim = next(name for name, tensor in tensors.items() if len(tensor.shape) == 2 and "emb" not in name)
        origins = {name: Origin((name,)) for name in tensors if name != victim}
        if fault == "rows":
            origins[victim] = Origin((victim,), lambda given: tiling.narrow(given[victim], 0, 0, 1))
        return renamed(checkpoint, origins, {})

    monkeypatch.setattr(exported, "rename", faulty)
    with pytest.raises(shardflow.CheckpointError, match="would lose") as refusal:
        shardflow.export(cases.root_of(case), tmp_path / "out")
    assert ("(in part)" in str(refusal.value)) == (fault == "rows")
    assert not (tmp_path / "out").exists()


def test_a_writer_that_loses_moments_or_a_file_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(dcp_writer, "_optimizer", lambda source: {})
    with pytest.raises(shardflow.CheckpointError, match=r"would lose.*exp_avg/"):
        shardflow.reshape(cases.root_of(ZERO3), tmp_path, format="dcp")
    monkeypatch.setattr(hub_writer, "add_safetensors", lambda builder, path, *_: builder.add_file(path, b"{}"))
    with pytest.raises(shardflow.CheckpointError, match=r"would lose.*master/"):
        shardflow.export(cases.root_of(ZERO3), tmp_path)


def test_the_manifest_and_a_dry_run_have_the_same_account(tmp_path):
    weights = {f"layers.{n}.{kind}": torch.full((2, 2), n + 0.1) for n in range(12) for kind in ("up", "down")}
    torch.save({"model": weights, "ema": {"w": torch.ones(3)}, "step": 4}, tmp_path / "run.pt")
    options = {"exclude": ["down"], "rename": ["layers.=h."], "dtype": "bf16"}
    planned = shardflow.export(tmp_path / "run.pt", tmp_path / "out", dry_run=True, **options)
    result = shardflow.export(tmp_path / "run.pt", tmp_path / "out", **options)
    saved = json.loads((tmp_path / "out" / "shardflow-manifest.json").read_text())["account"]
    assert saved == [vars(entry) for entry in planned.account] == [vars(entry) for entry in result.account]
    assert [tuple(entry.values()) for entry in saved] == [
        ("model.layers.{0..11}.down", 12, "dropped", "--exclude matches it", None),
        ("ema.w", 1, "dropped", "an export holds only the model's tensors", None),
        ("step", 1, "dropped", "an export holds only the model's tensors", None),
        ("model.layers.{0..11}.up", 12, "computed", "it is cast to bfloat16", "h.{0..11}.up"),
    ]
    assert result.left_out == ("layers.{0..11}.down", "ema", "the trainer's counters and settings")


def test_an_account_stays_short():
    experts = (Line(f"layers.{n}.experts.{e}.w", "carried") for n in range(60) for e in range(256))
    found = entries([*experts, *(Line(f"w{n}", "carried") for n in range(1000))])
    assert (found[0].keys, len(found)) == ("layers.{0..59}.experts.{0..255}.w", 201)
    assert sum(entry.count for entry in found) == 60 * 256 + 1000


@pytest.mark.parametrize("seed", range(40))
def test_a_footprint_is_the_elements_that_numpy_picks(seed):
    chance, places = random.Random(seed), np.arange(360).reshape(6, 60)
    tensor = Tensor("w", Role.WEIGHT, "uint8", places.shape, Whole(0, 0))
    for _ in range(3):
        axis = chance.randrange(2)
        start, stop = sorted(chance.sample(range(places.shape[axis] + 1), 2))
        tensor, places = tiling.narrow(tensor, axis, start, stop), places.take(range(start, stop), axis)
        places = places.reshape(chance.choice([n for n in range(1, 13) if places.size % n == 0]), -1)
        tensor = tiling.view(tensor, places.shape)
    found = [at for one in footprint(tensor.pieces, "uint8", tensor.shape) for at in range(one.start, one.stop)]
    assert sorted(found) == sorted(places.ravel())


@pytest.mark.parametrize("key", ["ema", "ema_optimizer", "swa_model", "teacher"])
@pytest.mark.parametrize("format", ["dcp", "torch"])
def test_only_the_model_of_a_flat_state_dict_is_exported(format, key, tmp_path):
    others = {key: {name: tensor + 1 for name, tensor in linear().items()}, "fc.weight.exp_avg": torch.ones(3, 4)}
    state = linear() | others | {"cuda_rng_state": torch.get_rng_state()}
    source = tmp_path / "source.pt"
    dcp.save(state, source) if format == "dcp" else torch.save(state, source)
    assert key in shardflow.export(source, tmp_path / "out").left_out
    cases.assert_same_bits(cases.load_folder(tmp_path / "out"), linear())


@pytest.mark.parametrize("case", [ZERO2, ZERO3])
def test_averaged_weights_in_client_state(case, tmp_path):
    root, tag = cases.copy_of(case, tmp_path)
    for path in tag.glob("*model_states.pt"):
        with cases.edited(path) as saved:
            saved["ema"] = {"decay": 0.9, "shadow": linear()}
            saved["parts"] = {"fc.weight": torch.full((4,), float(len(list(tmp_path.glob("seen*")))))}
            (tmp_path / f"seen{path.name}").touch()
    assert "ema" in shardflow.export(root, tmp_path / "plain").left_out
    shardflow.export(root, tmp_path / "ema", source_model_prefix="ema.shadow")
    cases.assert_same_bits(cases.load_folder(tmp_path / "ema"), linear())
    with pytest.raises(shardflow.CheckpointError, match="no state dict under 'emma'"):
        shardflow.export(root, tmp_path / "typo", source_model_prefix="emma")
    if case == ZERO3:
        with pytest.raises(shardflow.CheckpointError, match="only its own part"):
            shardflow.export(root, tmp_path / "parts", source_model_prefix="parts")


def saved_at(root, *paths):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (save_file if path.endswith("safetensors") else torch.save)(linear(), root / path)
    return root


@pytest.mark.parametrize(
    ("given", "other", "named"),
    [
        ("actor", "actor/pytorch_model_1.bin", "pytorch_model_1.bin"),
        ("actor", "actor/adapter_model.safetensors", "adapter_model.safetensors"),
        ("actor", "actor/value_head/head.pt", "value_head/"),
        ("actor", "critic/model.safetensors", "../critic/"),
    ],
)
def test_a_second_model_beside_the_checkpoint_is_named(given, other, named, tmp_path):
    root = saved_at(tmp_path / "run", "actor/model.safetensors", other)
    result = shardflow.export(root / given, tmp_path / "out")
    assert result.left_out == (named,)
    assert any(named in warning for warning in result.warnings)


@pytest.mark.parametrize("other", ["b", "b/checkpoints/step-1"])
def test_a_root_with_several_runs_is_refused_with_their_list(other, tmp_path):
    root = saved_at(tmp_path / "runs", f"{other}/model.safetensors")
    dcp.save({"model": {"w": torch.ones(2)}}, root / "a")
    with pytest.raises(shardflow.CheckpointError, match=f"--tag: a, {other}"):
        shardflow.export(root, tmp_path / "out")
    shardflow.export(root, tmp_path / "out", tag=other)
    cases.assert_same_bits(cases.load_folder(tmp_path / "out"), linear())


@pytest.mark.parametrize(
    "paths",
    [
        ["model-00001-of-00002.safetensors"],
        ["pytorch_model-00002-of-00002.bin"],
        ["consolidated.00.pth", "consolidated.01.pth"],
        ["weights_rank0.pt", "weights_rank1.pt"],
        ["weights_world_size_2_rank_0.pt"],
        ["tp_rank_00/weights.pt", "tp_rank_01/weights.pt"],
    ],
)
def test_one_shard_is_not_the_model(paths, tmp_path):
    with pytest.raises(shardflow.CheckpointError, match="one part of a sharded checkpoint"):
        shardflow.export(saved_at(tmp_path / "run", *paths) / paths[0], tmp_path / "out")


def test_a_file_that_an_index_lists_among_others_is_not_the_model(tmp_path):
    saved_at(tmp_path, "first.safetensors", "second.safetensors")
    index = {"weight_map": {"fc.weight": "first.safetensors", "fc.bias": "second.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(shardflow.CheckpointError, match="lists it among 2 files"):
        shardflow.inspect(tmp_path / "first.safetensors")
