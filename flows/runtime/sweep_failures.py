"""Makes a sweep report each failure once, and leave alone a checkpoint that would only fail again."""

import logging
import time
from collections.abc import Collection

import msgspec

from shardflow.errors import ShardflowError
from shardflow.flows.runtime.announcing import News, receivers
from shardflow.formats.candidate import Candidate
from shardflow.storage.base import Store, is_within
from shardflow.sweeping.failures import FAILURE_VERSION, Failure, Failures, Kind, versions_of
from shardflow.sweeping.report import Outcome
from shardflow.text import printable

#: A store that is down fails every checkpoint. The failures beyond this many share one alert.
_MOST_ALERTS = 10
#: An alert that is still not delivered after this long was lost, and a later sweep sends it again.
_SENDING_S = 120.0
_LONGEST_REASON = 2000


class FailureLog:
    """`options` is a digest of what the sweep asks of each checkpoint. A dry run records and reports nothing."""

    def __init__(self, root: Store, destination: Store, flow: str, options: str, dry_run: bool) -> None:
        self._root, self._destination, self._flow, self._options = root, destination, flow, options
        self._dry_run = dry_run
        self._alerts = 0
        self._held_back: list[Failure] = []
        self.reload()

    def reload(self) -> None:
        self._records = Failures(self._destination)

    def _url(self, path: str) -> str:
        return printable(self._root.url(path))

    def lasting(self, candidate: Candidate) -> Failure | None:
        """Its earlier failure, if another try would end the same way."""
        known = self._records.find(self._url(candidate.path), self._flow)
        if known is None or known.kind == "other" or known.options != self._options:
            return None
        return known if known.files == versions_of(self._root, candidate) else None

    def forget(self, path: str) -> None:
        if not self._dry_run:
            self._records.forget(self._url(path), self._flow)

    def forget_all_but(self, paths: Collection[str]) -> None:
        """Drop the records of checkpoints that are no longer under the root."""
        kept = set(map(self._url, paths))
        for failure in () if self._dry_run else self._records.all():
            if failure.flow == self._flow and is_within(failure.source, self._url("")) and failure.source not in kept:
                self._records.forget(failure.source, self._flow)

    def report(self, outcome: Outcome, candidate: Candidate | None, kind: Kind, damaged: bool = False) -> None:
        """Record a failure, and announce it unless that was done before. An unreadable folder has no `candidate`."""
        if self._dry_run:
            return
        url, has_receivers = self._url(candidate.path if candidate else outcome.name), bool(receivers.get().on_failure)
        try:
            files = versions_of(self._root, candidate) if candidate else ""
        except ShardflowError:
            files, kind = "", "other"
        reason, begun = printable(outcome.detail)[:_LONGEST_REASON], time.time() * has_receivers
        failure = Failure(FAILURE_VERSION, url, self._flow, kind, files, self._options, reason, damaged, begun)
        if (known := self._records.find(url, self._flow)) and known.is_same(failure):
            self.remind(known, outcome)
        # Where nobody is alerted, a failure that is tried again anyway needs no record.
        elif (kind == "other" and not has_receivers) or self._save(failure):
            news = self._news(failure, outcome, candidate.step if candidate else None)
            news.emit()
            self._alert(failure, news)

    def remind(self, known: Failure, outcome: Outcome) -> None:
        """Send a known failure's alert if no run has delivered it."""
        is_lost = known.alert_begun and time.time() - known.alert_begun > _SENDING_S
        if is_lost and receivers.get().on_failure and not self._dry_run:
            failure = msgspec.structs.replace(known, alert_begun=time.time())
            if self._save(failure):
                self._alert(failure, self._news(failure, outcome, None))

    def _news(self, failure: Failure, outcome: Outcome, step: int | None) -> News:
        if failure.kind == "given-up":
            return News("given-up", self._flow, failure.source, outcome.destination, failure.reason, step)
        return News("failed", self._flow, failure.source, outcome.destination, failure.reason, step)

    def _save(self, failure: Failure) -> bool:
        """False only if another run has just recorded it, and so is the one to report it."""
        try:
            return self._records.save(failure)
        except ShardflowError as error:
            logging.getLogger("shardflow").warning(f"The failure of {failure.source} is not remembered. {error}")
            return True

    def _alert(self, failure: Failure, news: News) -> None:
        self._alerts += 1
        if self._alerts > _MOST_ALERTS:
            self._held_back.append(failure)
        elif news.alert():
            self._delivered(failure)

    def _delivered(self, failure: Failure) -> None:
        if failure.alert_begun and self._records.find(failure.source, failure.flow) == failure:
            self._save(msgspec.structs.replace(failure, alert_begun=0.0))

    def finish(self) -> None:
        if held := self._held_back:
            names = ", ".join(failure.source.removeprefix(self._url("")).lstrip("/") for failure in held)
            detail = f"{len(held):,} more checkpoints failed: {names}"
            if News("failed", self._flow, self._root.url(), self._destination.url(), detail).alert():
                for failure in held:
                    self._delivered(failure)
