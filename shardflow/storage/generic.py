"""Any other fsspec file system. It has no parts, so they are staged as files and joined in order.

fsspec has no conditional requests, so each change looks first and then acts.
"""

import contextlib
import hashlib
import posixpath
import uuid
from collections.abc import Iterator, Mapping, Sequence
from threading import Lock
from typing import Any

from shardflow.errors import ShardflowError, StorageError
from shardflow.storage.base import STATE_FOLDER, Entry, FinishedPart, Listing, Pinned, Store, StoredPart
from shardflow.storage.secrets import Secrets
from shardflow.threads import in_parallel

_LONGEST_REASON = 400
_VERSION_FIELDS = ("generation", "etag", "ETag", "mtime", "last_modified", "LastModified", "created", "CRC")


class GenericStore(Store):
    #: Whether threads must take turns to read from a blocking file system.
    reads_in_turn = True

    def __init__(self, scheme: str, root: str, filesystem: Any, secrets: Secrets) -> None:
        super().__init__(scheme, root)
        self._fs, self._secrets = filesystem, secrets
        # Blocking file systems (FTP, SFTP, archives, memory) keep one connection or one file position.
        self._turn = contextlib.nullcontext() if filesystem.async_impl else Lock()

    @contextlib.contextmanager
    def _explained(self, action: str, path: str, in_turn: bool = True) -> Iterator[None]:
        try:
            with self._turn if in_turn else contextlib.nullcontext():
                yield
        except ShardflowError:
            raise
        except Exception as error:  # Each file system has errors of its own.
            reason = self._secrets.hide(f"{type(error).__name__}: {' '.join(str(error).split())}")[:_LONGEST_REASON]
            raise StorageError(f"Cannot {action} {self.url(path)}: {reason}\n{self._advice()}".rstrip()) from None

    def _advice(self) -> str:
        """What is wrong with the address itself, to follow the reason for a failure."""
        return ""

    @staticmethod
    def _entry(path: str, details: Mapping[str, Any]) -> Entry:
        stamp = next((details[key] for key in _VERSION_FIELDS if details.get(key)), "")
        # Some give the same moment as a number in one call and as a date in another.
        stamp = stamp.timestamp() if hasattr(stamp, "timestamp") else stamp
        moment = next((details[key] for key in ("mtime", "last_modified", "created") if details.get(key)), 0.0)
        modified = moment.timestamp() if hasattr(moment, "timestamp") else moment
        return Entry(path, details["size"], f"{details['size']}-{stamp}", modified if type(modified) is float else 0.0)

    def list_folder(self, folder: str = "") -> Listing:
        listing, full = Listing(), self.full_path(folder)
        with self._explained("list", folder), contextlib.suppress(FileNotFoundError, NotADirectoryError):
            self._fs.invalidate_cache()
            for details in self._fs.ls(full, detail=True):
                if details["name"].strip("/") == full.strip("/"):
                    continue
                name = posixpath.basename(details["name"].rstrip("/"))
                path = posixpath.join(folder, name)
                if details["type"] == "directory":
                    listing.folders.append(name)
                else:
                    known = details if details.get("size") is not None else self._fs.info(details["name"])
                    listing.files[name] = self._entry(path, known)
        return listing

    def stat(self, path: str) -> Entry | None:
        with self._explained("read", path), contextlib.suppress(FileNotFoundError, NotADirectoryError):
            self._fs.invalidate_cache()
            details = self._fs.info(self.full_path(path))
            if details["type"] != "directory":
                return self._entry(path, details)
        return None

    def _fetch(self, file: Pinned, start: int, stop: int) -> Any:
        """fsspec cannot pin a read; the write stage compares the versions again before it publishes."""
        return self._fs.cat_file(self.full_path(file.path), start=start, end=stop)

    def read_into(self, file: Pinned, offset: int, buffer: memoryview) -> None:
        data = b""
        with self._explained("read", file.path, self.reads_in_turn), contextlib.suppress(FileNotFoundError):
            data = self._fetch(file, offset, offset + len(buffer))
        if len(data) != len(buffer):
            raise self.changed(file)
        buffer[:] = data

    def _make_parent(self, path: str) -> None:
        if not self._fs.async_impl:  # On object stores this would create a bucket.
            self._fs.makedirs(posixpath.dirname(self.full_path(path)), exist_ok=True)

    def write(self, path: str, data: bytes) -> None:
        self._guard()
        with self._explained("write", path):
            self._make_parent(path)
            self._fs.pipe_file(self.full_path(path), data)

    def create(self, path: str, data: bytes) -> bool:
        if self.stat(path):
            return False
        self.write(path, data)
        return self.read_whole(path) == data

    def delete(self, path: str) -> None:
        self._guard()
        with self._explained("remove", path), contextlib.suppress(FileNotFoundError):
            self._fs.rm_file(self.full_path(path))

    def prune(self, folder: str) -> None:
        if not self._fs.async_impl:
            self._guard()
            with contextlib.suppress(StorageError), self._explained("remove", folder):
                self._fs.rmdir(self.full_path(folder))

    @staticmethod
    def _staging(path: str) -> str:
        return f"{STATE_FOLDER}/{hashlib.sha256(path.encode()).hexdigest()[:16]}"

    def begin(self, path: str) -> str:
        upload = uuid.uuid4().hex
        self.write(f"{self._staging(path)}/{upload}", b"open")
        return upload

    def is_open(self, path: str, upload: str) -> bool:
        return self.stat(f"{self._staging(path)}/{upload}") is not None

    def put_part(self, path: str, upload: str, index: int, offset: int, data: memoryview) -> StoredPart:
        self.write(f"{self._staging(path)}/{upload}.{index}", bytes(data))
        return StoredPart()

    def flush(self, path: str, upload: str) -> None:
        """A part is a finished file."""

    def _staged(self, path: str, upload: str) -> dict[str, Entry]:
        """An upload's files, by what follows its id in their names."""
        files = self.list_folder(self._staging(path)).files
        return {name.removeprefix(f"{upload}."): file for name, file in files.items() if name.startswith(f"{upload}.")}

    def sound_parts(self, path: str, upload: str, parts: Sequence[FinishedPart]) -> set[int]:
        staged = self._staged(path, upload)
        return {
            part.number
            for part in parts
            if (file := staged.get(str(part.number)))
            and file.size == part.size
            and (part.crc is None or part.crc == self.crc32(file, 0, file.size))
        }

    def _lost(self, path: str) -> StorageError:
        return StorageError(f"Parts of {self.url(path)} have gone from the store. Run the same command again.")

    def _join(self, path: str, upload: str, count: int, afresh: bool) -> Entry:
        """Closing a file publishes it even after an error, so the parts are joined under a hidden name."""
        staged, hidden = self._staged(path, upload), f"{self._staging(path)}/{upload}.whole"
        parts = [staged[str(index)] for index in range(count) if str(index) in staged]
        if len(parts) < count:
            raise self._lost(path)
        whole, size = staged.get("whole"), sum(part.size for part in parts)
        if afresh or whole is None or whole.size != size:
            self._guard()
            with self._explained("write", path), self._fs.open(self.full_path(hidden), "wb") as joined:
                for part in parts:
                    joined.write(self._fs.cat_file(self.full_path(part.path)))
            whole = self.stat(hidden)
        if whole is None or whole.size != size:
            raise self._lost(path)
        return whole

    def assemble(self, path: str, upload: str, tokens: Sequence[str]) -> Entry | None:
        return self._join(path, upload, len(tokens), afresh=True)

    def _holds_the_same(self, one: Entry, other: Entry) -> bool:
        step = self.max_read_bytes
        spans = ((start, min(step, one.size - start)) for start in range(0, one.size, step))
        return one.size == other.size and all(self.read(one, *span) == self.read(other, *span) for span in spans)

    def complete(self, path: str, upload: str, tokens: Sequence[str]) -> None:
        whole = self._join(path, upload, len(tokens), afresh=False)
        if (found := self.stat(path)) is None:
            self._guard()
            with self._explained("write", path):
                self._make_parent(path)
                self._fs.mv(self.full_path(whole.path), self.full_path(path))
        elif not self._holds_the_same(found, whole):  # A run that was killed just after the move left the same bytes.
            raise self.occupied(path)
        self.abort(path)

    def abort(self, path: str) -> None:
        # The marker sorts first, so an upload that has lost any part never counts as open.
        staged = sorted(file.path for file in self.list_folder(self._staging(path)).files.values())
        for paths in (staged[:1], staged[1:]):
            in_parallel(self.delete, paths)
        self.prune(self._staging(path))
