"""A job that is planned and ready to run, and what it expects of its destination."""

import logging
import posixpath
import time
from collections.abc import Callable
from typing import Any

from shardflow.checkpoint.file_names import FileRoles
from shardflow.checkpoint.output import Output
from shardflow.options.jobs import Job
from shardflow.storage.base import Entry, Store, is_within
from shardflow.storage.joined import paths_in, roots_of
from shardflow.text import some
from shardflow.transfer.planning.plan import Plan, make_plan
from shardflow.transfer.publishing import destination as places
from shardflow.transfer.publishing import ownership
from shardflow.transfer.publishing.manifest import (
    MANIFEST_VERSION,
    Manifest,
    ManifestFile,
    ManifestSource,
    SourceVersion,
    changed_options,
    encode_manifest,
    manifest_path,
    read_manifest,
)
from shardflow.transfer.publishing.small_files import SmallFiles
from shardflow.transfer.reading.checksums import SourceChecks, Spans, by_file, check_sources
from shardflow.transfer.result import Result, ResultFile, Status
from shardflow.transfer.running.lease import Lease
from shardflow.transfer.running.state import Journal, Receipt, RunState
from shardflow.version import VERSION

_EARLIER_RESULT = (
    "An earlier release wrote this result, and this one may write it differently. "
    "Run the command with --overwrite before you delete the source."
)


