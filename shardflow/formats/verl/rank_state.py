"""Describes what one rank saves: its share of the model's state dict, and of the optimizer's."""

import math
from collections import OrderedDict
from dataclasses import replace
from typing import Any

from shardflow.checkpoint.boxes import ceil_div
from shardflow.checkpoint.layout import LayoutBuilder, Region
from shardflow.checkpoint.model import Role, Tensor
from shardflow.checkpoint.tiling import narrow
from shardflow.checkpoint.values import Record, as_json, as_view
from shardflow.containers.distributed_tensors.reader import chunk
from shardflow.containers.torch_zip.writer import NewStorage
from shardflow.errors import CheckpointError
from shardflow.formats.state_dict.training_state import step_as_tensor
from shardflow.formats.verl import units
from shardflow.formats.verl.optimizer import Cut, Slot
from shardflow.formats.verl.target import Target
from shardflow.transforms.renaming import unpadded


class RankStates:
    def __init__(self, builder: LayoutBuilder, target: Target) -> None:
        self._builder, self._target, self._source = builder, target, target.source
        self._entries = self._source.entries()
        self._runs: dict[tuple[tuple[str, str], ...], int] = {}
        self._states: dict[str, dict[str, Tensor]] = {}
        for tensor in self._source.with_role(Role.STATE):
            self._states.setdefault(tensor.name, {})[tensor.state] = unpadded(self._source, tensor)
        for group in target.groups:
            for slot in group.slots:
                self._refuse_unlike(slot)

    def _refuse_unlike(self, slot: Slot) -> None:
        def kinds(name: str) -> Any:
            dtypes = {key: tensor.dtype for key, tensor in self._states.get(name, {}).items()}
            return dtypes, as_json(self._source.scalars.get(name, {}))

        if other := next((name for name in slot[1:] if kinds(name) != kinds(slot[0])), None):
            raise CheckpointError(
                f"FSDP1 joins {slot[0]} and {other} in one flat parameter, but they have different optimizer states or "
                "step counts.\nPass --format-setting fsdp_version=2, or use_orig_params=true, and resume with that."
            )

    def _piece(self, tensors: list[Tensor], span: range, shape: tuple[int, ...]) -> Record:
        """Return some elements of tensors that lie end to end. One run of the layout serves all ranks."""
        key, dtype = tuple((tensor.name, tensor.kind) for tensor in tensors), tensors[0].dtype
        if key not in self._runs:
            self._runs[key] = self._builder.run(dtype, tensors, (tensor.numel for tensor in tensors))
        return NewStorage(dtype, Region(self._runs[key], span.start, len(span)) if span else None).tensor(shape)

    def _whole(self, tensor: Tensor) -> Record:
        return self._piece([tensor], range(tensor.numel), tensor.shape)

    def _share(self, tensor: Tensor, wrapper: Any, shard: int) -> Record:
        if wrapper is None:
            return self._whole(tensor)
        if not tensor.shape:
            raise CheckpointError(
                f"FSDP cannot cut {tensor.name}, which has no axes. If it is a buffer, pass --buffers."
            )
        axis = self._target.axis_of(tensor.name)
        span = chunk(tensor.shape[axis], self._target.grid.shards, shard)
        if axis:
            part = narrow(tensor, axis, span.start, span.stop)
            local = NewStorage(tensor.dtype, part if part.numel else None).tensor(part.shape)
        else:
            row = math.prod(tensor.shape[1:])
            local = self._piece([tensor], range(span.start * row, span.stop * row), (len(span), *tensor.shape[1:]))
        share: Record = wrapper.tensor(local, tensor.dtype, tensor.shape, axis)
        return share

    def model(self, rank: int) -> dict[str, Any]:
        target = self._target
        wrapper, shard, parameters = target.wrapper(rank), rank % target.grid.shards, set(target.parameters)
        held = {
            name: self._share(tensor, wrapper, shard) if name in parameters else self._whole(tensor)
            for name, tensor in target.tensors.items()
        }
        state = OrderedDict(
            (name, held[t.name] if t else self._source.module[name]) for name, t in self._entries.items()
        )
        if target.saved.model is None:  # A reader takes the order of the optimizer's positions from this one.
            for name in (*target.parameters, *self._source.aliases):
                state.move_to_end(name)
        if target.is_as_saved and target.saved.metadata:
            vars(state)["_metadata"] = target.saved.metadata
        elif target.fsdp_version == 1:
            vars(state)["_metadata"] = units.as_metadata(target.modules)
        return state

    def optimizer(self, rank: int) -> dict[str, Any]:
        target, groups = self._target, []
        wrapper, shard = target.wrapper(rank), rank % target.grid.shards
        spans = target.spans_held(shard) if target.cut is Cut.ORIGINAL and wrapper else None
        slots = [slot for group in target.groups for slot in group.slots]
        state = {}
        for position, slot in enumerate(slots):
            if not slot or (spans is not None and not spans[slot[0]]):
                continue
            values = {key: _own_copy(key, value) for key, value in self._source.scalars.get(slot[0], {}).items()}
            for key in self._states.get(slot[0], {}):
                tensors = [self._states[name][key] for name in slot]
                if target.cut is Cut.FLAT:
                    width = ceil_div(sum(tensor.numel for tensor in tensors), target.grid.shards)
                    values[key] = self._piece(tensors, range(shard * width, (shard + 1) * width), (width,))
                elif spans is not None:
                    values[key] = self._piece(tensors, spans[slot[0]], (len(spans[slot[0]]),))
                else:
                    values[key] = self._share(tensors[0], wrapper, shard)
            if values:
                state[position] = values
        start = 0
        for group in target.groups:
            groups.append(group.settings | {"params": list(range(start, start + len(group.slots)))})
            start += len(group.slots)
        return {"state": state, "param_groups": groups}


def _own_copy(key: str, value: Any) -> Any:
    """Parameters that shared one step count in the file would each add to it at every step."""
    value = step_as_tensor(value) if key == "step" else value
    view = as_view(value)
    return replace(value, args=(replace(view.storage), *value.args[1:])) if view else value
