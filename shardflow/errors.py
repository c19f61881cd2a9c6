"""One family of errors. A message names the file or tensor, what was found, and what to do."""

from collections.abc import Sequence
from typing import Self

_LINES_SHOWN = 50


class ShardflowError(Exception):
    """An expected failure. The command line prints its message and no traceback."""

    #: What the verb would have returned, where it got to its end and found faults.
    report: object = None

    @classmethod
    def listing(cls, heading: str, faults: Sequence[str], report: object, remedy: str = "") -> Self:
        lines = list(faults[:_LINES_SHOWN])
        if len(faults) > len(lines):
            lines.append(f"... and {len(faults) - len(lines):,} more (--json lists them all)")
        error = cls("\n".join([heading, *(f"  {line}" for line in lines), remedy]).rstrip())
        error.report = report
        return error


class UsageError(ShardflowError):
    """An option, or a file of settings, is wrong."""


class CheckpointError(ShardflowError):
    """The source is missing, damaged or ambiguous, or its layout is not supported."""


class IncompleteCheckpointError(CheckpointError):
    """Files are missing or cut short, as they are while a checkpoint is being written."""


class UnsupportedError(CheckpointError):
    """Nothing shows the source to be damaged, but it cannot be read, or not without another option."""


class StorageError(ShardflowError):
    """A store failed or refused a request."""


class PlacementError(ShardflowError):
    """The cluster or the traffic is described wrongly, or the job does not fit the cluster."""


class DestinationError(ShardflowError):
    """The destination holds something else, overlaps the source, or is in use by another run."""


class DestinationBusyError(DestinationError):
    """Another run is writing to the destination."""
