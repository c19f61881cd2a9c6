"""Looks for checkpoints that are not converted yet, and checks that one is whole."""

from collections.abc import Callable, Collection

from shardflow.formats.candidate import Candidate
from shardflow.options.jobs import Job, Source
from shardflow.storage.base import Store
from shardflow.sweeping import settings_files, survey
from shardflow.sweeping.policy import Policy
from shardflow.sweeping.results import Wanted
from shardflow.tasks.base import shardflow_task


@shardflow_task()
def find_checkpoints(
    root: Store, only: str, excluded: Collection[str], policy: Policy, wanted_of: Callable[[Candidate], list[Wanted]]
) -> survey.Survey:
    return survey.survey(root, only, excluded, policy, wanted_of)


@shardflow_task("is {name} whole")
def why_not_whole(name: str, source: Source) -> str | None:
    return survey.why_not_whole(source)


@shardflow_task("would {name} change")
def gives_same_result(name: str, job: Job) -> bool:
    return settings_files.gives_same_result(job)
