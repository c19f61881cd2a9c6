"""A run's state, kept in the destination until the result is published, so that any process can go on."""

from typing import TypeVar

import msgspec

from shardflow.errors import DestinationError
from shardflow.storage.base import STATE_FOLDER, Store
from shardflow.threads import in_parallel
from shardflow.transfer.checksums import Span
from shardflow.transfer.plan import Plan

Stored = TypeVar("Stored")

#: State of another version is dropped, and the job starts over. So a release that raises this must migrate the older.
STATE_VERSION = 1
_HEADER, _PLAN, _UPLOADS, _PUBLISHING = (
    f"{STATE_FOLDER}/{name}" for name in ("run.json", "plan", "uploads", "publishing")
)
_RECEIPTS = f"{STATE_FOLDER}/receipts"


class Header(msgspec.Struct):
    """Every version keeps these fields, so that any release can clear up after any other."""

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


class RunState:
    def __init__(self, store: Store) -> None:
        self._store = store

    def _load(self, path: str, kind: type[Stored]) -> Stored | None:
        data = self._store.read_whole(path)
        try:
            decode = msgspec.json.decode if path.endswith(".json") else msgspec.msgpack.decode
            return None if data is None else decode(data, type=kind)
        except msgspec.DecodeError:
            return None  # As if it had not been written yet.

    def header(self) -> Header | None:
        return self._load(_HEADER, Header)

    def has_leftovers(self) -> bool:
        listing = self._store.list_folder(STATE_FOLDER)
        return bool(listing.files or listing.folders)

    def belongs_to(self, fingerprint: str) -> bool:
        header = self.header()
        return header is not None and (header.format_version, header.fingerprint) == (
            STATE_VERSION,
            fingerprint,
        )

    def start(self, plan: Plan) -> None:
        header = Header(STATE_VERSION, plan.fingerprint, [file.path for file in plan.layout.files])
        self._store.write(_HEADER, msgspec.json.encode(header))
        self._store.write(_PLAN, msgspec.msgpack.encode(plan))

    def plan(self) -> Plan | None:
        return self._load(_PLAN, Plan)

    def uploads(self) -> list[str] | None:
        return self._load(_UPLOADS, list[str])

    def save_uploads(self, uploads: list[str]) -> None:
        self._store.write(_UPLOADS, msgspec.msgpack.encode(uploads))

    def save_receipt(self, receipt: Receipt) -> None:
        self._store.write(f"{_RECEIPTS}/{receipt.unit}", msgspec.msgpack.encode(receipt))

    def receipts(self, uploads: list[str]) -> dict[int, Receipt]:
        """By unit. One for an upload that was since begun again does not count."""
        paths = [file.path for name, file in self._store.list_folder(_RECEIPTS).files.items() if name.isdigit()]
        receipts = in_parallel(lambda path: self._load(path, Receipt), paths)
        return {
            receipt.unit: receipt
            for receipt in receipts
            if receipt and all(uploads[part.file : part.file + 1] == [part.upload] for part in receipt.parts)
        }

    def require(self, receipts: dict[int, Receipt], units: int) -> list[Receipt]:
        """Those of the first `units`."""
        if absent := [unit for unit in range(units) if unit not in receipts]:
            raise DestinationError(
                f"{self._store.url(_RECEIPTS)} has no receipt for {len(absent)} of {units} work units, "
                "so nothing was published. Run the same command again."
            )
        return [receipts[unit] for unit in range(units)]

    @property
    def publishing(self) -> bool:
        """Whether the older result is gone, so that any target file found now is this run's."""
        return self._store.stat(_PUBLISHING) is not None

    def set_publishing(self, publishing: bool) -> None:
        if publishing:
            self._store.write(_PUBLISHING, b"1")
        else:
            self._store.delete(_PUBLISHING)

    def clear(self) -> None:
        """Remove everything but the lease. The header goes last, since it lists what else there may be."""
        for path in (_UPLOADS, _PUBLISHING, _PLAN):
            self._store.delete(path)
        in_parallel(self._store.delete, [file.path for file in self._store.walk(_RECEIPTS)])
        leftovers = self._store.list_folder(STATE_FOLDER)
        for name, file in leftovers.files.items():
            if name.endswith(".tmp"):  # Drafts that a killed process left.
                self._store.delete(file.path)
        for folder in leftovers.folders:
            self._store.prune(f"{STATE_FOLDER}/{folder}")
        self._store.delete(_HEADER)
