"""Reads the optimizer files of ZeRO-1, 2 and 3 and of BF16_Optimizer into global tensors."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from msgspec.structs import replace

from shardflow.checkpoint import tiling
from shardflow.checkpoint.boxes import ceil_div
from shardflow.checkpoint.dtypes import itemsize
from shardflow.checkpoint.merging import KeyPath, Partitioned, Rule, per_rank_paths
from shardflow.checkpoint.model import ParameterGroup, Role, Tensor
from shardflow.checkpoint.pieces import Striped
from shardflow.checkpoint.values import View, as_view
from shardflow.containers.torch_zip.reader import Archive
from shardflow.errors import CheckpointError
from shardflow.formats.deepspeed.checkpoint import DeepSpeedCheckpoint
from shardflow.formats.deepspeed.geometry import FlatGroup, undo_round_robin
from shardflow.formats.deepspeed.read import bitsandbytes
from shardflow.formats.deepspeed.read.rank_state import DAMAGED, merge_strictly
from shardflow.formats.state_dict.optimizer import BITSANDBYTES_STATE
from shardflow.text import format_path, some

Shapes = dict[str, tuple[int, ...]]
MUON_STATE = "momentum_buffer"


@dataclass
class _Buffer:
    """One flat buffer: a group under ZeRO-1 and 2, a sub-group under ZeRO-3."""

    shapes: Shapes
    masters: Partitioned
    #: Where its optimizer state is, below `optimizer_state_dict`.
    state_path: KeyPath
    muon: bool


class Holder(NamedTuple):
    """A flat buffer's parameters, and the files that hold its parts. A group of experts has one for each EP rank."""

    shapes: Shapes
    archives: Sequence[Archive]


def read_partitions(checkpoint: DeepSpeedCheckpoint, merged: dict[str, Any], holders: list[list[Holder]]) -> None:
    """`merged` is `optimizer_state_dict`, and `holders` has an entry for each of the model file's `param_shapes`."""
    zero3 = checkpoint.native.stage == 3
    shapes, archives = [group[0].shapes for group in holders], holders[0][0].archives
    inner_key = "optimizer_state_dict" if zero3 else "base_optimizer_state"
    masters_key = "fp32_flat_groups" if zero3 else "single_partition_of_fp32_groups"
    masters = merged[masters_key]
    if len(masters) != len(shapes) or not all(isinstance(part, Partitioned) for part in masters):
        raise CheckpointError(
            f"{checkpoint.url}/{archives[0].name} holds {len(masters)} flat buffers, "
            f"but the model file lists parameters for {len(shapes)}.\n{DAMAGED}"
        )
    inner = merged[inner_key]
    checkpoint.native.elastic = isinstance(inner, list)
    groups = (
        [{"params": [index]} for index in range(len(inner))] if checkpoint.native.elastic else inner["param_groups"]
    )
    if [index for group in groups for index in group["params"]] != list(range(len(shapes))):
        raise CheckpointError(
            f"{checkpoint.url}/{archives[0].name}: param_groups does not list the {len(shapes)} flat buffers "
            f"in order.\n{DAMAGED}"
        )
    states: list[Tensor] = []
    paddings = merged.get("param_alignment_paddings")
    checkpoint.native.parameter_alignment = True if paddings and any(map(any, paddings)) else None
    for group in groups:
        for index in group["params"]:
            path = (inner_key, index) if checkpoint.native.elastic else (inner_key, "state", index)
            for holder in holders[index]:
                saved = (archive.value["optimizer_state_dict"][masters_key][index] for archive in holder.archives)
                parts = masters[index].parts if holder.archives is archives else list(filter(None, map(as_view, saved)))
                buffer = _Buffer(holder.shapes, Partitioned(parts), path, group.get("use_muon") is True)
                reader = _Reader(checkpoint, holder.archives, states)
                if zero3:
                    reader.read_sub_group(buffer)
                else:
                    reader.read_group(buffer, paddings[index] if paddings else [0] * len(buffer.shapes))
        names = [name for index in group["params"] for name in shapes[index]]
        settings = {key: value for key, value in group.items() if key != "params"}
        checkpoint.groups.append(ParameterGroup(names, None if checkpoint.native.elastic else settings))
    for tensor in sorted(states, key=lambda tensor: tensor.state):
        checkpoint.add(tensor)
    if not zero3 and not checkpoint.native.bf16_optimizer:
        _restore_order(checkpoint, [group[0].archives for group in holders])


