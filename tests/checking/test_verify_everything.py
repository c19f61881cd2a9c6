"""`verify` compares all that both sides store, says what it did not compare, and does so in either order."""

import argparse
import copy
import itertools
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import shardflow
from shardflow.cli.verify import show
from tests.support import cases, damage, dcp, megatron, rank_files
from tests.support.cases import edited, model_file, optimizer_file, root_of


def report(*sides, **options):
    try:
        return shardflow.verify(*sides, **options)
    except shardflow.CheckpointError as error:
        assert error.report, error
        return error.report


def answer(first, second, **options):
    """The report, which must say the same with the arguments swapped."""
    both = report(first, second, **options), report(second, first, **options)
    found = [[(one.name, one.role, one.elements, one.first, one.largest) for one in r.differences] for r in both]
    said = [(r.equal, r.complete, r.tensors, r.size, r.not_compared, r.notes) for r in both]
    assert found[0] == found[1]
    assert said[0] == said[1]
    return both[0]


def names(items):
    return [item.name for item in items]


def run_state():
    torch.manual_seed(1)
    state = dcp.training_state()
    return state | {
        "ema": {name: tensor * 0.9 for name, tensor in state["model"].items() if tensor.is_floating_point()},
        "lr_scheduler": {"last_epoch": 2, "base_lrs": [0.1, 0.2], "kind": "cosine"},
        "step": 2,
        "best": (0.5, torch.randn(3)),
        "args": argparse.Namespace(seed=7, scale=torch.randn(2)),
    }


def places(tree, path=()):
    """The key path of every tensor, number, flag and text in a tree, but for the lists of the groups' members."""
    tree = vars(tree) if isinstance(tree, argparse.Namespace) else tree
    if isinstance(tree, dict | list | tuple):
        for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
            if key != "params":
                yield from places(value, (*path, key))
    elif isinstance(tree, int | float | str) or (isinstance(tree, torch.Tensor) and tree.numel()):
        yield path


def changed(tree, path, choose):
    """A copy in which one value, or one element of a tensor, is another."""
    if not path and isinstance(tree, torch.Tensor):
        flat = tree.detach().clone().reshape(-1)
        flat[choose.randrange(flat.numel())] += 1
        return flat.reshape(tree.shape)
    if not path:
        return not tree if isinstance(tree, bool) else tree + type(tree)(1)
    if isinstance(tree, list | tuple):
        return type(tree)(changed(item, path[1:], choose) if at == path[0] else item for at, item in enumerate(tree))
    result = copy.copy(tree)
    entries = vars(result) if isinstance(tree, argparse.Namespace) else result
    entries[path[0]] = changed(entries[path[0]], path[1:], choose)
    return result


def save_torch(state, path):
    torch.save(state, path.with_suffix(".pt"))
    return path.with_suffix(".pt")


@pytest.mark.parametrize(("save", "count"), [(save_torch, 200), (dcp.save, 8)])
def test_any_one_changed_value_of_a_state_dict_differs(save, count, tmp_path):
    state, choose = run_state(), random.Random(0)
    original = save(state, tmp_path / "original")
    same = answer(original, save(state, tmp_path / "same"))
    assert same.equal and same.complete and same.not_compared == ()
    paths = list(places(state))
    for number, path in enumerate(choose.sample(paths, min(count, len(paths)))):
        assert not report(original, save(changed(state, path, choose), tmp_path / str(number))).equal, path
    more = save(state | {"unknown": {"table": torch.ones(3)}}, tmp_path / "more")
    assert names(answer(original, more).differences) == ["unknown.table"]