class Partitioned:
    """The outcome of the partition stage. A plain class, so that Prefect does not walk the plan.

    A run calls the methods in the order in which they stand. A copy overrides them.
    """

    def __init__(
        self,
        job: Job,
        root: Store,
        tag: str,
        destination: Store,
        output: Output,
        plan: Plan,
        roles: FileRoles,
        started: float,
        examine_source: Callable[[], None] = lambda: None,
    ) -> None:
        self.job, self.root, self.tag, self.destination = job, root, tag, destination
        self.output, self.plan, self.roles, self.started = output, plan, roles, started
        #: The checks that read tensor data, and are left out of a dry run and of a job that is already done.
        self.examine_source = examine_source
        self.checks = SourceChecks()
        #: Each target file's CRC32, by its index.
        self.crcs: dict[int, int] = {}
        self.limits = places.Limits(job.memory, job.workers)
        #: Small files that describe the result. Older ones go before the older result does.
        self.beside: SmallFiles | None = None
        #: The destination's lease, where the caller already holds it.
        self.lease: Lease | None = None
        self._found_whole: Manifest | None = None

    def roots(self) -> list[tuple[Store, str, list[SourceVersion]]]:
        """Each source's root and tag, and the files that the plan reads from it. The first is the job's own."""
        (first, others), files = roots_of(self.root), self.plan.layout.sources.files
        found = [(first, self.tag, [SourceVersion(f.path, f.size, f.version) for f in files if not f.is_elsewhere])]
        for store, tag, _ in others:
            # Several tags of one root share only the files that lie outside all of them.
            foreign = [
                one.store.url(one.tag) for one in others if not is_within(store.url(tag), one.store.url(one.tag))
            ]
            own = (f for f in files if not any(is_within(f.path, folder) for folder in foreign))
            versions = (SourceVersion(path, f.size, f.version) for f in own for path in paths_in(store, [f.path]))
            found.append((store, tag, list(dict.fromkeys(versions))))
        return found

    def finished(self) -> Manifest | None:
        """The manifest, if this very result is there. With --overwrite it is read through, and repaired if damaged."""
        manifest = read_manifest(self.destination, self.output.folder)
        if manifest is None:
            return None
        if not self._is_own(manifest.fingerprint):
            return manifest if self._is_earlier_result(manifest) else None
        if [file.path for file in manifest.files] != [file.path for file in self.plan.layout.files]:
            return None
        thorough = self.job.overwrite and manifest != self._found_whole
        self._found_whole = (
            manifest if places.is_whole(self.destination, manifest, self.roles, self.limits, thorough) else None
        )
        return self._found_whole

    def _is_earlier_result(self, manifest: Manifest) -> bool:
        """Whether the first release, which kept no account, wrote this whole result for the same files and options.

        A manifest does not show whether a file of settings was edited, so a job that names one does not count.
        """
        job, source = self.job, manifest.source
        if job.overwrite or job.target is None or manifest.account or job.names_files or job.others:
            return False
        if manifest.verb != job.verb or changed_options(manifest, job.options):
            return False
        # That release may have taken the checkpoint's own folder for the root.
        places_now = {(self.plan.source, self.tag): "", (posixpath.join(self.plan.source, self.tag), ""): self.tag}
        if (folder := places_now.get((source.url, source.tag))) is None:
            return False
        paths = {posixpath.join(folder, file.path): file for file in source.files}
        now = places.list_folders(self.root, {posixpath.dirname(path) for path in paths})
        if any(at not in now or (now[at].size, now[at].version) != (f.size, f.version) for at, f in paths.items()):
            return False
        if not places.is_whole(self.destination, manifest, self.roles, self.limits, thorough=False):
            return False
        if _EARLIER_RESULT not in self.output.warnings:
            self.output.warnings.append(_EARLIER_RESULT)
            logging.getLogger("shardflow").warning(_EARLIER_RESULT)
        return True

    def was_publishing(self) -> bool:
        """Whether this job was interrupted after it had begun to change what readers see."""
        state = RunState(self.destination)
        journal = state.journal()
        if journal is None and self.output.superseded and (header := state.header()):
            self._is_own(header.fingerprint)
        return journal is not None and self._is_own(journal.fingerprint)

    def _is_own(self, fingerprint: str) -> bool:
        """Whether a result or a run with this fingerprint is this job's.

        Where an earlier release wrote other bytes for the job, and this is its fingerprint, the job takes that
        release's layout. With --overwrite it does not, so that the result is corrected.
        """
        earlier = self.output.superseded
        if fingerprint != self.plan.fingerprint and earlier and not self.job.overwrite:
            plan = make_plan(self.root, earlier.lay_out(), self.destination, *self.limits)
            if plan.fingerprint == fingerprint:
                self.plan, self.output.superseded = plan, None
                self.output.warnings.append(f"{earlier.fault} Run the command with --overwrite to correct it.")
                logging.getLogger("shardflow").warning(self.output.warnings[-1])
        return fingerprint == self.plan.fingerprint

    def refuse_other_content(self) -> None:
        places.refuse_other_content(self.destination, self._why_another_result)

    def _why_another_result(self) -> str:
        older = read_manifest(self.destination, self.output.folder)
        if older is None:
            return ""
        if (older.verb, older.source.url, older.source.tag) != (self.job.verb, self.plan.source, self.tag):
            origin = posixpath.join(older.source.url, older.source.tag).rstrip("/")
            return f"It was written by `shardflow {older.verb}` from {origin}."
        if changed := changed_options(older, self.job.options):
            flags = (f"--{key.replace('_', '-')}" for key in changed)
            return f"It was written from this checkpoint with another {some(flags)}."
        return (
            "It was written from this checkpoint, but the source, a file of settings or the result has changed since."
        )

    def in_the_way(self, journal: Journal | None) -> ownership.Seen:
        """The files that have to go before the result can appear."""
        planned = {file.path for file in self.plan.layout.files}
        return ownership.older_result(self.destination, self.output.folder, planned, journal, self.roles, self.limits)

    def check(self, receipts: list[Receipt]) -> None:
        """Before anything in the destination changes."""
        self.checks = check_sources(self.plan.layout.sources, (s for r in receipts for s in r.read), self.root)
        written = by_file(span for receipt in receipts for span in receipt.written)
        self.crcs = {
            index: Spans(written[index]).crc(0, file.size) for index, file in enumerate(self.plan.layout.files)
        }
        if errors := [(error, name) for receipt in receipts for name, error in receipt.errors.items()]:
            self.output.notes.append("The largest error of quantization is {:.6g}, in {}.".format(*max(errors)))

    def may_remove(self, file: Entry, journal: Journal | None) -> bool:
        """For a file that is in the way. Without --overwrite, a job only ends what its interrupted run began."""
        if self.job.overwrite or file.path == manifest_path(self.output.folder):
            return True
        return journal is not None and journal.fingerprint == self.plan.fingerprint and journal.lists(file)

    def withdraw(self, going: ownership.Seen) -> None:
        """The manifest goes first, then the pointers, then the entry points, so that no reader finds a mixture."""
        planned = {file.path for file in self.plan.layout.files if file.entry_point}

        def wave(file: Entry) -> int:
            if file.path == manifest_path(self.output.folder):
                return 0
            return (
                1
                if file.path in self.roles.pointers
                else 2
                if file.path in planned or self.roles.is_entry_point(file.path)
                else 3
            )

        ownership.withdraw(self.destination, *([f for f in going.values() if wave(f) == n] for n in range(4)))

    def manifest(self, present: dict[str, Entry]) -> Manifest:
        job, output, layout = self.job, self.output, self.plan.layout
        (_, _, versions), *others = self.roots()
        return Manifest(
            format_version=MANIFEST_VERSION,
            shardflow_version=VERSION,
            verb=job.verb,
            fingerprint=self.plan.fingerprint,
            source=ManifestSource(self.plan.source, self.tag, versions, self.checks),
            options=job.options,
            folder=output.folder,
            files=[
                ManifestFile(file.path, file.size, f"{self.crcs[index]:08x}", present[file.path].version)
                for index, file in enumerate(layout.files)
            ],
            notes=output.notes,
            warnings=output.warnings,
            account=output.account,
            other_sources=[ManifestSource(root.url(), tag, files, SourceChecks()) for root, tag, files in others],
        )

    def seal(self, manifest: Manifest) -> None:
        ownership.put(self.destination, manifest_path(manifest.folder), encode_manifest(manifest), None)

    def result(self, status: Status, files: list[ResultFile], **details: Any) -> Result:
        return Result(
            status=status,
            source=self.root.url(self.tag),
            destination=self.destination.url(),
            summary=self.output.summary,
            files=tuple(files),
            size=self.plan.size,
            units=len(self.plan.units),
            seconds=round(time.monotonic() - self.started, 3),
            notes=tuple(self.output.notes),
            warnings=tuple(self.output.warnings),
            account=tuple(self.output.account),
            left_out=tuple(self.output.left_out),
            **details,
        )
