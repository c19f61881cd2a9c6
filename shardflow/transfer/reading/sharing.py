"""How a check hands its reading to other machines. A share is a piece of that reading, which any process can do."""

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Generic, NamedTuple, Protocol, TypeVar

from shardflow.storage.base import Store
from shardflow.text import GIB, MIB
from shardflow.transfer.progress import Progress

Value = TypeVar("Value")

#: A smaller share would cost more to send than to do, and a larger one would lose much work with its worker.
LEAST_SHARE_BYTES, MOST_SHARE_BYTES = 16 * MIB, 4 * GIB
#: With several shares for each thread, the threads finish at about the same time.
SHARES_PER_THREAD = 4


class Share(NamedTuple, Generic[Value]):
    """`work` is pickled. It is called with the stores, opened anew, and the bytes of memory that it may use."""

    work: Callable[[Sequence[Store], int], Value]
    size: int


class Readers(Protocol):
    """Processes that do shares."""

    def threads(self) -> int: ...

    def results(
        self,
        shares: Iterable[Share[Value]],
        stores: Sequence[Store],
        memory: int,
        workers: int,
        progress: Progress | None,
    ) -> list[Value]:
        """Return the shares' results in their order. Each process keeps to `memory`, with at most `workers` at once."""


#: A flow on a cluster sets this. Without it, a check reads in its own process.
readers: ContextVar[Readers | None] = ContextVar("readers", default=None)


def readers_for(size: int) -> Readers | None:
    """Return who is to read this many bytes, or None if this process is to."""
    return readers.get() if size > LEAST_SHARE_BYTES else None


def share_bytes(size: int, others: Readers) -> int:
    return min(max(size // (SHARES_PER_THREAD * max(others.threads(), 1)), LEAST_SHARE_BYTES), MOST_SHARE_BYTES)
