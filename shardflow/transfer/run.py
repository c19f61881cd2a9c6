"""One run's hold on its destination: claim it, start or resume, publish, and clear up."""

import contextlib
import dataclasses
import os
import socket
import threading
import time
from collections import defaultdict
from dataclasses import dataclass, field
from types import TracebackType
from typing import Any, Self

from shardflow.errors import CheckpointError, DestinationError, ShardflowError, UsageError
from shardflow.formats.outline import Outline
from shardflow.storage.base import STATE_FOLDER, Store, is_inside
from shardflow.storage.urls import open_store
from shardflow.threads import in_parallel
from shardflow.transfer import destination as places
from shardflow.transfer.checksums import SourceChecks, Spans, by_file, check_sources
from shardflow.transfer.job import Job, StorageOptions
from shardflow.transfer.lease import Lease
from shardflow.transfer.manifest import (
    MANIFEST_VERSION,
    Manifest,
    ManifestFile,
    ManifestSource,
    SourceVersion,
    write_manifest,
)
from shardflow.transfer.plan import Plan, check_memory
from shardflow.transfer.progress import Progress
from shardflow.transfer.result import Result, ResultFile, Status
from shardflow.transfer.state import Receipt, RunState
from shardflow.transfer.worker import Cancelled, Worker
from shardflow.version import VERSION


@dataclass(frozen=True)
class Ticket:
    """All that a merge task needs, in any process: the plan itself is in the destination."""

    run: str
    issuer: tuple[str, int]
    destination: str
    memory: int
    workers: int
    source_options: StorageOptions = field(repr=False)
    destination_options: StorageOptions = field(repr=False)


class Partitioned:
    """The outcome of the partition stage. A plain class, so that Prefect does not walk the plan."""

    def __init__(
        self,
        job: Job,
        root: Store,
        tag: str,
        destination: Store,
        outline: Outline,
        plan: Plan,
        started: float,
    ) -> None:
        self.job, self.root, self.tag, self.destination = job, root, tag, destination
        self.outline, self.plan, self.started = outline, plan, started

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


_workers: dict[str, Worker] = {}
_workers_lock = threading.Lock()


def _this_process() -> tuple[str, int]:
    return socket.gethostname(), os.getpid()


def worker_for(ticket: Ticket) -> Worker:
    with _workers_lock:
        if ticket.run not in _workers:
            if ticket.issuer == _this_process():
                raise Cancelled("The run was stopped.")
            destination = open_store(ticket.destination, ticket.destination_options)
            state = RunState(destination)
            plan, uploads = state.plan(), state.uploads()
            if plan is None or uploads is None:
                raise Cancelled(f"{destination.url(STATE_FOLDER)} holds no plan, so the run has ended.")
            stores = open_store(plan.source, ticket.source_options), destination
            _workers[ticket.run] = Worker(plan, uploads, stores, ticket.memory, ticket.workers)
        return _workers[ticket.run]


