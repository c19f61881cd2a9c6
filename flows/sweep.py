"""Converts every checkpoint under a root that is whole, wanted and not converted yet."""

import dataclasses
import logging
import time

from shardflow.errors import CheckpointError, IncompleteCheckpointError, UsageError
from shardflow.flows.runtime.base import verb_flow
from shardflow.flows.runtime.steps import (
    READING,
    Parameters,
    below,
    check_parameters,
    failure_of,
    logged,
    run_step,
    steps_of,
)
from shardflow.flows.runtime.sweep_targets import targets_of
from shardflow.formats.candidate import Candidate
from shardflow.options.errors import refusal
from shardflow.options.jobs import Source
from shardflow.options.unattended import CONVERSIONS, SweepOptions
from shardflow.storage.base import is_inside, is_within
from shardflow.storage.urls import open_store
from shardflow.sweeping.policy import Policy, Verdict, format_duration
from shardflow.sweeping.report import Outcome, Outcomes
from shardflow.sweeping.results import Wanted
from shardflow.sweeping.survey import Sighting, is_gone
from shardflow.tasks.sweep import find_checkpoints, why_not_whole
from shardflow.text import natural_key
from shardflow.transfer.progress import raise_if_stopped

_OPEN = ("waiting", "busy")
_PAUSES_S = (2, 30)


@dataclasses.dataclass(frozen=True)
class _Request:
    verb: str
    #: The verb's own, for the root.
    parameters: Parameters
    only: str | None
    policy: Policy


def _check(options: SweepOptions) -> _Request:
    verb, only = options.flow, options.only
    parameters = (options.flags or {}) | {"source": options.source}
    parameters |= {side: options.given[side] for side in ("source_options", "destination_options")}
    if options.destination is not None:
        parameters["destination"] = options.destination
    if only and not is_inside(only.strip("/")):
        raise refusal("{only} must be a path below the source, not {value!r}.", value=only)
    check_parameters(verb, parameters)
    if verb == "post_training" and not any(parameters.get(step) not in (None, False) for step in CONVERSIONS):
        raise UsageError("A sweep of post_training needs an export, reshape or migrate step.")
    return _Request(verb, parameters, only and only.strip("/"), Policy.of(options))


@verb_flow(SweepOptions, check=_check)
def sweep(options: SweepOptions) -> Outcomes:
    """Run `flow` with `flags` on each checkpoint under `source`, into its relative path under `destination`.

    `only` names a checkpoint or a folder of them under `source`, which the sweep keeps to and waits for.
    """
    request = _check(options)
    started = time.monotonic()
    sweeping = _Sweeping(request)
    outcomes = sweeping.once() if request.only is None else sweeping.until_done()
    ordered = tuple(sorted(outcomes, key=lambda outcome: natural_key(outcome.name)))
    seconds = round(time.monotonic() - started, 3)
    result = Outcomes(sweeping.root.url(), request.parameters.get("destination"), ordered, seconds)
    if error := failure_of(result, "checkpoint"):
        raise error
    if not ordered:
        logging.getLogger("shardflow").warning(f"{sweeping.root.url()} holds no checkpoints.")
    return result


