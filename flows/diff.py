"""The flow that measures how far a model moved between two checkpoints."""

from shardflow.checking.changes import Diff
from shardflow.flows.runtime.base import verb_flow
from shardflow.flows.runtime.reading import reading_on_the_cluster
from shardflow.options.checkpoints import DiffOptions
from shardflow.options.jobs import diffing_for
from shardflow.tasks.check import measure_changes


@verb_flow(DiffOptions)
def diff(options: DiffOptions) -> Diff:
    """Measure which of a model's tensors moved from one checkpoint to another, and by how much."""
    with reading_on_the_cluster():
        return measure_changes(diffing_for(options))
