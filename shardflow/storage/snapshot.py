"""A store that lists each folder once, and can only be read."""

from typing import NoReturn

from msgspec import structs

from shardflow.errors import StorageError
from shardflow.storage.base import Entry, Listing, Pinned, Store

#: By a folder's full path: its listing, and the relative path that it was listed under.
Listings = dict[str, tuple[Listing, str]]


class Snapshot(Store):
    """It has the address of `store`. Its children and parents share its listings, so opening what a search has found
    costs no second listing, and reads the versions that the search saw.
    """

    def __init__(self, store: Store, listings: Listings | None = None) -> None:
        """`listings` are those of another snapshot of the same store, such as one in another process."""
        super().__init__(store.scheme, store.root)
        self.remote, self.request_cost_bytes = store.remote, store.request_cost_bytes
        self.max_read_bytes = store.max_read_bytes
        self._store = store
        self.listings = listings or {}

    @property
    def _here(self) -> Store:
        return self._store.at(self.root)

    def list_folder(self, folder: str = "") -> Listing:
        key = self.full_path(folder)
        if key not in self.listings:
            self.listings[key] = self._here.list_folder(folder), folder
        listing, listed_as = self.listings[key]
        if listed_as == folder:
            return listing
        prefix = f"{folder}/" if folder else ""
        files = {name: structs.replace(file, path=prefix + name) for name, file in listing.files.items()}
        return Listing(files, listing.folders, listing.others)

    def stat(self, path: str) -> Entry | None:
        folder, _, name = self.full_path(path).rpartition("/")
        if folder not in self.listings:
            return self._here.stat(path)
        file = self.listings[folder][0].files.get(name)
        return file and structs.replace(file, path=path)

    def read_into(self, file: Pinned, offset: int, buffer: memoryview) -> None:
        self._here.read_into(file, offset, buffer)

    def url(self, path: str = "") -> str:
        return self._here.url(path)

    def real_path(self, path: str = "") -> str:
        return self._here.real_path(path)

    def is_archived(self, file: Entry) -> bool:
        return self._here.is_archived(file)

    def needs_creating(self) -> bool:
        return self._here.needs_creating()

    def _refuse(self, path: str, *_: object) -> NoReturn:
        raise StorageError(f"{self.url(path)} is open only for reading.")

    write = create = delete = prune = begin = is_open = put_part = flush = complete = abort = _refuse  # type: ignore[assignment]
