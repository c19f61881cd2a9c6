"""`migrate`: copy and commit one surveyed folder after another."""

import contextlib
import logging
import posixpath
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from shardflow.checkpoint.pointers import TRACKER
from shardflow.errors import CheckpointError
from shardflow.formats.registry import file_roles
from shardflow.migration.folders import Folder
from shardflow.migration.left_out import record_left_out
from shardflow.migration.mirror import Mirror
from shardflow.migration.pointers import Pointer
from shardflow.migration.survey import Survey
from shardflow.migration.surveying import survey
from shardflow.migration.tree_survey import Surveyed
from shardflow.storage.base import Store
from shardflow.text import some
from shardflow.transfer import progress
from shardflow.transfer.partitioned import Partitioned
from shardflow.transfer.result import Result, Status
from shardflow.transfer.running.lease import Lease
from shardflow.transfer.running.state import RunState
from shardflow.transfer.timing import Timed, with_time

logger = logging.getLogger("shardflow")
_FolderStatus = Literal["written", "unchanged", "planned", "failed"]


@dataclass(frozen=True)
class MigratedFolder:
    """A checkpoint, or with no `format` the files around some. One that `failed` has a `reason`."""

    path: str
    format: str | None
    status: _FolderStatus
    files: int
    size: int
    copied_bytes: int
    reason: str | None = None


@dataclass(frozen=True)
class Migration(Timed):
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


def copy_all(surveyed: Surveyed, carry_out: Callable[[Partitioned], Result]) -> Migration:
    """A bad checkpoint does not stop the others. It raises CheckpointError at the end, with the result as `report`."""
    job, copying = surveyed.job, _Copying(surveyed, carry_out)
    total = sum(file.size for at in surveyed.surveys if not at.obstacle for file in at.wanted)
    done = copying.done
    for at in surveyed.surveys:
        with _counting_from(sum(folder.copied_bytes for folder in done.values()), total):
            copying.copy_folder(at)
        copying.copy_pointers(at.folder)
    copying.write_awaited_pointers()
    if not job.dry_run:
        record_left_out(surveyed, {path: folder.reason for path, folder in done.items()})
    written = copying.moved or any(folder.status == "written" for folder in done.values())
    result = Migration(
        status="planned" if job.dry_run else "written" if written else "unchanged",
        source=surveyed.root.url(),
        destination=surveyed.destination.url(),
        folders=tuple(folder for folder in done.values() if folder.files or folder.reason),
        size=sum(folder.size for folder in done.values()),
        copied_bytes=sum(folder.copied_bytes for folder in done.values()),
        warnings=tuple(surveyed.warnings),
        seconds=round(time.monotonic() - surveyed.started, 3),
    )
    if job.dry_run:
        result = replace(result, read_requests=surveyed.parts, read_bytes=total, write_requests=surveyed.parts)
        result = with_time(result, job.bandwidth, total, total)
    if copying.left_out:
        heading = f"Not everything in {result.source} {'would be' if job.dry_run else 'was'} copied:"
        remedy = (
            "Keep the source. Run again once these are whole, or pass --include-incomplete to copy them as they are."
        )
        if job.include_incomplete:
            remedy = "Keep the source, or copy these to another folder."
        raise CheckpointError.listing(heading, copying.left_out, result, remedy=remedy)
    return result


