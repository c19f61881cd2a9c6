"""Reading the `.metadata` of Llama 405B on 1,024 ranks, which has 3.5 million chunks, beside torch's own load."""

import dataclasses
import itertools
import multiprocessing
import os
import pickle
import sys
from pathlib import Path

import torch
from torch.distributed.checkpoint import metadata as md
from torch.distributed.checkpoint.filesystem import _StorageInfo

from benchmarks.measure import Measurement, measure_output
from benchmarks.rounds import Bench, shardflow
from benchmarks.simulated import SHAPES
from benchmarks.sparse_archives import SparseArchives

_RANKS = 1024
#: Both print the number of chunks and a checksum of where they lie, from every hundredth tensor.
_SUMMARY = "print(count, zlib.crc32(repr(sample).encode()))"
_OURS = f"""
import sys, zlib
from shardflow.containers.dcp.metadata import parse_metadata
items = parse_metadata(open(sys.argv[1] + "/.metadata", "rb").read(), "").items
count = sum(len(item.chunks) for item in items.values())
sample = [(key, *c.corner, *c.sizes, *c.range) for key in list(items)[::100] for c in items[key].chunks]
{_SUMMARY}
"""
_TORCH = f"""
import os, sys, zlib
from torch.distributed.checkpoint import FileSystemReader
from torch.distributed.checkpoint.metadata import MetadataIndex
metadata = FileSystemReader(sys.argv[1]).read_metadata()
entries, count = metadata.state_dict_metadata, len(metadata.storage_data)
sample = [
    (key, *c.offsets, *c.sizes, at.relative_path, at.offset, at.length)
    for key in list(entries)[::100] for c in entries[key].chunks
    for at in [metadata.storage_data[MetadataIndex(key, c.offsets)]]
]
{_SUMMARY}
sys.stdout.flush()
os._exit(0)  # Freeing the objects is no part of the load.
"""


def _save(root: Path, names: list[str]) -> None:
    """Weights and Adam's moments, cut by rows. Every rank's data file is alike, so they are links to one."""
    root.mkdir(exist_ok=True)
    paths = [("model", name) for name in names]
    paths += [("optimizer", "state", name, kind) for name in names for kind in ("exp_avg", "exp_avg_sq")]
    keys, entries, ranges = {".".join(path): path for path in paths}, {}, {}
    with SparseArchives(root / "data.tmp") as file:
        for key, path in keys.items():
            rows, *rest = SHAPES[path[min(len(path) - 1, 2)]]
            height = -(-rows // _RANKS)
            ranges[key] = file.add(torch.float32, (height, *rest))
            corners = ([rank * height, *(0 for _ in rest)] for rank in range(_RANKS))
            chunks = [md.ChunkStorageMetadata(torch.Size(corner), torch.Size([height, *rest])) for corner in corners]
            size = torch.Size([height * _RANKS, *rest])
            entries[key] = md.TensorStorageMetadata(md.TensorProperties(torch.float32), size, chunks)
    files, places = [f"__{rank}_0.distcp" for rank in range(_RANKS)], {}
    for (rank, name), key in itertools.product(enumerate(files), keys):
        places[md.MetadataIndex(key, entries[key].chunks[rank].offsets, rank)] = _StorageInfo(name, *ranges[key])
    for name in files:
        os.link(root / "data.tmp", root / name)
    (root / "data.tmp").unlink()
    with (root / ".metadata").open("wb") as file:
        pickle.dump(md.Metadata(entries, keys, places), file)


def dcp_metadata(bench: Bench) -> None:
    root, names = bench.scratch / "source", list(SHAPES)[: round(len(SHAPES) * bench.fraction)]
    saving = multiprocessing.get_context("fork").Process(target=_save, args=(root, names))
    saving.start()  # Its gigabytes are given back when it ends.
    saving.join()
    chunks, printed = 3 * len(names) * _RANKS, set()

    def load(code: str) -> Measurement:
        used, output = measure_output([sys.executable, "-c", code, root])
        printed.add(output.splitlines()[-1])
        return used

    def compare() -> None:
        if len(printed) != 1:
            sys.exit(f"The two loads differ: {printed}")

    contenders = {
        "shardflow's load": lambda: load(_OURS),
        "torch's load": lambda: load(_TORCH),
        "shardflow export --dry-run": shardflow("export", root, bench.scratch / "out", "--dry-run"),
    }
    once = dataclasses.replace(bench, rounds=1)  # A round takes minutes, and hardly uses the disk.
    used = once.race(f"DCP metadata of {chunks:,} chunks", contenders, compare)
    costs = [(one.peak_mib * 2**20 / chunks, one.cpu_s * 1e6 / chunks) for one in used]
    ours, theirs, planned = (f"{size:,.0f} bytes and {micros:.0f} µs" for size, micros in costs)
    met = costs[0][0] <= 1000 and costs[0][1] <= 50
    bench.target("a chunk's metadata in 1,000 bytes and 50 µs", met, f"{ours}, where torch takes {theirs}")
    bench.target("a plan, with every chunk's header read, in 1,000 bytes for each", costs[2][0] <= 1000, planned)
