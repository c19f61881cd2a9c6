"""Times whole processes, and makes the checkpoint that they work on."""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

SHARDFLOW = (sys.executable, "-m", "shardflow")
_MAKER = Path(__file__).parents[1] / "tests" / "oracle" / "make_large_checkpoint.py"
# A child starts with its parent's peak memory, so the command is forked from a small process of its own.
_LAUNCHER = """
import os, resource, subprocess, sys
def forbid_files():
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
child = subprocess.Popen(sys.argv[2:], stdout=sys.stderr, preexec_fn=forbid_files if sys.argv[1] == "no" else None)
_, status, usage = os.wait4(child.pid, 0)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
sys.exit(os.waitstatus_to_exitcode(status))
"""


class Measurement(NamedTuple):
    wall_s: float
    cpu_s: float
    peak_mib: float

    def __str__(self) -> str:
        return f"{self.wall_s:6.1f} s wall {self.cpu_s:6.1f} s CPU {self.peak_mib:6.0f} MiB"


def measure(command: Sequence[str | Path], may_write_files: bool = True) -> Measurement:
    """From the start of the process until its output is on disk."""
    os.sync()
    start = time.perf_counter()
    launch = [sys.executable, "-c", _LAUNCHER, "yes" if may_write_files else "no", *command]
    done = subprocess.run(launch, capture_output=True, text=True)
    os.sync()
    wall_s = time.perf_counter() - start
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stderr[-3000:]}")
    cpu_s, peak = map(float, done.stdout.split())
    return Measurement(wall_s, cpu_s, peak / (2**20 if sys.platform == "darwin" else 2**10))


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=Path, help="keeps the checkpoint between runs; needs 25 GB free")
    return parser


def large_checkpoint(folder: Path) -> Path:
    """0.49 billion parameters, ZeRO-3 on 4 ranks, 5.9 GB. Making it takes about 17 GB of memory."""
    root = folder.resolve() / "checkpoint"
    if not (root / "config.json").exists():
        subprocess.run([sys.executable, _MAKER, root], check=True)
    return root