class _Sweeping:
    def __init__(self, request: _Request) -> None:
        self._verb, self._parameters, self._policy = request.verb, request.parameters, request.policy
        self._only = request.only or ""
        self.root = open_store(self._parameters["source"], self._parameters["source_options"])
        self._outcomes: dict[str, Outcome] = {}
        #: The newest checkpoint of each folder.
        self._awaited: list[str] = []
        self._targets = targets_of(self._verb, self._parameters)
        self._excluded = {target.store.url() for target in self._targets.values()}

    def _given(self, candidate: Candidate) -> str:
        """Nothing is written into the folder that a verb is given, so results beside the tags need the tag's own."""
        folder = self.root.url(candidate.folder)
        return candidate.path if any(is_within(url, folder) for url in self._excluded) else candidate.folder

    def _wanted(self, candidate: Candidate) -> list[Wanted]:
        return [target.wanted(candidate, self._given(candidate)) for target in self._targets.values()]

    def once(self) -> list[Outcome]:
        survey = find_checkpoints(self.root, self._only, self._excluded, self._policy, self._wanted)
        kept = {path: outcome for path, outcome in self._outcomes.items() if outcome.status not in _OPEN}
        self._outcomes = kept | {path: Outcome(path, "failed", None, text) for path, text in survey.unreadable.items()}
        self._awaited = [series[0].candidate.path for series in survey.series]
        for series in survey.series:
            taken = 0
            for sighting in series:
                path = sighting.candidate.path
                if path not in self._outcomes:
                    if self._policy.newest and taken >= self._policy.newest:
                        sighting.verdict = "skipped", f"it is not among the newest {self._policy.newest:,}"
                    self._outcomes[path] = self._handle(sighting)
                taken += self._outcomes[path].status in ("written", "unchanged", "planned", "busy")
        return list(self._outcomes.values())

    def until_done(self) -> list[Outcome]:
        """An event can come before the last rank has saved, and whoever asked may be waiting for the result."""
        patience, pause = self._policy.wait_s + self._policy.quiet_period_s, _PAUSES_S[0]
        deadline = time.monotonic() + patience
        while True:
            self.once()
            late = [path for path in self._awaited if self._outcomes[path].status in _OPEN]
            busy = any(self._outcomes[path].status == "busy" for path in late)
            if self._outcomes and not late:
                break
            if not busy and time.monotonic() >= deadline:
                if not self._outcomes:
                    raise CheckpointError(f"{self.root.url(self._only)} holds no checkpoint. Check the path or URL.")
                for path in late:
                    detail = f"Still not whole after {format_duration(patience)}: {self._outcomes[path].detail}"
                    self._outcomes[path] = dataclasses.replace(self._outcomes[path], status="failed", detail=detail)
                break
            for _ in range(pause):
                raise_if_stopped()
                time.sleep(1)
            pause = min(pause + 1 + pause // 4, _PAUSES_S[1])
        return list(self._outcomes.values())

    def _handle(self, sighting: Sighting) -> Outcome:
        candidate = sighting.candidate
        name, parameters = candidate.path or candidate.name, self._parameters_for(sighting)
        verdict = sighting.verdict or self._already_done(sighting)
        if verdict:
            return Outcome(name, verdict[0], parameters.get("destination"), verdict[1])
        verdict = self._policy.too_early(candidate)
        if not verdict and (reason := why_not_whole(name, self._source(parameters))):
            verdict = self._policy.incomplete(candidate, reason)
        if verdict:
            outcome = Outcome(name, verdict[0], parameters.get("destination"), verdict[1])
        else:
            outcome, error = run_step(name, self._verb, parameters)
            if isinstance(error, IncompleteCheckpointError):
                status, detail = self._policy.incomplete(candidate, error.findings[0].message, outcome.detail)
                outcome = dataclasses.replace(outcome, status=status, detail=detail)
        if outcome.status in ("failed", "waiting") and is_gone(self.root, candidate):
            outcome = Outcome(name, "skipped", None, "it was removed meanwhile")
        return logged(outcome)

    def _is_done(self, step: str, sighting: Sighting) -> bool:
        state = sighting.states.get(step)
        return state == "current" or (state == "edited" and not self._targets[step].overwrite)

    def _already_done(self, sighting: Sighting) -> Verdict | None:
        if not all(self._is_done(step, sighting) for step in sighting.states):
            return None
        edited = "edited" in sighting.states.values()
        return "unchanged", "files of the result were changed since, and are left as they are" if edited else ""

    def _parameters_for(self, sighting: Sighting) -> Parameters:
        candidate = sighting.candidate
        given = self._given(candidate)
        parameters = below(self._parameters, candidate.path) | {"source": self.root.url(given)}
        parameters["tag"] = candidate.tag if given == candidate.folder else None
        for step, target in self._targets.items():
            own: Parameters = {"destination": target.url(candidate, given)}
            if sighting.states.get(step) == "outdated":
                own["overwrite"] = True
            if step == self._verb:
                parameters |= own
            elif self._is_done(step, sighting):
                del parameters[step]
            else:
                parameters[step] = section | own if isinstance(section := parameters[step], dict) else own
        return parameters

    def _source(self, parameters: Parameters) -> Source:
        own = steps_of(parameters)["validate"] if self._verb == "post_training" else parameters
        reading = {key: own[key] for key in READING if key in own}
        return Source.of(own["source"], **reading, source_options=self._parameters["source_options"])
