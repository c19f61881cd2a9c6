"""Listing the checkpoints under a root."""

from shardflow.options.unattended import ListOptions
from shardflow.sweeping import listing
from shardflow.verbs.dispatch import dispatch, verb


@verb(ListOptions)
def list_checkpoints(options: ListOptions) -> listing.CheckpointList:
    """Find every checkpoint under a root, and tell from its headers whether it is whole. Nothing is written.

    With `destination`, also tell whether a sweep's result there was made from the checkpoint as it is now.
    """
    return dispatch("list", options, listing.list_checkpoints, options)
