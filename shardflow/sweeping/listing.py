"""`list`: every checkpoint under a root, whether it is whole, and whether it has been converted."""

import contextlib
import posixpath
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from shardflow.conversion.condition import State, condition_of, quick_condition
from shardflow.errors import CheckpointError, StorageError
from shardflow.formats.candidate import Candidate
from shardflow.formats.search import search
from shardflow.options.formats import Reading
from shardflow.options.jobs import Source
from shardflow.options.unattended import CONVERSIONS, ListOptions
from shardflow.processes import can_reopen, child_of, cores, serve
from shardflow.storage.base import Store
from shardflow.storage.snapshot import Listings, Snapshot
from shardflow.storage.urls import open_store
from shardflow.sweeping.failures import Failure, Failures, versions_of
from shardflow.sweeping.results import Wanted, copy_folder, has_copy, has_read, place_in_first_release, state_of
from shardflow.sweeping.settings_files import find_manifest
from shardflow.text import natural_key, one_line, printable
from shardflow.threads import in_parallel
from shardflow.transfer.publishing.manifest import read_manifest
from shardflow.transfer.reading.tree import list_tree

ResultState = Literal["current", "missing", "outdated"]
#: Headers and requests keep one core busy. This many checkpoints take longer than starting a process for them.
_WORTH_A_PROCESS, _MOST_PROCESSES = 150, 4


@dataclass(frozen=True)
class ListedCheckpoint:
    """`path` is relative to the root, and `size` is the bytes of all files under it."""

    path: str
    format: str | None
    step: int | None
    size: int
    state: State
    #: None without a destination, or where the destination could not be read.
    result: ResultState | None = None
    #: What is wrong with it, or why a sweep failed on it.
    detail: str = ""
    #: False where the store failed or refused. Its `state` is then `damaged`, although its files may be sound.
    readable: bool = True


@dataclass(frozen=True)
class CheckpointList:
    """What `list_checkpoints` found: the runs in the order of their names, and each run's newest checkpoint first."""

    source: str
    destination: str | None
    checkpoints: tuple[ListedCheckpoint, ...]
    seconds: float
    flow_run: str | None = None


def list_checkpoints(options: ListOptions) -> CheckpointList:
    started, (root, results) = time.monotonic(), _stores(options)
    listing = root.list_folder()
    if not listing.files and not listing.folders:
        if (parent := root.parent()) and parent.stat(posixpath.basename(root.root)):
            raise CheckpointError(f"{root.url()} is a file. Give the folder that holds it.")
        if root.needs_creating():
            raise CheckpointError(f"{root.url()} does not exist. Check the path.")
    runs, unreadable = search(root, excluded=[results.url()] if results else [])
    rows = _rows(_Share(options, root.listings, [one for run in runs for one in reversed(run)]), root, results)
    rows += [_unreadable(path, unreadable[path]) for path in sorted(unreadable, key=natural_key)]
    seconds = round(time.monotonic() - started, 3)
    return CheckpointList(root.url(), results.url() if results else None, tuple(rows), seconds)


def _stores(options: ListOptions, listings: Listings | None = None) -> tuple[Snapshot, Snapshot | None]:
    root = Snapshot(open_store(options.source, options.source_options), listings)
    return root, Snapshot(open_store(options.destination, options.destination_options)) if options.destination else None


class _Share(NamedTuple):
    """The checkpoints that one process describes, with the listings in which the search found them."""

    options: ListOptions
    listings: Listings
    candidates: list[Candidate]

    def rows(self, root: Store, results: Store | None) -> list[ListedCheckpoint]:
        source = Source(self.options.source, Reading(), self.options.source_options)
        return in_parallel(_Lister(root, results, source).describe, self.candidates)

    def rows_in_a_child(self) -> Iterator[list[ListedCheckpoint]]:
        yield self.rows(*_stores(self.options, self.listings))


