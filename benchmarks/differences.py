"""`diff` of two bfloat16 models beside loading both with torch, each as a whole process."""

import json
import math
import sys

from benchmarks.local import MEMORY_LIMIT_MIB
from benchmarks.measure import Measurement, measure_output
from benchmarks.quantization import model_of
from benchmarks.rounds import Bench, shardflow, warm

_WITH_TORCH = """
import json, sys
from safetensors.torch import load_file
old, new = (load_file(f"{folder}/model.safetensors") for folder in sys.argv[1:3])
changes = {}
for name, stored in old.items():
    tensor = stored.float()
    change = new[name] - tensor
    changes[name] = (change.norm() / tensor.norm()).item(), change.abs_().max().item()
with open(sys.argv[3], "w") as file:
    json.dump(changes, file)
"""


def differences(bench: Bench) -> None:
    """Every value differs, as after training, since unchanged blocks would cost `diff` less."""
    (old, new), theirs = (model_of(bench, "bf16", seed) for seed in (0, 1)), bench.scratch / "torch.json"
    found: dict[str, tuple[float, float]] = {}

    def ours() -> Measurement:
        measurement, printed = measure_output(shardflow("diff", old, new, "--json"))
        tensors = json.JSONDecoder().raw_decode(printed, printed.index("{"))[0]["tensors"]
        found.update({one["name"]: (one["relative_change"], one["largest_change"]) for one in tensors})
        return measurement

    def after_round() -> None:
        wanted = json.loads(theirs.read_text())
        pairs = (pair for name in wanted for pair in zip(found[name], wanted[name], strict=True))
        # torch adds its squares in float32.
        if found.keys() != wanted.keys() or not all(math.isclose(*pair, rel_tol=0.01) for pair in pairs):
            sys.exit("The two find other changes.")

    warm(old)
    warm(new)
    files = [folder / "model.safetensors" for folder in (old, new)]
    contenders = {
        "shardflow diff": ours,
        "torch, with both loaded": [sys.executable, "-c", _WITH_TORCH, old, new, theirs],
        "cksum of both": ["cksum", *files],
    }
    size = sum(file.stat().st_size for file in files)
    mine, peer, _ = bench.race(f"diff of {size / 1e9:.1f} GB", contenders, after_round)
    faster = peer.wall_s / mine.wall_s
    bench.target("diff twice as fast as torch", faster >= 2, f"{faster:.1f} times")
    bench.target(f"diff in {MEMORY_LIMIT_MIB} MiB", mine.peak_mib <= MEMORY_LIMIT_MIB, f"{mine.peak_mib:.0f} MiB")
