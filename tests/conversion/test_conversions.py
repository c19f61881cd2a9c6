"""Every source against every target, as the manual's table lists them, and what a source may lack for a target."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

import shardflow
from shardflow.errors import IncompleteCheckpointError
from tests.support import cases, dcp, rank_files
from tests.support.cases import DATA, assert_same_bits, load_folder, plain
from tests.support.paths import ROOT

MOMENTS = ("exp_avg", "exp_avg_sq")
ZERO = "z3_bf16_dp3_frozen_buffers"
FSDP2 = "fsdp2_dcp_fp32_dp3"


def table():
    text = (ROOT / "docs" / "formats.md").read_text()
    lines = re.search(r"^\| Source \|.*?\n\n", text, re.MULTILINE | re.DOTALL)[0].strip().splitlines()
    (_, *targets), _, *rows = ([cell.strip(" `") for cell in line.strip("|").split("|")] for line in lines)
    return [(row[0], target, cell) for row in rows for target, cell in zip(targets, row[1:], strict=True)]


def of_case(case):
    state = {key: cases.expected(case, key) for key in ("fp32", *MOMENTS)}
    return state | {"model": cases.expected(case, "fp32", "frozen", "buffer")}


def of_state(state):
    saved = state["optimizer"]["state"]
    moments = {key: {name: saved[name][key] for name in saved} for key in MOMENTS}
    return moments | {"fp32": {name: state["model"][name] for name in saved}, "model": dict(state["model"])}


def make_source(kind, folder):
    """The source's path, and the values that its framework held."""
    if kind in ("DeepSpeed", "DCP"):
        case = ZERO if kind == "DeepSpeed" else FSDP2
        return cases.root_of(case), of_case(case)
    if kind == "verl":
        live = rank_files.recorded(rank_files.FLAT).items()
        state = {
            key: {n.partition("/")[2]: t for n, t in live if n.startswith(f"{key}/")} for key in ("fp32", *MOMENTS)
        }
        return rank_files.actor_of(rank_files.FLAT), state | {"model": state["fp32"]}
    if kind == "safetensors_shards":
        case = rank_files.CASES / "titan_qwen3_moe_hf_shards"
        return case / "checkpoint/step-3/sharded", {"model": load_file(case / "hf_expected.safetensors")}
    if kind == "Universal":
        shardflow.reshape(cases.root_of("z2_bf16_dp3"), folder, format="universal")
        return folder, of_case("z2_bf16_dp3")
    state = dcp.training_state()
    folder.mkdir()
    if kind.startswith("safetensors"):
        save_file({name: t.clone() for name, t in state["model"].items()}, folder / "model.safetensors")
    else:
        torch.save(state["model"], folder / "pytorch_model.bin")
    if "optimizer" not in kind:
        return folder, {"model": dict(state["model"])}
    torch.save(state["optimizer"], folder / "optimizer.bin")
    return folder, of_state(state)


def read_export(folder):
    states = load_folder(folder / "optimizer")
    moments = {
        key: {n.removeprefix(f"{key}/"): t for n, t in states.items() if n.startswith(f"{key}/")} for key in MOMENTS
    }
    return {"model": load_folder(folder), **moments}


def read_dcp(folder):
    state = dcp.load(folder)
    return of_state(state) if "optimizer" in state else {"model": state["model"]}


def read_deepspeed(folder):
    """Stage 2 on one rank, where a group is its parameters end to end."""
    tag = folder / (folder / "latest").read_text()
    model, saved = cases.load(cases.model_file(tag)), cases.load(cases.optimizer_file(tag, 0))["optimizer_state_dict"]
    found = {key: {} for key in ("fp32", *MOMENTS)}
    for group, shapes in enumerate(model["param_shapes"]):
        flats = saved["base_optimizer_state"]["state"][group] | {
            "fp32": saved["single_partition_of_fp32_groups"][group]
        }
        sizes = [shape.numel() for shape in shapes.values()]
        for key in found:
            parts = zip(shapes.items(), flats[key][: sum(sizes)].split(sizes), strict=True)
            found[key] |= {name: part.view(shape) for (name, shape), part in parts}
    return found | {"model": model["module"] | found["fp32"]}


def read_universal(folder):
    zero = folder / (folder / "latest_universal").read_text() / "zero"
    trained = [path.parent for path in zero.glob("*/exp_avg.pt")]
    return {key: {at.name: cases.load(at / f"{key}.pt")["param"] for at in trained} for key in ("fp32", *MOMENTS)}


