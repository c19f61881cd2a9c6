"""The write stage: finish the zip files, check everything, and only then let a reader see any of it."""

import dataclasses
from collections import defaultdict

from shardflow.errors import DestinationError
from shardflow.threads import in_parallel
from shardflow.transfer import destination as places
from shardflow.transfer.checksums import SourceChecks, Spans, by_file, check_sources
from shardflow.transfer.lease import Lease
from shardflow.transfer.manifest import (
    MANIFEST_VERSION,
    Manifest,
    ManifestFile,
    ManifestSource,
    SourceVersion,
    write_manifest,
)
from shardflow.transfer.partitioned import Partitioned
from shardflow.transfer.state import Receipt, RunState
from shardflow.transfer.worker import Worker
from shardflow.version import VERSION


class Publisher:
    def __init__(self, partitioned: Partitioned, uploads: list[str], resumed: set[int], completed: set[int]) -> None:
        """An earlier run has finished the `resumed` units, and made the `completed` files appear."""
        self._partitioned, self._uploads, self._resumed, self._completed = partitioned, uploads, resumed, completed
        self._job, self._plan, self._outline = partitioned.job, partitioned.plan, partitioned.outline
        self._store = partitioned.destination
        self._state = RunState(self._store)

    def publish(self, worker: Worker, lease: Lease) -> Manifest:
        return self._commit(*self._finish_and_check(worker), lease)

    def _finish_and_check(self, worker: Worker) -> tuple[list[Receipt], SourceChecks]:
        plan, root = self._plan, self._partitioned.root
        receipts = self._state.require_receipts(self._uploads, plan.closing)
        if plan.closing < len(plan.units):
            written = by_file(span for receipt in receipts for span in receipt.written)
            closing = [unit for unit in range(plan.closing, len(plan.units)) if unit not in self._resumed]
            in_parallel(lambda unit: worker.run(unit, written), closing, self._job.workers, worker.cancel)
            receipts = self._state.require_receipts(self._uploads, len(plan.units))
        sources = plan.layout.sources
        present = places.list_around(root, (file.path for file in sources.files))
        for file in sources.files:
            if file.path not in present or present[file.path].version != file.version:
                raise root.changed(file)
        return receipts, check_sources(sources, (span for receipt in receipts for span in receipt.read), root)

    def _commit(self, receipts: list[Receipt], checks: SourceChecks, lease: Lease) -> Manifest:
        files = self._plan.layout.files
        manifest = self._manifest(receipts, checks)
        tokens: dict[int, dict[int, str]] = defaultdict(dict)
        for part in (part for receipt in receipts for part in receipt.parts):
            tokens[part.file][part.number] = part.token

        def complete(index: int) -> None:
            ordered = [tokens[index][number] for number in range(len(tokens[index]))]
            self._store.complete(files[index].path, self._uploads[index], ordered)

        lease.check()
        if not self._completed:
            if not (self._job.overwrite or self._state.publishing):
                places.refuse_other_content(self._store)  # Something may have arrived during the run.
            places.withdraw_older_result(self._store, self._outline)
            self._state.set_publishing(True)
        waiting = [index for index in range(len(files)) if index not in self._completed]
        in_parallel(complete, [index for index in waiting if not files[index].entry_point])
        present = places.list_around(self._store, (file.path for file in files))
        for file in files:
            if not file.entry_point and (file.path not in present or present[file.path].size != file.size):
                raise DestinationError(
                    f"{self._store.url(file.path)} does not have the size that was written. Run again."
                )
        in_parallel(complete, [index for index in waiting if files[index].entry_point])
        write_manifest(self._store, manifest)
        self._state.clear()
        return manifest

    def _manifest(self, receipts: list[Receipt], checks: SourceChecks) -> Manifest:
        plan, job, outline = self._plan, self._job, self._outline
        written = by_file(span for receipt in receipts for span in receipt.written)
        files = [
            ManifestFile(file.path, file.size, f"{Spans(written[index]).crc(0, file.size):08x}")
            for index, file in enumerate(plan.layout.files)
        ]
        versions = [SourceVersion(file.path, file.size, file.version) for file in plan.layout.sources.files]
        return Manifest(
            format_version=MANIFEST_VERSION,
            shardflow_version=VERSION,
            verb=job.verb,
            fingerprint=plan.fingerprint,
            source=ManifestSource(plan.source, self._partitioned.tag, versions, checks),
            options=dataclasses.asdict(job.target) | dataclasses.asdict(job.source.reading),
            folder=outline.folder,
            files=files,
            notes=outline.notes,
            warnings=outline.warnings,
        )
