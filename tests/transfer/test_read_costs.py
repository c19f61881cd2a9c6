"""What a job reads, counted at the store: little more than it needs, in few requests, and as a dry run foresees."""

import pytest
import torch
from safetensors.torch import load_file

import shardflow
from shardflow.transfer import preview
from tests.support.cases import files_in
from tests.support.synthetic import Model, Settings


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Pieces of under a kilobyte to some tens, as a large model has at a thousand ranks and more memory."""
    layer = [(256, 256), (64, 256), (256,), (701, 256)]
    return Model([layer * 8]).save(tmp_path_factory.mktemp("wide"), Settings(64, 3))


@pytest.mark.parametrize("dp", [48, 63, 7])
def test_a_change_of_dp_reads_little_more_than_it_writes(dp, wide, reads, tmp_path):
    planned = shardflow.reshape(wide, tmp_path / "tight", dp=dp, memory="4MiB", dry_run=True)
    result = shardflow.reshape(wide, tmp_path / "tight", dp=dp, memory="4MiB")
    assert (len(reads), sum(reads)) == (planned.read_requests, planned.read_bytes)
    assert sum(reads) < 1.05 * result.size
    shardflow.reshape(wide, tmp_path / "roomy", dp=dp)
    assert files_in(tmp_path / "tight") == files_in(tmp_path / "roomy")


def test_an_export_reads_neighbouring_tensors_together(wide, reads, tmp_path):
    shardflow.export(wide, tmp_path)
    assert len(reads) == 64


def test_a_vast_dry_run_is_estimated(wide, tmp_path, monkeypatch):
    exact = shardflow.reshape(wide, tmp_path, dp=48, memory="1MiB", dry_run=True)
    monkeypatch.setattr(preview, "_MOST_PIECES", 3000)
    estimate = shardflow.reshape(wide, tmp_path, dp=48, memory="1MiB", dry_run=True)
    assert (exact.estimated, estimate.estimated) == (False, True)
    assert estimate.read_bytes == pytest.approx(exact.read_bytes, rel=0.05)
    assert estimate.read_requests == pytest.approx(exact.read_requests, rel=0.3)


def test_a_small_sample_ends_the_count_only_for_a_vast_job(wide, tmp_path, monkeypatch):
    monkeypatch.setattr(preview, "_SAMPLED_PIECES", 100)
    monkeypatch.setattr(preview, "_SAMPLED_UNITS", 2)
    assert not shardflow.reshape(wide, tmp_path, dp=48, memory="1MiB", dry_run=True).estimated


def test_the_parts_of_a_transposed_tensor_share_their_reads(reads, tmp_path, monkeypatch):
    """Each part holds some columns of every stored row."""
    stored = torch.arange(512 * 2048, dtype=torch.float32).reshape(2048, 512)
    torch.save({"w": stored.T}, tmp_path / "model.pt")
    monkeypatch.setattr("shardflow.transfer.planning.plan._USUAL_PART_BYTES", 2**19)
    shardflow.export(tmp_path / "model.pt", tmp_path / "out", prefect=False)
    assert sum(reads) < 1.1 * stored.nbytes
    assert torch.equal(load_file(tmp_path / "out" / "model.safetensors")["w"], stored.T)