class Run:
    """Within the `with` block this run alone writes to the destination, and `pending` units await merging."""

    def __init__(self, partitioned: Partitioned) -> None:
        self._partitioned = partitioned
        self._job, self._outline, self._store = partitioned.job, partitioned.outline, partitioned.destination
        self._state = RunState(self._store)
        self._lease = Lease(self._store, on_lost=self.cancel)
        self._worker: Worker | None = None
        self._finished: Manifest | None = None
        self._claimed = False
        self._made_folder = self._store.needs_creating()
        self._uploads: list[str] = []
        self._completed: set[int] = set()
        self._resumed: set[int] = set()
        self.pending: list[int] = []
        job = self._job
        options = job.source.options, job.destination_options
        self.ticket = Ticket(self._lease.run, _this_process(), self._store.url(), job.memory, job.workers, *options)

    @property
    def _plan(self) -> Plan:
        return self._partitioned.plan

    def cancel(self) -> None:
        if self._worker:
            self._worker.cancel()

    def __enter__(self) -> Self:
        self._look()  # Before the lease, so that a refused destination is not touched at all.
        leftovers = self._store.list_folder(STATE_FOLDER)
        if self._finished and not (leftovers.files or leftovers.folders):
            return self
        self._lease.take()
        try:
            self._look()
            self._claimed = True
            if self._finished:
                self._discard()
            else:
                self._prepare()
        except BaseException as error:
            self._leave(error)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._claimed:
            self._leave(error)

    def _look(self) -> None:
        self._finished = places.finished_result(self._store, self._outline, self._plan.fingerprint)
        ours = self._state.publishing and self._state.belongs_to(self._plan.fingerprint)
        if not (self._finished or self._job.overwrite or ours):
            places.refuse_other_content(self._store)

    def _prepare(self) -> None:
        stored = self._state.plan() if self._state.belongs_to(self._plan.fingerprint) else None
        uploads = self._state.uploads() if stored else None
        if stored and uploads and self._fits_in_memory(stored):
            self._partitioned.plan = stored  # Its parts are the ones that were uploaded, whatever --memory is now.
            self._resume(uploads)
        else:
            published_some = self._state.publishing and stored is not None
            self._discard()
            self._state.start(self._plan)
            self._state.set_publishing(published_some)
            self._uploads = in_parallel(self._store.begin, [file.path for file in self._plan.layout.files])
            self._state.save_uploads(self._uploads)
        self.pending = [unit for unit in range(self._plan.closing) if unit not in self._resumed]
        done = sum(part.size for unit in self._resumed for part in self._plan.units[unit])
        stores, advance = (self._partitioned.root, self._store), Progress(done, self._plan.size).advance
        self._worker = Worker(self._plan, self._uploads, stores, self._job.memory, self._job.workers, advance)
        _workers[self.ticket.run] = self._worker

    def _fits_in_memory(self, plan: Plan) -> bool:
        try:
            check_memory(plan, self._job.memory)
        except UsageError:
            return False
        return True

    def _resume(self, uploads: list[str]) -> None:
        files = self._plan.layout.files
        is_open = in_parallel(lambda index: self._store.is_open(files[index].path, uploads[index]), range(len(files)))
        present = places.list_around(self._store, (file.path for file in files)) if self._state.publishing else {}
        closed = {index for index, found in enumerate(is_open) if not found}
        completed = {i for i in closed if files[i].path in present and present[files[i].path].size == files[i].size}
        if closed == completed and (not completed or len(self._state.receipts(uploads)) == len(self._plan.units)):
            self._completed = completed
        else:  # The store dropped uploads. Begin them again, which voids the receipts that name them.
            for index in closed:
                self._store.abort(files[index].path)
                uploads[index] = self._store.begin(files[index].path)
            self._state.save_uploads(uploads)
        self._uploads = uploads
        self._resumed = set(self._state.receipts(uploads))

    def publish(self) -> Result:
        """Finish the zip files, check everything, and only then let a reader see any of it."""
        status: Status = "unchanged" if self._finished else "written"
        manifest = self._finished or self._commit(*self._finish_and_check())
        files = [ResultFile(file.path, file.size, file.crc32) for file in manifest.files]
        return self._partitioned.result(status, files, units_resumed=len(self._resumed))

    def _finish_and_check(self) -> tuple[list[Receipt], SourceChecks]:
        plan, root, worker = self._plan, self._partitioned.root, worker_for(self.ticket)
        receipts = self._state.require_receipts(self._uploads, plan.closing)
        if plan.closing < len(plan.units):
            written = by_file(span for receipt in receipts for span in receipt.written)
            closing = [unit for unit in range(plan.closing, len(plan.units)) if unit not in self._resumed]
            in_parallel(lambda unit: worker.run(unit, written), closing, self._job.workers, self.cancel)
            receipts = self._state.require_receipts(self._uploads, len(plan.units))
        sources = plan.layout.sources
        present = places.list_around(root, (file.path for file in sources.files))
        for file in sources.files:
            if file.path not in present or present[file.path].version != file.version:
                raise root.changed(file)
        return receipts, check_sources(sources, (span for receipt in receipts for span in receipt.read), root)

    def _commit(self, receipts: list[Receipt], checks: SourceChecks) -> Manifest:
        files = self._plan.layout.files
        manifest = self._manifest(receipts, checks)
        tokens: dict[int, dict[int, str]] = defaultdict(dict)
        for part in (part for receipt in receipts for part in receipt.parts):
            tokens[part.file][part.number] = part.token

        def complete(index: int) -> None:
            ordered = [tokens[index][number] for number in range(len(tokens[index]))]
            self._store.complete(files[index].path, self._uploads[index], ordered)

        self._lease.check()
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
        reading = {key: getattr(job.source, key) for key in ("param_groups", "per_rank_state", "working_weights")}
        return Manifest(
            format_version=MANIFEST_VERSION,
            shardflow_version=VERSION,
            verb=job.verb,
            fingerprint=plan.fingerprint,
            source=ManifestSource(plan.source, self._partitioned.tag, versions, checks),
            options=dataclasses.asdict(job.target) | reading,
            folder=outline.folder,
            files=files,
            notes=outline.notes,
            warnings=outline.warnings,
        )

    def _discard(self) -> None:
        if header := self._state.header():
            in_parallel(self._store.abort, filter(is_inside, header.paths))
        self._state.clear()

    def _leave(self, error: BaseException | None) -> None:
        """After bad input nothing is left behind. After any other failure, finished work is kept."""
        if self._worker:
            self._worker.stop()
        _workers.pop(self.ticket.run, None)
        # A store that fails here must not hide the error that ended the run.
        with contextlib.suppress(*([ShardflowError] if error else [])):
            try:
                if error and self._claimed:
                    self._lease.check()
                    worth_keeping = self._state.receipts(self._uploads) or not self._uploads
                    if not self._state.publishing and (isinstance(error, CheckpointError) or not worth_keeping):
                        self._discard()
            finally:
                self._lease.release()
            if self._made_folder:
                self._store.prune("")
        if isinstance(error, Cancelled):
            raise DestinationError(f"Another run took over {self._store.url()}, so this one stopped.") from None
