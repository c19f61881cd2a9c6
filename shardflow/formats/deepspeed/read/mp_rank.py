"""Reads the files of one model-parallel rank, which are those of a whole job without PP and TP."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from shardflow.checkpoint.experts import parse_expert
from shardflow.checkpoint.merging import state_of_rank
from shardflow.checkpoint.model import Checkpoint, ParameterGroup, Role, Sources
from shardflow.checkpoint.rank_files import optimizer_file_name
from shardflow.checkpoint.topology import Topology
from shardflow.checkpoint.training import TrainingState, architecture_in
from shardflow.checkpoint.values import Record, View
from shardflow.containers.torch_zip.reader import Archive
from shardflow.errors import CheckpointError
from shardflow.formats.deepspeed.checkpoint import DeepSpeedCheckpoint, DeepSpeedState
from shardflow.formats.deepspeed.config import Config
from shardflow.formats.deepspeed.param_groups import apply_given
from shardflow.formats.deepspeed.read import rank_state
from shardflow.formats.deepspeed.read.discovery import unsupported
from shardflow.formats.deepspeed.read.module import module_views, parameter_views, read_module, read_shapes
from shardflow.formats.deepspeed.read.partitions import Holder, Shapes, read_partitions
from shardflow.formats.deepspeed.read.rank_state import RankFiles
from shardflow.formats.deepspeed.read.stage0 import read_stage0
from shardflow.formats.deepspeed.rules.resolution import GivenRules
from shardflow.formats.deepspeed.write.expert_groups import join_chunks
from shardflow.formats.options import ReadOptions
from shardflow.formats.state_dict.param_groups import GivenGroups
from shardflow.storage.base import Store

_STAGES = {1: 1, 2: 2, 3: 3, "optimizer_states": 1, "gradients": 2, "weights": 3}
#: The keys of `optimizer_state_dict` that describe the layout, and that a writer makes anew.
OPTIMIZER_LAYOUT_KEYS = frozenset(
    {"base_optimizer_state", "single_partition_of_fp32_groups", "optimizer_state_dict", "fp32_flat_groups"}
    | {"zero_stage", "partition_count", "group_paddings", "param_alignment_paddings", "param_slice_mappings"}
)


@dataclass(frozen=True)
class RankOptions:
    """The reading options that DeepSpeed's files need, with the files of settings that they name already parsed."""

    working_weights: bool = False
    per_rank_state: Sequence[str] = ()
    param_groups: GivenGroups | None = None
    rules: GivenRules = field(default_factory=GivenRules)
    sources: Sources | None = None

    @classmethod
    def of(cls, options: ReadOptions) -> "RankOptions":
        reading = options.reading
        rules = GivenRules.of(reading, options.storage_options)
        return cls(reading.working_weights, reading.per_rank_state, options.param_groups, rules, options.sources)


def check_optimizer_files(url: str, model: Archive, names: Sequence[str], mp_ranks: int) -> None:
    saved, ranks = model.value.get("ds_config"), model.value["dp_world_size"]
    config = Config(saved if isinstance(saved, dict) else {}, f"the config saved in {url}")
    shard_group = config.get("zero_optimization", "mics_shard_size")
    if isinstance(shard_group, int) and 0 < shard_group < ranks:
        raise unsupported(url, "a MiCS checkpoint")
    example = names[0] if names else optimizer_file_name(0, "bf16_" * (config.precision == "bfloat16"))
    remedy = "`export --working-weights` needs no optimizer file, but gives no fp32 masters."
    remedy *= model.name.startswith("mp_rank")
    rank_state.check_ranks(url, names, ranks, mp_ranks, example, remedy)


def read_rank(root: Store, tag: str, sources: Sources, files: RankFiles, options: RankOptions) -> DeepSpeedCheckpoint:
    url, archives = root.url(tag), files.models
    checkpoint = start(url, tag, sources, archives, options.per_rank_state)
    views = module_views(checkpoint)
    given = options.param_groups
    if given and archives[0].value.get("mp_world_size", 1) > 1:
        given = given.among(views)
    saved_shapes = checkpoint.native.model_state.get("param_shapes")
    if saved_shapes is not None:
        shapes = [read_shapes(group, "param_shapes", f"{url}/{archives[0].name}") for group in saved_shapes]
        local = {name: shape for group in shapes for name, shape in group.items()}
        if len(local) < sum(map(len, shapes)):
            raise CheckpointError(f"{url}/{archives[0].name} lists a parameter in two groups, so it has two masters.")
        trained = {name: local[files.experts.local_name(name)] for name in files.experts.of_all_ranks(local)}
        if options.working_weights:
            _name_groups(checkpoint, shapes)
        else:
            _read_partitioned(checkpoint, files, shapes)
    elif checkpoint.native.stage == 3:
        raise CheckpointError(f"{url}/{archives[0].name} lists no parameters for ZeRO's files.\n{rank_state.DAMAGED}")
    else:
        weights = parameter_views(checkpoint, views)
        _read_unpartitioned(checkpoint, files, weights, given, root)
        names = files.experts.of_all_ranks(name for group in checkpoint.groups for name in group.names) or weights
        trained = {name: weights[name].shape for name in names}
    read_module(checkpoint, archives, views, trained)
    if files.experts.counts:
        join_chunks(checkpoint, files.experts)
    if options.working_weights:
        _keep_working_weights(checkpoint)
    elif given and checkpoint.groups:
        apply_given(checkpoint, given)
    return checkpoint


