"""The flow that checks a checkpoint. It fails if there are findings."""

from shardflow.checking.validation import Validation
from shardflow.flows.runtime.base import verb_flow
from shardflow.flows.runtime.reading import reading_on_the_cluster
from shardflow.options.checkpoints import ValidateOptions
from shardflow.options.jobs import check_for
from shardflow.tasks.check import examine


@verb_flow(ValidateOptions)
def validate(options: ValidateOptions) -> Validation:
    """Check that a checkpoint's files are one whole save."""
    with reading_on_the_cluster():
        return examine(check_for(options))
