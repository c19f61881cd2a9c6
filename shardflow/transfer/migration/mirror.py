"""One folder's copy as a plan for the engine, with the checks that a copy needs."""

import logging
import posixpath
import time

import msgspec

from shardflow.checkpoint.layout import LayoutBuilder
from shardflow.checkpoint.model import SourceFile, Sources
from shardflow.errors import CheckpointError, DestinationError, StorageError
from shardflow.formats.file_roles import POINTERS, is_entry_point, read_pointer
from shardflow.formats.outline import Outline
from shardflow.formats.side_files import MANIFEST_NAME
from shardflow.storage.base import Entry, Store
from shardflow.text import counted, some
from shardflow.threads import in_parallel
from shardflow.transfer import destination as places
from shardflow.transfer.checking.manifests import recorded_crcs
from shardflow.transfer.checksums import compare_records, damage_error
from shardflow.transfer.digests import file_crcs, missing, read_spans, whole
from shardflow.transfer.job import Job
from shardflow.transfer.manifest import Manifest, SourceVersion, read_manifest
from shardflow.transfer.migration.survey import Survey, vouched_for
from shardflow.transfer.partitioned import Partitioned
from shardflow.transfer.plan import make_plan
from shardflow.transfer.state import Receipt

logger = logging.getLogger("shardflow")


class Mirror(Partitioned):
    """`above` is the destination's folder whose `latest` may name this one, if that is part of the migration."""

    def __init__(self, survey: Survey, job: Job, above: Store | None) -> None:
        self._survey, self._above = survey, above
        builder = LayoutBuilder(Sources(list(survey.wanted)), ())
        for index, file in enumerate(survey.wanted):
            builder.add_file(file.path, builder.raw(index, 0, file.size), entry_point=is_entry_point(file.path))
        outline = Outline(builder.layout, counted(len(survey.folder.files), "file"), "", "", warnings=survey.faults)
        plan = make_plan(survey.source, builder.layout, survey.destination, job.memory, job.workers, verbatim=True)
        super().__init__(job, survey.source, "", survey.destination, outline, plan, time.monotonic())

    def _present(self) -> dict[str, Entry]:
        return places.list_around(self.destination, ["", *self._survey.folder.files])

    def finished(self) -> Manifest | None:
        """Another run may have done it since the survey."""
        manifest = None if self._survey.stale else read_manifest(self.destination, "")
        vouched = vouched_for(self._survey, manifest, self._present()) if manifest else {}
        return manifest if len(vouched) == len(self._survey.folder.files) > 0 else None

    def refuse_other_content(self) -> None:
        before, now = self._survey.present, self._present()
        paths = self._survey.folder.files
        if changed := [path for path in paths if path in now and now[path] != before.get(path)]:
            raise DestinationError(f"Something else has just written {some(changed)} in {self.destination.url()}.")

    def check(self, receipts: list[Receipt]) -> None:
        """The parts that the service copied by itself are read now, for their CRCs."""
        files = self.plan.layout.sources.files
        spans = [span for receipt in receipts for span in receipt.written]
        spans += read_spans(self.root, files, missing(files, spans), self.job.memory, self.job.workers)
        self.checks, damaged = compare_records(self.plan.layout.sources, spans, self.root)
        self.crcs = file_crcs(files, spans)
        recorded = recorded_crcs(self.root, "") if self._survey.folder.manifest else {}
        altered = [f.path for i, f in enumerate(files) if recorded.get(f.path) not in (None, f"{self.crcs[i]:08x}")]
        if damaged and not self.job.include_incomplete:
            raise damage_error(damaged)
        if (weights := [path for path in altered if path.endswith(".safetensors")]) and not self.job.include_incomplete:
            raise CheckpointError(f"{some(weights)} in {self.root.url()} does not match its manifest's CRC32.")
        for faulty, what in ((damaged, "does not match its saved CRC32"), (altered, "has changed since its manifest")):
            if faulty:
                self.outline.warnings.append(f"In {self.root.url()}, {some(faulty, 3)} {what}. It is copied as it is.")
                logger.warning(self.outline.warnings[-1])

    def withdraw(self) -> None:
        present = self._present()
        going = [
            path for path in (*(file.path for file in self.plan.layout.files), *self._survey.stale) if path in present
        ]
        if going and self._above:
            for pointer in filter(None, map(self._above.stat, POINTERS)):
                if read_pointer(self._above, pointer) == posixpath.basename(self.destination.root):
                    self._above.delete(pointer.path)
        first = [path for path in going if is_entry_point(path)]
        for paths in ([MANIFEST_NAME], first, [path for path in going if not is_entry_point(path)]):
            in_parallel(self.destination.delete, paths)

    def confirm(self, completed: dict[int, Entry], receipts: list[Receipt]) -> None:
        """Read back each file with a part that the store did not compare with a checksum."""
        unchecked = sorted({part.file for receipt in receipts for part in receipt.parts if not part.checked})
        cold = [i for i in unchecked if i in completed and self.destination.is_archived(completed[i])]
        if cold:
            names = some(completed[index].path for index in cold)
            self.outline.warnings.append(f"These went straight to an archive, and could not be read back: {names}.")
            logger.warning(self.outline.warnings[-1])
        indices = [index for index in unchecked if index in completed and index not in cold]
        files = [SourceFile(completed[i].path, completed[i].size, completed[i].version) for i in indices]
        crcs = file_crcs(files, read_spans(self.destination, files, whole(files), self.job.memory, self.job.workers))
        if wrong := [files[position].path for position, crc in crcs.items() if crc != self.crcs[indices[position]]]:
            in_parallel(self.destination.delete, wrong)
            raise StorageError(
                f"{some(map(self.destination.url, wrong))} read back with another CRC32 than the source has, and "
                "was removed. The store or the network changes data. Run the same command again."
            )

    def manifest(self, present: dict[str, Entry]) -> Manifest:
        manifest, everything = super().manifest(present), self._survey.folder.files
        copied = {file.path: file for file in manifest.files}
        versions = [SourceVersion(path, file.size, file.version) for path, file in everything.items()]
        return msgspec.structs.replace(
            manifest,
            source=msgspec.structs.replace(manifest.source, files=versions),
            files=[copied.get(path) or self._survey.kept[path] for path in everything],
        )

    def seal(self, manifest: Manifest) -> None:
        if self._survey.carried is None:
            super().seal(manifest)
        else:
            self.destination.write(MANIFEST_NAME, self._survey.carried)
