"""Describes one rank's share of a tensor as the pickle of a DTensor or a ShardedTensor, with its data on the CPU."""

import struct
from collections import OrderedDict
from dataclasses import dataclass, replace
from typing import Any

from shardflow.checkpoint.pieces import row_major_strides
from shardflow.checkpoint.values import REBUILD_TYPED, SIZE, Global, Record, Storage
from shardflow.containers.distributed_tensors.reader import REBUILD_SUBCLASS, Shape, attributes, chunk

_TENSOR, _SHARD = "torch.distributed.tensor", "torch.distributed._shard"
_CPU = Record(Global("torch", "device"), ("cpu",))
_STRIDED = Record(Global("torch.serialization", "_get_layout"), ("torch.strided",))


def _object(module: str, name: str, state: Any = None, args: tuple[Any, ...] = ()) -> Record:
    return Record(Global(module, name), args, state, new=True)


def _subclass(kind: Global, dtype: str, shape: Shape, state: Any) -> Record:
    args = kind, Global("torch", dtype), shape, row_major_strides(shape), 0, _STRIDED, _CPU, False
    return Record(REBUILD_SUBCLASS, (Global("torch._utils", "_rebuild_wrapper_subclass"), kind, args, state))


@dataclass(frozen=True)
class Grid:
    """`replicas` rows of `shards` ranks each. Each row holds the whole model."""

    replicas: int
    shards: int

    @property
    def ranks(self) -> int:
        return self.replicas * self.shards

    @property
    def shape(self) -> Shape:
        return (self.shards,) if self.replicas == 1 else (self.replicas, self.shards)

    def group_names(self, rank: int) -> list[str]:
        """Return the names of a rank's process groups in the first mesh that a job makes.

        torch numbers groups as it makes them, and uses group 0 for a dimension that has every rank.
        """
        row, column = divmod(rank, self.shards)
        if self.replicas == 1:
            return ["0"]
        return ["0", str(1 + row)] if self.shards == 1 else [str(1 + column), str(1 + self.shards + row)]

    def group_ranks(self, rank: int) -> list[list[int]]:
        row, column = divmod(rank, self.shards)
        across = list(range(row * self.shards, (row + 1) * self.shards))
        return [across] if self.replicas == 1 else [list(range(column, self.ranks, self.shards)), across]


def _newest_spec() -> Record:
    """A DTensorSpec with the fields of torch 2.13. Those that depend on the job are filled in later."""
    fields = ("_device_type", "_rank_map", "_mesh_dim_names", "_root_mesh", "_flatten_rank_map", "_thread_id")
    state: dict[str, Any] = dict.fromkeys((*fields, "_dim_group_names", "_rank", "_coordinate_on_dim", "_hash"))
    state |= {"_layout": _object("torch.distributed._mesh_layout", "_MeshLayout", {"axes": ()}), "_flatten_mapping": {}}
    spec = {
        "mesh": _object("torch.distributed.device_mesh", "DeviceMesh", state),
        "placements": (_object(f"{_TENSOR}.placement_types", "Shard"),),
        "tensor_meta": _object(f"{_TENSOR}._dtensor_spec", "TensorMeta"),
        "shard_order": (),
        "use_strided_shard_as_shard_order": False,
        "_hash": None,
    }
    return _object(f"{_TENSOR}._dtensor_spec", "DTensorSpec", spec)


