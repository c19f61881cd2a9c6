"""Reading, writing and removing whole files on local and mounted file systems."""

import contextlib
import errno
import functools
import os
import stat
import uuid
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

from shardflow.errors import DestinationError, StorageError
from shardflow.storage.addresses import absolute_path
from shardflow.storage.base import STATE_FOLDER, SYSTEM_FOLDER, Entry, Listing, Pinned, Store, is_within
from shardflow.storage.fence import DRAFT_SUFFIX, Fence
from shardflow.storage.mounts import mount_of, read_mounts
from shardflow.storage.renames import link_new, link_or_rename, unlink
from shardflow.text import KIB, MIB

_NAME_THE_BUCKET = "If this is a mounted bucket, give the bucket's URL instead, as in s3://bucket/folder."
_REMEDIES = {
    errno.ENOSPC: "Free some space and run the same command again; finished work is kept.",
    errno.EDQUOT: "Free some space and run the same command again; finished work is kept.",
    errno.EACCES: "Check its permissions.",
    errno.ENOTDIR: "A part of this path is a file; name a folder.",
    errno.EEXIST: "A part of this path is a file; name a folder.",
    errno.EISDIR: "Move that folder away, or choose another destination.",
    errno.ENAMETOOLONG: "Choose a shorter name, or a destination that takes this one.",
    errno.EXDEV: "A link or a mount leads this folder to another file system; keep the destination on one.",
    errno.ENOSYS: _NAME_THE_BUCKET,
    errno.EOPNOTSUPP: _NAME_THE_BUCKET,
}
#: How often a write starts again because another process has cleared away its folder or its draft.
_TRIES = 50


class Finished(NamedTuple):
    """A whole file under a hidden name, and whether it may take the place of another."""

    full_path: str
    replaces: bool


def _version(status: os.stat_result) -> str:
    return f"{status.st_size}-{status.st_mtime_ns}"


def nearest_existing(path: str) -> str:
    while not os.path.lexists(path):
        path = os.path.dirname(path)
    return path


