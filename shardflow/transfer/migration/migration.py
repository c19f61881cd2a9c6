"""`migrate`: survey the whole tree, then copy and commit one folder after another."""

import contextlib
import logging
import posixpath
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from shardflow.errors import CheckpointError, DestinationError
from shardflow.storage.urls import open_store
from shardflow.text import counted, some
from shardflow.threads import in_parallel
from shardflow.transfer import destination as places
from shardflow.transfer import progress
from shardflow.transfer.job import Job
from shardflow.transfer.migration.folders import find_folders
from shardflow.transfer.migration.mirror import Mirror
from shardflow.transfer.migration.pointers import Pointer
from shardflow.transfer.migration.survey import Survey, survey
from shardflow.transfer.partitioned import Partitioned
from shardflow.transfer.result import Result, Status
from shardflow.transfer.state import RunState

logger = logging.getLogger("shardflow")


@dataclass(frozen=True)
class MigratedFolder:
    """A checkpoint, or with no `format` the files around some. One that `failed` has a `reason`."""

    path: str
    format: str | None
    status: Literal["written", "unchanged", "planned", "failed"]
    files: int
    size: int
    copied_bytes: int
    reason: str | None = None


@dataclass(frozen=True)
class Migration:
    """`size` is all that the source holds, and `copied_bytes` what was not there yet."""

    status: Status
    source: str
    destination: str
    folders: tuple[MigratedFolder, ...]
    size: int
    copied_bytes: int
    warnings: tuple[str, ...]
    seconds: float
    flow_run: str | None = None
    #: What a dry run foresees, without reading back.
    read_requests: int | None = None
    read_bytes: int | None = None
    write_requests: int | None = None


class Surveyed:
    """The whole tree on both sides. Making it reports what will be left out, and writes nothing."""

    def __init__(self, job: Job) -> None:
        self.job, self.started = job, time.monotonic()
        given = open_store(job.source.url, job.source.options)
        self.destination = open_store(job.destination, job.destination_options)
        self.root, folders, odd = find_folders(given, job.source.reading.tag)
        paths = [posixpath.join(folder.path, path) for folder in folders for path in folder.files]
        places.refuse_copy_onto_source(self.destination, given, self.root, paths)
        self.surveys: list[Survey] = []
        #: Each is one read and one write. A dry run counts them.
        self.parts = 0
        for folder in folders:
            progress.raise_if_stopped()
            self.surveys.append(survey(folder, self.root, self.destination, job))
        readable = ((at, file) for at in self.surveys for file in at.folder.pointers if not at.source.is_archived(file))
        self.pointers = in_parallel(lambda pair: Pointer.read(*pair), readable)
        if job.source.reading.tag:
            chosen = {folder.path for folder in folders}
            self.pointers = [pointer for pointer in self.pointers if pointer.target in chosen]
        self.warnings = [f"These are not plain files, and are left out: {some(odd)}."] if odd else []
        for at in self.surveys:
            if at.obstacle:
                self.warnings.append(f"{at.source.url()} will not be copied. {at.obstacle}")
            self.warnings += [f"{fault} It is copied as it is." for fault in at.faults if not at.obstacle]
        for warning in self.warnings:
            logger.warning(warning)
        if not job.overwrite:
            self._refuse_conflicts()

    def _refuse_conflicts(self) -> None:
        paths = [
            posixpath.join(at.folder.path, path) for at in self.surveys if not at.obstacle for path in at.conflicts
        ]
        paths += [pointer.path for pointer in self.pointers if pointer.displaces_another_run()]
        if not paths:
            return
        message = (
            f"{self.destination.url()} holds {counted(len(paths), 'file')} that the source lacks or has with other "
            f"content: {some(paths)}.\nChoose another folder, or pass --overwrite to replace them."
        )
        if not self.job.dry_run:
            raise DestinationError(message)
        self.warnings.append(f"A real run would stop: {message}")
        logger.warning(self.warnings[-1])


