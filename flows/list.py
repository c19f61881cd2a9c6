"""The flow that lists the checkpoints under a root."""

from shardflow.flows.runtime.base import verb_flow
from shardflow.options.unattended import ListOptions
from shardflow.sweeping import listing


@verb_flow(ListOptions)
def list(options: ListOptions) -> listing.CheckpointList:
    """Find every checkpoint under a root, with its state and that of its result."""
    return listing.list_checkpoints(options)


#: The same flow, under a name that can be imported without hiding Python's `list`.
list_checkpoints = list
