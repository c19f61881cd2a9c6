"""Flows as steps of another flow: their parameters, and what became of them."""

import time
from collections.abc import Iterator, Mapping
from typing import Any

from prefect.logging import get_run_logger

from shardflow.errors import DestinationBusyError, ShardflowError
from shardflow.flows.runtime.announcing import describe
from shardflow.flows.runtime.base import flow_named, run_flow
from shardflow.flows.runtime.parameters import checked, fields_of
from shardflow.options.checks import address
from shardflow.options.errors import refusal
from shardflow.options.fields import options_of
from shardflow.options.formats import Reading
from shardflow.options.unattended import CONVERSIONS
from shardflow.storage import addresses
from shardflow.storage.secrets import hide
from shardflow.sweeping.report import Outcome, Outcomes, Status
from shardflow.tasks.blocks import as_given
from shardflow.text import counted
from shardflow.transfer.progress import Stopped, raise_if_stopped

Parameters = dict[str, Any]

STEPS = ("validate", *CONVERSIONS, "profile")
#: The flags that say how to read a checkpoint.
READING = tuple(options_of(Reading))
_FAILURES_LISTED = 50
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 2, 30


def check_parameters(verb: str, parameters: Mapping[str, Any]) -> Any:
    """Check a flow's parameters without touching a store. For a conversion, return the job."""
    flow = flow_named(verb)
    options = flow.declared(**checked(flow.body, parameters, f"The parameters of {verb}"))
    return flow.check(options) if flow.check else options


def steps_of(parameters: Mapping[str, Any]) -> dict[str, Parameters]:
    """The parameters of each step that `post_training` would run. A section inherits what its verb takes."""
    asked = (step for step in STEPS if parameters.get(step) not in (None, False) or step == "validate")
    sections = {step: dict(given) if isinstance(given := parameters.get(step), Mapping) else {} for step in asked}
    shared = {key: value for key, value in parameters.items() if key not in (*STEPS, "destination")}
    steps = {}
    for step, section in sections.items():
        fields = fields_of(flow_named(step).body)
        inherited = dict(shared)
        if step == "profile":
            if not section.get("source"):
                raise refusal(f"{step} needs a `source` of its own: the folder of the traces.", step)
        elif "source" in section or "tag" in section:
            raise refusal(
                f"{step} cannot have a source or tag of its own. Every step reads the one that is validated.", step
            )
        if step == "validate":  # What a conversion needs in order to read the checkpoint, so does its validation.
            for other in (sections[name] for name in CONVERSIONS if name in sections):
                inherited |= {key: other[key] for key in READING if key in other and not inherited.get(key)}
        elif not section.get("destination"):
            if not parameters.get("destination"):
                raise refusal(f"{step} has no destination. Give one there, or one for all steps.", step)
            section["destination"] = addresses.join(address(parameters["destination"], "destination"), step)
        steps[step] = {key: value for key, value in inherited.items() if key in fields} | section
    return steps


def below(parameters: Mapping[str, Any], path: str) -> Parameters:
    """The same parameters with every destination moved down by `path`."""
    moved = dict(parameters)
    if path and moved.get("destination"):
        moved["destination"] = addresses.join(address(moved["destination"], "destination"), path)
    return moved | {step: below(moved[step], path) for step in STEPS if isinstance(moved.get(step), Mapping)}


def run_step(name: str, verb: str, parameters: Mapping[str, Any]) -> tuple[Outcome, Exception | None]:
    """Run a flow under this one. Its failure is returned, so that the steps after it still run."""
    raise_if_stopped()
    by_name = {key: as_given(value) for key, value in parameters.items() if key.endswith("_options") and value}
    destination, started = parameters.get("destination"), time.monotonic()
    try:
        result = run_flow(verb, {**parameters, **by_name})
    except Exception as error:
        raise_if_stopped()
        detail = "It was cancelled." if isinstance(error, Stopped) else describe(error)
        if isinstance(error, DestinationBusyError):
            return Outcome(name, "busy", destination, hide(error.findings[0].message)), error
        return Outcome(name, "failed", destination, detail), error
    status: Status = "valid" if verb == "validate" else result.status
    size = getattr(result, "copied_bytes", getattr(result, "size", 0)) if status in ("written", "planned") else 0
    seconds = round(time.monotonic() - started, 3)
    timed = {key: getattr(result, key, None) for key in ("bandwidth", "estimated_seconds")}
    return Outcome(name, status, destination, str(getattr(result, "summary", "")), size, seconds, **timed), None


def pauses() -> Iterator[None]:
    """An endless loop for one who waits. Its turns come ever more slowly, and a cancelled run leaves it."""
    pause = _FIRST_PAUSE_S
    while True:
        yield
        for _ in range(pause):
            raise_if_stopped()
            time.sleep(1)
        pause = min(pause + 1 + pause // 4, _LONGEST_PAUSE_S)


def logged(outcome: Outcome) -> Outcome:
    logger = get_run_logger()
    (logger.error if outcome.status == "failed" else logger.info)("%s", outcome)
    return outcome


def failure_of(result: Outcomes, noun: str, kind: type[ShardflowError] = ShardflowError) -> ShardflowError | None:
    failed = result.having("failed")
    if not failed:
        return None
    lines = [f"{len(failed):,} of {counted(len(result.outcomes), noun)} failed:"]
    lines += [f"  {one.name}: {one.detail}".replace("\n", "\n    ") for one in failed[:_FAILURES_LISTED]]
    if len(failed) > _FAILURES_LISTED:
        lines.append(f"  ... and {len(failed) - _FAILURES_LISTED:,} more.")
    error = kind("\n".join(lines))
    error.report = result
    return error
