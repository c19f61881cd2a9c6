"""A local export beside DeepSpeed's zero_to_fp32.py, and beside cp of the output."""

import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file

from benchmarks.measure import SHARDFLOW, Measurement, arguments, large_checkpoint, measure


def check_equal(ours: Path, theirs: Path) -> None:
    found, wanted = (load_file(folder / "model.safetensors") for folder in (ours, theirs))
    same = found.keys() == wanted.keys() and all(
        torch.equal(found[name].view(torch.int32), wanted[name].view(torch.int32)) for name in wanted
    )
    if not same:
        sys.exit("The two exports differ.")


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    root = large_checkpoint(options.folder)
    rounds: dict[str, list[Measurement]] = {}
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        ours, theirs, copy = (Path(scratch, name) for name in ("shardflow", "deepspeed", "copy"))
        commands: dict[str, list[str | Path]] = {
            "shardflow export": [*SHARDFLOW, "export", root, ours, "--no-prefect"],
            "zero_to_fp32.py": [sys.executable, root / "zero_to_fp32.py", root, theirs, "--safe_serialization"],
            "cp of the output": ["cp", "-R", theirs, copy],
        }
        for index in range(options.rounds + 1):
            for name, command in commands.items():
                result = measure(command)
                if index:  # The first round only fills the page cache.
                    rounds.setdefault(name, []).append(result)
            check_equal(ours, theirs)
            for folder in (ours, theirs, copy):
                shutil.rmtree(folder)

    print(f"Median of {options.rounds} rounds, sync included. The outputs were equal in each.")
    baseline = statistics.median(result.wall_s for result in rounds["shardflow export"])
    for name, results in rounds.items():
        median = Measurement(*map(statistics.median, zip(*results, strict=True)))
        walls = sorted(result.wall_s for result in results)
        spread = f"{walls[0]:.1f} to {walls[-1]:.1f} s"
        print(f"{name:18}{median}  {median.wall_s / baseline:4.2f} × shardflow's time  ({spread})")


if __name__ == "__main__":
    main()
