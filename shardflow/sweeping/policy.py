"""Which checkpoints a sweep takes, and how long it waits for one."""

import time
from dataclasses import dataclass

from shardflow.formats.candidate import Candidate
from shardflow.options.unattended import Selecting
from shardflow.sweeping.candidates import matches, may_match_under
from shardflow.sweeping.report import Status
from shardflow.text import format_duration, some

Verdict = tuple[Status, str]


@dataclass(frozen=True)
class Policy:
    newest: int | None
    every: int | None
    quiet_period_s: float
    side_files: tuple[str, ...] | None
    give_up_after_s: float
    wait_s: float
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()

    @classmethod
    def of(cls, asked: Selecting) -> "Policy":
        times = asked.give_up_after, asked.wait
        return cls(
            asked.newest, asked.every, asked.quiet_period, asked.side_files, *times, asked.include, asked.exclude
        )

    def may_want(self, folder: str) -> bool:
        """Whether the globs could let through a checkpoint in this folder or under it."""
        return not matches(self.exclude, folder) and (not self.include or may_match_under(self.include, folder))

    def chooses(self, candidate: Candidate) -> bool:
        path = candidate.path or candidate.name
        return not matches(self.exclude, path) and (not self.include or matches(self.include, path))

    def unwanted(self, candidate: Candidate) -> Verdict | None:
        if not self.chooses(candidate):
            return "skipped", "include or exclude leaves it out"
        if self.every and candidate.step is None:
            return "skipped", "its name has no step"
        if self.every and (candidate.step or 0) % self.every:
            return "skipped", f"its step is no multiple of {self.every:,}"
        return None

    def too_early(self, candidate: Candidate) -> Verdict | None:
        """What the listing alone shows."""
        age = time.time() - candidate.modified
        if self.quiet_period_s and age < self.quiet_period_s:
            quiet = format_duration(self.quiet_period_s)
            return "waiting", f"it changed {format_duration(age)} ago, and the quiet period is {quiet}"
        if candidate.format is None:
            return self.incomplete(candidate, "It holds no weights yet.")
        if missing := candidate.missing(self.side_files):
            reason = f"It has no {some(missing)}."
            advice = "If these files are never saved, list those that are in sweep.side_files."
            return self.incomplete(candidate, reason, f"{reason} {advice}")
        return None

    def incomplete(self, candidate: Candidate, reason: str, in_full: str | None = None) -> Verdict:
        """A save that has stood still for long was cut off, and waiting would hide that for ever.

        `reason` is one line. A failure shows `in_full` instead, which can add details and a remedy.
        """
        age = time.time() - candidate.modified
        if candidate.modified and age > self.give_up_after_s + self.quiet_period_s:
            return "failed", f"Not whole, and unchanged for {format_duration(age)}: {in_full or reason}"
        return "waiting", reason
