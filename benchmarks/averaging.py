"""`average` of two bfloat16 models, beside loading both and doing it with torch, and beside a bare write."""

import sys

from benchmarks.quantization import hold_to_targets, model_of
from benchmarks.rounds import Bench, shardflow

_WITH_TORCH = """
import sys
from safetensors.torch import load_file, save_file
old, new = (load_file(f"{folder}/model.safetensors") for folder in sys.argv[1:3])
save_file({name: (0.25 * t.float() + 0.75 * new[name].float()).to(t.dtype) for name, t in old.items()}, sys.argv[3])
"""


def averaging(bench: Bench) -> None:
    sources = [model_of(bench, "bf16", seed) for seed in (0, 1)]
    hold_to_targets(
        bench,
        "average of two with --weights 1,3",
        sources,
        lambda out: shardflow("average", *sources, out, "--weights", "1,3", "--max-shard-size", "100GB"),
        lambda out: [sys.executable, "-c", _WITH_TORCH, *sources, out],
    )
