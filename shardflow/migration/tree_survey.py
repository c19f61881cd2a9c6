"""The first step of a migration: every folder of the tree is surveyed on both sides."""

import logging
import posixpath
import time
from dataclasses import replace

from shardflow.checkpoint.pointers import TRACKER
from shardflow.conversion.latest import with_latest_resolved
from shardflow.errors import DestinationError
from shardflow.migration.folders import Folder, find_folders
from shardflow.migration.pointers import Pointer
from shardflow.migration.survey import Surroundings, Survey
from shardflow.migration.surveying import survey
from shardflow.options.jobs import Job
from shardflow.storage.base import Entry, is_within
from shardflow.storage.urls import open_store
from shardflow.text import counted, some
from shardflow.threads import in_parallel
from shardflow.transfer import progress
from shardflow.transfer.publishing.overlap import refuse_overlap

logger = logging.getLogger("shardflow")


class Surveyed:
    """The whole tree on both sides. Making it reports what will be left out, and writes nothing."""

    def __init__(self, job: Job) -> None:
        self.started, given = time.monotonic(), open_store(job.source.url, job.source.options)
        if (source := with_latest_resolved(job.source, given, from_root=True)) is not job.source:
            job, given = replace(job, source=source), open_store(source.url, source.options)
        self.job = job
        self.destination = open_store(job.destination, job.destination_options)
        self.root, folders, odd = find_folders(given, job.source.reading.tag)
        paths = [posixpath.join(folder.path, path) for folder in folders for path in folder.files]
        refuse_overlap(
            self.destination, [*paths, ""], given, self.root, filter(None, map(posixpath.dirname, paths)), paths
        )
        self.pointers = self._read_pointers(folders)
        self.surveys: list[Survey] = []
        #: Each is one read and one write. A dry run counts them.
        self.parts = 0
        incomplete: list[str] = []
        for folder in folders:
            progress.raise_if_stopped()
            around = Surroundings(
                named_by=[
                    p for p in self.pointers if p.target == folder.path and p.folder == posixpath.dirname(p.target)
                ],
                incomplete_inside=any(posixpath.dirname(path) == folder.path for path in incomplete),
                incomplete_below=any(is_within(path, folder.path) for path in incomplete),
            )
            self.surveys.append(survey(folder, self.root, self.destination, around, job))
            incomplete += [folder.path] * self.surveys[-1].only_adds
        self.warnings: list[str] = []
        if odd:
            self.warn(f"These are not plain files, and are left out: {some(odd)}.")
        for at in self.surveys:
            if at.obstacle:
                self.warn(f"{at.source.url()} will not be copied. {at.obstacle}")
            for fault in () if at.obstacle else at.result.faults:
                self.warn(f"{fault} It is copied as it is.")
        self.refuse_conflicts(self.surveys, self.pointers)

    def _read_pointers(self, folders: list[Folder]) -> list[Pointer]:
        def read(placed: tuple[str, Entry]) -> Pointer | None:
            source, destination, file = self.root.child(placed[0]), self.destination.child(placed[0]), placed[1]
            if source.is_archived(file):
                return None
            beside = source.list_folder().folders if file.path == TRACKER else ()
            return Pointer(placed[0], source, destination, file.path, source.read(file, 0, file.size), beside=beside)

        pointers = filter(None, in_parallel(read, ((at.path, file) for at in folders for file in at.pointers)))
        chosen = {path for folder in folders for path in (folder.path, posixpath.dirname(folder.path))}
        return [pointer for pointer in pointers if not self.job.source.reading.tag or pointer.target in chosen]

    def warn(self, warning: str) -> None:
        self.warnings.append(warning)
        logger.warning(warning)

    def refuse_conflicts(self, surveys: list[Survey], pointers: list[Pointer]) -> None:
        """Without --overwrite, nothing is copied while anything would have to be replaced."""
        if self.job.overwrite:
            return
        paths = [posixpath.join(at.folder.path, path) for at in surveys if not at.obstacle for path in at.conflicts]
        paths += [pointer.path for pointer in pointers if pointer.needs_overwrite()]
        if clash := next((at for at in surveys if at.meets_another_save), None):
            message = f"{clash.source.url()} cannot be added. {clash.obstacle}\nChoose another folder."
        elif paths:
            message = (
                f"{self.destination.url()} holds {counted(len(paths), 'file')} that the source lacks or has with other "
                f"content: {some(paths)}.\nChoose another folder, or pass --overwrite to replace them."
            )
        else:
            return
        if not self.job.dry_run:
            raise DestinationError(message)
        self.warn(f"A real run would stop: {message}")
