"""Pairs each rank's collectives with the same collectives on other ranks. It needs no common clock."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from shardflow.profiling.analysis.calls import Call
from shardflow.profiling.analysis.intervals import Ints, zeros
from shardflow.profiling.analysis.ranks import Rank
from shardflow.profiling.readers.event_table import FOREVER

Key = TypeVar("Key", bound=Hashable)


class Series(NamedTuple):
    """One rank's calls of one kind, as row numbers in its `Collectives`, in the order in which they were made."""

    rank: Rank
    rows: Ints


def signature(call: Call) -> tuple[str, object]:
    """A key that is the same for one collective on all its ranks. It omits an all-to-all's size, which differs."""
    return call.kind, {"all_to_all": None, "other": call.name}.get(call.kind, call.in_bytes)


def series_by(ranks: Iterable[Rank], key: Callable[[Call], Key | None]) -> dict[Key, dict[int, Series]]:
    """Group each rank's calls by `key`, and return them by key and rank. Calls whose key is None are left out."""
    found: dict[Key, dict[int, Series]] = defaultdict(dict)
    for rank in ranks:
        mine = rank.collectives
        numbers: dict[Key | None, int] = {}
        number = np.array([numbers.setdefault(key(call), len(numbers)) for call in mine.calls], np.int64)[mine.call]
        order = np.argsort(number, kind="stable")
        edges = np.searchsorted(number[order], np.arange(len(numbers) + 1))
        for index, one in enumerate(numbers):
            if one is not None:
                found[one][rank.rank] = Series(rank, order[edges[index] : edges[index + 1]])
    return found


class Matched:
    """Pairs the nth call of a step across ranks that made equally many. Its rows are those of all series, joined."""

    def __init__(self, series: Sequence[Series]) -> None:
        self._series = series
        step = self.column(lambda rank: rank.collectives.step)
        member = np.repeat(np.arange(len(series)), [len(one.rows) for one in series])
        first = np.flatnonzero(np.append(True, (step[1:] != step[:-1]) | (member[1:] != member[:-1])))
        lengths = np.diff(first, append=len(step))
        position = np.arange(len(step)) - np.repeat(first, lengths)
        _, batch = np.unique(step[first] * (len(step) + 1) + lengths, return_inverse=True)
        key = np.repeat(batch, lengths) * (len(step) + 1) + position
        _, instance, members = np.unique(key, return_inverse=True, return_counts=True)
        #: For each row, the number of its collective.
        self.instance: Ints = instance
        self._count = len(members)
        #: For each row, how many ranks have its collective.
        self.members: Ints = members[self.instance]

    def column(self, values: Callable[[Rank], Ints]) -> Ints:
        return np.concatenate([values(one.rank)[one.rows] for one in self._series])

    def least(self, values: Ints) -> Ints:
        """For each row, the least value among the rows of its collective."""
        least = zeros(self._count) + 2 * FOREVER
        np.minimum.at(least, self.instance, values)
        return least[self.instance]

    def split(self, values: Ints) -> list[Ints]:
        return np.split(values, np.cumsum([len(one.rows) for one in self._series])[:-1])
