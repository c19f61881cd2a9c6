"""Reads where one rank's share lies in the whole tensor. The fields are torch's private ones, and vary by release."""

import math
from dataclasses import dataclass
from typing import Any

from shardflow.checkpoint.boxes import ceil_div
from shardflow.checkpoint.dtypes import DTYPES
from shardflow.checkpoint.values import Global, Record, View, as_shape, as_view
from shardflow.errors import CheckpointError, UnsupportedError

Shape = tuple[int, ...]
REBUILD_SUBCLASS = Global("torch._tensor", "_rebuild_from_type_v2")


@dataclass(frozen=True)
class Share:
    """What one rank saved of a tensor of `shape`."""

    dtype: str
    shape: Shape
    #: Each box that it holds, with its corner in the whole tensor.
    boxes: list[tuple[Shape, View]]
    #: The tensor is cut into `count` shares, and this is number `index`. Ranks with one index are replicas.
    index: int
    count: int
    #: The axes that are cut, one for each dimension of the mesh that cuts.
    axes: Shape
    #: The rank that saved it, if the pickle says, and the least number of ranks that the job had.
    rank: int | None
    ranks: int
    #: A DTensor as it was saved. It is None for a ShardedTensor.
    dtensor: Record | None
    #: What it saved that is no part of the tensor: the device mesh, and the storage of a share that is empty.
    layout: tuple[Any, ...]


def attributes(value: Any) -> dict[str, Any]:
    """Return a pickled object's attributes, from its `__dict__` and its slots."""
    state = value.state if isinstance(value, Record) else value
    parts = state if isinstance(state, tuple) else (state,)
    return {key: item for part in parts if isinstance(part, dict) for key, item in part.items()}


def chunk(size: int, count: int, index: int) -> range:
    """Return the indices that `torch.chunk` gives to share `index` of `count`. The last shares can be empty."""
    width = ceil_div(size, count)
    return range(min(index * width, size), min((index + 1) * width, size))


def as_share(name: str, value: Any) -> Share | None:
    """Return the share that a value describes, or None if it is neither a DTensor nor a ShardedTensor."""
    if not isinstance(value, Record) or value.factory != REBUILD_SUBCLASS or len(value.args) != 4:
        return None
    _, kind, args, state = value.args
    if not isinstance(kind, Global) or kind.name not in ("DTensor", "ShardedTensor"):
        return None
    dtype, shape = getattr(args[1], "name", None), as_shape(args[2])
    if dtype not in DTYPES or shape is None:
        raise CheckpointError(f"{name} is a {kind.name} with no type or shape")
    if kind.name == "DTensor":
        return _of_dtensor(name, dtype, shape, value)
    return _of_sharded_tensor(name, dtype, shape, state)


def _local(name: str, value: Any, dtype: str, shape: Shape) -> View:
    view = as_view(value)
    if view is None:
        raise UnsupportedError(f"the share of {name} is not a plain dense tensor")
    # Some releases save an empty share with the shape [0].
    if view.dtype != dtype or (view.shape != shape and (view.numel or math.prod(shape))):
        raise CheckpointError(
            f"the share of {name} is {view.dtype} {list(view.shape)}, and its place calls for {dtype} {list(shape)}"
        )
    return view


def _of_dtensor(name: str, dtype: str, shape: Shape, record: Record) -> Share:
    own = attributes(record.args[3])
    spec = attributes(own["_spec"])
    mesh = attributes(spec["mesh"])
    sizes, coordinate = _mesh_shape(mesh), as_shape(mesh.get("_coordinate_on_dim"))
    placements = spec["placements"]
    if not sizes or not coordinate or not len(sizes) == len(coordinate) == len(placements):
        raise UnsupportedError(f"the device mesh of {name} is not understood: it gives no shape or no place for a rank")
    orders = [list(entry.args[1]) for entry in spec.get("shard_order") or ()]
    if any(order != sorted(order) for order in orders):
        raise UnsupportedError(f"the device mesh of {name} is not understood: its dimensions cut in another order")
    spans, axes, index, count = [range(size) for size in shape], [], 0, 1
    for placement, size, at in zip(placements, sizes, coordinate, strict=True):
        if placement.factory.name == "Shard":
            axis = range(len(shape))[attributes(placement)["dim"]]
            part = chunk(len(spans[axis]), size, at)
            spans[axis] = spans[axis][part.start : part.stop]
            axes.append(axis)
            index, count = index * size + at, count * size
        elif placement.factory.name != "Replicate":
            raise UnsupportedError(
                f"the device mesh of {name} is not understood: it has the placement {placement.factory.name}, and "
                "only Shard and Replicate are read. Save such a job with torch.distributed.checkpoint"
            )
    view = _local(name, own["_local_tensor"], dtype, tuple(map(len, spans)))
    boxes = [(tuple(span.start for span in spans), view)] if view.numel else []
    rank = _rank(mesh, sizes, coordinate)
    layout = (spec["mesh"],) if boxes else (spec["mesh"], view.storage)
    return Share(dtype, shape, boxes, index, count, tuple(axes), rank, math.prod(sizes), record, layout)


def _mesh_shape(mesh: dict[str, Any]) -> Shape | None:
    """Older releases keep a tensor of ranks, and newer ones a layout in which a dimension can have several factors."""
    if ranks := as_view(mesh.get("mesh")):
        return ranks.shape
    layout = attributes(mesh.get("_layout"))
    sizes = [attributes(axis)["shape"] for axis in layout["axes"]] if "axes" in layout else layout.get("shape", ())
    return as_shape([math.prod(size) if isinstance(size, tuple) else size for size in sizes])


def _rank(mesh: dict[str, Any], sizes: Shape, coordinate: Shape) -> int | None:
    if type(rank := mesh.get("_rank")) is int:
        return rank
    ranks = as_shape(mesh.get("_flatten_mesh_list") or mesh.get("_flatten_rank_map")) or ()
    at = sum(index * math.prod(sizes[dimension + 1 :]) for dimension, index in enumerate(coordinate))
    return ranks[at] if len(ranks) == math.prod(sizes) else None


def _of_sharded_tensor(name: str, dtype: str, shape: Shape, state: Any) -> Share:
    boxes, empty = [], []
    for shard in map(attributes, state[0]):
        place = attributes(shard["metadata"])
        view = _local(name, shard["tensor"], dtype, tuple(place["shard_sizes"]))
        boxes += [(tuple(place["shard_offsets"]), view)] * bool(view.numel)
        empty += [view.storage] * (not view.numel)
    group = attributes(state[2])
    index, count = group["local_rank"], group["local_world_size"]
    rank, ranks = group["global_rank"], group["global_world_size"]
    return Share(dtype, shape, boxes, index, count, (0,), rank, ranks, None, tuple(empty))
