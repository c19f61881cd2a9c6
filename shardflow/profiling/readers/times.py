"""Converts the microseconds in traces to exact nanoseconds."""

import contextlib
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from shardflow.profiling.analysis.intervals import Ints
from shardflow.profiling.readers.event_table import FOREVER

#: Stands for a time that is missing or not valid.
UNKNOWN = -FOREVER
_LIMIT_NS = FOREVER * 3 // 4


def to_ns(value: Any) -> int:
    try:
        if type(value) is int:
            moment = value * 1000
        elif value[-4:-3] == "." and value[-3:].isdigit():
            moment = int(value.replace(".", ""))
        else:
            exact = Decimal(value)
            moment = round(exact * 1000) if exact.adjusted() < 20 else UNKNOWN
    except (TypeError, ValueError, ArithmeticError, LookupError):
        return UNKNOWN
    return moment if -_LIMIT_NS < moment < _LIMIT_NS else UNKNOWN


def moments(values: Sequence[Any]) -> Ints:
    """Convert timestamps to nanoseconds. Each is a whole number of microseconds, or a decimal as text."""
    if set(map(type, values)) == {int}:
        with contextlib.suppress(OverflowError):
            whole = np.fromiter(values, np.int64, len(values))
            if whole.min() >= 0 and whole.max() < _LIMIT_NS // 1000:
                return whole * 1000
    return np.fromiter(map(to_ns, values), np.int64, len(values))


def ends(starts: Ints, durations_us: Sequence[float | None]) -> Ints:
    """The end times. A bad duration gives an end before the start. Floats are exact enough for up to a month."""
    durations = np.array(durations_us, np.float64)
    good = (durations >= 0) & (durations < (FOREVER - _LIMIT_NS) / 1000) & (starts != UNKNOWN)
    return starts + np.where(good, np.rint(np.where(good, durations, 0) * 1000), -1).astype(np.int64)
