"""The traffic of a file that lists each rank's ops.

`_File` and `_Entry` list the keys. An op's `type` is a name of Paddle 2 (`c_allreduce_sum`), Paddle 3
(`pd_op.all_gather`) or torch (`reduce_scatter_tensor`, `c10d::allreduce_`). Its `group` defaults to all ranks.
"""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from shardflow.placement.inputs import MAX_DEVICES, reading
from shardflow.placement.traffic.ops import (
    DTYPE_BYTES,
    OP_NAMES,
    POINT_TO_POINT,
    ROOTED,
    Kind,
    Op,
    dtype_bytes,
    kind_named,
)
from shardflow.placement.traffic.volumes import Traffic, add_up
from shardflow.settings.errors import nearest
from shardflow.settings.files import Document
from shardflow.settings.yaml_values import KeyPath
from shardflow.text import some

_MAX_BYTES = 1 << 80


class _Entry(BaseModel):
    model_config = ConfigDict(extra="forbid")

    type: str
    shape: list[Annotated[int, Field(ge=-1)]] | None = None
    dtype: str | None = None
    count: int = Field(1, ge=0)
    group: list[int] | None = Field(None, min_length=1)
    root: int | None = None
    peer: int | None = None
    #: Paddle's partial ops move one of this many parts of their tensor.
    num: int = Field(1, ge=1)


class _File(BaseModel):
    model_config = ConfigDict(extra="forbid")

    format_version: Literal[1] = 1
    world_size: int | None = Field(None, ge=1, le=MAX_DEVICES)
    ranks: dict[str, list[_Entry]] = Field(min_length=1)


def read_ops(url: str, volumes: str, options: Mapping[str, Any]) -> Traffic:
    with reading(url, "--ops", options) as document:
        if isinstance(document.data, dict) and isinstance(document.data.get("ranks"), list):
            document.data["ranks"] = {str(rank): ops for rank, ops in enumerate(document.data["ranks"])}
        file = document.validate(_File)
        keys = _rank_keys(document, file)
        world = tuple(range(file.world_size or max(keys) + 1))
        ops: dict[KeyPath, tuple[int, Op]] = {}
        problems: dict[KeyPath, str] = {}
        for rank, key in keys.items():
            for index, entry in enumerate(file.ranks[key]):
                try:
                    ops["ranks", key, index] = rank, _op(entry, world, volumes)
                except ValueError as error:
                    problems["ranks", key, index] = f"rank {rank}, op {index} ({entry.type}): {error}"
        document.refuse(problems)
    outside = {path for path, (rank, op) in ops.items() if op.group and rank not in op.group}
    traffic = add_up(len(world), (made for path, made in ops.items() if path not in outside), volumes)
    received = {(op.peer, rank) for rank, op in ops.values() if op.kind is Kind.RECV}
    unsent = received - {(rank, op.peer) for rank, op in ops.values() if op.kind is Kind.SEND}
    rootless = [path for path, (_, op) in ops.items() if op.kind in ROOTED and op.peer not in op.group]
    doubts = {
        "ranks that are not listed send nothing": [rank for rank in world if rank not in keys],
        "an op adds nothing to a rank outside its group": map(_named, sorted(outside)),
        "only sends are counted, and these receives have none": (f"{to} from {of}" for of, to in sorted(unsent)),
        "as in Paddle, a root outside its group is never met": map(_named, rootless),
    }
    traffic.warnings += [f"{url}: {doubt}: {listed}." for doubt, cases in doubts.items() if (listed := some(cases))]
    return traffic


def _named(path: KeyPath) -> str:
    return f"op {path[2]} of rank {path[1]}"


def _rank_keys(document: Document, file: _File) -> dict[int, str]:
    keys: dict[int, str] = {}
    limit = file.world_size or MAX_DEVICES
    for key in file.ranks:
        if not (key.strip().isdecimal() and len(key) < 10 and int(key) < limit):
            raise document.error(("ranks", key), f"{key!r} is not a rank from 0 to {limit - 1}.")
        if keys.setdefault(int(key), key) != key:
            raise document.error(("ranks", key), f"rank {int(key)} is listed twice.")
    return keys


def _op(entry: _Entry, world: tuple[int, ...], volumes: str) -> Op:
    kind = kind_named(entry.type)
    if kind is None:
        raise ValueError(f"unknown op {entry.type!r}. {nearest(entry.type, OP_NAMES)}")
    needed = "peer" if kind in POINT_TO_POINT else "root" if kind in ROOTED else None
    for key, rank in (("peer", entry.peer), ("root", entry.root), *(("group member", r) for r in entry.group or ())):
        if rank is None and key == needed:
            raise ValueError(f"the key {key!r} is missing.")
        if rank is not None and not 0 <= rank < len(world):
            raise ValueError(f"the {key} {rank} is not a rank. The ranks are 0 to {len(world) - 1}.")
    group = () if kind in POINT_TO_POINT else tuple(entry.group or world)
    if entry.group and len(set(entry.group)) < len(entry.group):
        raise ValueError(f"the group names a rank twice: {some(entry.group, 16)}.")
    if kind in ROOTED and entry.root not in group and volumes != "paddle":
        raise ValueError(f"the root {entry.root} is not in the group {some(group)}. Give it as a global rank.")
    peer = entry.peer if kind in POINT_TO_POINT else entry.root
    return Op(kind, 0 if kind is Kind.BARRIER else _size(entry), group, peer, entry.count, name=entry.type.strip())


def _size(entry: _Entry) -> float:
    if entry.shape is None or entry.dtype is None:
        raise ValueError(f"the key {'shape' if entry.shape is None else 'dtype'!r} is missing.")
    element = dtype_bytes(entry.dtype)
    if element is None:
        raise ValueError(f"unknown dtype {entry.dtype!r}. {nearest(entry.dtype, DTYPE_BYTES)}")
    size = element * math.prod(map(abs, entry.shape))  # As in Paddle, a dimension of -1 counts as 1.
    if max(size, entry.count, size * entry.count) > _MAX_BYTES:
        raise ValueError("its shape and count make more bytes than can be right.")
    return size / entry.num
