"""Validates one checkpoint, verifies it against another or its manifest, or measures how it differs from another."""

from shardflow.checking import changes, comparison, validation
from shardflow.checking.report import Verification
from shardflow.options.jobs import Check, Diffing
from shardflow.tasks.base import shardflow_task


@shardflow_task()
def examine(check: Check) -> validation.Validation:
    return validation.validate(check)


@shardflow_task()
def compare(check: Check) -> Verification:
    return comparison.verify(check)


@shardflow_task()
def measure_changes(job: Diffing) -> changes.Diff:
    return changes.diff(job)
