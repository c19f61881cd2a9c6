"""What `place` returns, and `--json` prints."""

from dataclasses import dataclass

from shardflow.transfer.result import Status
from shardflow.transfer.timing import Timed


@dataclass(frozen=True)
class PlacedRank:
    rank: int
    host: str
    local_id: int


@dataclass(frozen=True)
class PlacementResult(Timed):
    """`rank_to_device` has global ids. The costs are scores, the sum of bytes over bandwidth, and not step times."""

    status: Status
    destination: str
    summary: str
    rank_to_device: tuple[int, ...]
    ranks: tuple[PlacedRank, ...]
    cost_s: float
    #: With rank i on the i-th free GPU.
    identity_cost_s: float
    #: Whether no placement that the launcher can express scores less.
    proved_best: bool
    #: How to start the job, for each launcher whose files were written.
    launchers: dict[str, str]
    files: tuple[str, ...]
    assumptions: tuple[str, ...]
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    flow_run: str | None = None