def start(
    url: str, tag: str, sources: Sources, archives: Sequence[Archive], per_rank_state: Sequence[str]
) -> DeepSpeedCheckpoint:
    """A checkpoint with the merged state of these model files, and no tensors yet."""
    state = rank_state.merge_model_files(url, archives, per_rank_state)
    config = state_of_rank(state.get("ds_config"), 0)
    native = DeepSpeedState(
        model_state=state,
        config=Config(config, f"the config saved in {url}") if isinstance(config, dict) else None,
        stage=0 if archives[0].name.startswith("mp_rank") else 3,
    )
    return Checkpoint(
        format="deepspeed",
        url=url,
        tag=tag,
        topology=Topology(dp=state["dp_world_size"]),
        sources=sources,
        pickle_protocol=archives[0].protocol,
        architecture=architecture_in(state.get("args")),
        training=TrainingState(step=native.count("global_steps")),
        native=native,
    )


def _read_unpartitioned(
    checkpoint: DeepSpeedCheckpoint, files: RankFiles, weights: dict[str, View], given: GivenGroups | None, root: Store
) -> None:
    """With experts each EP rank has an optimizer. The first is read last, so that its groups and other state stay."""
    experts = files.experts
    if not files.expert_optimizers:
        read_stage0(checkpoint, weights, given, root, files.stale)
    for ep_rank, saved in reversed(list(enumerate(files.expert_optimizers))):
        checkpoint.native.model_state["optimizer"], checkpoint.groups = saved, []
        own = {name: view for name, view in weights.items() if experts.is_on(name, ep_rank)}
        read_stage0(checkpoint, own, given and given.among(own), root, files.stale)


def _name_groups(checkpoint: DeepSpeedCheckpoint, shapes: list[Shapes]) -> None:
    """What the model file alone says about the optimizer."""
    if checkpoint.native.stage == 3:
        raise CheckpointError(
            f"{checkpoint.url} is a ZeRO-3 checkpoint, whose weights are only in the optimizer files. "
            "There are no working weights for --working-weights to export."
        )
    declared = checkpoint.native.config.stage if checkpoint.native.config else None
    has_fragments = checkpoint.native.model_state.get("frozen_param_shapes") is not None
    checkpoint.native.stage = declared if declared in (0, 1, 2) else 2 if has_fragments else 1
    checkpoint.groups = [ParameterGroup(list(group), None) for group in shapes]


def _read_partitioned(checkpoint: DeepSpeedCheckpoint, files: RankFiles, shapes: list[Shapes]) -> None:
    url, archives, zero3 = checkpoint.url, files.optimizers, checkpoint.native.stage == 3
    declared = checkpoint.native.config.stage if checkpoint.native.config else None
    holders = [_holders(files, group) for group in shapes]
    _check_partitioning(checkpoint, archives[0], holders)
    wrapper = rank_state.merge_optimizer_files(url, archives)
    merged = wrapper["optimizer_state_dict"]
    checkpoint.native.bf16_optimizer = "zero_stage" not in merged
    stage = (0 if declared == 0 else 1) if checkpoint.native.bf16_optimizer else stage_number(merged["zero_stage"])
    if (stage == 3) != zero3:
        raise CheckpointError(
            f"{url}/{archives[0].name} is from ZeRO stage {stage}, but {files.models[0].name} "
            f"is {'' if zero3 else 'not '}from stage 3.\n{rank_state.DAMAGED}"
        )
    checkpoint.native.stage = stage
    checkpoint.native.optimizer_wrapper = {
        key: value for key, value in wrapper.items() if key != "optimizer_state_dict"
    }
    checkpoint.native.optimizer_state = {
        key: value for key, value in merged.items() if key not in OPTIMIZER_LAYOUT_KEYS
    }
    read_partitions(checkpoint, merged, holders)


def _holders(files: RankFiles, group: Shapes) -> list[Holder]:
    if not files.experts.counts or not any(map(parse_expert, group)):
        return [Holder(group, files.optimizers)]
    return [
        Holder({files.experts.global_name(name, ep_rank): shape for name, shape in group.items()}, archives)
        for ep_rank, archives in enumerate(files.holders[files.experts.size_of(group)])
    ]


def _check_partitioning(checkpoint: DeepSpeedCheckpoint, archive: Archive, holders: list[list[Holder]]) -> None:
    saved = archive.value["optimizer_state_dict"]
    if "ds_zero_partition_groups" in saved:
        raise unsupported(checkpoint.url, "an AutoEP checkpoint")
    counts = saved["partition_count"]
    for count, group in zip(counts if isinstance(counts, list) else [counts], holders, strict=False):
        if count != len(group[0].archives):
            raise CheckpointError(
                f"{checkpoint.url}/{archive.name} is one of {count} partitions, but the model file was saved "
                f"by {checkpoint.topology.dp} ranks.\n{rank_state.DAMAGED}"
            )


def stage_number(value: Any) -> int:
    """An enum, which some Python releases pickle by value and others by name."""
    value = value.args[-1] if isinstance(value, Record) else value
    return _STAGES[value]


def _keep_working_weights(checkpoint: DeepSpeedCheckpoint) -> None:
    checkpoint.tensors = {
        key: tensor for key, tensor in checkpoint.tensors.items() if tensor.role not in (Role.MASTER, Role.STATE)
    }
    checkpoint.masters_problem = None
    if (precision := checkpoint.native.precision) != "float32":
        checkpoint.warnings.append(
            f"These are the {precision} working weights, which are less precise than the fp32 masters."
        )
