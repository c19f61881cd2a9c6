"""Times whole processes, and measures their memory."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

SHARDFLOW = (sys.executable, "-m", "shardflow")
Command = Sequence[str | Path]
_SAMPLE_EVERY_S = 0.25
# A child starts with its parent's peak memory, so the command is forked from a small process of its own.
_LAUNCHER = """
import os, resource, subprocess, sys, time
def forbid_files():
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
start = time.perf_counter()
child = subprocess.Popen(sys.argv[2:], stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
                         preexec_fn=forbid_files if sys.argv[1] == "no" else None)
output = child.stdout.read()
_, status, usage = os.wait4(child.pid, 0)
os.sync()
print(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss, flush=True)
sys.stdout.buffer.write(output)
sys.exit(os.waitstatus_to_exitcode(status))
"""


class Measurement(NamedTuple):
    wall_s: float
    cpu_s: float
    peak_mib: float
    #: How long the busiest disk had work, whichever process gave it.
    disk_s: float

    def __str__(self) -> str:
        return f"{self.wall_s:6.2f} s wall {self.cpu_s:6.2f} s CPU {self.disk_s:6.2f} s disk {self.peak_mib:6.0f} MiB"

    def then(self, other: "Measurement") -> "Measurement":
        peak = max(self.peak_mib, other.peak_mib)
        return Measurement(self.wall_s + other.wall_s, self.cpu_s + other.cpu_s, peak, self.disk_s + other.disk_s)


def measure(command: Command, may_write_files: bool = True) -> Measurement:
    return measure_output(command, may_write_files)[0]


def measure_output(command: Command, may_write_files: bool = True) -> tuple[Measurement, str]:
    """From the start of the process until its output is on disk, and what it printed."""
    os.sync()
    launch = [sys.executable, "-S", "-c", _LAUNCHER, "yes" if may_write_files else "no", *command]
    together, before = 0, _busy_ms()
    with tempfile.TemporaryFile("w+") as printed:
        launcher = psutil.Popen(launch, stdout=printed, stderr=subprocess.STDOUT)
        while launcher.poll() is None:
            time.sleep(_SAMPLE_EVERY_S)
            together = max(together, _memory_of_several(launcher))
        printed.seek(0)
        figures, _, output = printed.read().partition("\n")
    if launcher.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{output[-3000:]}")
    wall_s, cpu_s, largest = map(float, figures.split())
    peak = max(largest * (1 if sys.platform == "darwin" else 2**10), together)
    disk_ms = max((busy - before.get(disk, busy) for disk, busy in _busy_ms().items()), default=0)
    return Measurement(wall_s, cpu_s, peak / 2**20, disk_ms / 1000), output


def _busy_ms() -> dict[str, int]:
    return {disk: getattr(counts, "busy_time", 0) for disk, counts in psutil.disk_io_counters(perdisk=True).items()}


def _memory_of_several(launcher: psutil.Process) -> int:
    """The kernel keeps one process's peak. Several are sampled, with shared pages counted once."""
    with contextlib.suppress(psutil.Error):
        if len(processes := launcher.children(recursive=True)) > 1:
            return sum(getattr(usage := process.memory_full_info(), "pss", usage.rss) for process in processes)
    return 0
