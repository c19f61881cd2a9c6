"""One folder's copy as a plan for the engine, with the checks that a copy needs."""

import logging
import time
from collections.abc import Iterable

import msgspec

from shardflow.checkpoint.file_names import MANIFEST_NAME
from shardflow.checkpoint.layout import LayoutBuilder
from shardflow.checkpoint.model import Sources
from shardflow.checkpoint.output import Output
from shardflow.errors import CheckpointError, DestinationError
from shardflow.formats.registry import file_roles
from shardflow.migration.survey import Survey, vouched_for
from shardflow.options.jobs import Job
from shardflow.storage.base import Entry
from shardflow.text import counted, some
from shardflow.transfer.partitioned import Partitioned
from shardflow.transfer.planning.plan import make_plan
from shardflow.transfer.publishing import ownership
from shardflow.transfer.publishing.manifest import (
    Manifest,
    ManifestSource,
    SourceVersion,
    encode_manifest,
    read_manifest,
    recorded_crcs,
)
from shardflow.transfer.reading.checksums import SourceChecks, compare_records, damage_error, mismatch_in
from shardflow.transfer.reading.digests import file_crcs, missing, read_spans
from shardflow.transfer.running.state import Journal, Receipt

logger = logging.getLogger("shardflow")


class Mirror(Partitioned):
    def __init__(self, survey: Survey, job: Job) -> None:
        self._survey = survey
        builder = LayoutBuilder(Sources(list(survey.wanted)), ())
        for index, file in enumerate(survey.wanted):
            builder.add_file(
                file.path, builder.raw(index, 0, file.size), entry_point=file_roles().is_entry_point(file.path)
            )
        output = Output(builder.layout, counted(len(survey.folder.files), "file"), "", warnings=list(survey.faults))
        plan = make_plan(survey.source, builder.layout, survey.destination, job.memory, job.workers, verbatim=True)
        super().__init__(job, survey.source, "", survey.destination, output, plan, file_roles(), time.monotonic())
        self._older_manifest = survey.present.get(MANIFEST_NAME)

    def finished(self) -> Manifest | None:
        """Another run may have done it since the survey."""
        survey = self._survey
        if survey.is_done:
            return survey.older or self.manifest({})
        if self.destination.stat(MANIFEST_NAME) == self._older_manifest:
            return None
        manifest = read_manifest(self.destination, "")
        vouched = vouched_for(survey, manifest, survey.look(), self.limits)
        return manifest if len(vouched) == len(survey.folder.files) > 0 else None

    def refuse_other_content(self) -> None:
        """A copy goes among other files. The survey has looked at those that matter."""

    def in_the_way(self, journal: Journal | None) -> ownership.Seen:
        """Raises if something else has changed a file that the survey relied on."""
        survey, now = self._survey, self._survey.look()
        relied_on = {
            *survey.folder.files,
            *survey.others,
            *file_roles().siblings(survey.folder.files, now),
            MANIFEST_NAME,
        }
        ownership.require_as_seen(self.destination, {p: now[p] for p in relied_on & now.keys()}, survey.present)
        if gone := sorted({*survey.kept, *survey.others} - now.keys()):
            raise DestinationError(f"Something else has just removed {some(gone)} from {self.destination.url()}.")
        return {path: now[path] for path in {*survey.going, *(file.path for file in survey.wanted)} & now.keys()}

    def check(self, receipts: list[Receipt]) -> None:
        """The parts that the service copied by itself are read now, for their CRCs."""
        files = self.plan.layout.sources.files
        spans = [span for receipt in receipts for span in receipt.written]
        spans += read_spans(self.root, files, missing(files, spans), self.job.memory, self.job.workers)
        self.checks, damaged = compare_records(self.plan.layout.sources, spans, self.root)
        self.crcs = file_crcs(files, spans)
        recorded = recorded_crcs(self.root, "") if self._survey.folder.manifest else {}
        altered = [f.path for i, f in enumerate(files) if recorded.get(f.path) not in (None, f"{self.crcs[i]:08x}")]
        # Damaged files may be copied as they are, but never in place of anything.
        as_it_is = self.job.include_incomplete and not self._replaces_checkpoint(self._survey.going)
        if damaged and not as_it_is:
            raise damage_error(damaged)
        if (weights := [path for path in altered if path.endswith(".safetensors")]) and not as_it_is:
            raise CheckpointError(f"{some(weights)} in {self.root.url()} does not match its manifest's CRC32.")
        if damaged or weights:
            self._survey.note_damage([mismatch_in(record) for record in (*damaged, *weights)])
        for faulty, what in ((damaged, "does not match its saved CRC32"), (altered, "has changed since its manifest")):
            if faulty:
                self.output.warnings.append(f"In {self.root.url()}, {some(faulty, 3)} {what}. It is copied as it is.")
                logger.warning(self.output.warnings[-1])

    def _replaces_checkpoint(self, going: Iterable[str]) -> bool:
        """An incomplete source replaces only a file that it continues, which loses nothing."""
        return not self._survey.only_adds and any(map(file_roles().may_hold_tensors, going))

    def may_remove(self, file: Entry, journal: Journal | None) -> bool:
        resumes = journal is not None and journal.fingerprint == self.plan.fingerprint and journal.lists(file)
        return resumes or file.path in self._survey.going

    def withdraw(self, going: ownership.Seen) -> None:
        """A checkpoint that is replaced first loses the pointers that this migration will write again.

        Where only a log or a script is replaced, the manifest stays until the new one takes its place.
        """
        if self._replaces_checkpoint(going):
            pointers = [pointer.seen for pointer in self._survey.around.named_by if pointer.seen and pointer.is_there()]
            if pointers and (above := self.destination.parent()):
                ownership.withdraw(above, pointers)
            if self._older_manifest and not self._survey.sealed:
                going, self._older_manifest = {MANIFEST_NAME: self._older_manifest, **going}, None
        super().withdraw(going)

    def manifest(self, present: dict[str, Entry]) -> Manifest:
        """It goes on listing what earlier copies brought and the source has lost, or never had."""
        manifest, survey, before = super().manifest(present), self._survey, self._survey.copied_before
        copied = survey.kept | {file.path: file for file in manifest.files}
        own = {path: file for path, file in survey.folder.files.items() if path in copied}
        earlier = {file.path: file for file in before.files} if before else {}
        theirs = {path: earlier[path] for path in survey.left_out if path in earlier} | survey.others
        files = {path: copied[path] for path in own} | theirs
        versions = {manifest.source.url: {SourceVersion(path, f.size, f.version): None for path, f in own.items()}}
        # Each node has its own version of a file that they share, and nodes can have the same path.
        shared = survey.kept if survey.only_adds or survey.around.incomplete_below else {}
        for source in before.sources if before else ():
            for file in source.files:
                was, now = earlier.get(file.path), theirs.get(file.path) or shared.get(file.path)
                if was and now and was.crc32 == now.crc32:
                    versions.setdefault(source.url, {})[file] = None
        source, *others = (ManifestSource(url, "", list(found), self.checks) for url, found in versions.items())
        return msgspec.structs.replace(
            manifest,
            source=source,
            files=list(files.values()),
            other_sources=[msgspec.structs.replace(other, checks=SourceChecks()) for other in others],
            incomplete=survey.result.faults,
            weights_only=survey.result.weights_only,
            awaited_by=survey.awaited_by,
            pointers=before.pointers if before else {},
            left_out=before.left_out if before else {},
        )

    def seal(self, manifest: Manifest) -> None:
        if not self._survey.sealed:
            content = encode_manifest(manifest) if self._survey.carried is None else self._survey.carried
            ownership.put(self.destination, MANIFEST_NAME, content, self._older_manifest)
