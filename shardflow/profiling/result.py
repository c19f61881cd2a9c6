"""What `profile` returns."""

from dataclasses import dataclass

from shardflow.profiling.model import Report
from shardflow.profiling.report.summary import markdown
from shardflow.text import counted, format_size
from shardflow.transfer.result import Status
from shardflow.transfer.timing import Timed


@dataclass(frozen=True, kw_only=True, repr=False)
class ProfileResult(Timed, Report):
    """The report, and where it was written. After a dry run the report is empty."""

    status: Status
    destination: str
    #: The files that were found, and their size.
    traces: list[str]
    size: int
    seconds: float = 0.0
    flow_run: str | None = None

    def __repr__(self) -> str:
        return f"<ProfileResult: {self.summary}>"

    @property
    def summary(self) -> str:
        if self.status == "planned":
            amount = f"{counted(len(self.traces), 'file')}, {format_size(self.size)}"
            return f"Would analyse {self.source} ({amount}) and write the report to {self.destination}."
        if self.status == "unchanged":
            return f"Nothing to do: {self.destination} already holds the report on these traces."
        return (
            f"Wrote report.html, report.json, steps.csv and {self.timeline} to {self.destination}: "
            f"{counted(len(self.ranks), 'rank')} in {self.seconds:.1f} s."
        )

    def markdown(self) -> str:
        """The findings and a table of the ranks, as Prefect's artifact shows them."""
        return markdown(self, self.summary)