class _Copying:
    def __init__(self, surveyed: Surveyed, carry_out: Callable[[Partitioned], Result]) -> None:
        self._surveyed, self._job, self._carry_out = surveyed, surveyed.job, carry_out
        #: Each folder's outcome, and the survey that it was copied by.
        self.done: dict[str, MigratedFolder] = {}
        self._surveys: dict[str, Survey] = {}
        self.left_out: list[str] = []
        self.moved = False

    def copy_folder(self, at: Survey) -> None:
        folder = at.folder
        failed = [path for path, inner in self.done.items() if inner.reason and posixpath.dirname(path) == folder.path]
        if failed and folder.is_trainer_folder:
            at.obstacle = at.obstacle or f"It waits for {some(failed)}."
        status: _FolderStatus = "unchanged"
        if self._has_work(at):
            with self._in_turn(at) as (at, lease):
                status = self._copy(at, lease) if self._has_work(at) else status
        status = "failed" if at.obstacle else status
        copied = sum(file.size for file in at.wanted) if status in ("written", "planned") else 0
        size = sum(file.size for file in folder.files.values())
        self.done[folder.path] = MigratedFolder(
            folder.path,
            folder.format.name if folder.format else None,
            status,
            len(folder.files),
            size,
            copied,
            at.obstacle,
        )
        self._surveys[folder.path] = at
        if at.obstacle:
            self.left_out.append(f"{folder.path or at.source.url()}: {at.obstacle}")
        for path in () if at.obstacle else at.left_out:
            self.left_out.append(
                f"{posixpath.join(folder.path, path)}: Another copy brought other content, which stays."
            )

    def _has_work(self, at: Survey) -> bool:
        if at.obstacle or not at.is_done:
            return not at.obstacle
        return not self._job.dry_run and RunState(at.destination).has_leftovers()

    def _waiting(self, store: Store) -> Callable[[], None]:
        return lambda: logger.warning(f"Another run is writing to {store.url()}. This one waits for it.")

    @contextlib.contextmanager
    def _in_turn(self, at: Survey) -> Iterator[tuple[Survey, Lease | None]]:
        """Nodes that add their ranks to one folder take turns, and each looks again at what the others have brought."""
        surveyed = self._surveyed
        if self._job.dry_run or not self._job.include_incomplete:
            yield at, None
            return
        lease = Lease(at.destination)
        with lease.held(self._waiting(at.destination)):
            if at.look() != at.present:
                at = survey(at.folder, surveyed.root, surveyed.destination, at.around, self._job)
                surveyed.refuse_conflicts([at], [])
            yield at, lease

    def _copy(self, at: Survey, lease: Lease | None) -> _FolderStatus:
        mirror = Mirror(at, self._job)
        mirror.lease = lease
        if self._job.dry_run:
            self._surveyed.parts += sum(map(len, mirror.plan.units))
            return "planned"
        try:
            result = self._carry_out(mirror)
        except CheckpointError as error:
            at.obstacle = error.findings[0].message
            return "failed"
        self._surveyed.warnings += result.warnings[len(at.faults) :]
        return result.status

    def _named_by(self, pointer: Pointer) -> Survey | None:
        """verl's tracker names a folder with a checkpoint for each role. The one in the worst state counts."""
        if pointer.target in self._surveys or pointer.name != TRACKER:
            return self._surveys.get(pointer.target)
        roles = (at for path, at in self._surveys.items() if posixpath.dirname(path) == pointer.target)
        return max(roles, key=lambda at: bool(at.obstacle), default=None)

    def copy_pointers(self, folder: Folder) -> None:
        for pointer in (pointer for pointer in self._surveyed.pointers if pointer.folder == folder.path):
            target, tag = self._named_by(pointer), posixpath.basename(pointer.target)
            if target is None and (not self._job.include_incomplete or (pointer.seen and not pointer.is_there())):
                self.left_out.append(f"{pointer.path}: It names {tag!r}, which is no checkpoint in the source.")
            elif target and (target.obstacle or (self.done[folder.path].reason and folder.is_trainer_folder)):
                self.left_out.append(f"{pointer.path}: It names {tag!r}, which was not copied.")
            elif target and target.result.faults and pointer.name in target.awaited_by:
                self._surveyed.warn(f"{pointer.destination.url(pointer.name)} will name {tag!r} once that is whole.")
            elif self._job.dry_run:
                self.moved |= not pointer.is_there()
            else:
                self.moved |= pointer.copy(self._job.overwrite, self._waiting(pointer.destination))

    def write_awaited_pointers(self) -> None:
        """The node that brings a checkpoint's last files writes the pointer which another node had to hold back."""
        for path, at in self._surveys.items():
            if path and not (at.obstacle or at.result.faults or self._job.dry_run):
                above = posixpath.dirname(path)
                source, destination = self._surveyed.root.child(above), self._surveyed.destination.child(above)
                # A source whose own pointer was copied has the last word.
                own = {p.name for p in self._surveyed.pointers if p.folder == above and p.is_there()}
                for name in at.awaited_by.keys() & set(file_roles().pointers) - own:
                    pointer = Pointer(above, source, destination, name, at.awaited_by[name])
                    self.moved |= pointer.copy(False, self._waiting(destination), only_forwards=True)


@contextlib.contextmanager
def _counting_from(before: int, total: int) -> Iterator[None]:
    """One bar for all the folders' runs."""
    outer = progress.listener.get()
    token = progress.listener.set((lambda done, _: outer(before + done, total)) if outer else None)
    try:
        yield
    finally:
        progress.listener.reset(token)
