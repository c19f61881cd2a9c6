"""Finds the placeholders that a state dict holds in place of parameters, if ZeRO-3 did not gather them for the save."""

from shardflow.checkpoint.model import Checkpoint, Role
from shardflow.findings import Code, Finding
from shardflow.text import counted, some

_LEAST_SINGLE_VALUES = 3


def find_placeholders(checkpoint: Checkpoint) -> Finding | None:
    """A placeholder has shape [0]. Early DeepSpeed left one value, which shows only where no matrix is left."""
    tensors = checkpoint.with_role(Role.WEIGHT, Role.MASTER)
    weights = [tensor.shape for tensor in tensors if tensor.name.rpartition(".")[2] == "weight"]
    if (0,) in weights:
        shape = (0,)
    elif weights.count((1,)) >= _LEAST_SINGLE_VALUES and all(len(shape) < 2 for shape in weights):
        shape = (1,)
    else:
        return None
    names = [tensor.name for tensor in tensors if tensor.shape == shape]
    return Finding(
        Code.INVALID,
        f"{checkpoint.url} holds {counted(len(names), 'placeholder')} of shape {list(shape)} in place of weights: "
        f"{some(names, 12)}. A model under ZeRO-3 looks like this when it is saved without gathering.",
        "The values are not in these files. Keep the run's DeepSpeed checkpoint (global_step*/), and export that.",
        tensor=names[0],
    )
