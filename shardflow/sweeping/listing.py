"""`list`: every checkpoint under a root, whether it is whole, and whether it has been converted."""

import posixpath
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from shardflow.conversion.condition import State, condition_of, quick_condition
from shardflow.errors import CheckpointError, StorageError
from shardflow.formats.candidate import Candidate
from shardflow.formats.search import search
from shardflow.options.formats import Reading
from shardflow.options.jobs import Source
from shardflow.options.unattended import CONVERSIONS, ListOptions
from shardflow.storage.base import Store
from shardflow.storage.snapshot import Snapshot
from shardflow.storage.urls import open_store
from shardflow.sweeping.failures import Failure, Failures, versions_of
from shardflow.sweeping.results import Wanted, copy_folder, has_copy, has_read, place_in_first_release, state_of
from shardflow.sweeping.settings_files import find_manifest
from shardflow.text import natural_key, one_line, printable
from shardflow.threads import in_parallel
from shardflow.transfer.publishing.manifest import read_manifest
from shardflow.transfer.reading.tree import list_tree

ResultState = Literal["current", "missing", "outdated"]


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
    started, root = time.monotonic(), Snapshot(open_store(options.source, options.source_options))
    results = Snapshot(open_store(options.destination, options.destination_options)) if options.destination else None
    listing = root.list_folder()
    if not listing.files and not listing.folders:
        if (parent := root.parent()) and parent.stat(posixpath.basename(root.root)):
            raise CheckpointError(f"{root.url()} is a file. Give the folder that holds it.")
        if root.needs_creating():
            raise CheckpointError(f"{root.url()} does not exist. Check the path.")
    runs, unreadable = search(root, excluded=[results.url()] if results else [])
    lister = _Lister(root, results, Source(options.source, Reading(), options.source_options))
    rows = in_parallel(lister.describe, [candidate for run in runs for candidate in reversed(run)])
    rows += [_unreadable(path, unreadable[path]) for path in sorted(unreadable, key=natural_key)]
    seconds = round(time.monotonic() - started, 3)
    return CheckpointList(root.url(), results.url() if results else None, tuple(rows), seconds)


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
