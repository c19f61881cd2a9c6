"""Limits far above real use, past which a file is refused before it can exhaust time, memory or the stack."""

import itertools
from collections.abc import Iterator
from typing import Any

from shardflow.checkpoint.values import Global, Record
from shardflow.errors import UnsupportedError
from shardflow.text import MIB

MAX_PICKLE_BYTES = 256 * MIB
MAX_DIRECTORY_BYTES = 32 * MIB
MAX_RECORDS = 250_000
#: A tensor takes about 30 operations and 6 objects.
MAX_OPERATIONS = 8_000_000
MAX_OBJECTS = 1_500_000
#: The limits are checked after each run of this many operations.
OPERATIONS_AT_ONCE = 10_000
#: For a pickle whose objects are folded away as it is read, the limits are on what it holds at one time.
MAX_HELD_VALUES = 8_000_000
MAX_HELD_OBJECTS = 2_000_000
#: What it holds is counted anew when it may have grown to this many values or objects.
RECOUNT_AT = 10_000_000, 2_500_000
MAX_DEPTH = 200
_MAX_KEY_SIZE = 1000
_CONTAINERS = (dict, list, tuple, Record)
_OBJECTS = (*_CONTAINERS, Global)


def too_large(what: str, limit: int | str) -> UnsupportedError:
    return UnsupportedError(f"{what} exceeds the limit of {f'{limit:,}' if isinstance(limit, int) else limit}")


def too_much_work(objects: int) -> UnsupportedError:
    """Return the error for a pickle that is past `MAX_OBJECTS`, or else past `MAX_OPERATIONS`."""
    if objects > MAX_OBJECTS:
        return too_large("the number of objects in its pickle", MAX_OBJECTS)
    return too_large("the number of operations in its pickle", MAX_OPERATIONS)


def check_key(key: Any) -> None:
    """Hashing a tuple visits all that it holds, with no guard against depth or repetition."""
    waiting, size = [key], 0
    while waiting:
        item = waiting.pop()
        if isinstance(item, tuple):
            size += len(item)
            if size > _MAX_KEY_SIZE:
                raise too_large("the size of a key in its pickle", _MAX_KEY_SIZE)
            waiting += item


def _children(value: Any) -> Iterator[Any]:
    if isinstance(value, Record):
        parts = (value.factory, value.state, value.kwargs)
        return itertools.chain(parts, value.args, value.elements, *value.items)
    if isinstance(value, dict):
        return itertools.chain(value, value.values(), getattr(value, "__dict__", {}).values())
    elements: Iterator[Any] = iter(() if isinstance(value, Global) else value)
    return elements


def count_held(root: list[Any]) -> tuple[int, int]:
    """Return the numbers of values and of objects that can be reached from `root`."""
    values, seen, waiting = 0, set(), list[Any]([root])
    while waiting:
        for child in _children(waiting.pop()):
            values += 1
            if isinstance(child, _OBJECTS) and id(child) not in seen:
                seen.add(id(child))
                if len(seen) > MAX_HELD_OBJECTS:
                    raise too_large("the number of objects in its pickle", MAX_HELD_OBJECTS)
                waiting.append(child)
        if values > MAX_HELD_VALUES:
            raise too_large("the number of values in its pickle", MAX_HELD_VALUES)
    return values, len(seen)


def check_structure(value: Any, max_size: int) -> None:
    """A shared value counts wherever it appears, since code that walks the structure meets it each time."""
    measured: dict[int, tuple[int, int]] = {}

    def measure(item: Any, level: int) -> tuple[int, int]:
        if id(item) not in measured and level <= MAX_DEPTH:
            measured[id(item)] = depth, size = 0, 1  # What a reference back to it counts as.
            for child in _children(item):
                if isinstance(child, _CONTAINERS):
                    below, held = measure(child, level + 1)
                    depth, size = below + 1 if below >= depth else depth, size + held
                else:
                    depth, size = depth or 1, size + 1
            measured[id(item)] = depth, size
        depth, size = measured.get(id(item), (0, 0))
        if level + depth > MAX_DEPTH:
            raise too_large("the nesting in its pickle", MAX_DEPTH)
        if size > max_size:
            raise too_large("the number of values in its pickle", max_size)
        return depth, size

    measure([value], 0)
