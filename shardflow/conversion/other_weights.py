"""--source-model-prefix for a format that keeps its model apart: picks weights from the trainer's state, as an EMA."""

from dataclasses import replace

from shardflow.checkpoint.leaves import Leaves, dotted
from shardflow.checkpoint.model import Checkpoint
from shardflow.containers.nested_tensors import tensors_in
from shardflow.containers.stored import Stored, add_leaves
from shardflow.errors import CheckpointError, UnsupportedError
from shardflow.formats.options import ReadOptions
from shardflow.formats.state_dict.reader import read_state_dict
from shardflow.formats.state_dict.state import MODEL_KEYS, is_training_state
from shardflow.storage.base import Store
from shardflow.text import some


def other_weights(source: Checkpoint, root: Store, options: ReadOptions) -> Checkpoint | None:
    """Return the weights under the prefix as a checkpoint, or None if the prefix can only mean the model itself."""
    name = (options.reading.source_model_prefix or "").strip().strip(".")
    holders = {
        key: leaf
        for key, leaf in source.training.values.items()
        if any(tensors_in(leaf.value)) and not is_training_state(key.partition(".")[0])
    }
    if not name or not holders:
        return None
    leaves: Leaves = {}
    for path, value in holders.values():
        add_leaves(leaves, path, value)
    chosen = {key: one.value for key, one in leaves.items() if key.startswith(f"{name}.")}
    if not any(isinstance(value, Stored) for value in chosen.values()):
        if name.rpartition(".")[2] in MODEL_KEYS and name.partition(".")[0] not in holders:
            return None
        raise CheckpointError(
            f"--source-model-prefix: {source.url} has no state dict under {name!r}. Beside its model it has tensors "
            f"under {some(dict.fromkeys(key.partition('.')[0] for key in holders))}."
        )
    differs = (f"{dotted(path)}." for path in source.training.differing)
    if (
        source.topology.world_size > source.topology.dp
        or source.experts.counts
        or any(key.startswith(f"{name}.") or f"{name}.".startswith(key) for key in differs)
        or any(isinstance(value, Stored) and value.shape == (0,) for value in chosen.values())
    ):
        raise UnsupportedError(
            f"In {source.url}, each rank holds only its own part of {name!r}, and nothing records how the parts join.\n"
            "Gather these weights in the training job, and save them from there."
        )
    result = Checkpoint(
        format="torch",
        url=source.url,
        tag=source.tag,
        sources=source.sources,
        native=None,
        side_files=source.side_files,
        pickle_protocol=source.pickle_protocol,
        account=replace(source.account, dropped={}),
    )
    result.account.drop(source.account.stored, f"--source-model-prefix picks {name!r}")
    read_state_dict(result, leaves, root, replace(options, param_groups=None))
    result.architecture, result.training.step = source.architecture, source.training.step
    return result
