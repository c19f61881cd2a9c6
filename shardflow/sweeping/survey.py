"""One look at a root and its results, and the check that a checkpoint is whole."""

import contextlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from shardflow.checking.validation import validate
from shardflow.conversion import stages
from shardflow.errors import CheckpointError, IncompleteCheckpointError, ShardflowError
from shardflow.formats.candidate import Candidate
from shardflow.formats.search import is_part
from shardflow.options import defaults
from shardflow.options.checks import size
from shardflow.options.jobs import Check, Source
from shardflow.storage.base import Store
from shardflow.sweeping.candidates import find_candidates
from shardflow.sweeping.policy import Policy, Verdict
from shardflow.sweeping.results import State, Wanted, state_of
from shardflow.text import some
from shardflow.threads import in_parallel
from shardflow.transfer.publishing.destination import list_around


@dataclass
class Sighting:
    """A checkpoint, with the state of each of its results, or else the reason to leave it alone."""

    candidate: Candidate
    states: dict[str, State] = field(default_factory=dict)
    verdict: Verdict | None = None


class Survey:
    """Each folder's checkpoints, newest first. A plain class, which Prefect does not walk."""

    def __init__(self, series: list[list[Sighting]], unreadable: Mapping[str, str]) -> None:
        self.series, self.unreadable = series, unreadable


def survey(
    root: Store,
    only: str,
    excluded: Collection[str],
    policy: Policy,
    wanted_of: Callable[[Candidate], list[Wanted]],
) -> Survey:
    """It reads listings and manifests, so its requests do not grow with a checkpoint's size."""
    if root.needs_creating():
        raise CheckpointError(f"{root.url()} does not exist. Check the path.")
    found, unreadable = find_candidates(root, only, excluded, policy.include)
    unreadable = {path: reason for path, reason in unreadable.items() if policy.may_want(path)}
    series = [[Sighting(one, verdict=policy.unwanted(one)) for one in reversed(candidates)] for candidates in found]

    def look(job: tuple[Sighting, Wanted]) -> None:
        sighting, wanted = job
        try:
            sighting.states[wanted.verb] = state_of(wanted, root, sighting.candidate)
        except ShardflowError as error:
            sighting.verdict = "failed", str(error)

    taken = (sighting for sightings in series for sighting in sightings if not sighting.verdict)
    in_parallel(look, [(sighting, wanted) for sighting in taken for wanted in wanted_of(sighting.candidate)])
    return Survey(series, unreadable)


def why_not_whole(source: Source) -> str | None:
    """Any other fault is left to the conversion, whose run then shows it."""
    with contextlib.suppress(ShardflowError):
        stages.validate(stages.discover(source))
        return None
    try:  # A reader stops at its first fault, and this tells whether all of them are missing data.
        validate(Check(source, defaults.WORKERS, size(defaults.MEMORY)))
    except IncompleteCheckpointError as error:
        return some((finding.message for finding in error.findings), 3)
    except ShardflowError:
        pass
    return None


def is_gone(root: Store, candidate: Candidate) -> bool:
    """Jobs delete their older checkpoints, also while a sweep is on its way to them."""
    try:
        if candidate.is_file:
            return root.stat(candidate.path) is None
        listing = root.list_folder(candidate.path)
    except ShardflowError:
        return False
    return not listing.files and not listing.folders


def has_changed(root: Store, candidate: Candidate) -> bool:
    """Whether a job has written or removed any of its files since it was listed."""
    then = {file.path: file.version for file in candidate.files}
    try:
        present = list_around(root, then)
    except ShardflowError:
        return False
    own = (file for file in present.values() if (file.path in then if candidate.is_file else is_part(file)))
    return then != {file.path: file.version for file in own}