def copy_all(surveyed: Surveyed, carry_out: Callable[[Partitioned], Result]) -> Migration:
    """A bad checkpoint does not stop the others. It raises CheckpointError at the end, with the result as `report`."""
    done: dict[str, MigratedFolder] = {}
    total = sum(file.size for at in surveyed.surveys if not at.obstacle for file in at.wanted)
    left_out: list[str] = []
    moved = False
    for at in surveyed.surveys:
        with _counting_from(sum(folder.copied_bytes for folder in done.values()), total):
            outcome = done[at.folder.path] = _copy_folder(surveyed, at, done, carry_out)
        if outcome.reason:
            left_out.append(f"{at.folder.path or at.source.url()}: {outcome.reason}")
        for pointer in (pointer for pointer in surveyed.pointers if pointer.survey is at):
            target = done.get(pointer.target)
            whole = target and not target.reason and not (outcome.reason and at.folder.is_trainer_folder)
            if whole or (target is None and surveyed.job.include_incomplete):
                moved |= not pointer.is_there() if surveyed.job.dry_run else pointer.copy()
            else:
                why = "which was not copied" if target else "which is no checkpoint in the source"
                left_out.append(f"{pointer.path}: It names {posixpath.basename(pointer.target)!r}, {why}.")
    written = moved or any(folder.status == "written" for folder in done.values())
    result = Migration(
        status="planned" if surveyed.job.dry_run else "written" if written else "unchanged",
        source=surveyed.root.url(),
        destination=surveyed.destination.url(),
        folders=tuple(folder for folder in done.values() if folder.files or folder.reason),
        size=sum(folder.size for folder in done.values()),
        copied_bytes=sum(folder.copied_bytes for folder in done.values()),
        warnings=tuple(surveyed.warnings),
        seconds=round(time.monotonic() - surveyed.started, 3),
    )
    if surveyed.job.dry_run:
        result = replace(result, read_requests=surveyed.parts, read_bytes=total, write_requests=surveyed.parts)
    if left_out:
        heading = f"Not everything in {result.source} {'would be' if surveyed.job.dry_run else 'was'} copied:"
        remedy = (
            "Keep the source. Run again once these are whole, or pass --include-incomplete to copy them as they are."
        )
        raise CheckpointError.listing(heading, left_out, result, remedy=remedy)
    return result


def _copy_folder(
    surveyed: Surveyed, at: Survey, done: dict[str, MigratedFolder], carry_out: Callable[[Partitioned], Result]
) -> MigratedFolder:
    folder = at.folder

    def outcome(status: Literal["written", "unchanged", "planned", "failed"], why: str | None = None) -> MigratedFolder:
        copied = sum(file.size for file in at.wanted) if status in ("written", "planned") else 0
        size = sum(file.size for file in folder.files.values())
        return MigratedFolder(folder.path, folder.format, status, len(folder.files), size, copied, why)

    failed = [path for path, inner in done.items() if inner.reason and posixpath.dirname(path) == folder.path]
    if at.obstacle or (failed and folder.is_trainer_folder):
        return outcome("failed", at.obstacle or f"It waits for {some(failed)}.")
    if at.is_done and (surveyed.job.dry_run or not RunState(at.destination).has_leftovers()):
        return outcome("unchanged")
    above = surveyed.destination.child(posixpath.dirname(folder.path)) if folder.path else None
    mirror = Mirror(at, surveyed.job, above)
    if surveyed.job.dry_run:
        surveyed.parts += sum(map(len, mirror.plan.units))
        return outcome("planned")
    reported = len(at.faults)
    try:
        result = carry_out(mirror)
    except CheckpointError as error:
        return outcome("failed", str(error).partition("\n")[0])
    surveyed.warnings += result.warnings[reported:]
    return outcome(result.status)


@contextlib.contextmanager
def _counting_from(before: int, total: int) -> Iterator[None]:
    """One bar for all the folders' runs."""
    outer = progress.listener.get()
    token = progress.listener.set((lambda done, _: outer(before + done, total)) if outer else None)
    try:
        yield
    finally:
        progress.listener.reset(token)
