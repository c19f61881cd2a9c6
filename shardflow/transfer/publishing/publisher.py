"""The write stage. All that can fail is tried first. Only then does the older result go and the new one appear.

The older manifest and entry point, such as `latest` or the index, are removed first, and then the other older files.
The new files are completed next, and the entry point and the manifest are written last. So a reader finds the old
result, the new one, or none.
"""

import contextlib
import logging
from collections import defaultdict
from collections.abc import Callable, Mapping

from shardflow.errors import DestinationError, ShardflowError, StorageError
from shardflow.storage.base import Entry, takes_storage_class
from shardflow.text import some
from shardflow.threads import in_parallel
from shardflow.transfer.partitioned import Partitioned
from shardflow.transfer.publishing import destination as places
from shardflow.transfer.publishing import ownership
from shardflow.transfer.publishing.manifest import Manifest, ManifestFile
from shardflow.transfer.running.lease import Lease
from shardflow.transfer.running.state import Journal, Receipt, RunState

logger = logging.getLogger("shardflow")
#: Even on a local disk, making a file appear waits for its folder to be synced.
_SYNCS_AT_ONCE = 4


class Publisher:
    def __init__(self, partitioned: Partitioned, uploads: list[str], completed: set[int], seen: ownership.Seen) -> None:
        """An earlier run has made the `completed` files appear. `seen` was in the way when this run began."""
        self._partitioned, self._uploads, self._completed, self._seen = partitioned, uploads, set(completed), seen
        self._job, self._plan, self._store = partitioned.job, partitioned.plan, partitioned.destination
        self._files = self._plan.layout.files
        self._state = RunState(self._store)
        self._tokens: dict[int, list[str]] = {}
        #: The files with a part that no checksum guarded on its way, and that have not been read back yet.
        self._unchecked: set[int] = set()

    def check(self, carry_out: Callable[[list[int]], None]) -> None:
        """Finish the zip files, and compare the source with its CRCs and versions. Only run state changes."""
        plan, receipts = self._plan, self._state.receipts(self._uploads)
        if closing := [unit for unit in range(plan.closing, len(plan.units)) if unit not in receipts]:
            carry_out(closing)
            receipts = self._state.receipts(self._uploads)
        ordered = self._state.require(receipts, len(plan.units))
        self._refuse_changed_sources()
        self._partitioned.check(ordered)
        self._note_parts(ordered)

    def publish(self, lease: Lease) -> Manifest:
        partitioned = self._partitioned
        self._assemble()
        going = self._older_result()
        if going:
            self._rehearse()
        if partitioned.beside:
            partitioned.beside.rehearse()
        lease.begin_publishing()
        coming = [self._record(index) for index in range(len(self._files))]
        self._state.save_journal(
            Journal(self._plan.fingerprint, partitioned.output.folder, self._job.verb, list(going.values()), coming)
        )
        if partitioned.beside:
            partitioned.beside.withdraw()
        partitioned.withdraw(going)
        present = self._complete(entry_points=False) | self._complete(entry_points=True)
        manifest = partitioned.manifest(present)
        partitioned.seal(manifest)
        self._state.clear()
        return manifest

    def _refuse_changed_sources(self) -> None:
        root, files = self._partitioned.root, self._plan.layout.sources.files
        present = places.list_around(root, (file.path for file in files))
        for file in files:
            if file.path not in present or present[file.path].version != file.version:
                raise root.changed(file)

    def _note_parts(self, receipts: list[Receipt]) -> None:
        tokens: dict[int, dict[int, str]] = defaultdict(dict)
        # A conversion trusts a disk as any program does. A copy is read back even there.
        reads_back = self._store.on_bucket() or self._plan.verbatim
        for receipt in receipts:
            for part in receipt.parts:
                tokens[part.file][part.number] = part.token
                if reads_back and not (part.checked and receipt.sealed):
                    self._unchecked.add(part.file)
        self._unchecked -= self._completed
        self._tokens = {file: [parts[number] for number in range(len(parts))] for file, parts in tokens.items()}

    def _record(self, index: int) -> ManifestFile:
        return ManifestFile(self._files[index].path, self._files[index].size, f"{self._partitioned.crcs[index]:08x}")

    def _faulty(self, found: Mapping[int, Entry | None]) -> dict[int, str]:
        """Check each file's size, and read back the unchecked ones. Returns what is wrong, by index."""
        sized = {i: file for i, file in found.items() if file and file.size == self._files[i].size}
        due = {i: file for i, file in sized.items() if i in self._unchecked and not self._store.is_archived(file)}
        crcs = zip(due, places.read_crcs(self._store, due.values(), self._partitioned.limits), strict=True)
        self._unchecked -= due.keys()
        return dict.fromkeys(found.keys() - sized.keys(), "does not have the size that was written") | {
            index: "read back with another CRC32 than was written"
            for index, crc in crcs
            if crc != self._record(index).crc32
        }

    def _changed_on_the_way(self, faults: Mapping[int, str]) -> StorageError:
        found = some((f"{self._store.url(self._files[index].path)} {fault}" for index, fault in faults.items()), 3)
        return StorageError(f"{found}, and was removed. The store or the network changes data. Run the command again.")

    def _assemble(self) -> None:
        def assemble(index: int) -> Entry | None:
            return self._store.assemble(self._files[index].path, self._uploads[index], self._tokens[index])

        due = [index for index in range(len(self._files)) if index not in self._completed]
        found = in_parallel(assemble, due, self._store.small_calls_at_once())
        staged = {index: file for index, file in zip(due, found, strict=True) if file}
        if faults := self._faulty(staged):
            in_parallel(self._store.abort, [self._files[index].path for index in faults])
            raise self._changed_on_the_way(faults)

    def _older_result(self) -> ownership.Seen:
        """What has to go, provided that nothing else has written to it since this run began."""
        partitioned, journal = self._partitioned, self._state.journal()
        if not (self._job.overwrite or (journal and journal.fingerprint == self._plan.fingerprint)):
            partitioned.refuse_other_content()  # Something may have arrived during the run.
        found = partitioned.in_the_way(journal)
        ownership.require_as_seen(self._store, found, self._seen)
        going = {path: file for path, file in found.items() if partitioned.may_remove(file, journal)}
        # An interrupted run may have made a file appear whose receipts are lost. With the right bytes, it stays.
        indices = {file.path: index for index, file in enumerate(self._files)}
        others = [indices[p] for p in found.keys() - going.keys() if p in indices and indices[p] not in self._completed]
        equal = places.intact(self._store, map(self._record, others), found, partitioned.limits)
        in_parallel(self._store.abort, [file.path for file in equal])
        self._completed |= {indices[file.path] for file in equal}
        self._unchecked -= self._completed
        staying = {self._files[index].path for index in self._completed}
        if refused := sorted(found.keys() - going.keys() - staying):
            raise DestinationError(
                f"{self._store.url()} holds files that this job did not write: {some(refused)}.\n"
                "Move them away, or pass --overwrite to replace them. Finished work is kept."
            )
        return {path: file for path, file in going.items() if path not in staying}

    def _rehearse(self) -> None:
        """Publish one byte out of sight, so that a refused storage class or key shows before anything goes."""
        store, due = self._store, (file for index, file in enumerate(self._files) if index not in self._completed)
        model = max(due, key=lambda file: (takes_storage_class(file.path), file.size), default=None)
        if model is None or not store.remote:
            return
        self._state.end_trial()  # A killed run may have left one.
        path = self._state.begin_trial(model.path)
        try:
            upload = store.begin(path)
            tokens = [store.put_part(path, upload, 0, 0, memoryview(b"\0")).token]
            store.assemble(path, upload, tokens)
            store.complete(path, upload, tokens)
        except StorageError as error:
            with contextlib.suppress(ShardflowError):
                self._state.end_trial()
            raise StorageError(f"{error}\nThis was a trial for {model.path}. The older result is untouched.") from None

    def _complete(self, entry_points: bool) -> dict[str, Entry]:
        store, files = self._store, self._files
        indices = [index for index, file in enumerate(files) if file.entry_point == entry_points]
        due = [index for index in indices if index not in self._completed]
        in_parallel(
            lambda index: store.complete(files[index].path, self._uploads[index], self._tokens[index]),
            due,
            max(store.small_calls_at_once(), _SYNCS_AT_ONCE),
        )
        present = places.list_around(store, (files[index].path for index in indices))
        if faults := self._faulty({index: present.get(files[index].path) for index in indices}):
            ownership.withdraw(store, filter(None, (present.get(files[index].path) for index in faults)))
            raise self._changed_on_the_way(faults)
        if cold := [files[index].path for index in indices if index in self._unchecked]:
            warning = f"These went straight to an archive, and could not be read back: {some(cold)}."
            self._partitioned.output.warnings.append(warning)
            logger.warning(warning)
        return {files[index].path: present[files[index].path] for index in indices}
