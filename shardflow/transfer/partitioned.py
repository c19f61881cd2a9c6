"""A job that is planned and ready to run."""

import time
from typing import Any

from shardflow.formats.outline import Outline
from shardflow.storage.base import Store
from shardflow.transfer.job import Job
from shardflow.transfer.plan import Plan
from shardflow.transfer.result import Result, ResultFile, Status


class Partitioned:
    """The outcome of the partition stage. A plain class, so that Prefect does not walk the plan."""

    def __init__(
        self,
        job: Job,
        root: Store,
        tag: str,
        destination: Store,
        outline: Outline,
        plan: Plan,
        started: float,
    ) -> None:
        self.job, self.root, self.tag, self.destination = job, root, tag, destination
        self.outline, self.plan, self.started = outline, plan, started

    def result(self, status: Status, files: list[ResultFile], **details: Any) -> Result:
        return Result(
            status=status,
            source=self.root.url(self.tag),
            destination=self.destination.url(),
            summary=self.outline.summary,
            files=tuple(files),
            size=self.plan.size,
            units=len(self.plan.units),
            seconds=round(time.monotonic() - self.started, 3),
            notes=tuple(self.outline.notes),
            warnings=tuple(self.outline.warnings),
            **details,
        )
