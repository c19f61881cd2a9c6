"""Child processes, for work that is bound by Python's one core.

They are plain `python -m` children. Those of multiprocessing would run the caller's script again, and cannot be
started from a daemonic process such as a Dask worker. A child reads one pickle from its input, and writes pickles to
its output.
"""

import contextlib
import gc
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from shardflow.errors import ShardflowError
from shardflow.text import MIB


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def can_reopen(url: str, options: Mapping[str, Any]) -> bool:
    """Whether a child can be sent these storage options, and would see the same files at this address."""
    try:
        pickle.dumps(options)
    except Exception:  # Options can hold open sessions or locks, which raise errors of any type.
        return False
    return bool(sys.executable) and "memory://" not in url


class Child:
    """A running child, whose module calls `serve`."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self.process = process

    def send(self, work: object) -> None:
        assert self.process.stdin
        with contextlib.suppress(BrokenPipeError), self.process.stdin:
            pickle.dump(work, self.process.stdin)

    def receive(self) -> Any:
        """Return its next result, or None if it has died. Raise the `ShardflowError` that ended it."""
        assert self.process.stdout
        try:
            result = pickle.load(self.process.stdout)
        except (EOFError, pickle.UnpicklingError):
            return None
        if isinstance(result, ShardflowError):
            raise result
        return result


@contextlib.contextmanager
def child_of(module: str, quiet: bool = False) -> Iterator[Child]:
    """Run a module in a child, which ends with the block. What a `quiet` one prints is dropped."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    environment["OPENBLAS_NUM_THREADS"] = "1"
    # Otherwise glibc hands large buffers back to the kernel after each use, and faults them in again for the next.
    environment |= {"MALLOC_MMAP_THRESHOLD_": str(8 * MIB), "MALLOC_TRIM_THRESHOLD_": str(32 * MIB)}
    command, pipe, printed = (
        [sys.executable, "-P", "-m", module],
        subprocess.PIPE,
        subprocess.DEVNULL if quiet else None,
    )
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=printed, env=environment) as process:
        try:
            yield Child(process)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
        finally:
            process.kill()


def serve(results_of: Callable[[Any], Iterable[object]]) -> None:
    """The child's side: read the work, and send each result as it comes."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent gets Ctrl-C too, and ends its children.
    work = pickle.load(sys.stdin.buffer)
    results = os.dup(1)
    os.dup2(2, 1)  # Whatever a library prints must not end up among the results.
    gc.freeze()
    with contextlib.suppress(BrokenPipeError), open(results, "wb") as parent:
        try:
            for result in results_of(work):
                pickle.dump(result, parent, pickle.HIGHEST_PROTOCOL)
                parent.flush()
        except ShardflowError as error:
            pickle.dump(error, parent)
