"""What `export` and `reshape` return, and `--json` prints."""

from dataclasses import dataclass
from typing import Literal

from shardflow.checkpoint.account import AccountEntry
from shardflow.transfer.timing import Timed

Status = Literal["written", "unchanged", "planned"]


@dataclass(frozen=True)
class ResultFile:
    """A dry run has no `crc32` yet. Unless it is an estimate, it lists the source files that this one `reads`."""

    path: str
    size: int
    crc32: str | None = None
    reads: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Result(Timed):
    """`status` is `unchanged` when this very result was already there, and `planned` in a dry run."""

    status: Status
    source: str
    destination: str
    summary: str
    files: tuple[ResultFile, ...]
    size: int
    units: int
    seconds: float
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    #: Work units that an interrupted run had already finished.
    units_resumed: int = 0
    #: The name of the Prefect flow run, if there was one.
    flow_run: str | None = None
    #: What a dry run foresees for the tensor data. For a vast job it is `estimated` from a sample of the units.
    read_requests: int | None = None
    read_bytes: int | None = None
    write_requests: int | None = None
    estimated: bool = False
    #: What becomes of every stored key and of the files beside them, and in a few words what is dropped.
    account: tuple[AccountEntry, ...] = ()
    left_out: tuple[str, ...] = ()
