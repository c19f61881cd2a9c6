"""What the engine needs from a store."""

import copy
import mmap
import posixpath
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self

import msgspec
from zlib_ng import zlib_ng

from shardflow.errors import CheckpointError, DestinationError, IncompleteCheckpointError
from shardflow.text import KIB, MIB
from shardflow.threads import REQUESTS_AT_ONCE

STATE_FOLDER = ".shardflow"
#: Where sweeps record the checkpoints that failed, at the top of their destination.
FAILURES_FOLDER = ".shardflow-failures"
#: The folders that a file system, a file server or a desktop keeps for itself at the top of a volume.
SYSTEM_FOLDER = re.compile(
    r"lost\+found|\.Trash(-\d+|es)?|\.snapshots?|\.zfs|\.Spotlight-V100|\.fseventsd|\.TemporaryItems"
    r"|\.DocumentRevisions-V100|System Volume Information|\$RECYCLE\.BIN|@eaDir|#recycle|#snapshot"
)
#: A disk takes a part of this size or more fastest if it begins on a page, in memory and in its file.
PAGED_PART_BYTES = MIB
PAGE_BYTES = max(mmap.PAGESIZE, 4 * KIB)


class Pinned(Protocol):
    """One version of a file, as a read needs it."""

    @property
    def path(self) -> str: ...

    @property
    def size(self) -> int: ...

    @property
    def version(self) -> str: ...


class Entry(msgspec.Struct, frozen=True):
    """One version of a file. `path` is relative to the store; `version` changes when the content does."""

    path: str
    size: int
    version: str
    #: When it was last written, or on a disk last changed in any way. It is 0 where the store does not say.
    modified: float = 0.0
    tier: str = ""
    #: When its content was written, where the store tells that apart from `modified`. A `chmod` does not move it.
    saved: float | None = None

    @property
    def content_time(self) -> float:
        return self.modified if self.saved is None else self.saved

    def is_same(self, other: "Entry") -> bool:
        """Whether two looks at one path found the same write. Equal bytes can have equal versions, as on S3."""
        return (self.size, self.version, self.content_time) == (other.size, other.version, other.content_time)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)


class Listing(msgspec.Struct):
    """The direct children of a folder, by name."""

    files: dict[str, Entry] = {}
    folders: list[str] = []
    #: What is neither: a link that leads nowhere, a socket, or keys with an empty name in their path.
    others: list[str] = []


class StoredPart(NamedTuple):
    """`token` is what `complete` needs. A part is `checked` if the store compared it with a checksum."""

    token: str = ""
    checked: bool = False


class FinishedPart(NamedTuple):
    """What a receipt says of a part that an earlier run stored. `crc` is the CRC32 of its bytes, if it is known."""

    number: int
    offset: int
    size: int
    token: str
    crc: int | None