def _rows(whole: _Share, root: Store, results: Store | None) -> list[ListedCheckpoint]:
    """Describe every checkpoint, in order. This process takes the first share, and that of any child that dies."""
    options, candidates = whole.options, whole.candidates
    count = min(len(candidates) // _WORTH_A_PROCESS, cores(), _MOST_PROCESSES)
    sides = (options.source, options.source_options), (options.destination or "", options.destination_options)
    if count < 2 or not all(can_reopen(str(url), given or {}) for url, given in sides):
        return whole.rows(root, results)
    own, *others = (whole._replace(candidates=candidates[first::count]) for first in range(count))
    with contextlib.ExitStack() as stack:
        children = [stack.enter_context(child_of(__name__, quiet=True)) for _ in others]
        for child, share in zip(children, others, strict=True):
            child.send(share)
        found = [own.rows(root, results)]
        found += [child.receive() or share.rows(root, results) for child, share in zip(children, others, strict=True)]
    return [found[index % count][index // count] for index in range(len(candidates))]


def _unreadable(path: str, reason: str) -> ListedCheckpoint:
    return ListedCheckpoint(path, None, None, 0, "damaged", detail=one_line(reason), readable=False)


class _Lister:
    def __init__(self, root: Store, results: Store | None, source: Source) -> None:
        self._root, self._results, self._source = root, results, source
        self._failures: dict[str, list[Failure]] = {}
        if results:
            results.list_folder()  # A wrong bucket or key is one error, and not one for each row.
            for failure in Failures(results).all():
                self._failures.setdefault(failure.source, []).append(failure)

    def describe(self, candidate: Candidate) -> ListedCheckpoint:
        if self._results is None:
            return self._row(candidate, was_read=False)
        try:
            results = list(_results_of(candidate, self._results))
            # `latest` moves on with each save, and is no part of one.
            states = {state_of(one, self._root, replace(candidate, pointers=[])) for one in results}
        except StorageError as error:
            row = self._row(candidate, was_read=False)
            return replace(row, detail=f"{row.detail} {one_line(error)}".lstrip())
        row = self._row(
            candidate, any(has_read(one.manifest, self._root, candidate) for one in results if one.manifest)
        )
        if not states:
            return replace(row, result="missing")
        return replace(row, result="current" if states <= {"current", "edited"} else "outdated")

    def _row(self, candidate: Candidate, was_read: bool) -> ListedCheckpoint:
        path, step = candidate.path or ".", candidate.step if candidate.is_numbered else None
        size = sum(file.size for file in candidate.files)
        try:
            if candidate.stated_step is None:  # Only its headers know the step.
                condition = condition_of(self._root, candidate, self._source)
            else:
                condition = quick_condition(self._root, candidate, self._source, was_read)
            if not candidate.is_file:
                tree = list_tree(self._root.child(candidate.path))
                size = sum(file.size for listing in tree.values() for file in listing.files.values())
            failure = self._failure_of(candidate)
        except StorageError as error:
            return replace(_unreadable(path, str(error)), format=candidate.format, step=step, size=size)
        step = next((one for one in (candidate.stated_step, condition.step) if one is not None), step)
        format = condition.format or candidate.format
        row = ListedCheckpoint(path, format, step, size, condition.state, detail=condition.detail)
        if failure and row.state == "whole":  # A conversion reads the values too, and so finds more.
            return replace(row, state="damaged" if failure.damaged else "whole", detail=one_line(failure.reason))
        return row

    def _failure_of(self, candidate: Candidate) -> Failure | None:
        recorded = self._failures.get(printable(self._root.url(candidate.path)), ())
        return next((one for one in recorded if one.files == versions_of(self._root, candidate)), None)


def _results_of(candidate: Candidate, results: Store) -> Iterator[Wanted]:
    """Each result that a sweep of any flow has left for a checkpoint. Its options are not known, so any will do."""
    place = results.child(candidate.path)
    steps = [step for step in CONVERSIONS if step in place.list_folder().folders]  # Those of `post_training`.
    for store in [place.child(step) for step in steps if step != "migrate"] if steps else [place]:
        if (manifest := find_manifest(store, {"": store.list_folder()})) and manifest.verb != "migrate":
            yield Wanted(manifest.verb, store, None, candidate.folder, manifest=manifest)
            if not steps:
                return
    if "migrate" in steps:
        with_tag = candidate.name in place.list_folder("migrate").folders
        given = copy_folder(candidate, candidate.folder if with_tag else candidate.path)
        copy = Wanted("migrate", place.child("migrate"), None, given)
    else:
        given = copy_folder(candidate, candidate.path)
        copy = Wanted("migrate", results.child(given), None, given)
    if has_copy(copy, candidate):
        yield copy
    elif not steps and (above := place_in_first_release(place, candidate)):
        manifest = read_manifest(above, "")
        if manifest and any(file.path == candidate.name for file in manifest.source.files):
            yield Wanted(manifest.verb, place, None, candidate.folder)


if __name__ == "__main__":
    serve(lambda share: share.rows_in_a_child())
