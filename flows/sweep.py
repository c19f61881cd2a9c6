"""Converts every checkpoint under a root that is whole, wanted and not converted yet.

Two runs never convert one checkpoint twice: the first holds a lease in the destination, and the second finds that lease
or the manifest.
"""

import dataclasses
import logging
import time

from shardflow.errors import IncompleteCheckpointError, UsageError
from shardflow.flows.runtime.base import in_sweep, verb_flow
from shardflow.flows.runtime.steps import Parameters, check_parameters, failure_of, pauses
from shardflow.flows.runtime.sweep_converter import Converter
from shardflow.formats.candidate import Candidate
from shardflow.options.errors import refusal
from shardflow.options.unattended import CONVERSIONS, SweepOptions
from shardflow.storage.base import is_inside
from shardflow.sweeping.candidates import matches
from shardflow.sweeping.policy import Policy
from shardflow.sweeping.report import Outcome, Outcomes
from shardflow.tasks.sweep import find_checkpoints
from shardflow.text import format_duration, natural_key, some

_OPEN = ("waiting", "busy")


@dataclasses.dataclass(frozen=True)
class _Request:
    verb: str
    #: The verb's own, for the root.
    parameters: Parameters
    only: str | None
    policy: Policy
    retry_failed: bool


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
    return _Request(verb, parameters, only and only.strip("/"), Policy.of(options), options.retry_failed)


@verb_flow(SweepOptions, check=_check)
def sweep(options: SweepOptions) -> Outcomes:
    """Run `flow` with `flags` on each checkpoint under `source`, into its relative path under `destination`.

    `only` names a checkpoint or a folder of them under `source`, which the sweep keeps to and waits for.
    """
    request = _check(options)
    started = time.monotonic()
    sweeping = _Sweeping(request)
    token = in_sweep.set(True)
    try:
        outcomes = sweeping.once() if request.only is None else sweeping.until_done()
    finally:
        in_sweep.reset(token)
        sweeping.failures.finish()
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
        self._request, self._policy, self._only = request, request.policy, request.only or ""
        self._converter = Converter(request.verb, request.parameters, request.policy)
        self.root, self.failures = self._converter.root, self._converter.failures
        self._outcomes: dict[str, Outcome] = {}
        #: The newest checkpoint of each run that the globs let through.
        self._awaited: list[Candidate] = []

    def once(self) -> list[Outcome]:
        policy, converter = self._policy, self._converter
        survey = find_checkpoints(self.root, self._only, converter.result_roots, policy, converter.wanted)
        again = {path: self._outcomes.pop(path) for path in [*self._outcomes] if self._outcomes[path].status in _OPEN}
        for path in survey.unreadable.keys() - self._outcomes.keys():
            self._outcomes[path] = Outcome(path, "failed", None, survey.unreadable[path])
            self.failures.report(self._outcomes[path], None, "other")
        chosen = ([one.candidate for one in series if policy.chooses(one.candidate)] for series in survey.series)
        self._awaited = [candidates[0] for candidates in chosen if candidates]
        # Whoever names a checkpoint wants it tried, and must hear if it fails.
        asked = {candidate.path for candidate in self._awaited if self._request.only is not None}
        for series in survey.series:
            taken = 0
            for sighting in series:
                path = sighting.candidate.path
                if path not in self._outcomes:
                    if policy.newest and taken >= policy.newest:
                        sighting.verdict = "skipped", f"it is not among the newest {policy.newest:,}"
                    self._outcomes[path] = converter.handle(sighting, self._request.retry_failed or path in asked)
                taken += self._outcomes[path].status in ("written", "unchanged", "planned", "busy")
        for path in again.keys() - self._outcomes.keys():
            self._outcomes[path] = Outcome(again[path].name, "skipped", None, "it was removed meanwhile")
        if not self._only:
            if not survey.unreadable:
                self.failures.forget_all_but(self._outcomes)
            if survey.series and (
                idle := [g for g in policy.include if not any(matches([g], p) for p in self._outcomes)]
            ):
                advice = "A glob is a name, or a path from the source."
                logging.getLogger("shardflow").warning(f"No checkpoint matches the include {some(idle)}. {advice}")
        return list(self._outcomes.values())

    def until_done(self) -> list[Outcome]:
        """An event can come before the last rank has saved, and whoever asked may be waiting for the result."""
        patience = self._policy.wait_s + self._policy.quiet_period_s
        deadline, before = time.monotonic() + patience, None
        for _ in pauses():
            self.once()
            late = [one for one in self._awaited if self._outcomes[one.path].status in _OPEN]
            if self._outcomes and not late:
                break
            files = [one.files for one in late]
            # The time runs out only while nothing happens: a slow save, or another run at work, is no failure.
            if before not in (None, files) or any(self._outcomes[one.path].status == "busy" for one in late):
                deadline = time.monotonic() + patience
            elif time.monotonic() >= deadline:
                self._give_up(late, patience)
                break
            before = files
            self.failures.reload()
        return list(self._outcomes.values())

    def _give_up(self, late: list[Candidate], patience: float) -> None:
        if not self._outcomes:
            raise IncompleteCheckpointError(f"{self.root.url(self._only)} holds no checkpoint. Check the path or URL.")
        for candidate in late:
            outcome = self._outcomes[candidate.path]
            detail = f"Still not whole after {format_duration(patience)}: {outcome.detail}"
            self._outcomes[candidate.path] = outcome = dataclasses.replace(outcome, status="failed", detail=detail)
            self.failures.report(outcome, candidate, "given-up")
