"""What a sweep does with one checkpoint: leave it, wait for it, or run the flow on it and announce the outcome."""

import contextlib
import dataclasses

from shardflow.conversion.condition import condition_of
from shardflow.errors import (
    CheckpointError,
    DestinationError,
    IncompleteCheckpointError,
    ShardflowError,
)
from shardflow.findings import Code
from shardflow.flows.runtime.announcing import News
from shardflow.flows.runtime.base import with_credentials
from shardflow.flows.runtime.server import is_overloaded
from shardflow.flows.runtime.steps import READING, Parameters, below, check_parameters, logged, run_step, steps_of
from shardflow.flows.runtime.sweep_failures import FailureLog
from shardflow.flows.runtime.sweep_targets import targets_of
from shardflow.formats.candidate import Candidate
from shardflow.migration.copying import Migration
from shardflow.options.jobs import Source
from shardflow.storage.base import is_within
from shardflow.storage.urls import open_store
from shardflow.sweeping.failures import Kind, digest_of
from shardflow.sweeping.policy import Policy, Verdict
from shardflow.sweeping.report import Outcome
from shardflow.sweeping.results import Wanted
from shardflow.sweeping.settings_files import digests_of, record_settings
from shardflow.sweeping.survey import Sighting, has_changed, is_gone
from shardflow.tasks.sweep import gives_same_result, why_not_whole
from shardflow.transfer.progress import Stopped

#: The flags that change neither a result nor whether a checkpoint can be converted.
_INCIDENTAL = ("source", "destination", "source_options", "destination_options", "workers", "memory", "dry_run")
_DAMAGE = (Code.UNREADABLE, Code.MIXED, Code.BAD_CHECKSUM)


