"""The write stage: finish the zip files, check everything, and only then let a reader see any of it."""

from collections import defaultdict

from shardflow.errors import DestinationError
from shardflow.storage.base import Entry
from shardflow.threads import in_parallel
from shardflow.transfer import destination as places
from shardflow.transfer.lease import Lease
from shardflow.transfer.manifest import Manifest
from shardflow.transfer.partitioned import Partitioned
from shardflow.transfer.state import Receipt, RunState
from shardflow.transfer.worker import Worker


class Publisher:
    def __init__(self, partitioned: Partitioned, uploads: list[str], completed: set[int]) -> None:
        """An earlier run has made the `completed` files appear."""
        self._partitioned, self._uploads, self._completed = partitioned, uploads, completed
        self._job, self._plan, self._store = partitioned.job, partitioned.plan, partitioned.destination
        self._state = RunState(self._store)

    def publish(self, worker: Worker, lease: Lease) -> Manifest:
        receipts = self._finish(worker)
        self._refuse_changed_sources()
        self._partitioned.check(receipts)
        lease.check()
        if not self._completed:
            if not (self._job.overwrite or self._state.publishing):
                self._partitioned.refuse_other_content()  # Something may have arrived during the run.
            self._partitioned.withdraw()
            self._state.set_publishing(True)
        present = self._complete(receipts, entry_points=False) | self._complete(receipts, entry_points=True)
        manifest = self._partitioned.manifest(present)
        self._partitioned.seal(manifest)
        self._state.clear()
        return manifest

    def _finish(self, worker: Worker) -> list[Receipt]:
        plan = self._plan
        receipts = self._state.receipts(self._uploads)
        if closing := [unit for unit in range(plan.closing, len(plan.units)) if unit not in receipts]:
            in_parallel(worker.run, closing, self._job.workers, worker.cancel)
            receipts = self._state.receipts(self._uploads)
        return self._state.require(receipts, len(plan.units))

    def _refuse_changed_sources(self) -> None:
        root, files = self._partitioned.root, self._plan.layout.sources.files
        present = places.list_around(root, (file.path for file in files))
        for file in files:
            if file.path not in present or present[file.path].version != file.version:
                raise root.changed(file)

    def _complete(self, receipts: list[Receipt], entry_points: bool) -> dict[str, Entry]:
        files = {index: file for index, file in enumerate(self._plan.layout.files) if file.entry_point == entry_points}
        tokens: dict[int, dict[int, str]] = defaultdict(dict)
        for part in (part for receipt in receipts for part in receipt.parts):
            tokens[part.file][part.number] = part.token

        def complete(index: int) -> None:
            ordered = [tokens[index][number] for number in range(len(tokens[index]))]
            self._store.complete(files[index].path, self._uploads[index], ordered)

        in_parallel(complete, [index for index in files if index not in self._completed])
        present = places.list_around(self._store, (file.path for file in files.values()))
        for file in files.values():
            if file.path not in present or present[file.path].size != file.size:
                self._store.delete(file.path)
                raise DestinationError(
                    f"{self._store.url(file.path)} does not have the size that was written. Run again."
                )
        self._partitioned.confirm({index: present[file.path] for index, file in files.items()}, receipts)
        return present