class Store(ABC):
    """A folder on some file system. Paths are relative to it and use `/`. Safe to share among threads.

    An upload is `begin`, then `put_part` in any order and from any process, then `assemble` and `complete`, or else
    `abort`. Files outside STATE_FOLDER are changed only by `create`, `complete`, `replace` and `remove`, none of
    which touches a version of a file that the caller has not seen.

    `read_into` and `put_part` keep no reference to the caller's buffer. It is a slice of a whole window, which even a
    reference cycle would keep in memory until Python's next collection.
    """

    remote = True
    #: Reading this many unwanted bytes costs about as much as one more request.
    request_cost_bytes = 256 * KIB
    max_read_bytes = 8 * MIB
    min_part_bytes = 4 * KIB
    max_parts = 10_000

    def __init__(self, scheme: str, root: str) -> None:
        self.scheme = scheme
        self.root = root
        #: The storage options as they were given, with which another process opens the same store.
        self.opened_with: Mapping[str, Any] = {}
        #: Called just before each try at a request that changes something. It raises to forbid the change.
        self._guard: Callable[[], None] = lambda: None

    def guarded(self, run: str, guard: Callable[[], None]) -> Self:
        """The same folder for the run that holds its lease. `guard` raises once the lease is lost."""
        held = copy.copy(self)
        held._guard = guard
        return held

    def fence(self) -> None:  # noqa: B027
        """On a `guarded` store: make the changes of earlier holders fail from now on, where the store can."""

    def unfence(self) -> None:  # noqa: B027
        """Remove what `fence` made."""

    def close(self) -> None:  # noqa: B027
        """Let go of what uploads keep open in this process. The store can still be used."""

    def full_path(self, path: str = "") -> str:
        return posixpath.join(self.root, path) if path else self.root

    def url(self, path: str = "") -> str:
        """The address for messages and manifests. It holds no credential."""
        return self.scheme + self.full_path(path)

    def real_path(self, path: str = "") -> str:
        """The path with links followed, to tell whether two stores overlap."""
        return self.full_path(path)

    def small_calls_at_once(self) -> int:
        """How many threads suit calls that move little data and sync nothing."""
        return REQUESTS_AT_ONCE

    def on_bucket(self) -> bool:
        """Whether what is written here goes on to a service, as it also does from a mounted bucket."""
        return self.remote

    def needs_creating(self) -> bool:
        """Whether writing here makes a folder that a failed run should take away again."""
        return False

    def child(self, path: str) -> Self:
        return self.at(self.full_path(path))

    def parent(self) -> Self | None:
        above = posixpath.dirname(self.root)
        return self.at(above) if above and above != self.root else None

    def at(self, root: str) -> Self:
        """Another folder on the same file system."""
        moved = copy.copy(self)
        moved.root = root
        return moved

    def read(self, file: Pinned, offset: int, size: int) -> bytes:
        buffer = bytearray(size)
        if size:
            self.read_into(file, offset, memoryview(buffer))
        return bytes(buffer)

    def read_whole(self, path: str) -> bytes | None:
        """A small file's content, or None when there is no such file."""
        file = self.stat(path)
        return None if file is None else self.read(file, 0, file.size)

    def walk(self, folder: str = "") -> list[Entry]:
        """Every file under a folder."""
        listing = self.list_folder(folder)
        below = (self.walk(posixpath.join(folder, name)) for name in listing.folders)
        return [*listing.files.values(), *(file for files in below for file in files)]

    def changed(self, file: Pinned) -> CheckpointError:
        return IncompleteCheckpointError(
            f"{self.url(file.path)} was replaced or removed while it was being read. "
            "Wait until the job that writes it has finished, then run the command again."
        )

    def occupied(self, path: str) -> DestinationError:
        return DestinationError(
            f"Something else has just written {self.url(path)}, so this run stopped and left it alone.\n"
            "Make sure that nothing else writes there, then run the same command again."
        )

    def crc32(self, file: Pinned, offset: int, size: int) -> int:
        buffer, crc = memoryview(bytearray(min(size, self.max_read_bytes))), 0
        for start in range(offset, offset + size, self.max_read_bytes):
            chunk = buffer[: offset + size - start]
            self.read_into(file, start, chunk)
            crc = zlib_ng.crc32(chunk, crc)
        return crc

    def replace(self, file: Entry, data: bytes) -> bool:
        """Like `write`, but False unless the file is still there in this version."""
        found = self.stat(file.path)
        if found is None or not found.is_same(file):
            return False
        self.write(file.path, data)
        return True

    def remove(self, file: Entry) -> bool:
        """Remove this version of a file. False if another version is there, which stays."""
        found = self.stat(file.path)
        if found is not None and found.is_same(file):
            self.delete(file.path)
        return found is None or found.is_same(file)

    def sound_parts(self, path: str, upload: str, parts: Sequence[FinishedPart]) -> set[int]:
        """The numbers of those parts that an open upload still holds as they were stored."""
        return {part.number for part in parts}

    def assemble(self, path: str, upload: str, tokens: Sequence[str]) -> Entry | None:
        """Do all of `complete` that no reader can see. It can be repeated, and the upload stays open.

        Returns the whole file under its hidden name, on a store where that can be read.
        """
        return None

    def is_archived(self, file: Entry) -> bool:
        """Whether a file has to be restored before it can be read."""
        return False

    def copy_part(self, path: str, upload: str, index: int, source: "Store", file: Pinned, span: range) -> str | None:
        """Have the service copy a range of a file into a part, and return its token. None if it cannot."""
        return None

    @abstractmethod
    def list_folder(self, folder: str = "") -> Listing:
        """Empty when the folder does not exist."""

    @abstractmethod
    def stat(self, path: str) -> Entry | None:
        """None unless `path` is a file."""

    @abstractmethod
    def read_into(self, file: Pinned, offset: int, buffer: memoryview) -> None:
        """Fill the whole non-empty buffer from this version of the file, or raise."""

    @abstractmethod
    def write(self, path: str, data: bytes) -> None:
        """Create or replace a small file, all at once."""

    @abstractmethod
    def create(self, path: str, data: bytes) -> bool:
        """Like `write`, but False if the file exists."""

    @abstractmethod
    def delete(self, path: str) -> None:
        """Remove a file if it exists."""

    @abstractmethod
    def prune(self, folder: str) -> None:
        """Remove a folder if it is empty."""

    @abstractmethod
    def begin(self, path: str) -> str:
        """Start an upload and return its id."""

    @abstractmethod
    def is_open(self, path: str, upload: str) -> bool:
        """Whether an upload can still be completed."""

    @abstractmethod
    def put_part(self, path: str, upload: str, index: int, offset: int, data: memoryview) -> StoredPart:
        """Store one part. Repeating it is harmless."""

    @abstractmethod
    def flush(self, path: str, upload: str) -> None:
        """Make the parts stored so far survive a power cut."""

    @abstractmethod
    def complete(self, path: str, upload: str, tokens: Sequence[str]) -> None:
        """Make an assembled file appear, whole. Raises `occupied` if the path has a file, which stays."""

    @abstractmethod
    def abort(self, path: str) -> None:
        """Drop the open uploads to `path`, even one whose id was lost in a crash."""


def release_frames(error: BaseException | None, outer: BaseException | None) -> None:
    """Drop the tracebacks of a failed try, which are often in a reference cycle and would keep the caller's buffer.

    `outer` is the error that was already being handled when the request began. It keeps its traceback.
    """
    seen = {id(outer)}
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        error.__traceback__ = None
        error = error.__cause__ or error.__context__


def is_inside(path: str) -> bool:
    """Whether a relative path from a file or an option stays in its folder."""
    return "\0" not in path and all(part not in ("", ".", "..") for part in path.split("/"))


def is_address(path: str) -> bool:
    """Whether a source file's path is a whole address, as it is for the files of a job's other sources."""
    return path.startswith("/") or "://" in path


def takes_storage_class(path: str) -> bool:
    """What a reader opens first stays in the bucket's usual class, like manifests and a run's state."""
    return not path.endswith(("latest", "latest_universal", "latest_checkpointed_iteration.txt", ".index.json"))


def is_within(path: str, folder: str) -> bool:
    """Whether it is the folder, or lies under it."""
    return not folder or f"{path}/".startswith(f"{folder.rstrip('/')}/")
