"""`diff` of two exports beside loading both with torch, each as a whole process."""

import json
import math
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import shardflow as library
from benchmarks.local import MEMORY_LIMIT_MIB
from benchmarks.measure import measure
from benchmarks.rounds import Bench, shardflow, warm

_WITH_TORCH = """
import json, sys
from safetensors.torch import load_file
old, new = (load_file(f"{folder}/model.safetensors") for folder in sys.argv[1:3])
changes = {}
for name, tensor in old.items():
    change = new[name] - tensor
    changes[name] = (change.norm() / tensor.norm()).item(), change.abs().max().item()
with open(sys.argv[3], "w") as file:
    json.dump(changes, file)
"""


def save_moved(old: Path, new: Path) -> None:
    """Every value moves, as in training, since unchanged blocks would cost `diff` less."""
    torch.manual_seed(0)
    weights = load_file(old / "model.safetensors")
    new.mkdir()
    save_file({name: t + torch.randn_like(t) / 1000 for name, t in weights.items()}, new / "model.safetensors")


def differences(bench: Bench) -> None:
    old, new, theirs = (bench.scratch / name for name in ("old", "new", "torch.json"))
    measure(shardflow("export", bench.checkpoint("2.0 GB"), old))
    save_moved(old, new)
    ours = {change.name: change.relative_change or 0.0 for change in library.diff(old, new, prefect=False).tensors}

    def after_round() -> None:
        wanted = json.loads(theirs.read_text())
        # torch adds its squares in float32.
        if ours.keys() != wanted.keys() or not all(math.isclose(ours[n], wanted[n][0], rel_tol=0.01) for n in ours):
            sys.exit("The two find other changes.")

    warm(bench.scratch)
    contenders = {
        "shardflow diff": shardflow("diff", old, new),
        "load both with torch": [sys.executable, "-c", _WITH_TORCH, old, new, theirs],
        "cksum of both": ["cksum", old / "model.safetensors", new / "model.safetensors"],
    }
    mine, peer, _ = bench.race("diff of the 2.0 GB checkpoint's exports", contenders, after_round)
    faster = peer.wall_s / mine.wall_s
    bench.target("diff twice as fast as torch", faster >= 2, f"{faster:.1f} times")
    bench.target(f"diff in {MEMORY_LIMIT_MIB} MiB", mine.peak_mib <= MEMORY_LIMIT_MIB, f"{mine.peak_mib:.0f} MiB")
