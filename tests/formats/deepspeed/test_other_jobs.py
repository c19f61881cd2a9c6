"""Jobs other than one engine with torch's Adam: other optimizers, several engines, and sequence parallelism."""

import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

import shardflow
from shardflow.errors import CheckpointError
from tests.support.paths import TESTS
from tests.support.synthetic import Model, Settings

REPORTED = TESTS / "data" / "reported"
NESTED = "__bnb_optimizer_quant_state__"
SHAPES = [[(37, 41), (5,), (29, 23)], [(1301,)]]


def rewrite(root, change):
    """Call `change(rank, optimizer)` on the inner optimizer of each rank's file."""
    for path in root.glob("*/*optim_states.pt"):
        saved = torch.load(path, weights_only=False)
        outer = saved["optimizer_state_dict"]
        change(int(path.name.split("_")[4]), outer.get("base_optimizer_state") or outer["optimizer_state_dict"])
        torch.save(saved, path)
    return root


def optimizers(root):
    paths = sorted(root.glob("*/*optim_states.pt"))
    outer = [torch.load(path, weights_only=False)["optimizer_state_dict"] for path in paths]
    return [saved.get("base_optimizer_state") or saved["optimizer_state_dict"] for saved in outer]


def assert_masters(folder, expected):
    found = load_file(folder / "model.safetensors")
    assert found.keys() == expected.keys()
    assert all(torch.equal(found[name], expected[name]) for name in expected)


def assert_state(root, model, settings, keys):
    """`keys` maps each state in the files to the model's role with its values."""
    found = optimizers(root)
    assert len(found) == settings.dp
    for index, (_, names) in enumerate(model.buffers(settings)):
        for key, role in keys.items():
            parts = torch.stack([saved["state"][index][key] for saved in found])
            assert torch.equal(parts, model.parts(role, names, settings)[0])


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize(
    "keys", [("state1", "state2"), ("exp_avg", "max_exp_avg_sq"), ("exp_avg",), ("z", "exp_avg_sq")], ids="+".join
)
def test_state_with_a_value_for_each_element_is_cut_anew(tmp_path, stage, keys):
    roles = dict(zip(keys, ("exp_avg", "exp_avg_sq"), strict=False))

    def change(rank, saved):
        for index, state in saved["state"].items():
            moments = {key: state[role] for key, role in roles.items()}
            saved["state"][index] = {"step": 7} | ({NESTED: moments} if "state1" in keys else moments)

    model = Model(SHAPES)
    source = rewrite(model.save(tmp_path / "in", Settings(2, stage)), change)
    shardflow.reshape(source, tmp_path / "out", dp=3, zero_stage=4 - stage)
    assert_state(tmp_path / "out", model, Settings(3, 4 - stage), roles)


