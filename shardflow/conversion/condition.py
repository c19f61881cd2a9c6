"""Tells from its headers whether a checkpoint that a search has found is whole."""

import contextlib
from typing import Literal, NamedTuple

from shardflow.containers.read_errors import expecting
from shardflow.conversion.reading import read_checkpoint
from shardflow.errors import CheckpointError, IncompleteCheckpointError, UnsupportedError, UsageError
from shardflow.findings import UNFINISHED, Finding
from shardflow.formats import detection
from shardflow.formats.candidate import Candidate
from shardflow.options.jobs import Source
from shardflow.storage.base import Store
from shardflow.text import one_line, some

#: `incomplete` is what a save looks like while it is being written. No further file can mend one that is `damaged`.
State = Literal["whole", "incomplete", "damaged"]


class Condition(NamedTuple):
    state: State
    #: What is wrong, or why only the files of a whole checkpoint were checked.
    detail: str = ""
    #: What the headers of a whole checkpoint say.
    format: str | None = None
    step: int | None = None


def _fault_in_listing(candidate: Candidate) -> Condition | None:
    """The fault that shows without opening a file, if there is one."""
    if candidate.format is None:
        return Condition("incomplete", "It holds no weights yet.")
    missing = candidate.missing(None)
    return Condition("incomplete", f"It has no {some(missing)}.") if missing else None


def condition_of(root: Store, candidate: Candidate, source: Source) -> Condition:
    """`source` says how to read it. A store's failure is raised, since it says nothing about the checkpoint."""
    if fault := _fault_in_listing(candidate):
        return fault
    folder = root.child(candidate.folder)
    try:
        found = detection.discover(folder, candidate.tag)
        checkpoint = read_checkpoint(found, source.reading, source.options)
    except (CheckpointError, UsageError) as error:
        # A reader stops at its first fault, and only all of them together tell whether files are merely missing.
        findings = _faults_of_files(folder, candidate.tag)
        if not findings and isinstance(error, UnsupportedError | UsageError):
            return Condition("whole", one_line(error.findings[0].message))
        codes = {finding.code for finding in findings}
        unfinished = codes <= UNFINISHED if codes else isinstance(error, IncompleteCheckpointError)
        detail = some((one_line(finding.message) for finding in findings or error.findings), 3)
        return Condition("incomplete" if unfinished else "damaged", detail)
    return Condition("whole", "", found.format.name, checkpoint.training.step)


def quick_condition(root: Store, candidate: Candidate, source: Source, was_read: bool) -> Condition:
    """The same with fewer requests, and maybe no step. `was_read` says that a conversion has read these very files."""
    if not _fault_in_listing(candidate):
        # The full look meets any fault again, and describes it.
        with contextlib.suppress(CheckpointError), expecting(candidate.path, "a checkpoint"):
            found = detection.discover(root.child(candidate.folder), candidate.tag)
            if was_read or found.format.looks_whole(found):
                return Condition("whole", "", found.format.name)
    return condition_of(root, candidate, source)


def _faults_of_files(folder: Store, tag: str | None) -> list[Finding]:
    try:
        place = detection.locate(folder, tag)
    except CheckpointError:
        return []
    return place.format.check(place.store, place.name or "", place.store.list_folder(place.name or "")).findings
