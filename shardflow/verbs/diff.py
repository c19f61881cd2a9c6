"""Measuring how far a model moved between two checkpoints."""

from shardflow.checking import changes
from shardflow.checking.changes import Diff
from shardflow.options.checkpoints import DiffOptions
from shardflow.options.jobs import diffing_for
from shardflow.verbs.dispatch import dispatch, verb


@verb(DiffOptions)
def diff(options: DiffOptions) -> Diff:
    """Measure which of a model's tensors moved from one checkpoint to another, and by how much.

    It raises CheckpointError if their names or shapes differ, and not if their values do.
    """
    return dispatch("diff", options, changes.diff, diffing_for(options))
