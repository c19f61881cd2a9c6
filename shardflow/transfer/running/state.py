"""A run's state, kept in the destination until the result is published, so that any process can go on.

Each file ends in a seal, which is the CRC32 of what comes before. A file that does not match its seal counts as not
written. Version 1 had no seals, so what is read from a file without one is checked in other ways: see `resuming`.
"""

import functools
import re
from typing import TypeVar

import msgspec
from zlib_ng import zlib_ng

from shardflow.errors import DestinationError
from shardflow.storage.base import STATE_FOLDER, Entry, Store, is_inside
from shardflow.threads import in_parallel
from shardflow.transfer.planning.plan import Plan
from shardflow.transfer.publishing.manifest import ManifestFile
from shardflow.transfer.reading.checksums import Span
from shardflow.transfer.stored import encoding

Stored = TypeVar("Stored")

STATE_VERSION = 2
#: State of any other version is dropped, and the job starts over.
_READABLE_VERSIONS = (1, STATE_VERSION)
_HEADER, _PLAN, _UPLOADS, _PUBLISHING, _TRIED = (
    f"{STATE_FOLDER}/{name}" for name in ("run.json", "plan", "uploads", "publishing", "tried")
)
_RECEIPTS, TRIAL_FOLDER = f"{STATE_FOLDER}/receipts", f"{STATE_FOLDER}/trial"
#: A store stages the parts of a file in a folder that is named by a hash of its path.
_WORK_FOLDER = re.compile(r"[0-9a-f]{16}|receipts|trial")
_SEAL = b"\xc1crc"  # No value in MessagePack begins with 0xc1.


class Header(msgspec.Struct):
    """Every version keeps these fields as plain JSON, so that any release can clear up after any other."""

    format_version: int
    fingerprint: str
    paths: list[str]


class PartReceipt(msgspec.Struct, array_like=True):
    file: int
    number: int
    upload: str
    token: str
    #: Whether the store compared the part with its checksum.
    checked: bool = False


class Receipt(msgspec.Struct, array_like=True):
    """Proof that a unit's parts are stored, with the CRCs of what it read and wrote."""

    unit: int
    parts: list[PartReceipt] = []
    read: list[Span] = []
    written: list[Span] = []
    #: False in a receipt of version 1, which lacks this field and a seal.
    sealed: bool = False
    #: The largest error of quantization in each tensor that the unit quantized some of.
    errors: dict[str, float] = {}


class Journal(msgspec.Struct, dict=True):
    """Written before publishing changes anything, so that a later run knows whose the files are that it finds."""

    fingerprint: str
    #: Where the result's manifest lies, and which command wrote it.
    folder: str = ""
    verb: str = ""
    #: The older result, in the versions that the run saw.
    going: list[Entry] = []
    coming: list[ManifestFile] = []

    @functools.cached_property
    def _going(self) -> dict[str, Entry]:
        return {file.path: file for file in self.going}

    def lists(self, file: Entry) -> bool:
        """Whether the run had decided to remove this very version."""
        return file.path in self._going and self._going[file.path].is_same(file)


def _seal(content: bytes | memoryview) -> bytes:
    return _SEAL + zlib_ng.crc32(content).to_bytes(4, "big")