class _Reader:
    def __init__(self, checkpoint: DeepSpeedCheckpoint, archives: Sequence[Archive], states: list[Tensor]) -> None:
        self.checkpoint, self.archives, self.states = checkpoint, archives, states
        self.ranks = range(len(archives))

    def read_sub_group(self, buffer: _Buffer) -> None:
        places, length = {}, 0
        for name, shape in buffer.shapes.items():
            width = ceil_div(math.prod(shape), len(self.ranks))
            places[name] = width, 0, length
            length += width
        self._read(buffer, places, lambda rank, found: found == length, length)

    def read_group(self, buffer: _Buffer, paddings: Sequence[int]) -> None:
        if len(paddings) != len(buffer.shapes):
            raise CheckpointError(
                f"{self.checkpoint.url}/{self.archives[0].name} has a group of {len(paddings)} parameters "
                f"where the model file lists {len(buffer.shapes)}.\n{DAMAGED}"
            )
        flat = FlatGroup([math.prod(shape) for shape in buffer.shapes.values()], paddings, len(self.ranks))
        places = {name: (flat.width, start, 0) for name, start in zip(buffer.shapes, flat.starts, strict=True)}

        def fits(rank: int, found: int) -> bool:
            # With or without padding. Before 0.15 a rank that held only padding kept any amount of it.
            return found in (flat.filled(rank), flat.width) or (not flat.filled(rank) and found < flat.width)

        whole_muon = buffer.muon and self._read_whole_muon(buffer, flat)
        self._read(buffer, places, fits, flat.width, with_state=not whole_muon)

    def _read(
        self,
        buffer: _Buffer,
        places: Mapping[str, tuple[int, int, int]],
        fits: Callable[[int, int], bool],
        width: int,
        with_state: bool = True,
    ) -> None:
        def misfit(what: str, parts: list[View]) -> str | None:
            for rank, part in enumerate(parts):
                if part.pieces.strides or not fits(rank, part.numel):
                    return (
                        f"{self.checkpoint.url}/{self.archives[rank].name}: {what} has {part.numel:,} elements, "
                        f"but a rank's share of {some(buffer.shapes, 2)} is {width:,}."
                    )
            return None

        def tensors(role: Role, parts: list[View], state: str = "") -> list[Tensor]:
            stripes = self.checkpoint.sources.add_stripes([(p.storage.file, p.byte_offset) for p in parts])
            return [
                Tensor(name, role, parts[0].dtype, shape, Striped(stripes, *places[name]), state)
                for name, shape in buffer.shapes.items()
            ]

        if problem := misfit("the buffer of masters", buffer.masters.parts):
            raise CheckpointError(f"{problem}\n{DAMAGED}")
        for tensor in tensors(Role.MASTER, buffer.masters.parts):
            self.checkpoint.add(tensor)
        scalars = {}
        state = self._merged_state(buffer) if with_state else {}
        quantized = bitsandbytes.is_quantized(state)
        for rows in bitsandbytes.take_moments(state, width, self.checkpoint.sources).values():
            self.states += [_from_rows(rows, name, shape, *places[name]) for name, shape in buffer.shapes.items()]
            if quantized and bitsandbytes.WIDENED not in self.checkpoint.warnings:
                self.checkpoint.warnings.append(bitsandbytes.WIDENED)
        for key, value in state.items():
            where = format_path((*buffer.state_path, key))
            if isinstance(value, Partitioned) and not (problem := misfit(where, value.parts)):
                self.states += tensors(Role.STATE, value.parts, str(key))
            elif _is_scalar(value):
                scalars[key] = value
            else:
                problem = (
                    problem if isinstance(value, Partitioned) else f"{self.checkpoint.url}: {where} differs by rank."
                )
                self.checkpoint.optimizer_problem = (
                    f"{problem}\nThis state is not one value per element or per group (Adafactor and Shampoo "
                    "keep such state), so it cannot be cut for other ranks. The weights alone can be exported."
                )
        self.checkpoint.scalars |= dict.fromkeys(buffer.shapes, scalars)

    def _rank_states(self, buffer: _Buffer) -> list[Any]:
        *path, index = buffer.state_path
        states = []
        for archive in self.archives:
            value = archive.value["optimizer_state_dict"]
            for key in path:
                value = value[key]
            states.append(value[index] if isinstance(value, list) else value.get(index, {}))
        return states

    def _merged_state(self, buffer: _Buffer) -> dict[Any, Any]:
        states = self._rank_states(buffer)

        def rule_for(path: KeyPath) -> Rule:
            if len(path) <= len(buffer.state_path):
                return Rule.JOINED
            key = path[len(buffer.state_path)]
            first = states[0].get(key)
            # Step counts that differ show files from different steps, which spoils the weights too.
            if key == "step":
                return Rule.SHARED
            view = as_view(first)
            is_part = key not in states[0] or key == BITSANDBYTES_STATE or (view and len(view.shape) == 1)
            return Rule.JOINED if is_part else Rule.MAY_DIFFER

        merged: dict[Any, Any] = merge_strictly(self.checkpoint.url, self.archives, states, rule_for, buffer.state_path)
        return dict(merged)

    def _read_whole_muon(self, buffer: _Buffer, flat: FlatGroup) -> bool:
        """Unless it is offloaded, each rank holds whole every matrix that its part touches."""
        config = self.checkpoint.native.config
        if self.checkpoint.native.bf16_optimizer or (config and config.offloads_optimizer):
            return False
        states = self._rank_states(buffer)
        views = [as_view(state.get(MUON_STATE)) for state in states]
        spans = [flat.touched_span(rank) for rank in self.ranks]
        held = [
            view for view, (_, length) in zip(views, spans, strict=True) if length and view and view.shape == (length,)
        ]
        complete = len(held) == sum(length > 0 for _, length in spans)
        if (
            not complete
            or len({view.dtype for view in held}) != 1
            or any(state.keys() - {MUON_STATE} for state in states)
        ):
            return False
        size = itemsize(held[0].dtype)
        for index, (name, shape) in enumerate(buffer.shapes.items()):
            # Of a matrix stored twice, each element is taken from the rank that owns its master.
            first, skip = divmod(flat.starts[index], flat.width)
            buffers = []
            for rank in range(first, first + ceil_div(skip + flat.numels[index], flat.width)):
                view = views[rank]
                assert view is not None
                shift = flat.packed_starts[index] - spans[rank][0] + rank * flat.width - flat.starts[index]
                buffers.append((view.storage.file, view.byte_offset + shift * size))
            pieces = Striped(self.checkpoint.sources.add_stripes(buffers), flat.width, skip)
            self.states.append(Tensor(name, Role.STATE, held[0].dtype, shape, pieces, MUON_STATE))
        return True


