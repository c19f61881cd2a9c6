"""A run's own folder on a disk. Each change names a path through it, so taking it away makes those changes fail.

The run that holds the lease makes `.shardflow/run-ID/`, and takes away the folders of earlier runs. A run that wakes up
too late therefore fails in the system call itself. A file is removed by moving it into the folder. If it then proves to
have changed, it is put back, after a kill by the next run. A small file that is replaced, such as `latest`, can only be
compared just before the rename.
"""

import contextlib
import errno
import os
import stat
import uuid
from collections.abc import Callable

import msgspec

from shardflow.storage.renames import link_or_rename, unlink

DRAFT_SUFFIX = ".tmp"
_PREFIX = "run-"
_NOTE_SUFFIX = ".note"


class _Note(msgspec.Struct):
    """Lies beside a file that is being removed, so that any run can put the file back if it is another version."""

    #: Relative to the folder that holds the fences.
    origin: bytes
    size: int
    mtime_ns: int


class Fence:
    def __init__(self, state_folder: str, run: str) -> None:
        self._state = os.path.realpath(state_folder)
        self.folder = os.path.join(self._state, f"{_PREFIX}{run}")

    def stands(self) -> bool:
        return os.path.isdir(self.folder)

    def through(self, path: str) -> str:
        """Another spelling of an absolute path, which leads nowhere once this folder is gone."""
        return os.path.join(self.folder, os.pardir, self._relative(path))

    def _relative(self, path: str) -> str:
        if path.startswith(f"{self._state}/"):
            return path[len(self._state) + 1 :]
        folder, name = os.path.split(path)
        return os.path.join(os.path.relpath(os.path.realpath(folder), self._state), name)

    def put_up(self, guard: Callable[[], None]) -> None:
        """The guard passes after the listing, so all that was listed is from earlier holders of the lease."""
        names = os.listdir(self._state) if os.path.isdir(self._state) else []
        os.makedirs(self.folder, exist_ok=True)
        try:
            guard()
        except BaseException:
            with contextlib.suppress(OSError):
                self.take_down()
                os.rmdir(self._state)
            raise
        for name in names:
            earlier, taken = os.path.join(self._state, name), os.path.join(self.folder, f"{_PREFIX}{uuid.uuid4().hex}")
            if name.startswith(_PREFIX) and earlier != self.folder and _is_folder(earlier):
                with contextlib.suppress(FileNotFoundError):
                    os.rename(earlier, taken)
                    self._clear(taken)
            elif name.endswith(DRAFT_SUFFIX):
                unlink(self.through(earlier))
        if not self.stands():
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))

    def take_down(self) -> None:
        ended = os.path.join(self._state, f"{_PREFIX}{uuid.uuid4().hex}")
        with contextlib.suppress(FileNotFoundError):
            os.rename(self.folder, ended)
            self._clear(ended)

    def _clear(self, folder: str) -> None:
        for name in os.listdir(folder):
            if name.endswith(_NOTE_SUFFIX):
                self._settle(os.path.join(folder, name.removesuffix(_NOTE_SUFFIX)))
        for name in os.listdir(folder):
            path = os.path.join(folder, name)
            if name.startswith(_PREFIX) and _is_folder(path):
                self._clear(path)
            else:
                with contextlib.suppress(OSError):  # NFS keeps a stand-in for a removed file that is still open.
                    os.unlink(path)
        with contextlib.suppress(OSError):
            os.rmdir(folder)

    def discard(self, path: str, seen: os.stat_result | None = None) -> bool:
        """Remove a file. If it is no longer as `seen` by lstat, it stays and the answer is False."""
        if _is_folder(path):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
        held = os.path.join(self.folder, uuid.uuid4().hex)
        try:
            if seen:
                note = _Note(os.fsencode(self._relative(path)), seen.st_size, seen.st_mtime_ns)
                with open(held + _NOTE_SUFFIX, "wb") as file:
                    file.write(msgspec.msgpack.encode(note))
            os.rename(path, held)
        except OSError as error:
            unlink(held + _NOTE_SUFFIX)
            # The file is on another mount, or this disk is too full for a note.
            if error.errno not in (errno.EXDEV, errno.ENOSPC, errno.EDQUOT):
                raise
            os.unlink(self.through(path))
            return True
        if seen:
            return self._settle(held)
        os.unlink(held)
        return True

    def _settle(self, held: str) -> bool:
        """Finish a removal, or undo it and return False."""
        expected = True
        with contextlib.suppress(FileNotFoundError):
            status = os.lstat(held)
            with open(held + _NOTE_SUFFIX, "rb") as file, contextlib.suppress(msgspec.DecodeError):
                note = msgspec.msgpack.decode(file.read(), type=_Note)
                expected = (status.st_size, status.st_mtime_ns) == (note.size, note.mtime_ns)
                if not expected:
                    _put_back(held, os.path.normpath(os.path.join(self._state, os.fsdecode(note.origin))))
        unlink(held)
        os.unlink(held + _NOTE_SUFFIX)  # This fails if the fence has gone meanwhile.
        return expected


def _put_back(held: str, origin: str) -> None:
    os.makedirs(os.path.dirname(origin), exist_ok=True)
    try:
        link_or_rename(held, origin)
    except FileExistsError:
        os.rename(held, os.path.join(os.path.dirname(origin), f"shardflow-kept-{os.path.basename(held)}"))


def _is_folder(path: str) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return stat.S_ISDIR(os.lstat(path).st_mode)
    return False
