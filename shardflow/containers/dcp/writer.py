"""Lays out the leaves of a state dict in DCP's data files."""

from collections.abc import Hashable
from typing import Any

from shardflow.checkpoint.boxes import ceil_div
from shardflow.checkpoint.layout import LayoutBuilder
from shardflow.checkpoint.leaves import Leaves
from shardflow.checkpoint.model import Checkpoint, Role, Tensor
from shardflow.checkpoint.output import Output
from shardflow.checkpoint.values import as_view
from shardflow.containers.dcp.data_files import DataFiles
from shardflow.containers.dcp.metadata import METADATA, Chunk, Item, Metadata
from shardflow.containers.stored import Stored
from shardflow.text import MIB

#: Every rank of the resuming job unpickles all chunks' metadata, so beyond this neighbouring ranks share a chunk.
_MAX_CHUNKS = 100_000
_FILE_BYTES = 128 * MIB
_USUAL_FILE_COUNT = 1024


def add_data(builder: LayoutBuilder, source: Checkpoint, leaves: Leaves, ranks: int, output: Output) -> Metadata:
    """Cut tensors by rows for a job of `ranks` ranks. The caller adds the metadata's file, last of all."""
    tensors = {key: tensor for key, leaf in leaves.items() if (tensor := _as_tensor(key, leaf.value))}
    total = sum(tensor.nbytes for tensor in tensors.values())
    files = DataFiles(builder, max(_FILE_BYTES, total // _USUAL_FILE_COUNT))
    ways = ceil_div(ranks, ceil_div(ranks * max(len(tensors), 1), _MAX_CHUNKS))
    if ways < ranks:
        output.notes.append(f"Tensors are cut {ways:,} ways, to keep {METADATA} small. Any number of ranks loads them.")
    buffers = {tensor.pieces for tensor in source.with_role(Role.BUFFER)}
    metadata = Metadata()
    metadata.roles = {tensor.name: tensor.role for tensor in source.with_role(Role.FROZEN, Role.BUFFER)}
    written: dict[Hashable, list[Chunk]] = {}
    for key, (path, value) in leaves.items():
        tensor = tensors.get(key)
        if tensor is not None:
            place = tensor.dtype, tensor.shape, tensor.pieces  # Tied names share their chunks.
            if place not in written:
                written[place] = files.add_tensor(tensor, 1 if tensor.pieces in buffers else ways)
            metadata.items[key] = Item(path, tensor.dtype, tensor.shape, written[place])
        elif isinstance(value, Stored):
            chunk = Chunk((0,) * len(value.shape), value.shape, files.add_value(value.record))
            metadata.items[key] = Item(path, value.dtype, value.shape, [chunk])
        else:
            metadata.items[key] = Item(path, None, (), [Chunk((), (), files.add_value(value, source.pickle_protocol))])
    return metadata


def _as_tensor(key: str, value: Any) -> Tensor | None:
    """Return the tensor to copy, or None for any other value and for a single number that is already in memory."""
    if not isinstance(value, Stored):
        return value if isinstance(value, Tensor) else None
    view = as_view(value.record)
    return None if view and view.numel == 1 and view.storage.data else value.named(key, Role.OPAQUE)
