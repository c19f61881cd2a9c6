"""Dequantizing and quantizing, beside loading the model and doing it with torch, and beside a bare write."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from benchmarks.local import MEMORY_LIMIT_MIB
from benchmarks.measure import Command
from benchmarks.rounds import Bench, remove, shardflow, warm

Tensors = dict[str, torch.Tensor]

#: Each source then has at least 2 GB: 63 MB for each layer in FP8, twice that in bfloat16, and 106 MB in MXFP4.
_LAYERS = {"fp8": 34, "bf16": 17, "mxfp4": 20}
HIDDEN, INNER, _EXPERTS, _EXPERT_SIZE = 2048, 8192, 8, 2880
SHAPES = {
    **{f"self_attn.{name}_proj": (HIDDEN if name in "qo" else HIDDEN // 2, HIDDEN) for name in "qkvo"},
    **{f"mlp.{name}_proj": (INNER, HIDDEN) for name in ("gate", "up")},
    "mlp.down_proj": (HIDDEN, INNER),
}
BARE_WRITE = """
import os, sys
block, left = os.urandom(8 << 20), os.path.getsize(sys.argv[1])
with open(sys.argv[2], "wb", buffering=0) as file:
    while left:
        left -= file.write(memoryview(block)[:left])
"""


def _with_transformers(operation: str):
    from transformers import FineGrainedFP8Config
    from transformers.integrations import finegrained_fp8

    return getattr(finegrained_fp8, operation)(SimpleNamespace(quantization_config=FineGrainedFP8Config()))


def quantize(weights: Tensors) -> Tensors:
    return _with_transformers("Fp8Quantize").convert(weights)


def dequantize_fp8(stored: Tensors) -> Tensors:
    one = _with_transformers("Fp8Dequantize")._dequantize_one
    return {n: one(t, stored[f"{n}_scale_inv"], torch.bfloat16) for n, t in stored.items() if n.endswith(".weight")}


def dequantize_mxfp4(stored: Tensors) -> Tensors:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    names = [name.removesuffix("_blocks") for name in stored if name.endswith("_blocks")]
    return {name: convert_moe_packed_tensors(stored[f"{name}_blocks"], stored[f"{name}_scales"]) for name in names}


#: For each kind of source: shardflow's flags, and the same work in torch.
_JOBS: dict[str, tuple[list[str], Callable[[Tensors], Tensors]]] = {
    "fp8": (["--dtype", "bf16"], dequantize_fp8),
    "mxfp4": (["--dtype", "bf16"], dequantize_mxfp4),
    "bf16": (["--quantize", "fp8"], quantize),
}


def _layer(kind: str) -> Tensors:
    if kind != "mxfp4":
        weights = {f"{name}.weight": (0.02 * torch.randn(shape)).bfloat16() for name, shape in SHAPES.items()}
        return quantize(weights) if kind == "fp8" else weights
    stored = {}
    for name, outputs in (("gate_up_proj", 2 * _EXPERT_SIZE), ("down_proj", _EXPERT_SIZE)):
        groups = (_EXPERTS, outputs, _EXPERT_SIZE // 32)
        stored[f"mlp.experts.{name}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
        stored[f"mlp.experts.{name}_scales"] = torch.randint(118, 124, groups, dtype=torch.uint8)
    return stored


def model_of(bench: Bench, kind: str, seed: int = 0) -> Path:
    root = bench.folder / f"{kind}-model-{seed}"
    if not (root / "config.json").exists():
        root.mkdir(exist_ok=True)
        torch.manual_seed(seed)
        layer = _layer(kind)
        tensors = {f"model.layers.{at}.{name}": t.clone() for at in range(_LAYERS[kind]) for name, t in layer.items()}
        save_file(tensors, root / "model.safetensors")
        settings = {"quant_method": kind} | ({"weight_block_size": [128, 128]} if kind == "fp8" else {})
        config = {"model_type": "benchmark"} | ({} if kind == "bf16" else {"quantization_config": settings})
        (root / "config.json").write_text(json.dumps(config))
    return root


def _require_same(ours: Path, theirs: Path) -> None:
    with safe_open(ours, "pt") as found, safe_open(theirs, "pt") as wanted:
        names = sorted(wanted.keys())
        if sorted(found.keys()) != names or not all(
            torch.equal(*(file.get_tensor(name).view(torch.uint8) for file in (found, wanted))) for name in names
        ):
            sys.exit("The two outputs differ.")


def hold_to_targets(
    bench: Bench, title: str, sources: list[Path], ours: Callable[[Path], Command], theirs: Callable[[Path], Command]
) -> None:
    """`ours` is given a folder to write, and `theirs` a file. Their tensors must have the same bits."""
    folder, file, bare = (bench.scratch / name for name in ("ours", "theirs", "bare"))

    def prepare() -> None:
        for source in sources:
            warm(source)

    def after_round() -> None:
        _require_same(folder / "model.safetensors", file)
        remove(folder, file, bare)
        prepare()

    prepare()
    contenders = {
        "shardflow": ours(folder),
        "torch, with the model loaded": theirs(file),
        "a bare write of the output": [sys.executable, "-S", "-c", BARE_WRITE, file, bare],
    }
    size = sum((source / "model.safetensors").stat().st_size for source in sources)
    mine, peer, write = bench.race(f"{title}, from {size / 1e9:.1f} GB", contenders, after_round)
    faster = peer.wall_s / mine.wall_s
    found = f"{faster:.1f} times as fast, and {mine.wall_s / write.wall_s:.2f} times a bare write's time"
    bench.target(f"{title} twice as fast as torch", faster >= 2, found)
    bench.target(f"{title} in {MEMORY_LIMIT_MIB} MiB", mine.peak_mib <= MEMORY_LIMIT_MIB, f"{mine.peak_mib:.0f} MiB")


def _race(bench: Bench, kind: str) -> None:
    root, flags = model_of(bench, kind), _JOBS[kind][0]
    hold_to_targets(
        bench,
        f"{kind} with {' '.join(flags)}",
        [root],
        lambda out: shardflow("export", root, out, *flags, "--max-shard-size", "100GB"),
        lambda out: [sys.executable, "-m", "benchmarks.quantization", kind, root, out],
    )


def quantization(bench: Bench) -> None:
    for kind in _JOBS:
        _race(bench, kind)


if __name__ == "__main__":
    save_file(_JOBS[sys.argv[1]][1](load_file(Path(sys.argv[2], "model.safetensors"))), sys.argv[3])
