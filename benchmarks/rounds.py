"""Runs contenders in turn, and holds the outcome against targets."""

import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.measure import SHARDFLOW, Command, Measurement, measure

_MAKER = Path(__file__).parents[1] / "tests" / "oracle" / "make_large_checkpoint.py"
#: Layers and vocabulary.
_LLAMAS = {"0.6 GB": (2, 6500), "2.0 GB": (8, 12288), "5.9 GB": (24, 32003)}
#: A race of three rounds begins no further one after this long. Its slow peer would add minutes, and little else.
_LONGEST_RACE_S = 75
Contender = Command | Callable[[], Measurement]


@dataclass
class Bench:
    """`folder` keeps the checkpoints between runs, and `scratch` is removed after each benchmark."""

    folder: Path
    scratch: Path
    rounds: int
    #: The share of its layers or experts that a simulated model has, for a quick trial.
    fraction: float = 1.0
    missed: list[str] = field(default_factory=list)

    def checkpoint(self, size: str = "5.9 GB") -> Path:
        """A Llama that real DeepSpeed saves under ZeRO-3 on 4 ranks."""
        root, (layers, vocabulary) = self.folder / size.replace(" ", ""), _LLAMAS[size]
        flags = "--layers", str(layers), "--vocabulary", str(vocabulary)
        if not (root / "config.json").exists():
            subprocess.run([sys.executable, _MAKER, root, *flags], check=True)
        return root.resolve()

    def race(
        self, title: str, contenders: Mapping[str, Contender], after_round: Callable[[], None]
    ) -> list[Measurement]:
        """Each one's median. `after_round` checks the outputs and clears them away.

        The first goes last in every other round, since a disk is slower just after much was deleted. The others keep
        their order, and may use each other's output.
        """
        results: dict[str, list[Measurement]] = {name: [] for name in contenders}
        (first, *others), deadline = contenders.items(), time.monotonic() + _LONGEST_RACE_S * self.rounds / 3
        for turn in range(self.rounds):
            if time.monotonic() > deadline:
                break
            for name, contender in [*others, first] if turn % 2 else [first, *others]:
                results[name].append(contender() if callable(contender) else measure(contender))
            after_round()
        medians = [Measurement(*map(statistics.median, zip(*runs, strict=True))) for runs in results.values()]
        print(f"\n{title}: medians of {len(results[first[0]])} rounds")
        for (name, runs), median in zip(results.items(), medians, strict=True):
            walls = sorted(run.wall_s for run in runs)
            ratio = median.wall_s / medians[0].wall_s
            print(f"  {name:36}{median}  {ratio:5.2f} × the first  ({walls[0]:.2f} to {walls[-1]:.2f} s)", flush=True)
        return medians

    def target(self, wanted: str, met: bool, found: str) -> None:
        print(f"  {'met   ' if met else 'MISSED'} {wanted}: {found}", flush=True)
        self.missed += [wanted] * (not met)


def shardflow(*arguments: str | Path) -> Command:
    return [*SHARDFLOW, *arguments, "--no-prefect"]


def require_equal(first: str | Path, second: str | Path, *flags: str) -> None:
    measure(shardflow("verify", first, second, *flags))


def remove(*paths: Path) -> None:
    for path in paths:
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def warm(root: Path) -> None:
    """Every contender finds the source in the page cache."""
    for path in (path for path in root.rglob("*") if path.is_file()):
        with path.open("rb", buffering=0) as file:
            while file.read(2**24):
                pass
