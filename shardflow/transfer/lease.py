"""The right to write to a destination: an expiring file, taken by a conditional create."""

import contextlib
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable

import msgspec
import psutil

from shardflow.errors import CheckpointError, DestinationBusyError, DestinationError, ShardflowError
from shardflow.storage.base import STATE_FOLDER, Store

_FOLDER = f"{STATE_FOLDER}/lease"
_LIFETIME_S = 90.0
#: The runs of this process that have not ended. One that could not reach its store has left its lease behind.
_running: set[str] = set()


class _Holder(msgspec.Struct):
    host: str
    #: Containers can share a host name, and still not see each other's processes.
    process_space: str
    pid: int
    started: float
    run: str
    expires: float = 0.0
    format_version: int = 1


def _process_space() -> str:
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        return f"{boot.read().strip()} {os.readlink('/proc/self/ns/pid')}"
    return ""


def _start_time(process: psutil.Process) -> float:
    """Since boot, so that setting the clock does not make a process look like another."""
    return process.create_time() - psutil.boot_time()


class Lease:
    """Leases are numbered. Taking one over creates the next number, so two takers cannot both win."""

    def __init__(self, store: Store, on_lost: Callable[[], None]) -> None:
        self._store, self._on_lost = store, on_lost
        started = _start_time(psutil.Process())
        self._holder = _Holder(socket.gethostname(), _process_space(), os.getpid(), started, uuid.uuid4().hex)
        self._number = 0
        self._released = threading.Event()
        self._heartbeat = threading.Thread(target=self._renew, name="shardflow-lease", daemon=True)

    @property
    def run(self) -> str:
        return self._holder.run

    def _numbers(self) -> list[int]:
        return [int(name) for name in self._store.list_folder(_FOLDER).files if name.isdigit()]

    def _read(self, number: int) -> _Holder | None:
        for _ in range(3):  # Its holder may renew it under the read.
            with contextlib.suppress(CheckpointError, msgspec.DecodeError):
                data = self._store.read_whole(f"{_FOLDER}/{number}")
                return None if data is None else msgspec.json.decode(data, type=_Holder)
        file = self._store.stat(f"{_FOLDER}/{number}")
        return _Holder("an unknown host", "", 0, 0, "", file.modified + _LIFETIME_S) if file else None

    def _is_live(self, holder: _Holder) -> bool:
        if (holder.host, holder.process_space) == (self._holder.host, self._holder.process_space):
            if holder.pid == self._holder.pid:
                return holder.run in _running
            try:
                process = psutil.Process(holder.pid)
                if process.status() == psutil.STATUS_ZOMBIE or abs(_start_time(process) - holder.started) >= 2:
                    return False
            except psutil.NoSuchProcess:
                return False
            except psutil.Error:
                pass
        return holder.expires > time.time()

    def _refuse_if_held(self, numbers: list[int]) -> None:
        for holder in map(self._read, numbers):
            if holder and self._is_live(holder):
                raise DestinationBusyError(
                    f"Another run (process {holder.pid} on {holder.host}) is writing to {self._store.url()}.\n"
                    f"Wait for it, or choose another destination. A dead run's claim ends in {_LIFETIME_S:.0f} s."
                )

    def _content(self) -> bytes:
        self._holder.expires = time.time() + _LIFETIME_S
        return msgspec.json.encode(self._holder)

    def take(self) -> None:
        _running.add(self.run)
        try:
            self._take()
        except BaseException:
            _running.discard(self.run)
            raise

    def _take(self) -> None:
        older = self._numbers()
        self._refuse_if_held(older)
        self._number = max(older, default=0) + 1
        if not self._store.create(f"{_FOLDER}/{self._number}", self._content()):
            raise DestinationBusyError(f"Another run has just started to write to {self._store.url()}. Wait for it.")
        try:
            others = [number for number in self._numbers() if number != self._number]
            self._refuse_if_held(others)
        except BaseException:
            self._store.delete(f"{_FOLDER}/{self._number}")
            raise
        for name, file in self._store.list_folder(_FOLDER).files.items():
            if not name.isdigit() or int(name) in others:
                self._store.delete(file.path)
        self._heartbeat.start()

    def check(self) -> None:
        holder = self._read(self._number)
        if holder is None or holder.run != self.run or max(self._numbers(), default=0) != self._number:
            raise DestinationError(f"Another run took over {self._store.url()}, so this one stopped.")

    def _renew(self) -> None:
        while not self._released.wait(_LIFETIME_S / 6):
            try:
                self.check()
                self._store.write(f"{_FOLDER}/{self._number}", self._content())
            except DestinationError:
                self._on_lost()
                return
            except ShardflowError:
                continue  # The work itself reports a store that stays down.

    def release(self) -> None:
        self._released.set()
        self._heartbeat.join()
        try:
            holder = self._read(self._number)
            if holder and holder.run == self.run:
                self._store.delete(f"{_FOLDER}/{self._number}")
        finally:
            _running.discard(self.run)
        self._store.prune(_FOLDER)
        self._store.prune(STATE_FOLDER)
