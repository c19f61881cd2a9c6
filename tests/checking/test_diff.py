"""`diff`, `inspect --stats` and `open_checkpoint` give the values that torch computes in float64."""

import dataclasses
import json
import random

import pytest
import torch
from safetensors.torch import save_file

import shardflow
from shardflow.cli.convert import show_checkpoint
from shardflow.cli.diff import show
from shardflow.conversion import stages
from tests.support import cases, damage, dcp
from tests.support.cases import optimizer_file, root_of
from tests.support.hub import save_model

CASE = "z3_bf16_dp3_frozen_buffers"
INF, NAN = torch.inf, torch.nan


def saved(folder, name, **tensors):
    save_file(tensors, folder / f"{name}.safetensors")
    return folder / f"{name}.safetensors"


def assert_measures(change, old, new):
    old, new = (torch.cat([tensor.double().flatten() for tensor in side]) for side in (old, new))
    assert change.relative_change == pytest.approx(((new - old).norm() / old.norm()).item(), rel=1e-12)
    assert change.largest_change == (new - old).abs().max().item()
    assert (change.elements, change.changed_elements) == (old.numel(), (old != new).sum().item())


@pytest.mark.parametrize("case", [CASE, "pipe_z1_bf16opt_pp2_tp2_dp2"])
def test_changes_are_those_from_the_live_engines_tensors(case, tmp_path):
    torch.manual_seed(0)
    old = cases.expected(case, "fp32", "frozen", "buffer")
    new = {name: t + torch.randn(t.shape).to(t.dtype) * 0.01 if t.ndim else t for name, t in old.items()}
    result = shardflow.diff(root_of(case), dcp.save({"model": new}, tmp_path / "new"))
    assert {change.name for change in result.tensors} == old.keys()
    for change in (change for change in result.tensors if old[change.name].any()):
        assert_measures(change, [old[change.name]], [new[change.name]])
    sizes = [INF if change.relative_change is None else change.relative_change for change in result.tensors]
    assert sizes == sorted(sizes, reverse=True)
    assert_measures(result.total, old.values(), new.values())
    assert 1 < len(result.layers) < len(old)
    for layer in result.layers:
        members = [name for name in old if f"{name}.".startswith(f"{layer.name}.")]
        if layer.relative_change is not None:
            assert_measures(layer, [old[name] for name in members], [new[name] for name in members])


def test_results_do_not_depend_on_memory_workers_or_layout(tmp_path):
    torch.manual_seed(0)
    sizes = {"a": 300_001, "b": 7, "c": 131_072, "d": 400_000}
    old = {name: torch.randn(size) * torch.rand(size) ** 8 for name, size in sizes.items()}
    new = {name: (tensor + torch.randn_like(tensor) / 100).bfloat16() for name, tensor in old.items()}
    first, second = saved(tmp_path, "old", **old), saved(tmp_path, "new", **new)
    shardflow.reshape(first, tmp_path / "dcp", format="dcp", dp=3)
    runs = [(first, "1KiB", 1), (first, "7MB", 3), (tmp_path / "dcp", "1GiB", 2), (first, "3MiB", None)]
    results = [shardflow.diff(source, second, memory=memory, workers=workers) for source, memory, workers in runs]
    assert len({(result.tensors, result.layers, result.total) for result in results}) == 1
    for change in results[0].tensors:
        assert_measures(change, [old[change.name]], [new[change.name]])
    stats = [shardflow.inspect(source, stats=True, memory=memory, workers=workers) for source, memory, workers in runs]
    assert len({frozenset((tensor.name, tensor.norm) for tensor in info.tensors) for info in stats}) == 1


