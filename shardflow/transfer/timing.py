"""How long a job would take at a given bandwidth, which a dry run reports."""

from dataclasses import dataclass, replace
from typing import TypeVar


@dataclass(frozen=True, kw_only=True)
class Timed:
    """The fields that every verb's result has for this. Both are None unless a dry run was given a bandwidth."""

    #: In bytes per second.
    bandwidth: int | None = None
    estimated_seconds: float | None = None


T = TypeVar("T", bound=Timed)


def with_time(result: T, bandwidth: int | None, read_bytes: int, written_bytes: int) -> T:
    """A link carries its bandwidth in each direction, and reads overlap writes. So the larger amount sets the time."""
    if bandwidth is None:
        return result
    return replace(result, bandwidth=bandwidth, estimated_seconds=max(read_bytes, written_bytes) / bandwidth)
