"""Makes a checkpoint of a saved state dict, for a format that only knows its keys and where their values lie."""

from collections.abc import Mapping

from shardflow.checkpoint.leaves import Leaves
from shardflow.checkpoint.model import Checkpoint, Role
from shardflow.formats.options import ReadOptions
from shardflow.formats.state_dict.roles import add_model
from shardflow.formats.state_dict.state import sort_state
from shardflow.storage.base import Store


def read_state_dict(
    checkpoint: Checkpoint, leaves: Leaves, root: Store, options: ReadOptions, roles: Mapping[str, Role] | None = None
) -> None:
    """Fill in the model, the optimizer and the training state. `roles` are those that the files record, by name.

    A leaf's value is a `Stored` tensor that points into the checkpoint's sources, or an inert value.
    """
    # The first release could not read fused moments. A job without them keeps its roles, and so its fingerprint.
    sort_state(checkpoint, leaves, options.reading, options.param_groups, with_fused=not options.weights_only)
    recorded = {name: role for name, role in (roles or {}).items() if name in checkpoint.module}
    add_model(checkpoint, options.reading, root, recorded, options.param_groups)
