"""Reading and writing rank files, against the tensors that the live jobs held."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

import shardflow
from shardflow.checkpoint.model import Sources
from shardflow.checkpoint.values import Global, Record
from shardflow.containers.distributed_tensors.reader import as_share, attributes
from shardflow.containers.distributed_tensors.writer import DTensors, Grid
from shardflow.containers.torch_zip.reader import open_archives
from shardflow.errors import IncompleteCheckpointError, UnsupportedError
from shardflow.formats.verl.positions import NoSingleFit, fit
from shardflow.storage.urls import open_store
from tests.support import cases
from tests.support.rank_files import FLAT, FSDP2, ORIGINAL, actor_of, recorded

ALL = pytest.mark.parametrize("case", [FLAT, FSDP2, ORIGINAL], ids=lambda case: case.name)


def exported(source, out, **options):
    shardflow.export(source, out, with_optimizer=True, **options)
    weights = {f"fp32/{name}": tensor for name, tensor in cases.load_folder(out).items()}
    return weights | cases.load_folder(out / "optimizer")


def copy_of(case, folder):
    return shutil.copytree(actor_of(case), folder)


@pytest.fixture
def run(tmp_path):
    """A run whose step has an actor under FSDP2, a critic under FSDP1, and the data loader's state."""
    root = shutil.copytree(FSDP2 / "checkpoint", tmp_path / "run")
    copy_of(FLAT, root / "global_step_3/critic")
    torch.save({"yielded": 36}, root / "global_step_3/data.pt")
    return root


@ALL
@pytest.mark.parametrize("level", ["", "global_step_3", "global_step_3/actor"])
def test_an_export_has_the_live_state(case, level, tmp_path):
    source = case / "checkpoint" / level
    cases.assert_same_bits(exported(source, tmp_path), recorded(case))
    assert (tmp_path / "config.json").read_bytes() == (actor_of(case) / "huggingface/config.json").read_bytes()
    info = shardflow.inspect(source)
    assert (info.format, info.step, info.optimizer_steps, info.warnings) == ("verl", 3, (3,), ())


@ALL
@pytest.mark.parametrize("settings", [{}, {"fsdp_version": 2}, {"fsdp_version": 1, "use_orig_params": True}])
def test_more_ranks_than_rows_lose_nothing(case, settings, tmp_path):
    shardflow.reshape(actor_of(case), tmp_path / "out", dp=9, format_settings=settings)
    cases.assert_same_bits(exported(tmp_path / "out", tmp_path / "export"), recorded(case))
    assert shardflow.validate(tmp_path / "out", deep=True).valid


@ALL
def test_an_export_for_transformers_is_what_save_pretrained_writes(case, tmp_path):
    shardflow.export(case / "checkpoint", tmp_path, hf="auto")
    cases.assert_same_bits(cases.load_folder(tmp_path), load_file(case / "hf_expected.safetensors"))


def test_a_run_is_reshaped_with_every_role(run, tmp_path):
    out = tmp_path / "out"
    result = shardflow.reshape(run, out, dp=2)
    assert not result.warnings
    assert (out / "latest_checkpointed_iteration.txt").read_text() == "3"
    assert (out / "global_step_3/data.pt").read_bytes() == (run / "global_step_3/data.pt").read_bytes()
    for role, case, version in (("actor", FSDP2, 2), ("critic", FLAT, 1)):
        folder = out / "global_step_3" / role
        assert json.loads((folder / "fsdp_config.json").read_text()) == {"FSDP_version": version, "world_size": 2}
        cases.assert_same_bits(exported(folder, tmp_path / role), recorded(case))
    assert shardflow.reshape(run, out, dp=2).status == "unchanged"
    assert shardflow.verify(out).equal
    assert shardflow.verify(run, out / "global_step_3").equal
    edit_optimizers(run / "global_step_3/critic", lambda state: state[1]["exp_avg"].add_(1))
    with pytest.raises(shardflow.CheckpointError, match=r"layers\.0"):
        shardflow.verify(run, out)


