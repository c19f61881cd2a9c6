"""A `.metadata` is read into columns: what torch pickled comes out, in little memory and within fixed limits."""

import io
import pickle
import subprocess
import sys

import pytest
import torch
from torch.distributed.checkpoint import metadata as md
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

import shardflow
from shardflow.containers.dcp import columns
from shardflow.containers.dcp.metadata import parse_metadata
from shardflow.containers.pickles import limits
from shardflow.errors import UnsupportedError
from tests.support.cases import load_folder

PROPERTIES = md.TensorProperties(torch.float32)
#: A child starts with its parent's peak memory, so the command is forked from a small process.
PEAK = """
import os, subprocess, sys
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL).pid, 0)
print(usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
sys.exit(os.waitstatus_to_exitcode(status))
"""


class OwnStorageInfo(_StorageInfo):
    pass


def metadata_of(ranks, tensors, length=1000, info=_StorageInfo):
    """Each rank has two rows of every tensor."""
    paths = {f"model.w{number}": ("model", f"w{number}") for number in range(tensors)}
    entries = {key: md.TensorStorageMetadata(PROPERTIES, torch.Size([2 * ranks, 4]), []) for key in paths}
    places = {}
    for rank in range(ranks):
        name = f"__{rank}_0.distcp"
        for number, key in enumerate(paths):
            entries[key].chunks.append(md.ChunkStorageMetadata(torch.Size([2 * rank, 0]), torch.Size([2, 4])))
            places[md.MetadataIndex(key, [2 * rank, 0], rank)] = info(name, number * length, length)
    return md.Metadata(entries, paths, places)


def save(folder, ranks, tensors):
    """Each rank's rows hold its number."""
    folder.mkdir()
    for rank in range(ranks):
        torch.save(torch.full((2, 4), float(rank)), archive := io.BytesIO())
        (folder / f"__{rank}_0.distcp").write_bytes(archive.getvalue() * tensors)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata_of(ranks, tensors, len(archive.getvalue()))))
    return folder


def assert_read_as_saved(metadata, protocol=4):
    items = parse_metadata(pickle.dumps(metadata, protocol), "").items
    assert list(items) == list(metadata.state_dict_metadata)
    for key, entry in metadata.state_dict_metadata.items():
        places = [metadata.storage_data[md.MetadataIndex(key, chunk.offsets)] for chunk in entry.chunks]
        assert list(items[key].chunks) == [
            (chunk.offsets, chunk.sizes, (place.relative_path, place.offset, place.length))
            for chunk, place in zip(entry.chunks, places, strict=True)
        ]


@pytest.fixture
def low_limits(monkeypatch):
    monkeypatch.setattr(limits, "MAX_HELD_OBJECTS", 1000)
    monkeypatch.setattr(limits, "RECOUNT_AT", (20_000, 2000))


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_chunks_come_out_as_torch_saved_them_and_are_no_objects(protocol, low_limits):
    assert_read_as_saved(metadata_of(130, 9), protocol)


def test_places_in_another_order_and_of_another_class():
    metadata = metadata_of(5, 3, info=OwnStorageInfo)
    metadata.storage_data = dict(reversed(metadata.storage_data.items()))
    assert_read_as_saved(metadata)


@pytest.mark.parametrize("first", [False, True])
def test_the_plans_that_megatron_adds_share_the_chunks_and_are_not_kept(first, low_limits):
    metadata, plans = metadata_of(130, 9), [SavePlan([]) for _ in range(130)]
    for key, entry in metadata.state_dict_metadata.items():
        for plan, chunk in zip(plans, entry.chunks, strict=True):
            data = TensorWriteData(chunk, md.TensorProperties(torch.float32), entry.size)
            plan.items.append(WriteItem(md.MetadataIndex(key, chunk.offsets), WriteItemType.SHARD, tensor_data=data))
    added = {"all_local_plans": plans}
    metadata.__dict__ = added | vars(metadata) if first else vars(metadata) | added
    assert_read_as_saved(metadata)


@pytest.mark.parametrize("padding", [0, 64 << 20])
def test_padding_does_not_raise_a_limit(padding, low_limits):
    with pytest.raises(UnsupportedError, match=r"objects in its pickle exceeds the limit of 1,000$"):
        parse_metadata(pickle.PROTO + b"\x04" + pickle.EMPTY_SET * 20_000 + bytes(padding), "")


@pytest.mark.parametrize(
    ("limit", "message"),
    [("MAX_CHUNKS", "its chunks"), ("MAX_KEYS", "keys and files"), ("_MAX_NUMBERS_IN_SHAPES", "shapes")],
)
def test_the_columns_have_limits_of_their_own(limit, message, monkeypatch):
    monkeypatch.setattr(columns, limit, 10)
    with pytest.raises(UnsupportedError, match=f"{message} exceeds the limit of 10$"):
        parse_metadata(pickle.dumps(metadata_of(8, 3)), "")


def run_measured(*arguments):
    command = [sys.executable, "-S", "-c", PEAK, sys.executable, "-m", "shardflow", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    return done, int(done.stdout)


def test_an_export_takes_under_1000_bytes_for_each_chunk(tmp_path):
    peaks = []
    for ranks in (16, 128):
        source, out = save(tmp_path / str(ranks), ranks, 300), tmp_path / f"out{ranks}"
        done, peak = run_measured("export", source, out, "--memory", "32MiB")
        assert done.returncode == 0, done.stderr
        wanted, found = torch.arange(float(ranks)).repeat_interleave(8).view(-1, 4), load_folder(out)
        assert [torch.equal(tensor, wanted) for tensor in found.values()] == [True] * 300
        peaks.append(peak)
    assert (peaks[1] - peaks[0]) / (112 * 300) < 1000


@pytest.mark.slow
def test_a_padded_file_of_millions_of_objects_is_refused_in_bounded_memory(tmp_path):
    with (tmp_path / ".metadata").open("wb") as file:
        file.write(pickle.PROTO + b"\x04" + pickle.EMPTY_SET * 12_000_000)
        file.truncate(300 << 20)
    done, peak = run_measured("inspect", tmp_path)
    assert "objects in its pickle exceeds the limit of 2,000,000" in done.stderr
    assert peak < 1 << 30


def test_keys_that_share_an_archive_each_get_its_values(tmp_path):
    source = save(tmp_path / "source", 3, 2)
    metadata = pickle.loads((source / ".metadata").read_bytes())
    for place in metadata.storage_data.values():
        place.offset = 0
    (source / ".metadata").write_bytes(pickle.dumps(metadata))
    for name in ("w0", "w1"):
        assert shardflow.read_tensor(source, name)[:, 0].tolist() == [0, 0, 1, 1, 2, 2]
