"""A request to relaunch, checked before anything is read."""

from dataclasses import dataclass

from shardflow.options.formats import Reshape
from shardflow.options.jobs import Job, job_for
from shardflow.options.placement import RelaunchOptions
from shardflow.placement.request import Placing, placing_on


@dataclass(frozen=True)
class RelaunchJob:
    reshape: Job
    placing: Placing
    global_batch: int | None
    profile: str | None

    @property
    def asked(self) -> Reshape:
        """What is None here is for the relaunch to choose."""
        assert isinstance(self.reshape.target, Reshape)
        return self.reshape.target


def relaunch_job(options: RelaunchOptions) -> RelaunchJob:
    return RelaunchJob(job_for(options), placing_on(options.cluster, options), options.global_batch, options.profile)