def test_an_export_of_a_step_names_the_role_that_it_leaves_out(run, tmp_path):
    (warning,) = shardflow.export(run / "global_step_3", tmp_path / "actor").warnings
    assert str(run / "global_step_3/critic") in warning
    cases.assert_same_bits(exported(run, tmp_path / "critic", tag="global_step_3/critic"), recorded(FLAT))


def test_a_migration_copies_a_run_and_holds_back_an_incomplete_role(run, tmp_path):
    shardflow.migrate(run, tmp_path / "copy")
    assert shardflow.verify(run, tmp_path / "copy").equal
    (run / "global_step_3/critic/optim_world_size_3_rank_2.pt").unlink()
    with pytest.raises(shardflow.ShardflowError, match=r"optim_world_size_3_rank_2\.pt"):
        shardflow.migrate(run, tmp_path / "second")
    assert not (tmp_path / "second/latest_checkpointed_iteration.txt").exists()


def test_a_sweep_finds_each_role(run):
    from shardflow.sweeping.candidates import find_candidates

    shutil.copytree(run / "global_step_3", run / "global_step_10")
    series, _ = find_candidates(open_store(str(run), {}))
    assert [[(one.path, one.format, one.step) for one in found] for found in series] == [
        [(f"global_step_{step}/{role}", "verl", step) for step in (3, 10)] for role in ("actor", "critic")
    ]


def test_fine_tuning_has_no_role_and_a_data_loader_for_each_rank(tmp_path):
    step = copy_of(FLAT, tmp_path / "run/global_step_3")
    for rank in range(3):
        torch.save(rank, step / f"data_{rank}.pt")
    assert "data_N.pt" in shardflow.reshape(tmp_path / "run", tmp_path / "out", dp=4).warnings[0]
    assert [torch.load(tmp_path / f"out/global_step_3/data_{rank}.pt") for rank in range(4)] == [0, 1, 2, 0]


@pytest.mark.parametrize("pattern", ["{kind}_rank{rank}.pt", "{kind}-shard-0{rank}-of-04.pth"])
def test_other_file_names(pattern, tmp_path):
    (tmp_path / "in").mkdir()
    for kind, rank in ((kind, rank) for kind in ("model", "optim") for rank in range(4)):
        name = pattern.format(kind=kind, rank=rank)
        shutil.copy(actor_of(FSDP2) / f"{kind}_world_size_4_rank_{rank}.pt", tmp_path / "in" / name)
    found = exported(tmp_path / "in", tmp_path / "out")
    assert torch.equal(found.pop("fp32/lm_head.weight"), found["fp32/model.embed_tokens.weight"])
    cases.assert_same_bits(found, recorded(FSDP2))
    for kind in ("model", "optim"):
        (tmp_path / "in" / pattern.format(kind=kind, rank=3)).unlink()
    with pytest.raises(IncompleteCheckpointError, match=r"rank 3|4 ranks"):
        shardflow.inspect(tmp_path / "in")


def test_plain_pieces_are_not_taken_for_whole_tensors(tmp_path):
    for rank in range(2):
        torch.save({"model": {"a.weight": torch.full((2, 2), float(rank))}, "step": 1}, tmp_path / f"rank_{rank}.pt")
    with pytest.raises(UnsupportedError, match=r"a\.weight differs between the ranks' files"):
        shardflow.inspect(tmp_path)


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        (None, "model_world_size_3_rank_2.pt", "lacks model_world_size_3_rank_2.pt"),
        (None, "optim_world_size_3_rank_0.pt", "lacks optim_world_size_3_rank_0.pt"),
        ("model_world_size_3_rank_0.pt", "model_world_size_3_rank_1.pt", "is not rank 1's file"),
        ("optim_world_size_3_rank_2.pt", "optim_world_size_3_rank_1.pt", "is not rank 1's file"),
        ("model_world_size_3_rank_0.pt", "model_world_size_2_rank_0.pt", "world sizes 2, 3"),
        ("model_world_size_3_rank_0.pt", "model_world_size_3_rank_3.pt", "has no rank 3"),
    ],
)
def test_wrong_files_are_refused_by_name(source, target, message, tmp_path):
    folder = copy_of(FLAT, tmp_path / "in")
    shutil.copy(folder / source, folder / target) if source else (folder / target).unlink()
    for job in (lambda: shardflow.export(folder, tmp_path / "out"), lambda: shardflow.validate(folder)):
        with pytest.raises(shardflow.CheckpointError, match=re.escape(message)):
            job()
    assert not (tmp_path / "out").exists()


