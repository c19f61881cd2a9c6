"""What `sweep` and `post_training` return, and `--json` prints."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal

from shardflow.text import format_size
from shardflow.transfer.timing import Timed

#: `waiting` is not whole yet, `busy` is being converted by another run, and `skipped` was not asked for.
Status = Literal["written", "unchanged", "planned", "valid", "waiting", "busy", "skipped", "failed"]


@dataclass(frozen=True)
class Outcome(Timed):
    """What became of one checkpoint of a sweep, or of one step after training."""

    name: str
    status: Status
    destination: str | None = None
    #: What was written, or why nothing was.
    detail: str = ""
    size: int = 0
    seconds: float = 0.0

    def __str__(self) -> str:
        where = f" to {self.destination}" if self.destination and self.status in ("written", "planned") else ""
        amount = f" ({format_size(self.size)})" if self.size and where else ""
        return f"{self.name}: {self.status}{where}{amount}" + (f": {self.detail}" if self.detail else "")


@dataclass(frozen=True)
class Outcomes(Timed):
    source: str | None
    destination: str | None
    outcomes: tuple[Outcome, ...]
    seconds: float
    #: The name of the Prefect flow run.
    flow_run: str | None = None

    def __post_init__(self) -> None:
        """The outcomes share one link, so their estimated times add up."""
        if timed := [outcome for outcome in self.outcomes if outcome.bandwidth]:
            object.__setattr__(self, "bandwidth", timed[0].bandwidth)
            object.__setattr__(self, "estimated_seconds", sum(outcome.estimated_seconds or 0 for outcome in timed))

    @property
    def size(self) -> int:
        return sum(outcome.size for outcome in self.outcomes if outcome.status == "written")

    @property
    def status(self) -> Status:
        """That of the whole: the most notable of its parts."""
        notable: tuple[Status, ...] = ("failed", "busy", "written", "planned", "waiting")
        return next((status for status in notable if self.having(status)), "unchanged")

    @property
    def summary(self) -> str:
        counts = Counter(outcome.status for outcome in self.outcomes)
        return ", ".join(f"{count:,} {status}" for status, count in counts.items()) or "no checkpoints found"

    def having(self, status: Status) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.status == status]
