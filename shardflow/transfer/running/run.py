"""One run's hold on its destination: claim it, start or resume, and clear up."""

import contextlib
import posixpath
from collections.abc import Iterable
from types import TracebackType
from typing import Self

from shardflow.errors import CheckpointError, ShardflowError, UsageError
from shardflow.storage.base import is_inside
from shardflow.storage.joined import roots_of
from shardflow.threads import in_parallel
from shardflow.transfer.partitioned import Partitioned
from shardflow.transfer.planning.plan import Plan, check_memory
from shardflow.transfer.progress import Progress
from shardflow.transfer.publishing import overlap, ownership
from shardflow.transfer.publishing.manifest import Manifest
from shardflow.transfer.publishing.publisher import Publisher
from shardflow.transfer.result import Result, ResultFile, Status
from shardflow.transfer.running.assignments import Assignments, excerpt
from shardflow.transfer.running.lease import Lease, taken_over
from shardflow.transfer.running.resuming import Kept, check_work, plan_to_resume
from shardflow.transfer.running.state import RunState
from shardflow.transfer.running.tickets import Ticket, own_runs, run_unit, this_process
from shardflow.transfer.running.worker import Cancelled, Worker
from shardflow.transfer.stored import encoding


class Run:
    """Within the `with` block this run alone writes to the destination, and `pending` units await merging."""

    def __init__(self, partitioned: Partitioned) -> None:
        self._partitioned, self._job = partitioned, partitioned.job
        self._unguarded = partitioned.destination
        self._lease = partitioned.lease or Lease(self._unguarded, on_lost=self.cancel)
        self._store = self._lease.store
        self._state = RunState(self._store)
        self._worker: Worker | None = None
        self._finished: Manifest | None = None
        self._leased = self._claimed = False
        self._seen: ownership.Seen = {}
        self._kept = Kept([], {}, set())
        self._progress: Progress | None = None
        self.pending: list[int] = []
        #: Units that need the pending ones' CRCs. Publishing does those that are still left.
        self.closing: list[int] = []
        job = self._job
        others = tuple((one.store.url(), one.shares_options) for one in roots_of(partitioned.root)[1])
        options = job.source.options, job.destination_options, others
        self.ticket = Ticket(self._lease.run, this_process(), self._store.url(), job.memory, job.workers, *options)

    @property
    def _plan(self) -> Plan:
        return self._partitioned.plan

    def cancel(self) -> None:
        if self._worker:
            self._worker.cancel()

    def size_of(self, units: Iterable[int]) -> int:
        return sum(part.size for unit in units for part in self._plan.units[unit])

    def excerpts(self, units: Iterable[int]) -> bytes:
        """What another process needs for some units. It is encoded, so that Prefect and Dask do not look through it."""
        return encoding.encode([excerpt(own_runs[self.ticket.run][1].of(unit)) for unit in units])

    def _carry_out(self, units: list[int]) -> None:
        in_parallel(lambda unit: run_unit(self.ticket, unit), units, self._job.workers, self.cancel)

    def credit(self, units: Iterable[int]) -> None:
        """Count units that another process has done."""
        if self._worker and self._progress:
            self._worker.raise_if_cancelled()
            self._progress.advance(self.size_of(units))

    def __enter__(self) -> Self:
        partitioned = self._partitioned
        self._look()  # Before the lease, so that a refused destination is not touched at all.
        if (
            self._finished
            and not self._state.has_leftovers()
            and (not partitioned.beside or partitioned.beside.is_there)
        ):
            return self
        if not self._finished:
            partitioned.examine_source()
        self._lease.take()
        self._leased, partitioned.destination = True, self._store
        try:
            self._look()
            if not self._finished:
                self._note_what_is_in_the_way()
            self._claimed = True
            if self._finished:
                self._lease.begin_publishing()
                self._discard(keep_journal=False)
            else:
                self._prepare()
        except BaseException as error:
            self._leave(error)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._leased:
            self._leave(error)

    def _look(self) -> None:
        partitioned = self._partitioned
        if partitioned.beside:
            partitioned.beside.look(partitioned.destination, self._job.overwrite)
        self._finished = partitioned.finished()
        if not (self._finished or self._job.overwrite or partitioned.was_publishing()):
            partitioned.refuse_other_content()

    def _note_what_is_in_the_way(self) -> None:
        partitioned = self._partitioned
        self._seen = partitioned.in_the_way(self._state.journal())
        if self._seen:
            for root, tag, files in partitioned.roots():
                read = [file.path for file in files]
                overlap.refuse_shared_files(self._store, self._seen, root, read)
                folders = {"", tag, *(posixpath.dirname(path) for path in read[:1])}
                overlap.refuse_lease_in_source(self._lease, self._store, root, folders)

    def _prepare(self) -> None:
        self._kept = self._resume() or self._start()
        plan, finished = self._plan, self._kept.receipts
        self.pending = [unit for unit in range(plan.closing) if unit not in finished]
        self.closing = [unit for unit in range(plan.closing, len(plan.units)) if unit not in finished]
        self._progress = Progress(self.size_of(finished), plan.size)
        stores, advance = (self._partitioned.root, self._store), self._progress.advance
        self._worker = Worker(stores, self._job.memory, plan.lanes, self._job.workers, advance)
        own_runs[self.ticket.run] = self._worker, Assignments(plan, self._kept.uploads, self._store)

    def _start(self) -> Kept:
        self._discard()
        self._state.start(self._plan)
        uploads = in_parallel(
            self._store.begin, [file.path for file in self._plan.layout.files], self._store.small_calls_at_once()
        )
        self._state.save_uploads(uploads)
        return Kept(uploads, {}, set())

    def _resume(self) -> Kept | None:
        """The stored parts are the ones that were uploaded, so they are used whatever --memory is now."""
        if not self._state.belongs_to(self._plan.fingerprint):
            return None
        stored, uploads = self._state.plan(), self._state.uploads()
        plan = plan_to_resume(self._plan, stored)
        if plan is None or uploads is None or len(uploads) != len(plan.layout.files):
            return None
        try:
            check_memory(plan, self._job.memory)
        except UsageError:
            return None
        self._partitioned.plan = plan
        if plan != stored:
            self._state.start(plan)
        return check_work(self._store, plan, uploads, self._partitioned.limits)

    def publish(self) -> Result:
        status: Status = "unchanged" if self._finished else "written"
        manifest = self._finished or self._checked().publish(self._lease)
        files = [ResultFile(file.path, file.size, file.crc32) for file in manifest.files]
        return self._partitioned.result(status, files, units_resumed=len(self._kept.receipts))

    def _checked(self) -> Publisher:
        publisher = Publisher(self._partitioned, self._kept.uploads, self._kept.completed, self._seen)
        try:
            publisher.check(self._carry_out)
        except CheckpointError:
            unsealed = [unit for unit, receipt in self._kept.receipts.items() if not receipt.sealed]
            if not unsealed:
                raise
            self._state.drop_receipts(unsealed)  # The damage may be in a receipt, and not in the source.
            self._prepare()
            self._carry_out(self.pending)
            return self._checked()
        return publisher

    def _discard(self, keep_journal: bool = True) -> None:
        """The journal outlives a run's other state, since only it says whose the half-published files are."""
        if self._state.has_work():
            header, planned = self._state.header(), [file.path for file in self._plan.layout.files]
            paths = {*filter(is_inside, header.paths if header else ()), *planned}  # The header may be damaged.
            in_parallel(self._store.abort, paths)
            self._state.clear(keep_journal)

    def _leave(self, error: BaseException | None) -> None:
        """After bad input nothing is left behind. After any other failure, finished work is kept."""
        if self._worker:
            self._worker.stop()
            self._worker.close()
        own_runs.pop(self.ticket.run, None)
        self._partitioned.destination = self._unguarded
        # A store that fails here must not hide the error that ended the run.
        with contextlib.suppress(*([ShardflowError] if error else [])):
            try:
                if error and self._claimed:
                    self._lease.check()
                    worth_keeping = self._state.receipts(self._kept.uploads) or not self._kept.uploads
                    if not self._state.journal() and (isinstance(error, CheckpointError) or not worth_keeping):
                        self._discard()
            finally:
                self._lease.release()
        if isinstance(error, Cancelled):
            raise taken_over(self._store) from None
