"""A job that is planned and ready to run, and what it expects of its destination."""

import posixpath
import time
from collections.abc import Callable
from typing import Any

from shardflow.formats.outline import Outline
from shardflow.storage.base import Entry, Store
from shardflow.text import some
from shardflow.transfer import destination as places
from shardflow.transfer.checksums import SourceChecks, Spans, by_file, check_sources
from shardflow.transfer.job import Job
from shardflow.transfer.manifest import (
    MANIFEST_VERSION,
    Manifest,
    ManifestFile,
    ManifestSource,
    SourceVersion,
    changed_options,
    read_manifest,
    write_manifest,
)
from shardflow.transfer.plan import Plan
from shardflow.transfer.result import Result, ResultFile, Status
from shardflow.transfer.state import Receipt
from shardflow.version import VERSION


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
        outline: Outline,
        plan: Plan,
        started: float,
        examine_source: Callable[[], None] = lambda: None,
    ) -> None:
        self.job, self.root, self.tag, self.destination = job, root, tag, destination
        self.outline, self.plan, self.started = outline, plan, started
        #: The checks that read tensor data, and are left out of a dry run and of a job that is already done.
        self.examine_source = examine_source
        self.checks = SourceChecks()
        #: Each target file's CRC32, by its index.
        self.crcs: dict[int, int] = {}

    def finished(self) -> Manifest | None:
        return places.finished_result(self.destination, self.outline.folder, self.plan.fingerprint)

    def refuse_other_content(self) -> None:
        places.refuse_other_content(self.destination, self._why_another_result)

    def _why_another_result(self) -> str:
        older = read_manifest(self.destination, self.outline.folder)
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

    def check(self, receipts: list[Receipt]) -> None:
        """Before anything in the destination changes."""
        self.checks = check_sources(self.plan.layout.sources, (s for r in receipts for s in r.read), self.root)
        written = by_file(span for receipt in receipts for span in receipt.written)
        self.crcs = {
            index: Spans(written[index]).crc(0, file.size) for index, file in enumerate(self.plan.layout.files)
        }

    def withdraw(self) -> None:
        places.withdraw_older_result(self.destination, self.outline)

    def confirm(self, completed: dict[int, Entry], receipts: list[Receipt]) -> None:
        """After some files have appeared: first the data, then the entry points."""

    def manifest(self, present: dict[str, Entry]) -> Manifest:
        job, outline, layout = self.job, self.outline, self.plan.layout
        versions = [SourceVersion(file.path, file.size, file.version) for file in layout.sources.files]
        return Manifest(
            format_version=MANIFEST_VERSION,
            shardflow_version=VERSION,
            verb=job.verb,
            fingerprint=self.plan.fingerprint,
            source=ManifestSource(self.plan.source, self.tag, versions, self.checks),
            options=job.options,
            folder=outline.folder,
            files=[
                ManifestFile(file.path, file.size, f"{self.crcs[index]:08x}", present[file.path].version)
                for index, file in enumerate(layout.files)
            ],
            notes=outline.notes,
            warnings=outline.warnings,
        )

    def seal(self, manifest: Manifest) -> None:
        write_manifest(self.destination, manifest)

    def result(self, status: Status, files: list[ResultFile], **details: Any) -> Result:
        return Result(
            status=status,
            source=self.root.url(self.tag),
            destination=self.destination.url(),
            summary=self.outline.summary,
            files=tuple(files),
            size=self.plan.size,
            units=len(self.plan.units),
            seconds=round(time.monotonic() - self.started, 3),
            notes=tuple(self.outline.notes),
            warnings=tuple(self.outline.warnings),
            **details,
        )
