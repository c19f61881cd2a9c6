"""What follows a training run: validate, then export, reshape and migrate, with profiling beside them."""

import contextlib
import contextvars
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from shardflow.conversion import stages
from shardflow.errors import (
    CheckpointError,
    DestinationBusyError,
    IncompleteCheckpointError,
    ShardflowError,
    UsageError,
)
from shardflow.events import resource_id
from shardflow.flows.runtime.base import verb_flow
from shardflow.flows.runtime.server import is_overloaded
from shardflow.flows.runtime.steps import (
    Parameters,
    check_parameters,
    failure_of,
    logged,
    run_step,
    steps_of,
)
from shardflow.options.checks import address
from shardflow.options.jobs import Source, source_in
from shardflow.options.unattended import CONVERSIONS, PostTrainingOptions
from shardflow.storage.base import is_within
from shardflow.sweeping.report import Outcome, Outcomes
from shardflow.transfer.progress import stop_requests


def _check(options: PostTrainingOptions) -> dict[str, Parameters]:
    steps = steps_of(options.given)
    for step, own in steps.items():
        check_parameters(step, own)
    places = {
        step: resource_id(address(own["destination"], "destination"))
        for step, own in steps.items()
        if step != "validate"
    }
    for inner, outer in itertools.permutations(places, 2):
        if is_within(places[inner], places[outer]):
            raise UsageError(f"{inner} would write into the destination of {outer}. Give each a folder of its own.")
    return steps


@verb_flow(PostTrainingOptions, check=_check)
def post_training(options: PostTrainingOptions) -> Outcomes:
    """Validate a checkpoint, and run the steps that are given. Each writes to a folder of its name, unless told."""
    steps = _check(options)
    started, leaving = time.monotonic(), threading.Event()
    _pin_tag(steps, source_in(options))
    with ThreadPoolExecutor(1, thread_name_prefix="shardflow") as beside:
        context = contextvars.copy_context()
        context.run(stop_requests.set, (*stop_requests.get(), leaving))
        profiling = (
            [beside.submit(context.run, run_step, "profile", "profile", steps["profile"])] if options.profile else []
        )
        try:
            ends = _convert(steps) + [future.result() for future in profiling]
        finally:
            leaving.set()
    outcomes = [logged(outcome) if outcome.name == "profile" else outcome for outcome, _ in ends]
    place = None if options.destination is None else str(options.destination)
    result = Outcomes(options.source, place, tuple(outcomes), round(time.monotonic() - started, 3))
    causes = [None if one.name == "profile" else cause for one, cause in ends if one.status == "failed"]
    error = failure_of(result, "step", _kind_of(causes))
    if isinstance(error, CheckpointError) or (error and all(map(is_overloaded, causes))):
        error.__cause__ = causes[0]
    if error is None and (busy := result.having("busy")):
        error = DestinationBusyError(busy[0].detail)
        error.report = result
    if error:
        raise error
    return result


def _pin_tag(steps: dict[str, Parameters], source: Source) -> None:
    """A job that is still running moves `latest`, and every step must get the checkpoint that was validated."""
    with contextlib.suppress(ShardflowError):  # Validation reports it.
        found = stages.discover(source)
        if found.source != source:  # `--tag latest` has picked one.
            for own in (own for step, own in steps.items() if step != "profile"):
                own |= {"source": found.source.url, "tag": found.source.reading.tag}
        elif found.found.tag and found.root.url() == found.given.url() and not source.reading.tag:
            for own in steps.values():
                if "tag" in own:
                    own["tag"] = found.found.tag


def _kind_of(causes: list[Exception | None]) -> type[ShardflowError]:
    """The error's class tells a sweep whether to wait for the checkpoint, to remember it, or to try it again."""
    kinds = (IncompleteCheckpointError, CheckpointError)
    return next((kind for kind in kinds if all(isinstance(cause, kind) for cause in causes)), ShardflowError)


def _convert(steps: dict[str, Parameters]) -> list[tuple[Outcome, Exception | None]]:
    """One after another, so that the memory budget holds for the whole run."""
    ends: list[tuple[Outcome, Exception | None]] = []
    for step in (step for step in ("validate", *CONVERSIONS) if step in steps):
        if ends and ends[0][0].status != "valid":
            ends.append((Outcome(step, "skipped", steps[step]["destination"], "the checkpoint is not valid"), None))
        else:
            ends.append(run_step(step, step, steps[step]))
            logged(ends[-1][0])
    return ends
