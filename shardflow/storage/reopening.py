"""What another process needs to open the same store."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from shardflow.storage.base import Store
from shardflow.storage.joined import JoinedStore, OtherRoot, roots_of
from shardflow.storage.urls import open_store

Options = Mapping[str, Any]


@dataclass(frozen=True)
class StoreAddress:
    """The URL and the storage options of a source's root, followed by those of a job's other sources."""

    roots: tuple[tuple[str, Options], ...] = field(repr=False)

    @classmethod
    def of(cls, store: Store) -> "StoreAddress":
        first, others = roots_of(store)
        return cls(tuple((one.url(), one.opened_with) for one in (first, *(other.store for other in others))))

    def with_options(self, change: Callable[[Options], Options]) -> "StoreAddress":
        return StoreAddress(tuple((url, change(options)) for url, options in self.roots))

    def open(self) -> Store:
        first, *others = (open_store(url, options) for url, options in self.roots)
        return JoinedStore(first, map(OtherRoot, others)) if others else first