class LocalFiles(Store):
    remote = False
    request_cost_bytes = 16 * KIB
    # Small enough that the checksum finds the bytes still in the processor's cache.
    max_read_bytes = MIB

    def __init__(self, root: str) -> None:
        super().__init__("", absolute_path(root))
        self._fence: Fence | None = None
        # Copies of this store share these caches, so the table is read once and each folder is looked up once.
        mounts = functools.cache(read_mounts)
        self._mount = functools.cache(lambda full_path: mount_of(os.path.realpath(full_path), mounts()))

    def real_path(self, path: str = "") -> str:
        return os.path.realpath(self.full_path(path))

    def needs_creating(self) -> bool:
        return not os.path.lexists(self.root)

    def on_bucket(self) -> bool:
        """Whether this folder is on a mounted bucket."""
        mount = self._mount(self.root)
        return mount is not None and mount.is_bucket

    def small_calls_at_once(self) -> int:
        """On a local disk they never wait, so more threads would only compete for the interpreter."""
        mount = self._mount(self.root)
        return 1 if mount and mount.is_local else super().small_calls_at_once()

    def _can_rename_between(self, one: str, other: str) -> bool:
        """Of two existing folders. A rename cannot leave its mount, even for another of the same device."""
        return os.stat(one).st_dev == os.stat(other).st_dev and self._mount(one) == self._mount(other)

    def guarded(self, run: str, guard: Callable[[], None]) -> Self:
        held = super().guarded(run, guard)
        # A bucket renames by copying, and never a whole folder at once, so there the guard is all there is.
        held._fence = None if self.on_bucket() else Fence(self.full_path(STATE_FOLDER), run)
        return held

    def fence(self) -> None:
        if self._fence:
            with self._explained("write", STATE_FOLDER):
                self._fence.put_up(self._guard)

    def unfence(self) -> None:
        if self._fence:
            with self._explained("remove", STATE_FOLDER):
                self._fence.take_down()

    def _check(self) -> None:
        """Raise unless this run may still change things."""
        self._guard()
        if self._fence and not self._fence.stands():
            raise DestinationError(
                f"Another run took over {self.url()}, or {self._fence.folder} was removed, so this run stopped."
            )

    def _fenced(self, full_path: str) -> str:
        return self._fence.through(full_path) if self._fence else full_path

    @contextlib.contextmanager
    def _explained(self, action: str, path: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if action in ("write", "remove") and error.errno in (errno.ENOENT, errno.ESTALE):
                self._check()
            remedy = _REMEDIES.get(error.errno or 0, "")
            message = f"Cannot {action} {self.url(path)}: {error.strerror or error}. {remedy}"
            raise StorageError(message.strip()) from error
        except UnicodeEncodeError:
            raise StorageError(f"Cannot {action} {self.url(path)!a}: no file can have this name.") from None

    @contextlib.contextmanager
    def _opened(self, path: str, flags: int) -> Iterator[int]:
        descriptor = os.open(self.full_path(path), flags, 0o666)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def _make_folder(self, folder: str) -> None:
        if os.path.isdir(folder):
            return
        self._make_folder(os.path.dirname(folder))
        self._guard()
        try:
            os.mkdir(self._fenced(folder))
        except FileExistsError:
            if not os.path.isdir(folder) and not stat.S_ISDIR(os.lstat(folder).st_mode):
                raise

    def _refuse_mount(self) -> None:
        if (mount := self._mount(self.root)) and not mount.can_rename:
            raise StorageError(
                f"Cannot write to {self.url()}: {mount.point} is mounted by Mountpoint for S3, which cannot rename "
                "files.\nGive the bucket's URL instead, as in s3://bucket/folder."
            )

    def list_folder(self, folder: str = "") -> Listing:
        listing = Listing()
        with self._explained("list", folder), contextlib.suppress(FileNotFoundError, NotADirectoryError):
            for name in os.listdir(self.full_path(folder)):
                path = os.path.join(folder, name)
                if os.path.isdir(self.full_path(path)):
                    # Only root may open lost+found and its like, and that must not stop a walk of the volume.
                    if not SYSTEM_FOLDER.fullmatch(name) or os.access(self.full_path(path), os.R_OK | os.X_OK):
                        listing.folders.append(name)
                elif file := self.stat(path):
                    listing.files[name] = file
                elif os.path.lexists(self.full_path(path)):
                    listing.others.append(name)
        return listing

    def stat(self, path: str) -> Entry | None:
        with self._explained("read", path), contextlib.suppress(FileNotFoundError, NotADirectoryError):
            status = os.stat(self.full_path(path))
            if stat.S_ISREG(status.st_mode):
                # A copy can keep its source's modification time, but not its change time.
                return Entry(
                    path, status.st_size, _version(status), max(status.st_mtime, status.st_ctime), saved=status.st_mtime
                )
        return None

    def read_into(self, file: Pinned, offset: int, buffer: memoryview) -> None:
        gone = contextlib.suppress(FileNotFoundError)
        with self._explained("read", file.path), gone, self._opened(file.path, os.O_RDONLY) as descriptor:
            while len(buffer) and (count := os.preadv(descriptor, [buffer], offset)):
                buffer, offset = buffer[count:], offset + count
            if not len(buffer) and _version(os.fstat(descriptor)) == file.version:
                return
        raise self.changed(file)

    def _draft_path(self, path: str) -> str:
        """A draft that a kill leaves is among the run's state, and is cleared with it."""
        name = f"{uuid.uuid4().hex}{DRAFT_SUFFIX}"
        if self._fence:
            target = os.path.dirname(self.full_path(path))
            if is_within(target, os.path.dirname(self._fence.folder)) or self._can_rename_between(
                self._fence.folder, target
            ):
                return os.path.join(self._fence.folder, name)
        folder = self.full_path(os.path.dirname(path) if is_within(path, STATE_FOLDER) else STATE_FOLDER)
        self._make_folder(folder)
        return self._fenced(os.path.join(folder, name))

    def _publish(self, path: str, data: bytes, finish: Callable[[str], bool]) -> bool:
        """Write a draft, and have `finish` give it its name."""
        self._refuse_mount()
        with self._explained("write", path):
            for _ in range(_TRIES):
                with contextlib.suppress(FileNotFoundError):
                    return self._try_publishing(path, data, finish)
            return self._try_publishing(path, data, finish)

    def _try_publishing(self, path: str, data: bytes, finish: Callable[[str], bool]) -> bool:
        self._check()
        self._make_folder(os.path.dirname(self.full_path(path)))
        draft = self._draft_path(path)
        try:
            with open(draft, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            return finish(draft)
        finally:
            unlink(draft)

    def write(self, path: str, data: bytes) -> None:
        def finish(draft: str) -> bool:
            self._move(Finished(draft, replaces=True), path)
            return True

        self._publish(path, data, finish)

    def replace(self, file: Entry, data: bytes) -> bool:
        def finish(draft: str) -> bool:
            self._guard()  # It may take a while, so it goes before the look.
            if same := self._is_there(file):
                self._move(Finished(draft, replaces=True), file.path)
            return same

        return self._is_there(file) and self._publish(file.path, data, finish)

    def create(self, path: str, data: bytes) -> bool:
        def finish(draft: str) -> bool:
            try:
                if is_within(path, STATE_FOLDER):
                    self._claim(draft, path, data)
                else:
                    self._move(Finished(draft, replaces=False), path)
            except FileExistsError:
                return False
            return True

        return self._publish(path, data, finish)

    def _claim(self, draft: str, path: str, data: bytes) -> None:
        """For a lease it matters more that only one run makes the file than that it appears whole."""
        self._guard()
        if not link_new(draft, self.full_path(path)):
            with open(self._fenced(self.full_path(path)), "xb") as file:
                file.write(data)

    def _move(self, finished: Finished, path: str) -> None:
        """Every file of a result appears here."""
        self._guard()
        (os.replace if finished.replaces else link_or_rename)(finished.full_path, self.full_path(path))
        # Some network file systems cannot sync a folder.
        with contextlib.suppress(OSError), self._opened(os.path.dirname(path), os.O_RDONLY) as folder:
            os.fsync(folder)

    def _is_there(self, file: Entry) -> bool:
        found = self.stat(file.path)
        return found is not None and found.is_same(file)

    def remove(self, file: Entry) -> bool:
        self._refuse_mount()
        with self._explained("remove", file.path):
            self._check()
            try:
                seen = os.lstat(self.full_path(file.path))
                return (self._is_there(file) and self._unlink(file.path, seen)) or self._is_gone(file.path)
            except (FileNotFoundError, NotADirectoryError):
                self._check()
                return self._is_gone(file.path)

    def _is_gone(self, path: str) -> bool:
        return not os.path.lexists(self.full_path(path))

    def delete(self, path: str) -> None:
        self._refuse_mount()
        with self._explained("remove", path):
            try:
                self._unlink(path)
            except FileNotFoundError:
                self._check()

    def _unlink(self, path: str, seen: os.stat_result | None = None) -> bool:
        self._guard()
        if self._fence:
            return self._fence.discard(self.full_path(path), seen)
        os.unlink(self.full_path(path))
        return True

    def prune(self, folder: str) -> None:
        self._guard()
        with contextlib.suppress(OSError):
            os.rmdir(self._fenced(self.full_path(folder).rstrip("/")))
