"""Lets a reader replace the many small objects of a large pickle with compact values, while the pickle is read."""

import pickle
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from shardflow.containers.pickles.limits import MAX_HELD_VALUES, too_large
from shardflow.text import MIB


class Folding(NamedTuple):
    """Objects that were replaced no longer count towards the limits, so these functions must limit what they keep."""

    #: By a class's name, what takes the place of a call, given its arguments.
    calls: Mapping[str, Callable[[Any], Any]]
    #: By a class's name, what takes the place of an object, given its state.
    states: Mapping[str, Callable[[Any], Any]]
    #: What takes the place of a batch of a dict's keys and values, which alternate.
    items: Callable[[list[Any]], list[Any]]


def fetched_indices(data: bytes) -> set[int]:
    """Return the indices of the memo that the pickle may fetch. It stores every object there, and fetches few.

    Every byte that could be the opcode LONG_BINGET is taken for one, which can only keep too much.
    """
    codes, fetched = np.frombuffer(data, np.uint8), set(range(256))
    for start in range(0, len(data) - 4, MIB):
        places = start + np.flatnonzero(codes[:-4][start : start + MIB] == pickle.LONG_BINGET[0])
        indices = codes[places[:, None] + np.arange(1, 5)].view("<u4")
        fetched.update(indices[indices < len(data)].tolist())
        if len(fetched) > MAX_HELD_VALUES:
            raise too_large("the number of values in its pickle", MAX_HELD_VALUES)
    return fetched