def read_verl(folder):
    """One rank under FSDP1 with original parameters, where every tensor is plain and whole."""
    model, path = cases.load(folder / "model_world_size_1_rank_0.pt"), folder / "optim_world_size_1_rank_0.pt"
    if not path.exists():
        return {"model": model}
    optimizer = cases.load(path)
    saved, count = optimizer["state"], len(optimizer["param_groups"][0]["params"])
    first_names = {tensor.data_ptr(): name for name, tensor in reversed(model.items())}
    names = [name for name in model if name in first_names.values()][-count:]  # The buffers come first.
    return of_state({"model": model, "optimizer": {"state": {names[at]: state for at, state in saved.items()}}})


READERS = {"verl": read_verl, "deepspeed": read_deepspeed, "universal": read_universal, "dcp": read_dcp}


# These need a model of a family. Their cells are walked in tests/formats/megatron/ and tests/formats/torchtitan/.
BY_FAMILY = {"Megatron", "megatron", "torchtitan"}


@pytest.mark.parametrize(("kind", "target", "cell"), [one for one in table() if not BY_FAMILY & {*one}])
def test_each_cell_of_the_table(kind, target, cell, tmp_path):
    source, wanted = make_source(kind, tmp_path / "source")
    assert shardflow.inspect(source).format == kind.split()[0].lower()
    options, out = {"format": target}, tmp_path / "out"
    if kind == "safetensors with an optimizer":
        options["tie"] = ["3.weight=0.weight"]
    if target == "deepspeed":
        options |= {"dp": 1, "zero_stage": 2}
    if target == "verl":
        options |= {"dp": 1, "format_settings": {"fsdp_version": 1, "use_orig_params": True}}
    if target == "verl" and kind in ("DeepSpeed", "safetensors with an optimizer"):  # Only each group has an order.
        with pytest.raises(shardflow.CheckpointError, match="parameter_order=FILE"):
            shardflow.reshape(source, out, **options)
        (tmp_path / "order.json").write_text(
            json.dumps(sorted(wanted["fp32"] | (cases.expected(ZERO, "frozen") if kind == "DeepSpeed" else {})))
        )
        options["format_settings"]["parameter_order"] = str(tmp_path / "order.json")
    if cell == "no":
        with pytest.raises(shardflow.CheckpointError, match="no optimizer"):
            shardflow.reshape(source, out, **options)
        return
    if target in READERS:
        shardflow.reshape(source, out, **options)
    else:
        if cell == "weights":
            with pytest.raises(shardflow.CheckpointError, match="no optimizer"):
                shardflow.export(source, out, with_optimizer=True, **options)
        shardflow.export(source, out, with_optimizer=cell == "all", **options)
    found = READERS.get(target, read_export)(out)
    assert shardflow.inspect(out).format == target
    assert ("exp_avg" in wanted) == (cell == "all")
    # Universal stores parameters only as masters, and an export stores them only as the model.
    kept = wanted.keys() - {"universal": {"model"}, "safetensors": {"fp32"}, "torch": {"fp32"}}.get(target, set())
    assert {key for key, tensors in found.items() if tensors} == kept
    for key in kept:
        ties = shardflow.inspect(source, tie=options.get("tie", ())).aliases if key == "model" else {}
        assert_same_bits(*({n: t for n, t in side[key].items() if n not in ties} for side in (found, wanted)))


def to_deepspeed(state, tmp_path, **options):
    """The result and its model file, from a torch file of `state` unless that is a path."""
    if isinstance(state, dict):
        torch.save(state, tmp_path / "saved.pt")
        state = tmp_path / "saved.pt"
    out = tmp_path / "out"
    result = shardflow.reshape(state, out, **{"zero_stage": 2, "dp": 1, "overwrite": True, **options})
    return result, cases.load(cases.model_file(out / (out / "latest").read_text()))


def groups_file(tmp_path, *groups):
    (tmp_path / "groups.json").write_text(json.dumps([g if isinstance(g, dict) else {"params": g} for g in groups]))
    return tmp_path / "groups.json"


def test_a_round_trip_through_dcp_changes_nothing(tmp_path):
    config = tmp_path / "ds.json"
    config.write_text(json.dumps({"zero_optimization": {"stage": 2}, "bf16": {"enabled": True}}))
    shardflow.reshape(cases.root_of(ZERO), tmp_path / "dcp", format="dcp")
    result, through = to_deepspeed(tmp_path / "dcp", tmp_path, ds_config=config)
    assert not [warning for warning in result.warnings if "order" in warning]
    state = read_deepspeed(tmp_path / "out")
    _, direct = to_deepspeed(cases.root_of(ZERO), tmp_path)
    assert plain(state) == plain(read_deepspeed(tmp_path / "out"))
    for key in ("module", "lr_scheduler", "global_steps", "global_samples", "shared_params", "frozen_param_fragments"):
        assert plain(through[key]) == plain(direct[key])
    assert sorted(through["buffer_names"]) == sorted(direct["buffer_names"])
    assert [list(group) for group in through["param_shapes"]] == [list(group) for group in direct["param_shapes"]]


