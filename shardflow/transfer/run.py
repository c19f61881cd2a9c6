"""One run's hold on its destination: claim it, start or resume, and clear up."""

import contextlib
from types import TracebackType
from typing import Self

from shardflow.errors import CheckpointError, DestinationError, ShardflowError, UsageError
from shardflow.storage.base import is_inside
from shardflow.threads import in_parallel
from shardflow.transfer import destination as places
from shardflow.transfer.lease import Lease
from shardflow.transfer.manifest import Manifest
from shardflow.transfer.partitioned import Partitioned
from shardflow.transfer.plan import Plan, check_memory
from shardflow.transfer.progress import Progress
from shardflow.transfer.publishing import Publisher
from shardflow.transfer.result import Result, ResultFile, Status
from shardflow.transfer.state import RunState
from shardflow.transfer.tickets import Ticket, this_process, worker_for, workers
from shardflow.transfer.worker import Cancelled, Worker


class Run:
    """Within the `with` block this run alone writes to the destination, and `pending` units await merging."""

    def __init__(self, partitioned: Partitioned) -> None:
        self._partitioned = partitioned
        self._job, self._store = partitioned.job, partitioned.destination
        self._state = RunState(self._store)
        self._lease = Lease(self._store, on_lost=self.cancel)
        self._worker: Worker | None = None
        self._finished: Manifest | None = None
        self._claimed = False
        self._made_folder = self._store.needs_creating()
        self._uploads: list[str] = []
        self._completed: set[int] = set()
        self._resumed: set[int] = set()
        self._progress: Progress | None = None
        self.pending: list[int] = []
        #: Units that need the pending ones' CRCs. Publishing does those that are still left.
        self.closing: list[int] = []
        job = self._job
        options = job.source.options, job.destination_options
        self.ticket = Ticket(self._lease.run, this_process(), self._store.url(), job.memory, job.workers, *options)

    @property
    def _plan(self) -> Plan:
        return self._partitioned.plan

    def cancel(self) -> None:
        if self._worker:
            self._worker.cancel()

    def credit(self, unit: int) -> None:
        """Count a unit that another process has done."""
        if self._worker and self._progress:
            self._worker.raise_if_cancelled()
            self._progress.advance(sum(part.size for part in self._plan.units[unit]))

    def __enter__(self) -> Self:
        self._look()  # Before the lease, so that a refused destination is not touched at all.
        if self._finished and not self._state.has_leftovers():
            return self
        if not self._finished:
            self._partitioned.examine_source()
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
        self._finished = self._partitioned.finished()
        ours = self._state.publishing and self._state.belongs_to(self._plan.fingerprint)
        if not (self._finished or self._job.overwrite or ours):
            self._partitioned.refuse_other_content()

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
        self.closing = [unit for unit in range(self._plan.closing, len(self._plan.units)) if unit not in self._resumed]
        done = sum(part.size for unit in self._resumed for part in self._plan.units[unit])
        self._progress = Progress(done, self._plan.size)
        stores, advance = (self._partitioned.root, self._store), self._progress.advance
        self._worker = Worker(self._plan, self._uploads, stores, self._job.memory, self._job.workers, advance)
        workers[self.ticket.run] = self._worker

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
        status: Status = "unchanged" if self._finished else "written"
        manifest = self._finished
        if manifest is None:
            publisher = Publisher(self._partitioned, self._uploads, self._completed)
            manifest = publisher.publish(worker_for(self.ticket), self._lease)
        files = [ResultFile(file.path, file.size, file.crc32) for file in manifest.files]
        return self._partitioned.result(status, files, units_resumed=len(self._resumed))

    def _discard(self) -> None:
        if header := self._state.header():
            in_parallel(self._store.abort, filter(is_inside, header.paths))
        self._state.clear()

    def _leave(self, error: BaseException | None) -> None:
        """After bad input nothing is left behind. After any other failure, finished work is kept."""
        if self._worker:
            self._worker.stop()
        workers.pop(self.ticket.run, None)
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
