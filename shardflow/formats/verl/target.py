"""Decides what the resuming job expects: its mesh, its FSDP version, and the positions in its optimizer."""

from dataclasses import dataclass
from typing import Any

from shardflow.checkpoint.model import Checkpoint, ParameterGroup, Role, Tensor
from shardflow.checkpoint.values import Global, Record, as_json
from shardflow.containers.distributed_tensors.writer import DTensors, Grid, ShardedTensors
from shardflow.errors import CheckpointError, UsageError
from shardflow.formats.options import WriteOptions
from shardflow.formats.state_dict.training_state import settings_for_torch
from shardflow.formats.verl import units
from shardflow.formats.verl.optimizer import Cut, Slot
from shardflow.formats.verl.parameters import looks_like_buffer
from shardflow.formats.verl.reader import Saved
from shardflow.formats.verl.settings import Settings
from shardflow.options.formats import Reshape
from shardflow.settings.files import read_settings
from shardflow.text import some
from shardflow.transforms.renaming import unpadded

#: verl unpickles this call as it loads, which gives the device type of its own mesh: cuda, npu or cpu.
_DEVICE_OF_THE_JOB = Record(Global("verl.utils.device", "get_device_name"))


def grid_of(source: Checkpoint, target: Reshape) -> Grid:
    ranks, replicas = target.dp or source.topology.dp, target.replicas or 1
    if ranks % replicas:
        raise UsageError(f"--replicas {replicas} does not divide the {ranks} ranks. --dp counts all replicas' ranks.")
    return Grid(replicas, ranks // replicas)


@dataclass
class Group:
    settings: dict[str, Any]
    slots: list[Slot]


class Target:
    """One role's target. A source in rank files keeps what it had, and any other gets verl's defaults."""

    def __init__(self, source: Checkpoint, grid: Grid, options: WriteOptions[Reshape], warnings: list[str]) -> None:
        settings: Settings = options.settings
        self.source, self.grid, self._settings, self._warnings = source, grid, settings, warnings
        self.saved = saved = source.native if isinstance(source.native, Saved) else Saved()
        self.fsdp_version = settings.fsdp_version or saved.fsdp_version
        self.is_as_saved = saved.model is not None and self.fsdp_version == saved.fsdp_version
        self.tensors = {name: unpadded(source, tensor) for name, tensor in source.state_dict().items()}
        if saved.model:
            self.parameters = list(saved.model.shapes)
        elif settings.parameter_order:
            listed = read_settings(settings.parameter_order, "parameter_order", options.storage_options)
            self.parameters = self._parameters_as_listed(listed)
        else:
            self.parameters = self._parameters_in_order()
        self.modules = (saved.model and saved.model.modules) or units.default_modules(self.parameters)
        self.cut = self._cut()
        self.groups = self._groups() if source.groups else []
        self._units = [
            {name: self.tensors[name].numel for name in unit} for unit in units.units_of(self.parameters, self.modules)
        ]
        self._alignment = self._choose_alignment() if self.cut is Cut.ORIGINAL else 1
        self._note_lost_cuts()

    def _is_parameter(self, tensor: Tensor) -> bool:
        if tensor.role is Role.WEIGHT:
            return not looks_like_buffer(tensor.name, tensor.dtype)
        return tensor.role is not Role.BUFFER

    def _parameters_as_listed(self, listed: Any) -> list[str]:
        if not isinstance(listed, list) or not all(isinstance(name, str) for name in listed):
            raise UsageError("parameter_order must name a file with a JSON list of names.")
        names = list(dict.fromkeys(self.source.aliases.get(name, name) for name in map(str, listed)))
        if unknown := [name for name in names if name not in self.tensors]:
            raise UsageError(f"parameter_order lists what {self.source.url} lacks: {some(unknown)}.")
        known = (name for name, tensor in self.tensors.items() if tensor.role in (Role.MASTER, Role.FROZEN))
        if absent := sorted(set(known) - set(names)):
            raise UsageError(f"parameter_order leaves out these parameters: {some(absent)}.")
        return names

    def _parameters_in_order(self) -> list[str]:
        """verl loads its optimizer by position, so a wrong order would swap the moments of tensors of one shape."""
        source = self.source
        names = list(dict.fromkeys(t.name for t in source.entries().values() if t and self._is_parameter(t)))
        listed = [name for group in source.groups for name in group.names]
        is_one_list = len(source.groups) == 1 and len(listed) == len(names) and source.has_order
        if is_one_list and (source.order_given or not source.has_model_order):
            return listed
        place = {name: index for index, name in enumerate(names)}
        agrees = all(group.names == sorted(group.names, key=place.__getitem__) for group in source.groups)
        is_shown = source.has_model_order and (is_one_list or source.module.keys() >= set(names))
        if listed and (not is_shown or (source.has_order and not agrees)):
            raise CheckpointError(
                f"verl loads its optimizer by position, and {source.url} does not show the order of the model's "
                "parameters.\nPass --format-setting parameter_order=FILE, a JSON list of the names in "
                "model.named_parameters()."
            )
        return names

    def _cut(self) -> Cut:
        asked, saved = self._settings.use_orig_params, self.saved.optimizer
        if self.fsdp_version == 2:
            if asked is not None:
                raise UsageError("use_orig_params is a setting of FSDP1. Leave it out, or set fsdp_version=1.")
            return Cut.LIKE_PARAMETERS
        keeps_original = saved is not None and self.is_as_saved and saved.cut is not Cut.FLAT
        return Cut.ORIGINAL if (keeps_original if asked is None else asked) else Cut.FLAT

    def _groups(self) -> list[Group]:
        source, saved = self.source, self.saved.optimizer
        held = [{name for slot in group for name in slot} for group in saved.slots] if saved else []
        is_regrouped = len(held) != len(source.groups) or not all(
            map(set.issuperset, held, (g.names for g in source.groups))
        )
        if saved and not is_regrouped:
            if (saved.cut is Cut.FLAT) == (self.cut is Cut.FLAT):
                pairs = zip(source.groups, saved.slots, strict=True)
                return [Group(dict(group.settings or {}), slots) for group, slots in pairs]
            if not all(slot for group in saved.slots for slot in group):
                raise CheckpointError(
                    f"The optimizer in {source.url} lists parameters that its model files lack, as when only LoRA's "
                    "are saved. Keep the source's fsdp_version and use_orig_params."
                )
        if saved and len(source.groups) > 1 and self.cut is not Cut.FLAT:
            return [Group(dict(g.settings or {}), [(name,) for name in g.names]) for g in source.groups]
        if self.cut is Cut.FLAT:
            return [Group(self._one_groups_settings(), units.units_of(self.parameters, self.modules))]
        return [Group(self._one_groups_settings(), [(name,) for name in self.parameters])]

    def _one_groups_settings(self) -> dict[str, Any]:
        def size(group: ParameterGroup) -> int:
            return sum(self.tensors[name].numel for name in group.names)

        source = self.source
        settings = settings_for_torch(source, max(source.groups, key=size))
        every = [settings_for_torch(source, group) for group in source.groups if group.names]
        if odd := [
            key for key in settings if any(as_json(other.get(key)) != as_json(settings[key]) for other in every)
        ]:
            taken = some(f"{key}={as_json(settings[key])}" for key in odd)
            self._warnings.append(f"verl has one parameter group, so all parameters get the largest group's {taken}.")
        if settings.get("bias_correction") is False:
            self._warnings.append("The source's Adam ran without bias correction, which torch's Adam always applies.")
        return settings

    def _choose_alignment(self) -> int:
        """The files do not record the type that the job computes in, but the source's own pieces can rule one out."""
        if self._settings.param_dtype:
            return units.ALIGNMENTS[self._settings.param_dtype]
        saved, model, shards = self.saved.optimizer, self.saved.model, self.grid.shards
        fitting = [units.ALIGNMENTS["bf16"], units.ALIGNMENTS["fp32"]]
        if saved and model:
            held = {one: units.spans_held(self._units, one, model.shards, 0) for one in fitting}
            fitting = [
                one for one in fitting if all(len(held[one][n]) == size for n, size in saved.first_shard.items())
            ]
        if not fitting:
            raise CheckpointError(f"The optimizer in {self.source.url} is not cut as FSDP1 cuts its wrapped modules.")
        cuts = [[units.spans_held(self._units, one, shards, shard) for shard in range(shards)] for one in fitting]
        if cuts[0] != cuts[-1]:
            self._warnings.append(
                "With use_orig_params, the optimizer's pieces depend on the type that the job computes in. They are "
                "cut for bf16 or fp16. For a job in fp32, pass --format-setting param_dtype=fp32."
            )
        return fitting[0]

    def _note_lost_cuts(self) -> None:
        shares = self.saved.shares.values()
        if any(len(share.axes) != 1 for share in shares) or len({share.count for share in shares}) > 1:
            self._warnings.append(
                f"{self.source.url} was cut by more than FSDP, such as by tensor or expert parallelism. "
                "The result is for a job that uses FSDP alone."
            )

    def axis_of(self, name: str) -> int:
        share = self.saved.shares.get(name)
        return share.axes[0] if share and self.is_as_saved and len(share.axes) == 1 else 0

    def spans_held(self, shard: int) -> dict[str, range]:
        return units.spans_held(self._units, self._alignment, self.grid.shards, shard)

    def wrapper(self, rank: int) -> DTensors | ShardedTensors | None:
        """Return what makes a rank's shares into the job's kind of tensor. FSDP1 with one shard has plain ones."""
        if self.fsdp_version == 1 and self.grid.shards == 1:
            return None
        share = next(iter(self.saved.shares.values()), None)
        like = share.dtensor if share else None
        if share and not like and self.is_as_saved:
            if self.grid.replicas > 1:
                raise UsageError(f"{self.source.url} was saved with no device mesh, and --replicas needs one.")
            return ShardedTensors(self.grid.ranks, rank)
        device = self._settings.device or (None if like else _DEVICE_OF_THE_JOB)
        return DTensors(self.grid, rank, like, ("ddp", "fsdp")[-len(self.grid.shape) :], device)