@pytest.mark.parametrize(
    ("old", "new", "dtype", "wanted"),
    [
        ([0.0, 0.0], [0.0, -0.0], torch.float32, (0.0, 0.0, 0)),
        ([0.0, 0.0], [0.0, 2.0], torch.float16, (None, 2.0, 1)),
        ([-INF, NAN, 4.0], [-INF, NAN, 3.0], torch.float32, (0.25, 1.0, 1)),
        ([1.0, 4.0], [NAN, 3.0], torch.bfloat16, (None, None, 2)),
        ([60000.0], [-60000.0], torch.float16, (2.0, 120000.0, 1)),
        ([2.0**600], [2.0**601], torch.float64, (1.0, 2.0**600, 1)),
        ([2.0**-600], [2.0**-599], torch.float64, (1.0, 2.0**-600, 1)),
        ([2**62], [2**62 + 1], torch.int64, (2.0**-62, 1.0, 1)),
        ([-128], [127], torch.int8, (255 / 128, 255.0, 1)),
        ([True, False], [False, False], torch.bool, (1.0, 1.0, 1)),
        ([3 + 4j], [6 + 8j], torch.complex64, (1.0, 5.0, 1)),
        ([2.0], [3.0], torch.float8_e4m3fn, (0.5, 1.0, 1)),
        ([], [], torch.float32, (0.0, 0.0, 0)),
    ],
)
def test_edge_values(old, new, dtype, wanted, tmp_path):
    sides = [saved(tmp_path, name, w=torch.tensor(side, dtype=dtype)) for name, side in (("a", old), ("b", new))]
    result = shardflow.diff(*sides)
    (change,) = result.tensors
    assert (change.relative_change, change.largest_change, change.changed_elements) == wanted
    json.dumps(dataclasses.asdict(result), allow_nan=False)


def test_another_model_and_a_damaged_file_are_refused(tmp_path):
    one = saved(tmp_path, "a", kept=torch.ones(2), cut=torch.ones(3), gone=torch.ones(1))
    with pytest.raises(shardflow.CheckpointError, match=r"(?s)cut has the shape \[3\] against \[2\].*gone is only in"):
        shardflow.diff(one, saved(tmp_path, "b", kept=torch.ones(2), cut=torch.ones(2)))
    root, tag = cases.copy_of("z3_fp32_dp2", tmp_path)
    damage.flip_largest_record(optimizer_file(tag, 1))
    with pytest.raises(shardflow.CheckpointError, match="CRC32"):
        shardflow.inspect(root, stats=True)


@pytest.mark.parametrize(("dtype", "size"), [(torch.float16, 1), *((torch.bfloat16, n) for n in (1, 1e-24, 1e30))])
def test_16_bit_tensors_of_any_size_are_measured_to_seven_digits(dtype, size, tmp_path):
    old, new = (torch.randn(2, 140_001, generator=torch.Generator().manual_seed(0)) * size).to(dtype)
    (change,) = shardflow.diff(saved(tmp_path, "old", w=old), saved(tmp_path, "new", w=new)).tensors
    moved = new.double() - old.double()
    assert change.relative_change == pytest.approx((moved.norm() / old.double().norm()).item(), rel=2e-7)
    assert change.largest_change == pytest.approx(moved.abs().max().item(), rel=2e-7, abs=0)
    assert change.changed_elements == moved.count_nonzero().item()


def test_quantized_weights_are_compared_by_their_values(tmp_path):
    name = "model.layers.0.mlp.up_proj.weight"
    weight = torch.randn(256, 128, generator=torch.Generator().manual_seed(0))
    source, fp8 = save_model(tmp_path / "source", {name: weight}, {"model_type": "any"}), tmp_path / "fp8"
    shardflow.export(source, fp8, quantize="fp8")
    stored = cases.load_folder(fp8)
    rounded = stored[name].float() * stored[f"{name}_scale_inv"].repeat_interleave(128, 0)
    for other in (source, saved(tmp_path, "unrelated", **{name: weight})):
        (change,) = shardflow.diff(other, fp8).tensors
        assert_measures(change, [weight], [rounded])