@pytest.mark.parametrize("count", [3, pytest.param(40, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "original",
    [
        megatron.CASES / "qwen3_moe_ep2_dp2/checkpoint",
        megatron.CASES / "legacy_qwen2_tp2_pp2/checkpoint",
        rank_files.actor_of(rank_files.FLAT),
        rank_files.actor_of(rank_files.FSDP2),
        rank_files.CASES / "titan_qwen3_moe_hf_shards/checkpoint/step-3/sharded",
    ],
    ids=["megatron", "megatron-legacy", "fsdp1", "fsdp2", "safetensors_shards"],
)
def test_any_one_changed_value_in_the_ranks_files_is_noticed(original, count, tmp_path):
    twin = shutil.copytree(original, tmp_path / "twin")
    assert answer(original, twin).equal
    places = list(damage.stored_values(twin))
    for place in random.Random(0).sample(places, min(count, len(places))):
        with damage.changed_value(*place), pytest.raises(shardflow.CheckpointError) as noticed:
            shardflow.verify(original, twin)
        assert "CRC" not in str(noticed.value)


def test_any_one_changed_value_of_an_export_differs(tmp_path):
    out, choose = tmp_path / "out", random.Random(0)
    shardflow.export(root_of("z2_bf16_dp3"), out, with_optimizer=True)
    twin = shutil.copytree(out, tmp_path / "twin")
    for path in twin.rglob("*.safetensors"):
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        for name in choose.sample(sorted(tensors), 5):
            save_file(changed(tensors, (name,), choose), path)
            assert not report(out, twin).equal, name
        save_file(tensors | {"unknown": torch.ones(2)}, path)
        found = answer(out, twin)
        assert not found.equal and "unknown" in repr(found)
        save_file(tensors, path)
    assert answer(out, twin).equal


@pytest.mark.parametrize(
    "layout",
    [{"dp": 2, "zero_stage": 3}, pytest.param({"format": "universal"}, marks=pytest.mark.slow), {"format": "dcp"}],
)
def test_any_one_changed_value_of_deepspeeds_client_state_differs(layout, tmp_path):
    root, tag = cases.copy_of("z2_bf16_dp3", tmp_path)
    client = {key: value for key, value in run_state().items() if key not in ("model", "optimizer", "step")}
    client["ema"] = dict(itertools.islice(client["ema"].items(), 2))
    with edited(model_file(tag)) as saved:
        saved |= client
    shardflow.reshape(root, tmp_path / "out", **layout)
    same, choose = answer(root, tmp_path / "out"), random.Random(0)
    assert same.equal and same.complete
    for path in places(client):
        with edited(model_file(tag)) as saved:
            saved |= changed(client, path, choose)
        (found,) = report(root, tmp_path / "out").differences
        assert found.name.startswith(path[0])
    with edited(model_file(tag)) as saved:
        saved |= client | {"unknown": torch.ones(3)}
    found = answer(root, tmp_path / "out")
    assert "unknown" in names(found.differences + found.not_compared) and not (found.equal and found.complete)


def test_every_pair_of_formats_agrees_in_either_order(tmp_path):
    source = root_of("z2_bf16_dp2_frozen_buffers")
    jobs = {
        "zero3": ("reshape", {"dp": 3, "zero_stage": 3}),
        "universal": ("reshape", {"format": "universal"}),
        "dcp": ("reshape", {"format": "dcp", "model_prefix": "app.net", "optimizer_prefix": "app.optim"}),
        "torch": ("export", {"format": "torch", "with_optimizer": True}),
        "bf16": ("export", {"dtype": "bf16"}),
    }
    for name, (verb, options) in jobs.items():
        getattr(shardflow, verb)(source, tmp_path / name, **options)
    for first, second in itertools.combinations([source, *(tmp_path / name for name in jobs)], 2):
        found = answer(first, second)
        assert found.equal, (first, second)
        assert found.complete or second.name in ("torch", "bf16")
        assert not found.complete or second.name != "bf16"
    for name in jobs:
        assert not answer(root_of("z2_bf16_dp3"), tmp_path / name).equal


@pytest.mark.parametrize(("value", "equal"), [(1.001, True), (1e-7, True), (1.004, False)])
def test_two_types_of_one_width_compare_alike_in_either_order(value, equal, tmp_path):
    """Each may be the cast of the other: bf16 has fewer digits, and fp16 less range."""
    half = torch.tensor([value]).half() if value > 1 else torch.tensor([value]).bfloat16().half()
    save_file({"w": half}, tmp_path / "a.safetensors")
    save_file({"w": torch.tensor([value if equal else 1.02]).bfloat16()}, tmp_path / "b.safetensors")
    assert answer(tmp_path / "a.safetensors", tmp_path / "b.safetensors").equal is equal


def test_an_export_is_never_just_equal_to_a_checkpoint_that_holds_more(tmp_path, capsys):
    source = save_torch(run_state(), tmp_path / "run")
    shardflow.export(source, tmp_path / "out", exclude=["bias"])
    found = answer(source, tmp_path / "out")
    assert found.equal and not found.complete
    tensors = {one.name for one in found.not_compared if one.tensor}
    assert {"ema.0.weight", "exp_avg/0.weight", "1.bias", "best.1", "args.scale"} <= tensors
    assert {"step", "lr_scheduler.kind", "lr"} <= set(names(found.not_compared)) - tensors
    show(found)
    headline, *notes = capsys.readouterr().out.splitlines()
    assert "some tensors were not compared" in headline and "under ema" in " ".join(notes)


def test_an_export_that_was_rounded_without_being_asked_to_differs(tmp_path):
    shardflow.export(root_of("z3_fp32_dp2"), tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    name = next(name for name, tensor in weights.items() if not torch.equal(tensor, tensor.bfloat16().float()))
    save_file(weights | {name: weights[name].bfloat16()}, tmp_path / "model.safetensors")
    assert names(answer(root_of("z3_fp32_dp2"), tmp_path).differences) == [name]


def test_moments_that_cannot_be_read_as_an_optimizer_are_compared(tmp_path):
    model, optimizer = dcp.trained()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}  # By position, without names.
    other = changed(state, ("optimizer", "state", 1, "exp_avg"), random.Random(0))
    one, two = save_torch(state, tmp_path / "one"), save_torch(other, tmp_path / "two")
    assert names(answer(one, two).differences) == ["optimizer.state.1.exp_avg"]
    for name, saved in (("a", state), ("same", state), ("b", other)):  # As the Trainer saves them.
        (tmp_path / name).mkdir()
        torch.save(saved["model"], tmp_path / name / "pytorch_model.bin")
        torch.save(saved["optimizer"], tmp_path / name / "optimizer.pt")
    assert answer(tmp_path / "a", tmp_path / "same").complete
    assert ["optimizer.pt" in name for name in names(answer(tmp_path / "a", tmp_path / "b").differences)] == [True]
    (tmp_path / "same" / "optimizer.pt").unlink()
    assert not answer(tmp_path / "a", tmp_path / "same").complete


def test_zero_moments_that_cannot_be_read_are_compared_as_bytes(tmp_path):
    root, tag = cases.copy_of("z2_bf16_dp3", tmp_path)
    for rank in range(3):
        with edited(optimizer_file(tag, rank)) as saved:
            saved["optimizer_state_dict"]["base_optimizer_state"]["state"][0]["absmax"] = torch.full((5,), rank / 2)
    twin = shutil.copytree(root, tmp_path / "twin")
    assert answer(root, twin).equal and answer(root, twin).complete
    assert not answer(root, root_of("z2_bf16_dp3")).complete
    with edited(optimizer_file(tag, 2)) as saved:
        saved["optimizer_state_dict"]["base_optimizer_state"]["state"][0]["absmax"][4] = 7
    (found,) = answer(root, twin).differences
    assert found.name.endswith("absmax") and found.first == (4,)


def test_an_unknown_tensor_in_an_optimizer_file_is_noticed(tmp_path):
    root, tag = cases.copy_of("z2_bf16_dp3", tmp_path)
    for rank in range(3):
        with edited(optimizer_file(tag, rank)) as saved:
            saved["shadow"] = torch.arange(7.0)
    found = answer(root, root_of("z2_bf16_dp3"))
    assert not found.complete and [one.name for one in found.not_compared if one.tensor] == ["optim_states.shadow"]


def test_what_an_export_for_transformers_has_no_use_for_is_listed(tmp_path):
    case = "llama_z3_bf16_dp2_hf"
    extra = "model.layers.0.self_attn.rotary_emb.inv_freq"
    save_file(cases.expected(case, "fp32") | {extra: torch.rand(2)}, tmp_path / "model.safetensors")
    config = next((cases.DATA / case).rglob("config.json"))
    shardflow.export(tmp_path / "model.safetensors", tmp_path / "hf", hf="llama", model_config=config)
    found = answer(tmp_path / "model.safetensors", tmp_path / "hf")
    assert found.equal and [one.name for one in found.not_compared if one.tensor] == [extra]


def test_the_files_beside_a_checkpoint_are_compared(tmp_path):
    source = shutil.copytree(root_of("hf_trainer_z3_bf16_dp2"), tmp_path / "source")
    torch.save({"last_epoch": 4}, source / "scheduler.pt")
    shardflow.reshape(source, tmp_path / "out", dp=2, zero_stage=2)
    assert answer(source, tmp_path / "out").equal
    torch.save({"last_epoch": 5}, source / "scheduler.pt")
    torch.save({"w": torch.ones(2)}, source / "ema.pt")
    found = answer(source, tmp_path / "out")
    assert names(found.differences) == ["scheduler.pt"] and "ema.pt" in names(found.not_compared) and not found.complete


@pytest.mark.parametrize("case", ["pipe_z1_bf16opt_pp2_tp2_dp2", "megatron_z1_fp32_tp2_dp2", "moe_z1_bf16_ep2_dp4"])
def test_what_a_reshape_rewrites_is_no_difference(case, tmp_path):
    shardflow.reshape(root_of(case), tmp_path, dp=3, **({"ep": 1} if "moe" in case else {"tp": 1}))
    assert answer(root_of(case), tmp_path).equal


def test_a_copy_of_an_export_that_lost_its_optimizer_differs(tmp_path):
    shardflow.export(root_of("z2_bf16_dp3"), tmp_path / "model", with_optimizer=True)
    shutil.rmtree(shutil.copytree(tmp_path / "model", tmp_path / "copy") / "optimizer")
    assert names(answer(tmp_path / "model", tmp_path / "copy").differences) == ["optimizer"]
    assert all(name.startswith("optimizer/") for name in names(report(tmp_path / "copy").differences))
    assert not report(tmp_path / "copy").equal


@pytest.mark.parametrize("repair", ["restored", "removed"])
def test_a_checkpoint_that_a_migration_left_out_is_reported_until_that_is_settled(repair, tmp_path):
    (source, tag), out = cases.copy_of("z2_bf16_dp3", tmp_path), tmp_path / "out"
    older = shutil.copytree(tag, source / "global_step1")
    damage.cut(model_file(older))
    (source / "notes.txt").write_text("first")
    with pytest.raises(shardflow.CheckpointError):
        shardflow.migrate(source, out)
    (source / "notes.txt").write_text("and second")
    shardflow.migrate(source, out, tag=tag.name)
    assert names(report(out).differences) == ["global_step1"]
    assert report(out, tag=tag.name).equal
    found = answer(source, out)
    assert found.equal and not found.complete and "global_step1" in names(found.not_compared)
    shutil.rmtree(older)
    if repair == "restored":
        shutil.copytree(tag, older)
    shardflow.migrate(source, out)
    assert report(out).equal and answer(source, out).complete


@pytest.mark.parametrize("case", ["z3_fp32_dp2", "megatron_z1_fp32_tp2_dp2"])
def test_the_other_ranks_tensors_are_compared_or_listed(case, tmp_path):
    root, tag = cases.copy_of(case, tmp_path)
    files = sorted(tag.glob("*model_states.pt"))
    for rank, file in enumerate(files):
        with edited(file) as saved:
            saved["ema"] = torch.full((3,), float(rank))
    twin = shutil.copytree(root, tmp_path / "twin")
    assert answer(root, twin).equal and answer(root, twin).complete
    shardflow.reshape(root, tmp_path / "dcp", format="dcp")
    assert any("ema" in one.name and one.tensor for one in answer(root, tmp_path / "dcp").not_compared)
    with edited(files[1]) as saved:
        saved["ema"][2] = 9
    assert [("ema" in one.name, one.first) for one in answer(root, twin).differences] == [(True, (2,))]


def test_the_loss_scale_is_compared(tmp_path):
    root, tag = cases.copy_of("v0.12.6_z2_fp16_dp3", tmp_path)
    shardflow.reshape(root, tmp_path / "out", dp=2, zero_stage=3)
    assert answer(root, tmp_path / "out").equal
    for rank in range(3):
        with edited(optimizer_file(tag, rank)) as saved:
            saved["optimizer_state_dict"]["loss_scaler"].cur_scale /= 2
    assert names(answer(root, tmp_path / "out").differences) == ["optimizer.loss_scaler.cur_scale"]


def test_the_adapter_beside_an_export_is_compared(tmp_path):
    source, file = root_of("hf_trainer_z3_bf16_dp2_lora"), tmp_path / "adapter_model.safetensors"
    shardflow.export(source, tmp_path, dtype="bf16")
    assert answer(source, tmp_path).equal
    tensors = load_file(file)
    save_file(changed(tensors, (min(tensors),), random.Random(0)), file)
    assert [(one.name, one.role) for one in answer(source, tmp_path).differences] == [(min(tensors), file.name)]
    file.unlink()
    assert names(answer(source, tmp_path).differences) == [file.name]