def test_what_the_optimizer_does_not_hold_is_asked_for(tmp_path):
    state = dcp.training_state(frozen=True)
    with pytest.raises(shardflow.CheckpointError, match=r"does not hold 1\.weight\. .*--frozen.*--buffers.*--tie"):
        to_deepspeed(state, tmp_path)
    _, model = to_deepspeed(state, tmp_path, frozen=["1.w*"])
    assert_same_bits(model["frozen_param_fragments"], {"1.weight": state["model"]["1.weight"]})
    assert_same_bits(model["module"], state["model"])
    assert model["buffer_names"] == ["2.running_mean", "2.running_var", "2.num_batches_tracked"]
    assert model["shared_params"] == {"3.weight": "0.weight"}
    for options, message in (
        ({"frozen": ["0.weight"]}, "has optimizer state for 0.weight"),
        ({"frozen": ["nothing*"]}, "matches no tensor"),
        ({"tie": ["1.weight=0.weight"]}, "different values"),
    ):
        with pytest.raises(shardflow.CheckpointError, match=message):
            to_deepspeed(state, tmp_path, **options)


def test_state_saved_by_position_takes_its_names_from_a_file(tmp_path):
    model, optimizer = dcp.trained()
    state = {"model_state_dict": model.state_dict(), "optimizer_state_dict": optimizer.state_dict()}
    with pytest.raises(shardflow.CheckpointError, match=r"(?s)by position.*--param-groups"):
        to_deepspeed(state, tmp_path)
    groups = groups_file(tmp_path, ["0.weight", "1.weight"], ["1.bias", "2.weight", "2.bias"])
    to_deepspeed(state, tmp_path, param_groups=groups)
    assert plain(read_deepspeed(tmp_path / "out")) == plain(of_state(dcp.training_state()))
    swapped = groups_file(tmp_path, ["1.weight", "0.weight"], ["1.bias", "2.weight", "2.bias"])
    with pytest.raises(shardflow.CheckpointError, match="has shape"):
        to_deepspeed(state, tmp_path, param_groups=swapped)


def test_the_job_may_have_other_groups(tmp_path):
    state, names = dcp.training_state(), ["2.bias", "3.weight", "1.weight", "1.bias", "2.weight"]
    for groups, message in (
        ([names], "different weight_decay"),
        ([names[1:3], names[3:]], "leaves out .* 2.bias"),
        ([[*names, "9.bias"]], "does not hold: 9.bias"),
    ):
        with pytest.raises(shardflow.UsageError, match=message):
            to_deepspeed(state, tmp_path, param_groups=groups_file(tmp_path, *groups))
    one = groups_file(tmp_path, {"params": names, "weight_decay": 0.05})
    _, model = to_deepspeed(state, tmp_path, param_groups=one)
    assert [list(group) for group in model["param_shapes"]] == [["2.bias", "0.weight", *names[2:]]]
    assert plain(read_deepspeed(tmp_path / "out")) == plain(of_state(state))
    (group,) = shardflow.inspect(tmp_path / "out").param_groups
    assert (group["lr"], group["weight_decay"]) == (0.01, 0.05)


def test_an_order_that_is_not_the_model_s_is_pointed_out(tmp_path):
    state = dcp.training_state()
    state["optimizer"]["param_groups"][1]["params"].reverse()
    result, model = to_deepspeed(dcp.save(state, tmp_path / "source"), tmp_path)
    assert list(model["param_shapes"][1]) == ["2.bias", "2.weight", "1.bias"]
    assert [warning for warning in result.warnings if "group 1 in another order" in warning]


def test_client_state_comes_along_even_if_it_was_sharded(tmp_path):
    others = {"ema": {"w": torch.rand(7, 3)}, "scheduler": {"last_epoch": 9}, "rng": torch.arange(5), "step": 9}
    dcp.save(dcp.training_state() | others, tmp_path / "whole")
    shardflow.reshape(tmp_path / "whole", tmp_path / "sharded", dp=3)
    for source in ("whole", "sharded"):
        _, model = to_deepspeed(tmp_path / source, tmp_path)
        assert plain({key: model[key] for key in others}) == plain(others)
        assert (model["global_steps"], model["lr_scheduler"]) == (9, {"last_epoch": 9})