def edit_optimizers(folder, change, ranks=range(3)):
    for path in (folder / f"optim_world_size_3_rank_{rank}.pt" for rank in ranks):
        saved = torch.load(path)
        change(saved["state"])
        torch.save(saved, path)


def test_a_rank_from_another_step_is_refused(tmp_path):
    folder = copy_of(FLAT, tmp_path / "in")
    edit_optimizers(folder, lambda state: state[1]["step"].add_(1), ranks=[2])
    with pytest.raises(shardflow.CheckpointError, match=r"rank_2\.pt disagree on the step"):
        shardflow.validate(folder)


def test_state_that_fits_no_parameter_leaves_only_the_weights_usable(tmp_path):
    folder = copy_of(FLAT, tmp_path / "in")
    edit_optimizers(folder, lambda state: state.update({0: state[1], 1: state[0]}))
    with pytest.raises(shardflow.CheckpointError, match="fit the model's parameters in no way"):
        shardflow.reshape(folder, tmp_path / "out", dp=2)
    shardflow.export(folder, tmp_path / "weights")
    cases.assert_same_bits(cases.load_folder(tmp_path / "weights"), load_file(FLAT / "hf_expected.safetensors"))


def test_positions_are_named_only_where_one_order_fits():
    assert fit([[4, 4], [2]], [4, 2, 9, 4]) == [[0, 3], [1]]
    assert fit([[None, 2, None]], [4, 2, 4]) == [[0, 1, 2]]
    for groups, sizes in (([[4], [4]], [4, 4]), ([[4, 2]], [4, 4, 2]), ([[2, 4]], [4, 2])):
        with pytest.raises(NoSingleFit):
            fit(groups, sizes)


def saved_dtensor():
    store = open_store(str(actor_of(FSDP2)), {})
    (archive,) = open_archives(store, [store.stat("model_world_size_4_rank_3.pt")], Sources())
    record = archive.value["model.embed_tokens.weight"]
    return record, attributes(record.args[3])["_spec"].state


def test_a_placement_that_is_not_understood_is_named():
    record, spec = saved_dtensor()
    spec["placements"][1].factory = Global("torch.distributed.tensor.placement_types", "_StridedShard")
    with pytest.raises(UnsupportedError, match=r"mesh of w is not understood.*_StridedShard"):
        as_share("w", record)


def test_the_mesh_of_an_older_torch_is_read_and_written_with_its_own_fields():
    record, spec = saved_dtensor()
    ranks = spec["mesh"].state["_rank_map"].args
    old = {"device_type": "cuda", "mesh_dim_names": ("ddp", "fsdp"), "_flatten_mesh_list": (0, 1, 2, 3)}
    old |= {"mesh": Record(spec["mesh"].state["_rank_map"].factory, (ranks[0], 0, (2, 2), (2, 1), *ranks[4:]))}
    spec["mesh"].state = old = old | {"_coordinate_on_dim": [1, 1], "_dim_group_infos": []}
    share = as_share("w", record)
    assert (share.rank, share.index, share.count, share.boxes[0][0]) == (3, 1, 2, (19, 0))
    written = DTensors(Grid(2, 3), 4, record, ("a", "b"), None).tensor(None, "float32", (37, 8), 0)
    mesh = attributes(written.args[3])["_spec"].state["mesh"].state
    assert mesh.keys() == old.keys()
    assert (mesh["device_type"], mesh["mesh_dim_names"], mesh["_coordinate_on_dim"]) == (
        "cuda",
        ("ddp", "fsdp"),
        [1, 1],
    )
    assert mesh["_dim_group_infos"] == [("ptd:2", [1, 4], "2"), ("ptd:5", [3, 4, 5], "5")]


