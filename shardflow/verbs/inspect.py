"""Reading a checkpoint without writing anything: its description, and single tensors."""

from typing import TYPE_CHECKING

from shardflow.checking.inspection import CheckpointInfo, describe, with_stats
from shardflow.conversion import stages
from shardflow.options.checkpoints import InspectOptions, OpenOptions, ReadTensorOptions
from shardflow.options.jobs import source_in
from shardflow.verbs.dispatch import verb
from shardflow.verbs.open_checkpoint import OpenCheckpoint

if TYPE_CHECKING:
    import torch


@verb(InspectOptions)
def inspect(options: InspectOptions) -> CheckpointInfo:
    """Describe a checkpoint from its headers. With `stats`, also read every tensor for its statistics."""
    validated = _open(options)
    info = describe(validated)
    return with_stats(info, validated, options.memory, options.workers) if options.stats else info


@verb(ReadTensorOptions)
def read_tensor(options: ReadTensorOptions) -> "torch.Tensor":
    """Read one whole tensor: what an export would hold under `name`, or a `role` such as `exp_avg`."""
    return OpenCheckpoint(_open(options)).get_tensor(options.name, options.role)


def _open(options: OpenOptions) -> stages.Validated:
    return stages.validate(stages.discover(source_in(options)))