def test_16_bit_masters_are_widened_and_64_bit_ones_refused(tmp_path):
    def in_type(dtype):
        state = dcp.training_state()
        state["model"]["1.weight"] = state["model"]["1.weight"].to(dtype)
        state["optimizer"]["state"]["1.weight"] |= {key: torch.rand(5, 5).to(dtype) for key in MOMENTS}
        return state

    state = in_type(torch.bfloat16)
    to_deepspeed(state, tmp_path)
    found, wanted = read_deepspeed(tmp_path / "out"), of_state(state)
    for key in ("fp32", *MOMENTS):
        assert_same_bits(found[key], {name: tensor.float() for name, tensor in wanted[key].items()})
    with pytest.raises(shardflow.CheckpointError, match=r"1\.weight \(float64\)"):
        to_deepspeed(in_type(torch.float64), tmp_path)


def test_a_tie_is_seen_under_an_optimizer_with_no_state(tmp_path):
    state = dcp.training_state(optimizer=torch.optim.SGD)
    _, model = to_deepspeed(dcp.save(state, tmp_path / "source"), tmp_path)
    assert model["shared_params"] == {"3.weight": "0.weight"}
    assert_same_bits(model["module"], state["model"])


def test_experts_go_to_dcp_but_are_not_written_back_as_a_dense_model(tmp_path):
    case = "moe_z1_bf16_ep2_dp4"
    shardflow.reshape(cases.root_of(case), tmp_path / "dcp", format="dcp")
    assert_same_bits(read_dcp(tmp_path / "dcp")["exp_avg"], cases.expected(case, "exp_avg"))
    with pytest.raises(shardflow.CheckpointError, match="MoE layer"):
        to_deepspeed(tmp_path / "dcp", tmp_path)


def test_a_damaged_optimizer_beside_the_weights_stops_only_what_needs_it(tmp_path):
    source, wanted = make_source("torch with an optimizer", tmp_path / "source")
    (source / "optimizer.bin").write_bytes((source / "optimizer.bin").read_bytes()[:900])
    shardflow.export(source, tmp_path / "weights")
    assert_same_bits(load_folder(tmp_path / "weights"), wanted["model"])
    with pytest.raises(shardflow.CheckpointError, match=r"optimizer\.bin: it is cut short"):
        to_deepspeed(source, tmp_path)


@pytest.mark.parametrize("kind", ["safetensors", "torch"])
def test_weights_in_a_folder_below_the_source(kind, tmp_path):
    (tmp_path / "run").mkdir()
    source, wanted = make_source(kind, tmp_path / "run" / "final")
    for tag in (None, "final"):
        shardflow.export(tmp_path / "run", tmp_path / "out", tag=tag, overwrite=True)
        assert_same_bits(load_folder(tmp_path / "out"), wanted["model"])
    (path,) = source.iterdir()
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(IncompleteCheckpointError, match="cut short"):
        shardflow.inspect(tmp_path / "run")


@pytest.mark.parametrize(
    ("case", "options", "message"),
    [
        (FSDP2, {"tp": 2}, "--tp has no meaning"),
        (ZERO, {"format": "dcp", "zero_stage": 3}, "--zero-stage has no meaning"),
        (ZERO, {"model_prefix": "net"}, "--model-prefix .* --format dcp"),
        (None, {"dp": 2}, "Pass --format .* or use `export`"),
    ],
)
def test_options_that_do_not_fit_the_format(case, options, message, tmp_path):
    source = cases.root_of(case) if case else DATA / ZERO / "expected.safetensors"
    with pytest.raises(shardflow.UsageError, match=message):
        shardflow.reshape(source, tmp_path / "out", **options)


def test_an_option_that_the_format_has_no_use_for_is_named(tmp_path):
    def unused(source, **options):
        warnings = shardflow.export(source, tmp_path, dry_run=True, **options).warnings
        return [warning.rpartition(": ")[2] for warning in warnings if "no effect" in warning]

    zero, fsdp = cases.root_of(ZERO), cases.root_of(FSDP2)
    assert unused(zero, tie=["a=b"], source_model_prefix="") == ["--source-model-prefix, --tie."]
    assert unused(fsdp, working_weights=True, vocab_size=30) == ["--working-weights.", "--vocab-size."]
    assert unused(zero, per_rank_state=["x"]) == unused(fsdp, source_model_prefix="model") == []