def test_the_command_lists_the_largest_first_and_exits_with_0(tmp_path, cli, capsys):
    old = {f"layers.{index}.up.weight": torch.ones(4) for index in (2, 10, 11)}
    new = old | {"layers.2.up.weight": torch.full((4,), 1.5), "layers.10.up.weight": torch.full((4,), 3.0)}
    sides = saved(tmp_path, "a", **old), saved(tmp_path, "b", **new)
    listed = json.loads(cli("diff", *sides, "--json").stdout)["tensors"]
    assert [(one["name"][:9], one["relative_change"]) for one in listed] == [
        ("layers.10", 2.0),
        ("layers.2.", 0.5),
        ("layers.11", 0.0),
    ]
    show(shardflow.diff(*sides))
    rows = [line.split()[:2] for line in capsys.readouterr().out.splitlines() if line.startswith("  layers")]
    tensors = [["layers.10.up.weight", "2"], ["layers.2.up.weight", "0.5"]]
    assert rows == [*tensors, ["layers.2", "0.5"], ["layers.10", "2"], ["layers.11", "0"]]


def test_stats_are_those_of_the_live_engines_weights_and_moments():
    stats = {(t.role, t.name): t for t in shardflow.inspect(root_of(CASE), stats=True).tensors}
    for kind in ("fp32", "frozen", "buffer", "exp_avg", "exp_avg_sq"):
        for name, tensor in cases.expected(CASE, kind).items():
            found, wide = stats["master" if kind == "fp32" else kind, name], tensor.double()
            assert found.norm == pytest.approx(wide.norm().item(), rel=1e-12)
            assert (found.min, found.max, found.zeros) == (wide.min().item(), wide.max().item(), (wide == 0).sum())
    assert {tensor.norm for tensor in shardflow.inspect(root_of(CASE)).tensors} == {None}


def test_stats_count_what_is_not_finite_and_leave_it_out(tmp_path, capsys):
    odd = {"w": torch.tensor([3, NAN, -4, -0.0, INF]).bfloat16(), "lost": torch.tensor([NAN])}
    info = shardflow.inspect(saved(tmp_path, "a", **odd), stats=True)
    found = {t.name: (t.norm, t.min, t.max, t.zeros, t.non_finite) for t in info.tensors}
    assert found == {"w": (5.0, -4.0, 3.0, 1, 2), "lost": (0.0, None, None, 0, 1)}
    show_checkpoint(info, all_tensors=False)
    assert "These hold NaN or Inf: lost (weight), w (weight)." in capsys.readouterr().out


@pytest.mark.parametrize("case", [CASE, "pipe_z1_bf16opt_pp2_tp2_dp2"])
def test_an_open_checkpoint_gives_any_tensor_and_slice_without_opening_again(case, monkeypatch):
    choose = random.Random(0)
    with shardflow.open_checkpoint(root_of(case)) as checkpoint:
        monkeypatch.setattr(stages, "validate", None)
        wanted = cases.expected(case, "fp32", "frozen", "buffer")
        assert set(checkpoint) == wanted.keys() | checkpoint.info.aliases.keys()
        cases.assert_same_bits({name: checkpoint[name] for name in wanted}, wanted)
        for name, moment in cases.expected(case, "exp_avg").items():
            ends = [lambda size=size: choose.randint(-size - 1, size + 1) for size in moment.shape]
            box = tuple(slice(end(), end(), choose.randint(1, 3)) for end in ends)
            for index in (box, box[0], -1, (..., 0), (slice(1, None), ...)):
                assert cases.bits(checkpoint.get_slice(name, "exp_avg")[index]) == cases.bits(moment[index])


def test_a_slice_that_cannot_be_read_says_why(tmp_path):
    checkpoint = shardflow.open_checkpoint(saved(tmp_path, "a", weight=torch.ones(2, 3)))
    for index, error in (
        (2, IndexError),
        ((0, 0, 0), IndexError),
        (slice(None, None, -1), IndexError),
        ([0], TypeError),
    ):
        with pytest.raises(error):
            checkpoint.get_slice("weight")[index]
    with pytest.raises(shardflow.CheckpointError, match="Did you mean weight"):
        checkpoint["weigth"]
