"""`--tag latest`: the newest whole checkpoint of a run, in any format, whatever the run's own pointer says."""

import logging
import posixpath
from collections.abc import Collection
from dataclasses import replace

from shardflow.checkpoint.file_names import MANIFEST_NAME
from shardflow.conversion.condition import Condition, condition_of
from shardflow.errors import CheckpointError, IncompleteCheckpointError, StorageError
from shardflow.formats.candidate import Candidate
from shardflow.formats.search import search, sort_by_age
from shardflow.options.jobs import Source
from shardflow.storage import addresses
from shardflow.storage.base import Store, is_within
from shardflow.storage.snapshot import Snapshot
from shardflow.text import natural_key, some
from shardflow.transfer.publishing.manifest import read_manifest

LATEST = "latest"


def with_latest_resolved(source: Source, store: Store, from_root: bool = False) -> Source:
    """The same source, with the checkpoint that `latest` stands for as its tag. A folder named `latest` is itself.

    The source moves down to the folder that holds the checkpoint, unless the tag is to be a path `from_root`.
    """
    if source.reading.tag != LATEST:
        return source
    root = Snapshot(store)
    listing = root.list_folder()
    if LATEST in listing.folders or (posixpath.basename(root.root) == LATEST and LATEST not in listing.files):
        return source
    if not listing.files and not listing.folders:  # It is one file, or nothing.
        return _at(source, "", None)
    (newest,) = newest_whole(root, source, 1)
    path = path_of_save(newest)
    if not path or (newest.is_file and path == newest.path):
        return _at(source, path, None)
    return _at(source, "", path) if from_root else _at(source, *posixpath.split(path))


def path_of_save(candidate: Candidate) -> str:
    """What a user would name to read this save. Where a step's folder has several models, it stands for them all."""
    in_step = candidate.run[1] and (candidate.is_file or candidate.format == "verl")
    return posixpath.dirname(candidate.path) if in_step else candidate.path


def _at(source: Source, folder: str, tag: str | None) -> Source:
    url = addresses.join(source.url, folder) if folder else source.url
    return replace(source, url=url, reading=replace(source.reading, tag=tag))


def newest_whole(
    root: Store, source: Source, count: int, option: str = "--tag latest", excluded: Collection[str] = ()
) -> list[Candidate]:
    """Up to `count` whole saves of the one run under `root`, newest first. Each that is passed over draws a warning.

    `source` says how to read them, and `option` is what messages call the request. It raises if there is none.
    `excluded` are the addresses of folders to pass over.
    """
    steps: dict[str, list[Candidate]] = {}
    for one in reversed(_saves_of_one_run(root, option, excluded)):
        steps.setdefault(posixpath.dirname(one.path) if one.run[1] else one.path, []).append(one)
    chosen: list[Candidate] = []
    passed: list[tuple[str, Condition]] = []
    for path, models in steps.items():
        conditions = (condition_of(root, one, source) for one in models)
        if fault := next((one for one in conditions if one.state != "whole"), None):
            passed.append((root.url(path), fault))
            continue
        chosen.append(min(models, key=lambda one: one.run[1]))
        if len(chosen) == count:
            break
    if chosen:
        for url, fault in passed:
            logging.getLogger("shardflow").warning(f"{option} passes over {url}. {_sentence(fault)}")
        return chosen
    kind = IncompleteCheckpointError if passed[0][1].state == "incomplete" else CheckpointError
    faults = [f"{url}: {_sentence(fault)}" for url, fault in passed]
    raise kind.listing(f"{root.url()} holds no whole checkpoint for {option}:", faults, None)


def _is_average(root: Store, candidate: Candidate) -> bool:
    """An average of a run's saves may lie among them, and is not one of them."""
    made = read_manifest(root, candidate.path) if MANIFEST_NAME in candidate.names and not candidate.is_file else None
    return made is not None and made.verb == "average"


def _sentence(fault: Condition) -> str:
    return f"It is {fault.state}: {fault.detail}"


def _saves_of_one_run(root: Store, option: str, excluded: Collection[str]) -> list[Candidate]:
    """Oldest first. Checkpoints in the folder itself go before those of runs further down."""
    series, unreadable = search(root, excluded=excluded)
    runs: dict[str, list[Candidate]] = {}
    for candidate in (one for saves in series for one in saves if not (one.is_export or _is_average(root, one))):
        runs.setdefault(candidate.run[0], []).append(candidate)
    if len(runs) > 1 and "" not in runs:
        names = some(sorted(runs, key=natural_key), 20)
        raise CheckpointError(f"{root.url()} holds {len(runs)} runs: {names}.\nGive one run's folder for {option}.")
    run = min(runs, default="")
    # A folder that cannot be listed may be the newest checkpoint.
    if reason := next((text for path, text in unreadable.items() if is_within(path, run)), None):
        raise StorageError(f"{reason}\n{option} cannot tell which checkpoint is the newest.")
    if not runs:
        raise CheckpointError(f"{root.url()} holds no checkpoint for {option}. Check the path or URL.")
    sort_by_age(runs[run])
    return runs[run]