class Converter:
    """`parameters` are the verb's own, for the root."""

    def __init__(self, verb: str, parameters: Parameters, policy: Policy) -> None:
        self._verb, self._parameters, self._policy = verb, parameters, policy
        self._dry_run = bool(parameters.get("dry_run"))
        self.root = open_store(parameters["source"], parameters["source_options"])
        self._targets = targets_of(verb, parameters)
        self.result_roots = {target.store.url() for target in self._targets.values()}
        steps = {step: target for step, target in self._targets.items() if step != "profile"}
        flags = {key: value for key, value in parameters.items() if key not in _INCIDENTAL}
        asked = digest_of([flags, policy.side_files, {step: digests_of(one.settings) for step, one in steps.items()}])
        home = next((target for target in steps.values() if target.shared), next(iter(steps.values())))
        self.failures = FailureLog(self.root, home.store, verb, asked, self._dry_run)

    def _given(self, candidate: Candidate) -> str:
        """Nothing is written into the folder that a verb is given, so results beside the tags need the tag's own."""
        folder = self.root.url(candidate.folder)
        return candidate.path if any(is_within(url, folder) for url in self.result_roots) else candidate.folder

    def wanted(self, candidate: Candidate) -> list[Wanted]:
        return [target.wanted(candidate, self._given(candidate)) for target in self._targets.values()]

    def handle(self, sighting: Sighting, retry: bool) -> Outcome:
        """With `retry`, a checkpoint is tried even if it has failed before and has not changed."""
        candidate = sighting.candidate
        outcome = Outcome(
            candidate.path or candidate.name, "unchanged", self._parameters_for(sighting).get("destination")
        )
        if verdict := sighting.verdict or self._already_done(sighting):
            outcome = _with(outcome, verdict)
            if outcome.status == "failed":
                self.failures.report(outcome, candidate, "other")
            elif outcome.status == "unchanged":
                self.failures.forget(candidate.path)
            return outcome
        error: Exception | None
        try:
            if not retry and (known := self.failures.lasting(candidate)):
                self.failures.remind(known, outcome)
                return _with(outcome, ("skipped", f"it failed before, and has not changed: {known.reason}"))
            outcome, error = self._attempt(sighting, outcome)
        except Stopped:
            raise
        except ShardflowError as failure:
            outcome, error = _with(outcome, ("failed", str(failure))), failure
        if outcome.status in ("failed", "waiting") and is_gone(self.root, candidate):
            outcome = Outcome(outcome.name, "skipped", None, "it was removed meanwhile")
        elif outcome.status == "failed" and not isinstance(error, Stopped):
            outcome = self._failed(sighting, outcome, error)
        elif outcome.status in ("written", "unchanged"):
            self.failures.forget(candidate.path)
        return logged(outcome)

    def _attempt(self, sighting: Sighting, outcome: Outcome) -> tuple[Outcome, Exception | None]:
        """A failure without an error is a checkpoint that stayed incomplete."""
        candidate, name = sighting.candidate, outcome.name
        verdict = self._policy.too_early(candidate)
        if not verdict and (reason := why_not_whole(name, self._source(sighting))):
            verdict = self._policy.incomplete(candidate, reason)
        if verdict or is_gone(self.root, candidate):
            return _with(outcome, verdict or ("waiting", "")), None
        self._settle_doubts(sighting, name)
        if verdict := self._already_done(sighting):
            return _with(outcome, verdict), None
        due = [step for step in self._targets if not self._is_done(step, sighting)]
        outcome, error = run_step(name, self._verb, self._parameters_for(sighting))
        if is_overloaded(error):  # That says nothing about the checkpoint, and the sweep comes back to it.
            return _with(outcome, ("busy", "Prefect's server is too busy to take the run")), None
        if isinstance(error, IncompleteCheckpointError):
            cause = error.__cause__ if isinstance(error.__cause__, ShardflowError) else error
            return _with(outcome, self._policy.incomplete(candidate, cause.findings[0].message, outcome.detail)), None
        if outcome.status == "written":
            results = {step: self._targets[step].result_url(candidate, self._given(candidate)) for step in due}
            place = results.get(self._verb) or outcome.destination or next(iter(results.values()))
            source, step = self.root.url(candidate.path), candidate.step
            news = News("converted", self._verb, source, place, outcome.detail, step, results)
            news.emit()
            news.alert()
        for done in due if outcome.status in ("written", "unchanged") else ():
            self._record_settings(done, candidate)
        return outcome, error

    def _settle_doubts(self, sighting: Sighting, name: str) -> None:
        """After a file of settings was edited, a result is written again only if it would come out differently."""
        for step in [step for step, state in sighting.states.items() if state == "doubtful"]:
            parameters = self._parameters_for(sighting)
            own = steps_of(parameters)[step] if step != self._verb else parameters
            same = gives_same_result(name, check_parameters(step, with_credentials(own)))
            sighting.states[step] = "current" if same else "outdated"
            if same:
                self._record_settings(step, sighting.candidate)

    def _record_settings(self, step: str, candidate: Candidate) -> None:
        target = self._targets[step]
        if target.settings and not self._dry_run:
            with contextlib.suppress(DestinationError):  # Another run is at work there, and records them itself.
                record_settings(target.place(candidate, self._given(candidate)), target.settings)

    def _failed(self, sighting: Sighting, outcome: Outcome, error: Exception | None) -> Outcome:
        candidate = sighting.candidate
        kind: Kind = "given-up" if error is None else "content" if self._is_own_fault(sighting, error) else "other"
        if kind != "other" and has_changed(self.root, candidate):
            return _with(outcome, ("waiting", "its files changed while it was being read"))
        causes = (one for one in (error, error and error.__cause__) if isinstance(one, ShardflowError))
        self.failures.report(outcome, candidate, kind, any(one.has(code) for one in causes for code in _DAMAGE))
        return outcome

    def _is_own_fault(self, sighting: Sighting, error: Exception) -> bool:
        """A migration has one error for a damaged source and for an obstacle in its destination."""
        if not any(isinstance(getattr(one, "report", None), Migration) for one in (error, error.__cause__)):
            return isinstance(error, CheckpointError)
        with contextlib.suppress(ShardflowError):
            return condition_of(self.root, sighting.candidate, self._source(sighting)).state == "damaged"
        return False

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

    def _source(self, sighting: Sighting) -> Source:
        parameters = self._parameters_for(sighting)
        own = steps_of(parameters)["validate"] if self._verb == "post_training" else parameters
        reading = {key: own[key] for key in READING if key in own}
        return Source.of(own["source"], **reading, source_options=self._parameters["source_options"])


def _with(outcome: Outcome, verdict: Verdict) -> Outcome:
    return dataclasses.replace(outcome, status=verdict[0], detail=verdict[1])
