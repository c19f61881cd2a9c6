"""Records real runs on the CPU, with planted causes and without, and judges what `profile` says of them.

The sizes, ranks, steps and strengths follow from the seed. A recording that is already in the folder is only judged.
"""

import argparse
import random
import sys
from pathlib import Path

import shardflow
from tests.support.planted import mistakes


def cases(seed, healthy):
    """The settings of each case, by its folder's name."""
    chance, found = random.Random(seed), {}

    def add(name, cause, blamed=1, hits=0, **settings):
        world, active = settings.pop("world", None) or chance.choice((2, 3, 4, 4, 6)), chance.randint(5, 9)
        found[f"seed-{seed}-{name}"] = {
            "cause": cause,
            "story": name,
            "world": world,
            "active": active,
            "rows": chance.choice((256, 512, 768)),
            "seed": chance.randrange(10**6),
            "ranks": tuple(sorted(chance.sample(range(world), blamed))),
            "steps": tuple(sorted(chance.sample(range(3, 3 + active), hits))) or None,
            "clock_offsets_ms": (0, chance.choice((0, 0, -400, 90, 12_345))),
        } | settings

    for number in range(healthy):
        style = ("ddp", "ddp", "fsdp", "ddp", "pipeline")[number % 5]
        add(f"healthy-{number}", "none", 0, style=style, stacks=number % 10 == 3, memory=number % 10 == 1)
    add("loader", "data loading", size=chance.uniform(0.05, 0.3))
    add("loader-fsdp", "data loading", size=chance.uniform(0.1, 0.3), style="fsdp")
    add("loader-two-ranks", "data loading", 2, size=chance.uniform(0.05, 0.2), world=4)
    add("loader-once", "data loading", hits=1, size=chance.uniform(0.3, 1))
    add("loader-everywhere", "data loading", 0, size=chance.uniform(0.1, 0.3))
    add("batch-always", "computation", size=chance.randint(4, 10))
    add("batch-twice", "computation", hits=2, size=chance.randint(10, 30))
    add("gc", "garbage collection", hits=2, size=chance.randint(1, 3) * 10**6, stacks=True)
    add("gc-by-turns", "garbage collection", 0, size=chance.randint(1, 2) * 10**6, world=chance.choice((2, 4)))
    add("save", "checkpoint", hits=1, size=chance.randint(400, 600))
    add("save-no-barrier", "checkpoint", hits=1, size=chance.randint(400, 600), style="ddp-no-barrier")
    add("stage", "pipeline stage", size=chance.randint(3, 5), style="pipeline", world=chance.choice((2, 3, 4)))
    stage = chance.choice(((0, 1), (2, 3)))
    add("stage-replicated", "pipeline stage", size=chance.randint(3, 5), style="pipelines", world=4, ranks=stage)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the recordings are kept")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--healthy", type=int, default=20, help="how many healthy runs to record")
    options = parser.parse_args()
    chosen = cases(options.seed, options.healthy)
    if absent := [name for name in chosen if not (options.folder / name / "expected.json").exists()]:
        from tests.oracle import make_planted_traces as recorder

        recorder.warm_up()
        for name in absent:
            recorder.record(recorder.Case(**chosen[name]), options.folder / name)
    wrong = 0
    for name in chosen:
        report = shardflow.profile(options.folder / name, "memory://report", overwrite=True, workers=1, prefect=False)
        found = mistakes(report, options.folder / name)
        wrong += bool(found)
        said = report.causes[0].title if report.causes else "No cause"
        print(f"{'WRONG' if found else 'right'}  {name}: {'; '.join(found) or said}")
    print(f"{len(chosen) - wrong} of {len(chosen)} recordings were judged right.")
    return wrong > 0


if __name__ == "__main__":
    sys.exit(main())
