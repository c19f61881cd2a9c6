"""The shards that torchtitan saved through HuggingFaceStorageWriter, and shards that are cut by rows alone."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

import shardflow
from shardflow.errors import IncompleteCheckpointError
from tests.support import cases
from tests.support.rank_files import CASES

CASE = CASES / "titan_qwen3_moe_hf_shards"
SHARDS = CASE / "checkpoint/step-3/sharded"
WANTED = load_file(CASE / "hf_expected.safetensors")


def name_of(rank):
    return f"shard-{rank:05d}-model-00001-of-00001.safetensors"


def cut_by_rows(folder, tensors, ranks):
    """Without the last of these ranks no gap is left, as under FSDP alone."""
    folder.mkdir(parents=True)
    for rank in range(ranks):
        rows = {name: -(-len(tensor) // ranks) for name, tensor in tensors.items()}
        own = {name: t[rank * rows[name] : (rank + 1) * rows[name]].clone() for name, t in tensors.items()}
        info = {name: {"saved_offsets": [rank * rows[name], 0][: t.dim()]} for name, t in own.items()}
        save_file(own, folder / name_of(rank + 1), {"DCP_SHARDING_INFO": json.dumps(info)})
    return folder


def test_the_shards_join_to_what_transformers_saves(tmp_path):
    assert shardflow.inspect(SHARDS).format == "safetensors_shards"
    assert shardflow.inspect(SHARDS.parent).format == "safetensors"
    shardflow.export(SHARDS, tmp_path)
    cases.assert_same_bits(cases.load_folder(tmp_path), WANTED)
    assert shardflow.verify(SHARDS, SHARDS.parent).equal


@pytest.mark.parametrize("rank", [1, 2, 3, 4])
@pytest.mark.parametrize("by_rows", [False, True])
def test_any_missing_shard_is_found_with_no_config(rank, by_rows, tmp_path):
    folder = cut_by_rows(tmp_path / "in", WANTED, 4) if by_rows else shutil.copytree(SHARDS, tmp_path / "in")
    (folder / name_of(rank)).unlink()
    with pytest.raises(IncompleteCheckpointError, match=f"shard-{rank:05d}"):
        shardflow.export(folder, tmp_path / "out")


def test_a_repeated_rank_is_refused(tmp_path):
    folder = shutil.copytree(SHARDS, tmp_path / "in")
    shutil.copy(folder / name_of(2), folder / name_of(4))
    with pytest.raises(shardflow.CheckpointError, match=f"{name_of(2)} and {name_of(4)} hold the same piece"):
        shardflow.validate(folder)


def test_what_cannot_be_checked_is_said(tmp_path):
    folder = cut_by_rows(tmp_path / "in", {"w": WANTED["lm_head.weight"]}, 3)
    (folder / name_of(3)).unlink()
    (warning,) = shardflow.export(folder, tmp_path / "out").warnings
    assert "could not be checked that no tensor ends early" in warning


def test_nemo_s_metadata_is_used_and_its_config_exported(tmp_path):
    folder = cut_by_rows(tmp_path / "epoch_0_step_3/model", WANTED, 2)
    (folder / ".hf_metadata").mkdir()
    shutil.copy(CASE / "hf_config.json", folder / ".hf_metadata/config.json")
    names = folder / ".hf_metadata/fqn_to_file_index_mapping.json"
    names.write_text(json.dumps(dict.fromkeys(WANTED, 1)))
    assert not shardflow.export(folder.parent, tmp_path / "out").warnings
    cases.assert_same_bits(cases.load_folder(tmp_path / "out"), WANTED)
    assert (tmp_path / "out/config.json").read_bytes() == (CASE / "hf_config.json").read_bytes()
    names.write_text(json.dumps(dict.fromkeys([*WANTED, "score.weight"], 1)))
    with pytest.raises(IncompleteCheckpointError, match=r"no shard has score\.weight"):
        shardflow.validate(folder)