class RunState:
    def __init__(self, store: Store) -> None:
        self._store = store

    def _save(self, path: str, value: object) -> None:
        content = encoding.encode(value)
        self._store.write(path, content + _seal(content))

    def _load(self, path: str, kind: type[Stored]) -> Stored | None:
        """A seal that does not match stays on the content, which then does not decode."""
        stored = self._store.read_whole(path)
        if stored is None:
            return None
        data, length = memoryview(stored), len(_seal(b""))
        return encoding.decode(data[:-length] if data[-length:] == _seal(data[:-length]) else data, kind)

    def header(self) -> Header | None:
        try:
            return msgspec.json.decode(self._store.read_whole(_HEADER) or b"", type=Header)
        except (ValueError, msgspec.DecodeError):
            return None

    def has_leftovers(self) -> bool:
        listing = self._store.list_folder(STATE_FOLDER)
        return bool(listing.files or listing.folders)

    def has_work(self) -> bool:
        """Whether there is anything that `clear` would remove."""
        listing = self._store.list_folder(STATE_FOLDER)
        return bool(listing.files) or any(map(_WORK_FOLDER.fullmatch, listing.folders))

    def belongs_to(self, fingerprint: str) -> bool:
        header = self.header()
        return header is not None and header.format_version in _READABLE_VERSIONS and header.fingerprint == fingerprint

    def start(self, plan: Plan) -> None:
        header = Header(STATE_VERSION, plan.fingerprint, [file.path for file in plan.layout.files])
        self._store.write(_HEADER, msgspec.json.encode(header))
        self._save(_PLAN, plan)

    def plan(self) -> Plan | None:
        return self._load(_PLAN, Plan)

    def uploads(self) -> list[str] | None:
        return self._load(_UPLOADS, list[str])

    def save_uploads(self, uploads: list[str]) -> None:
        self._save(_UPLOADS, uploads)

    def save_receipt(self, receipt: Receipt) -> None:
        self._save(f"{_RECEIPTS}/{receipt.unit}", msgspec.structs.replace(receipt, sealed=True))

    def drop_receipts(self, units: list[int]) -> None:
        in_parallel(self._store.delete, [f"{_RECEIPTS}/{unit}" for unit in units])

    def receipts(self, uploads: list[str]) -> dict[int, Receipt]:
        """By unit. One for an upload that was since begun again does not count."""
        files = [file for name, file in self._store.list_folder(_RECEIPTS).files.items() if name.isdigit()]
        receipts = in_parallel(lambda file: self._load(file.path, Receipt), files, self._store.small_calls_at_once())
        return {
            receipt.unit: receipt
            for file, receipt in zip(files, receipts, strict=True)
            if receipt and file.name == str(receipt.unit)
            if all(uploads[part.file : part.file + 1] == [part.upload] for part in receipt.parts)
        }

    def require(self, receipts: dict[int, Receipt], units: int) -> list[Receipt]:
        """Those of the first `units`."""
        if absent := [unit for unit in range(units) if unit not in receipts]:
            raise DestinationError(
                f"{self._store.url(_RECEIPTS)} has no receipt for {len(absent)} of {units} work units, "
                "so nothing was published. Run the same command again."
            )
        return [receipts[unit] for unit in range(units)]

    def journal(self) -> Journal | None:
        """None unless a run began to publish. A damaged one, like the marker of version 1, lists no files."""
        if self._store.stat(_PUBLISHING) is None:
            return None
        journal = self._load(_PUBLISHING, Journal)
        header = None if journal else self.header()
        return journal or Journal(header.fingerprint if header else "")

    def save_journal(self, journal: Journal) -> None:
        self._save(_PUBLISHING, journal)

    def begin_trial(self, path: str) -> str:
        """The hidden path at which to try out the file `path`. It is noted, so that `clear` can drop its upload."""
        self._store.write(_TRIED, path.encode())
        return f"{TRIAL_FOLDER}/{path}"

    def end_trial(self) -> None:
        if is_inside(path := (self._store.read_whole(_TRIED) or b"").decode(errors="replace")):
            self._store.abort(f"{TRIAL_FOLDER}/{path}")
            self._store.delete(f"{TRIAL_FOLDER}/{path}")
        self._store.delete(_TRIED)

    def clear(self, keep_journal: bool = False) -> None:
        """Remove everything but the lease. The header goes last, since it lists the uploads that may be open."""
        leftovers = self._store.list_folder(STATE_FOLDER)
        if any(file.path == _TRIED for file in leftovers.files.values()):
            self.end_trial()
        own = (_UPLOADS, _PLAN, *[_PUBLISHING] * (not keep_journal))
        # A killed process can also leave drafts.
        files = [file.path for file in leftovers.files.values() if file.path in own or file.name.endswith(".tmp")]
        in_parallel(self._store.delete, files)
        in_parallel(
            self._clear_folder, [f"{STATE_FOLDER}/{name}" for name in leftovers.folders if _WORK_FOLDER.fullmatch(name)]
        )
        self._store.delete(_HEADER)

    def _clear_folder(self, folder: str) -> None:
        listing = self._store.list_folder(folder)
        in_parallel(self._store.delete, [file.path for file in listing.files.values()])
        for name in listing.folders:
            self._clear_folder(f"{folder}/{name}")
        self._store.prune(folder)