class DTensors:
    """Makes one rank's DTensors. They have the classes and fields of `like`, so that the same torch release loads them.

    Without `like` they are torch 2.13's. `names` are for the mesh's dimensions, unless `like` has as many of its own.
    `device` is the mesh's device type, or None for that of `like`.
    """

    def __init__(self, grid: Grid, rank: int, like: Record | None, names: tuple[str, ...], device: Any) -> None:
        self._grid = grid
        self._kind = like.args[1] if like else Global(_TENSOR, "DTensor")
        self._spec = attributes(like.args[3])["_spec"] if like else _newest_spec()
        self._fields = attributes(self._spec)
        self._mesh = self._make_mesh(rank, names, device)

    def _make_mesh(self, rank: int, names: tuple[str, ...] | None, device: Any) -> Record:
        grid, like = self._grid, self._fields["mesh"]
        saved, shape, ranks = attributes(like), grid.shape, tuple(range(grid.ranks))
        groups = grid.group_names(rank)
        if len(saved.get("_coordinate_on_dim") or ()) == len(shape):
            names = saved.get("_mesh_dim_names", saved.get("mesh_dim_names"))
        data = struct.pack(f"<{grid.ranks}i", *ranks)
        storage = Storage(Global("torch", "IntStorage"), "cpu", grid.ranks, 0, 0, len(data), None, data)
        tensors = {
            key: Record(REBUILD_TYPED, (storage, 0, sizes, row_major_strides(sizes), False, OrderedDict()))
            for key, sizes in (("mesh", shape), ("_rank_map", (grid.ranks,)))
        }
        coordinate = divmod(rank, grid.shards)[-len(shape) :]
        fields: dict[str, Any] = {
            **tensors,
            **dict.fromkeys(("mesh_dim_names", "_mesh_dim_names"), names),
            **dict.fromkeys(("_flatten_mesh_list", "_flatten_rank_map"), ranks),
            **dict.fromkeys(("device_type", "_device_type") if device else (), device),
            **dict.fromkeys(("_hash", "_root_mesh", "_parent_mesh")),
            "_flatten_mapping": {},
            "_rank": rank,
            "_coordinate_on_dim": list(coordinate) if isinstance(saved["_coordinate_on_dim"], list) else coordinate,
            "_dim_group_names": groups,
            "_dim_group_infos": [(f"ptd:{g}", held, g) for g, held in zip(groups, grid.group_ranks(rank), strict=True)],
        }
        if layout := saved.get("_layout"):
            fields["_layout"] = _layout(layout, shape)
        mesh: Record = replace(like, state={key: fields.get(key, value) for key, value in saved.items()})
        return mesh

    def tensor(self, local: Record, dtype: str, shape: Shape, axis: int) -> Record:
        """Return the DTensor of `shape` that is cut along `axis`, of which this rank holds `local`."""
        module = self._fields["placements"][0].factory.module
        # torch builds a placement's C++ part as its state is set, so even an empty state must be there.
        replicate = (_object(module, "Replicate", {}),) * (self._grid.replicas > 1)
        meta = Record(SIZE, (shape,)), row_major_strides(shape), Global("torch", dtype)
        fields = {
            "mesh": self._mesh,
            "placements": (*replicate, _object(module, "Shard", {"dim": axis})),
            "tensor_meta": replace(self._fields["tensor_meta"], args=meta),
            "shard_order": (_object(self._spec.factory.module, "ShardOrderEntry", args=(axis, (len(replicate),))),),
            "_hash": None,
        }
        spec = replace(self._spec, state={key: fields.get(key, value) for key, value in self._fields.items()})
        return _subclass(self._kind, dtype, shape, (None, {"_local_tensor": local, "_spec": spec}))


def _layout(like: Record, shape: Shape) -> Record:
    strides = row_major_strides(shape)
    if "axes" not in attributes(like):
        return replace(like, state={"shape": shape, "stride": strides})
    # Meshes are compared by their layouts, in which torch leaves out a factor of one.
    axes = [
        {"shape": (size,), "stride": (stride,)} if size > 1 else {"shape": (), "stride": ()}
        for size, stride in zip(shape, strides, strict=True)
    ]
    return replace(like, state={"axes": tuple(_object(like.factory.module, "_FlatLayout", axis) for axis in axes)})


class ShardedTensors:
    """Makes one rank's ShardedTensors, which FSDP1 saves when it has no device mesh."""

    def __init__(self, ranks: int, rank: int) -> None:
        self._rank = rank
        self._kind = Global(f"{_SHARD}.sharded_tensor.api", "ShardedTensor")
        places = ({"_worker_name": None, "_rank": other, "_device": _CPU} for other in range(ranks))
        self._places = [_object("torch.distributed.remote_device", "_remote_device", place) for place in places]
        group = {"local_rank": rank, "global_rank": rank, "local_world_size": ranks, "global_world_size": ranks}
        inner_class = Record(Global("builtins", "getattr"), (self._kind, "ProcessGroupState"))
        self._group = Record(inner_class, state=group, new=True)

    def tensor(self, local: Record, dtype: str, shape: Shape, axis: int) -> Record:
        boxes = []
        for rank, place in enumerate(self._places):
            if span := chunk(shape[axis], len(self._places), rank):
                corner, sizes = [0] * len(shape), list(shape)
                corner[axis], sizes[axis] = span.start, len(span)
                box = {"shard_offsets": corner, "shard_sizes": sizes, "placement": place}
                boxes.append(_object(f"{_SHARD}.metadata", "ShardMetadata", (None, box)))
        own = [
            _object(f"{_SHARD}.sharded_tensor.shard", "Shard", (None, {"tensor": local, "metadata": box}))
            for box in boxes[self._rank : self._rank + 1]
        ]
        module = f"{_SHARD}.sharded_tensor.metadata"
        contiguous = Record(Global(module, "MEM_FORMAT_ENCODING"), (0,))
        properties = _object(module, "TensorProperties", (Global("torch", dtype), _STRIDED, False, contiguous, False))
        whole = {"shards_metadata": boxes, "size": Record(SIZE, (shape,)), "tensor_properties": properties}
        cut = {"dim": axis, "placements": self._places[: len(boxes)]}
        spec = _object(f"{_SHARD}.sharding_spec.chunk_sharding_spec", "ChunkShardingSpec", cut)
        state = own, _object(module, "ShardedTensorMetadata", whole), self._group, spec, False
        return _subclass(self._kind, dtype, shape, state)
