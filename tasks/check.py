"""Validates one checkpoint, or verifies it against another or against its manifest."""

from shardflow.tasks.base import shardflow_task
from shardflow.transfer.checking import comparison, validation
from shardflow.transfer.checking.report import Verification
from shardflow.transfer.job import Check


@shardflow_task()
def examine(check: Check) -> validation.Validation:
    return validation.validate(check)


@shardflow_task()
def compare(check: Check) -> Verification:
    return comparison.verify(check)
