"""A source's root together with the roots of a job's other sources, which may be on other stores."""

import posixpath
from collections.abc import Iterable
from typing import NamedTuple, NoReturn

import msgspec

from shardflow.errors import StorageError
from shardflow.storage.base import Entry, Listing, Pinned, Store, is_address, is_within


class OtherRoot(NamedTuple):
    """Where one of a job's other sources lies: its root, and its folder or file within that."""

    store: Store
    tag: str = ""
    #: Whether it was opened with the storage options of the first source. Otherwise it was opened with none.
    shares_options: bool = False


class JoinedStore(Store):
    """It has the address of `first`, and can only be read.

    A relative path lies in `first`. A whole address, such as `s3://bucket/base/config.json` or `/models/config.json`,
    lies in one of `others`.
    """

    def __init__(self, first: Store, others: Iterable[OtherRoot]) -> None:
        super().__init__(first.scheme, first.root)
        self.first, self.others = first, list(others)
        stores = [first, *(other.store for other in self.others)]
        self.remote = any(store.remote for store in stores)
        self.request_cost_bytes = max(store.request_cost_bytes for store in stores)
        self.max_read_bytes = max(store.max_read_bytes for store in stores)
        self._by_url = sorted({store.url(): store for store in stores[:0:-1]}.items(), key=lambda item: -len(item[0]))

    def _find(self, path: str) -> tuple[Store, str]:
        if not is_address(path):
            return self.first, path
        for url, store in self._by_url:
            if is_within(path, url):
                return store, path[len(url) :].lstrip("/")
        raise StorageError(f"{path} lies in none of this job's sources.")

    def url(self, path: str = "") -> str:
        return path if is_address(path) else self.first.url(path)

    def real_path(self, path: str = "") -> str:
        store, inner = self._find(path)
        return store.real_path(inner)

    def at(self, root: str) -> Store:  # type: ignore[override]
        return self.first.at(root)

    def list_folder(self, folder: str = "") -> Listing:
        store, inner = self._find(folder)
        listing = store.list_folder(inner)
        files = {name: _renamed(file, posixpath.join(folder, name)) for name, file in listing.files.items()}
        return Listing(files, listing.folders, listing.others)

    def stat(self, path: str) -> Entry | None:
        store, inner = self._find(path)
        file = store.stat(inner)
        return file and _renamed(file, path)

    def read_into(self, file: Pinned, offset: int, buffer: memoryview) -> None:
        store, inner = self._find(file.path)
        store.read_into(Entry(inner, file.size, file.version), offset, buffer)

    def _refuse(self, path: str, *_: object) -> NoReturn:
        raise StorageError(f"{self.url(path)} is open only for reading.")

    write = create = delete = prune = begin = is_open = put_part = flush = complete = abort = _refuse  # type: ignore[assignment]


def _renamed(file: Entry, path: str) -> Entry:
    return msgspec.structs.replace(file, path=path)


def roots_of(store: Store) -> tuple[Store, list[OtherRoot]]:
    """Return the first source's root and the other sources' roots, of which a plain store has none."""
    return (store.first, store.others) if isinstance(store, JoinedStore) else (store, [])


def paths_in(root: Store, addresses: Iterable[str]) -> list[str]:
    """Of a plan's source paths, return those that are addresses within `root`, as paths relative to it."""
    url = root.url()
    return [path[len(url) :].lstrip("/") for path in addresses if is_address(path) and is_within(path, url)]
