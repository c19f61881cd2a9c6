"""What Google Cloud Storage and Azure share: changes on the service's own conditions, and their retries.

The client libraries would retry a change without asking the guard, so changes are retried here. The HTTP client may
still send one again by itself. That is harmless, since each change to a file names the version that it expects.
"""

import base64
import contextlib
import hashlib
import random
import sys
import time
from abc import abstractmethod
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, TypeVar

import aiohttp
from fsspec.asyn import sync

from shardflow.errors import IncompleteCheckpointError, StorageError
from shardflow.storage.base import Entry, Pinned, release_frames
from shardflow.storage.bucket_names import Service, naming_advice
from shardflow.storage.generic import GenericStore
from shardflow.storage.secrets import Secrets
from shardflow.text import KIB

Reply = TypeVar("Reply")

RETRY_WAITS_S = (0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 12.8, 12.8)
#: A file may come and go between a failed condition and the look at it, but not this many times in a row.
_LOOKS = 5
_SLICE_BYTES = 256 * KIB


def md5_of(data: bytes | memoryview) -> str:
    """In the form in which both services take it."""
    return base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()


class Body:
    """A request's body in small slices. The HTTP client would copy all of a buffer that it is given at once."""

    def __init__(self, *buffers: bytes | memoryview) -> None:
        self._buffers = buffers
        self.size = sum(map(len, buffers))

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for buffer in self._buffers:
            for start in range(0, len(buffer), _SLICE_BYTES):
                yield bytes(buffer[start : start + _SLICE_BYTES])

    def close(self) -> None:
        """Let go of the buffers. The client's request outlives its reply in a reference cycle."""
        self._buffers = ()


async def fill(buffer: memoryview, reply: aiohttp.ClientResponse) -> bool:
    """Copy a reply's body into the buffer as it arrives. False if it has another length."""
    filled = 0
    async for chunk in reply.content.iter_any():
        if filled + len(chunk) > len(buffer):
            return False
        buffer[filled : filled + len(chunk)] = chunk
        filled += len(chunk)
    return filled == len(buffer)


class CloudStore(GenericStore):
    """A change looks at the file before it sends its condition, because emulators may ignore conditions."""

    service: Service

    def __init__(self, scheme: str, root: str, filesystem: Any, secrets: Secrets) -> None:
        super().__init__(scheme, root, filesystem, secrets)
        #: By upload, so that `complete` publishes the very version that `assemble` returned.
        self._assembled: dict[str, tuple[list[str], Entry]] = {}

    @abstractmethod
    def _may_pass(self, error: Exception) -> bool:
        """Whether another try at the same request can succeed."""

    @abstractmethod
    async def _download(self, file: Pinned, offset: int, buffer: memoryview) -> bool:
        """One try at filling the buffer. False if this version of the file is gone, or has no such range.

        The clients' own downloads are not used, because they hold two more copies of every range that is being read.
        """

    @abstractmethod
    def _put_if(self, path: str, data: bytes, expected: Entry | None) -> bool:
        """Store a small file. False if the path does not hold the expected version, or for None, holds any."""

    @abstractmethod
    def _delete_if(self, file: Entry) -> bool:
        """False if the path does not hold this version."""

    @abstractmethod
    def _assemble(self, path: str, upload: str, tokens: Sequence[str]) -> Entry:
        """Make the whole file under a hidden name, unless it is there."""

    @abstractmethod
    def _publish(self, path: str, upload: str, whole: Entry) -> None:
        """Make the hidden file appear at `path`, unless this upload has done so before."""

    def _advice(self) -> str:
        return naming_advice(self.service, self.root.partition("/")[0])

    def _retried(self, send: Callable[[], Reply], *, changes: bool) -> Reply:
        waits, outer = iter(RETRY_WAITS_S), sys.exception()
        while True:
            if changes:
                self._guard()
            try:
                return send()
            except Exception as error:
                if not self._may_pass(error) or (wait := next(waits, None)) is None:
                    raise
                release_frames(error, outer)
            time.sleep(wait * random.uniform(0.75, 1.25))

    def read_into(self, file: Pinned, offset: int, buffer: memoryview) -> None:
        with self._explained("read", file.path), memoryview(buffer) as lent:
            if not self._retried(lambda: sync(self._fs.loop, self._download, file, offset, lent), changes=False):
                raise self.changed(file)

    def _holds(self, path: str, data: bytes) -> bool:
        """A retry meets its own first try when only the reply was lost."""
        with contextlib.suppress(IncompleteCheckpointError):
            return self.read_whole(path) == data
        return False

    def _settle(self, path: str, expected: Entry | None, attempt: Callable[[], bool]) -> bool:
        """Whether a conditional change was made. A refusal can look like a failed condition, so the file is checked."""
        for _ in range(_LOOKS):
            if attempt():
                return True
            found = self.stat(path)
            if (found and found.version) != (expected and expected.version):
                return False
        raise StorageError(
            f"Cannot change {self.url(path)}: the service says that a condition failed, though the file is as expected."
            "\nCheck that no folder has this name, and that no policy forbids the change or demands a kms_key."
        )

    def _put(self, path: str, data: bytes, expected: Entry | None) -> bool:
        return self._settle(path, expected, lambda: self._put_if(path, data, expected))

    def _drop(self, file: Entry) -> bool:
        return self._settle(file.path, file, lambda: self._delete_if(file))

    def write(self, path: str, data: bytes) -> None:
        expected = None
        while not self._put(path, data, expected):
            expected = self.stat(path)

    def create(self, path: str, data: bytes) -> bool:
        return self.stat(path) is None and (self._put(path, data, None) or self._holds(path, data))

    def replace(self, file: Entry, data: bytes) -> bool:
        found = self.stat(file.path)
        if found is None or not found.is_same(file):
            return False
        return self._put(file.path, data, file) or self._holds(file.path, data)

    def remove(self, file: Entry) -> bool:
        found = self.stat(file.path)
        return found is None or (found.is_same(file) and (self._drop(file) or self.stat(file.path) is None))

    def delete(self, path: str) -> None:
        while (found := self.stat(path)) and not self._drop(found):
            pass

    def assemble(self, path: str, upload: str, tokens: Sequence[str]) -> Entry:
        with self._explained("write", path):
            whole = self._assemble(path, upload, tokens)
        self._assembled[upload] = list(tokens), whole
        return whole

    def complete(self, path: str, upload: str, tokens: Sequence[str]) -> None:
        known, whole = self._assembled.pop(upload, (None, None))
        with self._explained("write", path):
            self._publish(path, upload, whole if whole and known == tokens else self._assemble(path, upload, tokens))
        self.abort(path)