def _from_rows(rows: Tensor, name: str, shape: tuple[int, ...], width: int, skip: int, base: int) -> Tensor:
    """Take a parameter from a buffer that has a row for each rank. Its place is given as for a `Striped` piece."""
    flat = tiling.view(tiling.narrow(rows, 1, base, base + width), [rows.shape[0] * width])
    return replace(tiling.view(tiling.narrow(flat, 0, skip, skip + math.prod(shape)), shape), name=name)


def _is_scalar(value: Any) -> bool:
    """Whether a value is the same on every rank and holds no array."""
    if isinstance(value, dict | list | tuple):
        return all(map(_is_scalar, value.values() if isinstance(value, dict) else value))
    if isinstance(value, Partitioned) or next(per_rank_paths(value), None) is not None:
        return False
    view = as_view(value)
    return view is None or view.shape == ()


def _restore_order(checkpoint: DeepSpeedCheckpoint, holders: Sequence[Sequence[Archive]]) -> None:
    """Under `round_robin_gradients` the flat order depends on the number of ranks; get the optimizer's own.

    DeepSpeed's slice mappings ignore the reordering. That makes them useless as addresses, but it
    shows the option even when the config was not saved.
    """
    evidence = set()
    for index, (group, archives) in enumerate(zip(checkpoint.groups, holders, strict=True)):
        mappings = (archive.value["optimizer_state_dict"].get("param_slice_mappings") for archive in archives)
        mapped = list(dict.fromkeys(name for mapping in mappings if mapping for name in mapping[index]))
        undone = undo_round_robin(group.names, len(archives))
        if undone != group.names and mapped in (undone, group.names):
            evidence.add(mapped == undone)
    declared = checkpoint.native.config.round_robin if checkpoint.native.config else None
    checkpoint.native.round_robin = True if True in evidence or declared else False if evidence else declared
    if checkpoint.native.round_robin:
        for group, archives in zip(checkpoint.groups, holders, strict=True):
            group.names = undo_round_robin(group.names, len(archives))