def test_replicas_must_divide_the_ranks(tmp_path):
    with pytest.raises(shardflow.UsageError, match="does not divide"):
        shardflow.reshape(actor_of(FLAT), tmp_path, dp=4, replicas=3)
    with pytest.raises(shardflow.UsageError, match="no use for --replicas"):
        shardflow.reshape(actor_of(FLAT), tmp_path, format="dcp", replicas=3)


def unread_tensors(result):
    return {one.name.partition(".rng")[0] for one in result.not_compared if one.tensor}


@pytest.mark.parametrize(("dp", "lost"), [(4, set()), (2, {"rank_2"})])
def test_verify_compares_the_random_state_of_every_rank_that_is_kept(dp, lost, tmp_path):
    shardflow.reshape(actor_of(FLAT), tmp_path, dp=dp)
    result = shardflow.verify(actor_of(FLAT), tmp_path)
    assert (result.equal, result.complete, unread_tensors(result)) == (True, not lost, lost)


@pytest.mark.slow
@ALL
@pytest.mark.parametrize("settings", [{}, {"fsdp_version": 2}, {"fsdp_version": 1, "use_orig_params": True}])
@pytest.mark.parametrize("dp", [1, 5])
def test_verify_leaves_out_only_the_ranks_that_are_gone(case, settings, dp, tmp_path):
    shardflow.reshape(actor_of(case), tmp_path, dp=dp, format_settings=settings)
    gone = range(dp, shardflow.inspect(actor_of(case)).dp)
    assert unread_tensors(shardflow.verify(actor_of(case), tmp_path)) == {f"rank_{rank}" for rank in gone}


@pytest.mark.slow
def test_verify_compares_a_step_s_own_files(run, tmp_path):
    shardflow.reshape(run, tmp_path / "out", dp=5)
    assert shardflow.verify(run, tmp_path / "out").complete
    torch.save({"yielded": 37}, run / "global_step_3/data.pt")
    with pytest.raises(shardflow.CheckpointError, match=r"data\.pt"):
        shardflow.verify(run, tmp_path / "out/global_step_3")


def test_several_groups_become_one_with_the_largest_s_settings(tmp_path):
    source, settings = cases.root_of("llama_z3_bf16_dp2_hf"), {"fsdp_version": 1, "use_orig_params": True}
    result = shardflow.reshape(source, tmp_path, format="verl", dp=1, format_settings=settings)
    assert [warning for warning in result.warnings if "one parameter group" in warning and "decay=0.1" in warning]
    saved = torch.load(path := tmp_path / "optim_world_size_1_rank_0.pt")
    names = [name for name in torch.load(tmp_path / "model_world_size_1_rank_0.pt") if name != "lm_head.weight"]
    found = {names[at]: state["exp_avg"] for at, state in saved["state"].items()}
    cases.assert_same_bits(found, cases.expected("llama_z3_bf16_dp2_hf", "exp_avg"))
    assert "weight_decay" in {one.name for one in shardflow.verify(source, tmp_path).not_compared}
    saved["param_groups"][0]["weight_decay"] = 0.5
    torch.save(saved, path)
    with pytest.raises(shardflow.CheckpointError, match="weight_decay is"):
        shardflow.verify(source, tmp_path)


def test_a_config_that_does_not_fit_the_shapes_is_refused(tmp_path):
    folder = copy_of(FLAT, tmp_path / "in")
    config = folder / "huggingface/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"intermediate_size": 12}))
    with pytest.raises(shardflow.CheckpointError, match="intermediate_size is 12"):
        shardflow.export(folder, tmp_path / "out", hf="auto")
