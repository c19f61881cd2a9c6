"""Analyses files in child processes."""

import contextlib
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import msgspec

from shardflow.processes import Child, can_reopen, child_of, cores, serve
from shardflow.profiling.analysis.window import Analysed, Failure, analyse_file
from shardflow.storage.base import Entry, Store
from shardflow.storage.urls import open_store
from shardflow.text import MIB, some
from shardflow.threads import in_parallel
from shardflow.transfer.progress import Progress

Outcome = Analysed | Failure
# Below this, starting a process takes longer than the work.
_WORTH_A_PROCESS_BYTES = 8 * MIB
_UNIT_BYTES = 2048 * MIB
_USUAL_GZIP_RATIO = 15
_FILE_COST_BYTES = MIB // 4


class Unit(msgspec.Struct, frozen=True):
    """The files that one process analyses. They are in the folder `root`, on the file system of `url`."""

    url: str
    root: str
    options: Mapping[str, Any]
    files: Sequence[Entry]
    definitions: str
    communication: tuple[str, ...]
    in_child: bool

    def __repr__(self) -> str:
        return some((file.name for file in self.files), 1)  # Prefect shows this, so it omits the secrets.

    def store(self) -> Store:
        return open_store(self.url, self.options).at(self.root)

    def outcomes(self) -> Iterator[Outcome]:
        store = self.store()
        return (analyse_file(store, file, self.definitions, self.communication) for file in self.files)


def _cost(file: Entry) -> int:
    return file.size * (_USUAL_GZIP_RATIO if file.name.lower().endswith((".gz", ".pb")) else 1) + _FILE_COST_BYTES


def make_units(whole: Unit, store: Store, workers: int) -> list[Unit]:
    """Shares the files out evenly among a multiple of `workers` units."""
    cost = sum(map(_cost, whole.files))
    if not store.remote:  # Local files keep a core busy, so more processes than cores would not help.
        workers = min(workers, cores())
    too_little = workers == 1 or len(whole.files) == 1 or cost < _WORTH_A_PROCESS_BYTES
    if too_little or not can_reopen(store.url() + whole.url, whole.options):
        return [whole]
    count = min(workers * (cost // (workers * _UNIT_BYTES) + 1), len(whole.files))
    shares: list[list[Entry]] = [[] for _ in range(count)]
    loads = [0] * count
    for file in sorted(whole.files, key=_cost, reverse=True):
        lightest = loads.index(min(loads))
        shares[lightest].append(file)
        loads[lightest] += _cost(file)
    return [msgspec.structs.replace(whole, files=share, in_child=True) for share in shares]


class Children:
    """Runs units in child processes and counts their progress. Threads may share it, and `stop` kills the children."""

    def __init__(self, files: Iterable[Entry] = ()) -> None:
        self._uncounted = {file.path: file.size for file in files}
        self._progress = Progress(0, sum(self._uncounted.values()))
        self._groups: dict[tuple[int, ...], tuple[int, ...]] = {}
        self._running: set[Child] = set()
        self._stopped = threading.Event()

    def count(self, paths: Iterable[str]) -> None:
        """Count these files as done, each only once. Raise if the run has been cancelled."""
        self._progress.advance(sum(self._uncounted.pop(path, 0) for path in paths))

    def stop(self) -> None:
        self._stopped.set()
        for child in list(self._running):
            child.process.kill()

    def run(self, unit: Unit) -> list[Outcome]:
        done: list[Outcome] = []
        while len(done) < len(unit.files) and not self._stopped.is_set():
            rest = msgspec.structs.replace(unit, files=unit.files[len(done) :])
            for outcome in self._in_child(rest) if unit.in_child else rest.outcomes():
                for window in outcome.windows if isinstance(outcome, Analysed) else ():
                    window.share(self._groups)
                done.append(outcome)
                self.count([outcome.path])
                if self._stopped.is_set():
                    break
        return done

    def _in_child(self, unit: Unit) -> Iterator[Outcome]:
        """Analyse the files in one child. If it dies, its current file fails, and `run` starts another for the rest."""
        with child_of(__name__) as child:
            self._running.add(child)
            try:
                child.send(unit)
                for file in unit.files if not self._stopped.is_set() else ():
                    if (outcome := child.receive()) is None:
                        status = child.process.wait()
                        hint = ", perhaps for lack of memory: try fewer --workers" if status == -9 else ""
                        yield Failure(file.path, f"The process that read {file.path} ended with status {status}{hint}.")
                        return
                    yield outcome
            finally:
                self._running.discard(child)


#: The child processes of the run that this thread works for.
_current: ContextVar[Children | None] = ContextVar("running", default=None)


@contextlib.contextmanager
def children_for(units: Sequence[Unit]) -> Iterator[Children]:
    """Make the `Children` for these units current, and kill any that still run when the block ends."""
    children = Children(file for unit in units for file in unit.files)
    token = _current.set(children)
    try:
        yield children
    finally:
        _current.reset(token)
        children.stop()


def analyse_unit(unit: Unit) -> list[Outcome]:
    """Analyse one unit in a Prefect task. A task on another machine cannot use its flow's `Children`."""
    return (_current.get() or Children()).run(unit)


def analyse_all(units: Sequence[Unit], workers: int) -> list[Outcome]:
    at_once = workers if units[0].store().remote else min(workers, cores())
    with children_for(units) as children:
        return [outcome for done in in_parallel(children.run, units, at_once, children.stop) for outcome in done]


if __name__ == "__main__":
    serve(Unit.outcomes)