@pytest.mark.parametrize(("stage", "block", "nested"), [(2, 256, True), (3, 256, False), (1, 2048, False)])
def test_8_bit_state_becomes_the_values_that_it_stands_for(tmp_path, stage, block, nested):
    """Each value is a code from its bits, times a scale that differs for every rank and block."""
    model, settings, book = Model([[(97, 101), (5,), (29, 23)]]), Settings(2, stage), torch.linspace(-1, 1, 256) ** 3
    names, values = model.groups[0], {}

    def change(rank, saved):
        codes = (saved["state"][0]["exp_avg"].view(torch.int32) % 256).to(torch.uint8)
        scales = torch.arange(-(-len(codes) // block)) / 7 + rank + 1
        values[rank] = book[codes.long()] * scales.repeat_interleave(block)[: len(codes)]
        state = {"state1": codes, "qmap1": book, "absmax1": scales}
        saved["state"][0] = {"step": 7} | ({NESTED: state} if nested else state)

    source = rewrite(model.save(tmp_path / "in", settings), change)
    stored, bits = torch.cat([values[0], values[1]]), model.parts("exp_avg", names, settings)[0].flatten()
    order = bits.argsort()
    moments = model.tensors["exp_avg"]
    model.tensors["exp_avg"] = {name: stored[order[torch.searchsorted(bits[order], moments[name])]] for name in names}
    result = shardflow.reshape(source, tmp_path / "out", dp=3)
    assert_state(tmp_path / "out", model, Settings(3, stage), {"state1": "exp_avg"})
    assert any("8-bit" in warning for warning in result.warnings)


@pytest.mark.parametrize(
    ("key", "make"),
    [
        ("RMS", lambda rank: torch.tensor(rank + 0.5)),
        ("preconditioner", lambda rank: torch.eye(3) * (rank + 1)),
        ("exp_avg_sq_row", lambda rank: torch.ones(7)),
    ],
)
def test_other_state_is_refused_by_name_and_the_weights_are_exported(tmp_path, key, make):
    model = Model(SHAPES)
    source = model.save(tmp_path / "in", Settings(2, 2))
    rewrite(source, lambda rank, saved: saved["state"][0].update({key: make(rank)}))
    with pytest.raises(CheckpointError, match=key):
        shardflow.reshape(source, tmp_path / "out", dp=3)
    shardflow.export(source, tmp_path / "weights")
    assert_masters(tmp_path / "weights", model.tensors["fp32"])


def schedule_free(root, model, stage, **settings):
    def change(rank, saved):
        for state in saved["state"].values():
            state["z"] = state.pop("exp_avg")
        for group in saved["param_groups"]:
            group.update(settings)

    return rewrite(model.save(root, Settings(2, stage)), change)


@pytest.mark.parametrize(
    ("stage", "settings", "moves"),
    [
        (2, {"train_mode": True, "betas": (0.8, 0.99)}, True),
        (3, {"train_mode": True, "momentum": 0.8}, True),
        (3, {"train_mode": False, "momentum": 0.8}, True),
        (1, {"train_mode": False, "momentum": 0.8}, False),
    ],
)
def test_a_schedule_free_export_has_the_weights_of_eval(tmp_path, stage, settings, moves):
    model = Model(SHAPES)
    source = schedule_free(tmp_path / "in", model, stage, **settings)
    shardflow.export(source, tmp_path / "out")
    for name, found in load_file(tmp_path / "out" / "model.safetensors").items():
        expected = model.tensors["fp32"][name].lerp(model.tensors["exp_avg"][name], (1 - 1 / 0.8) * moves)
        torch.testing.assert_close(found, expected, rtol=2e-7, atol=0)
    shardflow.verify(source, tmp_path / "out")


def test_schedule_free_weights_stay_with_their_optimizer(tmp_path):
    model = Model(SHAPES)
    source = schedule_free(tmp_path / "in", model, 2, train_mode=True, momentum=0.8)
    result = shardflow.export(source, tmp_path / "out", with_optimizer=True)
    assert_masters(tmp_path / "out", model.tensors["fp32"])
    assert any("Train-mode" in warning for warning in result.warnings)
    evaluated = schedule_free(tmp_path / "eval", model, 2, train_mode=False, momentum=0.8)
    with pytest.raises(CheckpointError, match="eval"):
        shardflow.reshape(evaluated, tmp_path / "zero3", zero_stage=3)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(("stage", "left_over"), [(2, False), (3, True)])
def test_steps_counted_by_group_reach_dcp_and_universal(tmp_path, stage, left_over):
    def change(rank, saved):
        for state in saved["state"].values():
            state.update(step=2) if left_over else state.pop("step")
        for group in saved["param_groups"]:
            group.update(step=7, betas=(0.9, 0.99))

    model = Model(SHAPES)
    source = rewrite(model.save(tmp_path / "in", Settings(2, stage)), change)
    shardflow.reshape(source, tmp_path / "dcp", format="dcp")
    steps = {f"optimizer.state.{name}.step": torch.tensor(0.0) for name in model.tensors["fp32"]}
    dcp.load(steps, checkpoint_id=tmp_path / "dcp", no_dist=True)
    assert {step.item() for step in steps.values()} == {7}
    shardflow.verify(source, tmp_path / "dcp")
    shardflow.reshape(source, tmp_path / "universal", format="universal")
    shardflow.reshape(tmp_path / "universal", tmp_path / "out", dp=3, zero_stage=2)
    assert_state(tmp_path / "out", model, Settings(3, 2), {"exp_avg": "exp_avg", "exp_avg_sq": "exp_avg_sq"})
    saved = optimizers(tmp_path / "out")[0]
    assert [group["step"] for group in saved["param_groups"]] == [7, 7]
    assert [float(state.get("step", 0)) for state in saved["state"].values()] == [7 * left_over] * 2


@pytest.mark.parametrize("options", [{"dp": 3}, {"dp": 3, "zero_stage": 3}, {"format": "universal"}])
def test_every_engine_is_reshaped(tmp_path, options):
    source, expected = REPORTED / "two-engines" / "input", load_file(REPORTED / "two-engines" / "expected.safetensors")
    shardflow.reshape(source, tmp_path / "out", **options)
    assert shardflow.reshape(source, tmp_path / "out", **options).status == "unchanged"
    shardflow.verify(tmp_path / "out")
    shardflow.verify(source, tmp_path / "out")
    for tag in ("pytorch_model", "pytorch_model_1"):
        shardflow.export(tmp_path / "out", tmp_path / tag, tag=tag)
        names = [f"{layer}.{kind}" for layer in (0, 2) for kind in ("weight", "bias")]
        assert_masters(tmp_path / tag, {name: expected[f"{tag}/{name}"] for name in names})


def test_verify_compares_every_engine(tmp_path):
    source = REPORTED / "two-engines" / "input"
    copy = shutil.copytree(source, tmp_path / "copy")
    shutil.rmtree(copy / "pytorch_model")
    shutil.copytree(source / "pytorch_model_1", copy / "pytorch_model")
    with pytest.raises(CheckpointError, match=r"0\.weight"):
        shardflow.verify(source, copy)


def test_one_engine_can_be_chosen(tmp_path):
    source = REPORTED / "two-engines" / "input"
    shardflow.reshape(source, tmp_path / "out", dp=3, tag="pytorch_model")
    assert [path.parent.name for path in (tmp_path / "out").glob("*/*model_states.pt")] == ["pytorch_model"]


def with_sequence_ranks(root, size):
    tag = root / "step7"
    for path in list(tag.glob("*zero_pp_rank*")):
        rank = int(path.name.partition("pp_rank_")[2].partition("_")[0])
        saved = torch.load(path, weights_only=False)
        path.unlink()
        torch.save(saved, tag / path.name.replace("mp_rank_00", f"mp_rank_{rank % size:02d}"))
    for path in list(tag.glob("mp_rank*")):
        torch.save(torch.load(path, weights_only=False), tag / "mp_rank_01_model_states.pt")
    return root


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_sequence_ranks_in_file_names(tmp_path, stage):
    model = Model(SHAPES, frozen=[(3, 5)])
    source = with_sequence_ranks(model.save(tmp_path / "in", Settings(4, stage)), 2)
    shardflow.export(source, tmp_path / "weights")
    assert_masters(tmp_path / "weights", model.tensors["fp32"] | model.frozen)
    shardflow.reshape(source, tmp_path / "out", dp=3)
    assert_state(tmp_path / "out", model, Settings(3, stage), {"exp_avg": "exp_avg"})
    shardflow.migrate(source, tmp_path / "copy")
    assert {path.name for path in (tmp_path / "copy").glob("*/*.pt")} == {path.name for path in source.glob("*/*.pt")}
    next(source.glob("*/*rank_2_mp_rank_00_optim*")).unlink()
    with pytest.raises(CheckpointError, match="missing"):
        shardflow.validate(source)


def test_a_real_ulysses_save_gives_its_masters_and_moments(tmp_path):
    shardflow.export(REPORTED / "ulysses" / "input", tmp_path / "out", with_optimizer=True)
    found = {name: t for path in (tmp_path / "out").rglob("*.safetensors") for name, t in load_file(path).items()}
    expected = load_file(REPORTED / "ulysses" / "expected.safetensors")
    assert all(torch.equal(found[name], tensor) for name, tensor in expected.items())


def test_an_older_save_is_not_taken_for_sequence_ranks(tmp_path):
    tag = Model(SHAPES).save(tmp_path, Settings(2, 2)) / "step7"
    shutil.copy(*(tag / f"bf16_zero_pp_rank_1_mp_rank_0{rank}_optim_states.pt" for rank in (0, 1)))
    with pytest.raises(CheckpointError, match="older save"):
        shardflow.validate(tmp_path)


@pytest.mark.parametrize(("name", "size"), [("model.safetensors", 0), ("pytorch_model.bin", 0), ("model.pt", 1)])
def test_an_ungathered_state_dict_is_invalid_and_is_not_exported(tmp_path, name, size):
    state = {f"{layer}.proj.weight": torch.ones(size) for layer in range(3)} | {"norm.weight": torch.ones(8)}
    (source := tmp_path / "in").mkdir()
    (save_file if name.endswith("safetensors") else torch.save)(state, source / name)
    with pytest.raises(CheckpointError, match=r"is not valid(.|\n)*2\.proj\.weight"):
        shardflow.validate(source)
    with pytest.raises(CheckpointError, match=r"2\.proj\.weight"):
        shardflow.export(source, tmp_path / "out")
    shardflow.migrate(source, tmp_path / "copy")
    assert (tmp_path / "copy" / name).read_bytes() == (source / name).read_bytes()
