"""What sweeps remember of the checkpoints that failed: one small file for each, in the destination."""

import contextlib
import hashlib
import json
from collections.abc import Iterable
from typing import Literal

import msgspec

from shardflow.errors import ShardflowError
from shardflow.formats.candidate import Candidate
from shardflow.storage.base import FAILURES_FOLDER, STATE_FOLDER, Entry, Store
from shardflow.text import MIB
from shardflow.threads import in_parallel

FAILURE_VERSION = 1
#: `content` is a fault in the checkpoint's files, and `given-up` a save that stayed incomplete. Trying again cannot
#: help either while the files stay as they are. Any `other` failure, such as a store's, can pass by itself.
Kind = Literal["content", "given-up", "other"]


class Failure(msgspec.Struct, frozen=True):
    format_version: int
    #: The checkpoint's address, and the flow that was run on it.
    source: str
    flow: str
    kind: Kind
    #: Digests of the versions of the checkpoint's files, and of the options that it was tried with.
    files: str
    options: str
    reason: str
    #: Whether the fault is damage, and not something that shardflow does not support.
    damaged: bool = False
    #: When a run last began to send its alert. It is 0 once the alert has been delivered.
    alert_begun: float = 0.0

    def is_same(self, other: "Failure") -> bool:
        return (self.kind, self.files, self.options) == (other.kind, other.files, other.options)


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:32]


def versions_of(root: Store, candidate: Candidate) -> str:
    """A digest that changes when one of the checkpoint's files does."""
    files = [*candidate.files, *(file for folder in candidate.unlisted for file in root.walk(folder))]
    own = sorted((root.url(file.path), file.size, file.version) for file in files)
    # A job may write its shared config again with each save.
    return digest_of([own, sorted((file.name, file.size) for file in candidate.shared)])


class Failures:
    """The records under one destination, as they were when this was made.

    A record only saves work and repeated alerts. So one that cannot be read, or is a newer release's, counts as absent.
    """

    def __init__(self, destination: Store) -> None:
        self._store = destination.child(FAILURES_FOLDER)
        self._files: dict[str, Entry] = {}
        with contextlib.suppress(ShardflowError):
            self._files = dict(self._store.list_folder().files)
        self._records = {_path(one.source, one.flow): one for one in in_parallel(self._read, self._files) if one}

    def _read(self, path: str) -> Failure | None:
        with contextlib.suppress(ShardflowError, msgspec.DecodeError):
            data = self._store.read(file := self._files[path], 0, min(file.size, MIB))
            failure = msgspec.json.decode(data, type=Failure)
            return failure if failure.format_version == FAILURE_VERSION else None
        return None

    def all(self) -> Iterable[Failure]:
        return list(self._records.values())

    def find(self, source: str, flow: str) -> Failure | None:
        return self._records.get(_path(source, flow))

    def save(self, failure: Failure) -> bool:
        """False if another run has written this record meanwhile."""
        path, data = _path(failure.source, failure.flow), msgspec.json.format(msgspec.json.encode(failure)) + b"\n"
        seen = self._files.get(path)
        if not (self._store.replace(seen, data) if seen else self._store.create(path, data)):
            return False
        if file := self._store.stat(path):
            self._files[path], self._records[path] = file, failure
        return True

    def forget(self, source: str, flow: str) -> None:
        if self._files and (file := self._files.pop(path := _path(source, flow), None)):
            self._records.pop(path, None)
            with contextlib.suppress(ShardflowError):
                self._store.remove(file)
                for folder in (STATE_FOLDER, ""):  # A disk writes its drafts in the first.
                    self._store.prune(folder)


def _path(source: str, flow: str) -> str:
    return f"{digest_of([source, flow])}.json"
