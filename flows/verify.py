"""The flow that compares a checkpoint with another, or with its manifest. It fails if they differ."""

from shardflow.checking.report import Verification
from shardflow.flows.runtime.base import verb_flow
from shardflow.flows.runtime.reading import reading_on_the_cluster
from shardflow.options.checkpoints import VerifyOptions
from shardflow.options.jobs import check_for
from shardflow.tasks.check import compare


@verb_flow(VerifyOptions)
def verify(options: VerifyOptions) -> Verification:
    """Compare two checkpoints tensor by tensor, or a folder with its manifests."""
    with reading_on_the_cluster():
        return compare(check_for(options))
