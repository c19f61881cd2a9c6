"""Reads a DeepSpeed checkpoint's headers into the model, and refuses what does not add up."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from shardflow.checkpoint.merging import state_of_rank
from shardflow.checkpoint.model import ParameterGroup, Role, SourceFile, Sources
from shardflow.checkpoint.rank_files import model_file_name, optimizer_file_name
from shardflow.checkpoint.topology import Topology
from shardflow.checkpoint.values import Record
from shardflow.errors import CheckpointError
from shardflow.formats.deepspeed import rank_state
from shardflow.formats.deepspeed.checkpoint import DeepSpeedCheckpoint
from shardflow.formats.deepspeed.config import Config
from shardflow.formats.deepspeed.discovery import Found, unsupported
from shardflow.formats.deepspeed.group_settings import GivenGroups, apply_given
from shardflow.formats.deepspeed.module import (
    module_views,
    parameter_views,
    read_module,
    read_shapes,
    read_vocabulary_padding,
)
from shardflow.formats.deepspeed.partitions import Shapes, read_partitions
from shardflow.formats.deepspeed.stage0 import read_stage0
from shardflow.formats.torch_archive.reader import Archive, open_archives
from shardflow.storage.base import Store

_STAGES = {1: 1, 2: 2, 3: 3, "optimizer_states": 1, "gradients": 2, "weights": 3}
#: The keys of `optimizer_state_dict` that describe the layout, and that a writer makes anew.
_LAYOUT_KEYS = frozenset(
    {"base_optimizer_state", "single_partition_of_fp32_groups", "optimizer_state_dict", "fp32_flat_groups"}
    | {"zero_stage", "partition_count", "group_paddings", "param_alignment_paddings", "param_slice_mappings"}
)


@dataclass(frozen=True)
class ReadOptions:
    working_weights: bool = False
    per_rank_state: Sequence[str] = ()
    param_groups: GivenGroups | None = None


@contextlib.contextmanager
def expecting_deepspeed(url: str) -> Iterator[None]:
    """A pickle can hold anything anywhere. This is the net below the checks that have their own messages."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise CheckpointError(
            f"The rank files in {url} are not laid out as DeepSpeed 0.9.5 to 0.20.3 writes them "
            f"({type(error).__name__}: {error}).\nThey are damaged, were edited, or come from another release."
        ) from error


def read_checkpoint(root: Store, found: Found, options: ReadOptions) -> DeepSpeedCheckpoint:
    with expecting_deepspeed(root.url(found.tag)):
        return _read(root, found, options)


def _read(root: Store, found: Found, options: ReadOptions) -> DeepSpeedCheckpoint:
    url, sources = root.url(found.tag), Sources()
    if not found.model_files:
        raise CheckpointError(
            f"{url} has optimizer files but no model file ({model_file_name(None)}, or {model_file_name(0)} "
            "under ZeRO-3).\nOnly it has the parameters' names and shapes. Copy it here, or pick another tag."
        )
    archives = open_archives(root, found.model_files, sources)
    checkpoint = _start(url, found, sources, archives, options)
    views = module_views(checkpoint)
    saved_shapes = checkpoint.model_state.get("param_shapes")
    if saved_shapes is not None:
        shapes = [read_shapes(group, "param_shapes", f"{url}/{archives[0].name}") for group in saved_shapes]
        trained = {name: shape for group in shapes for name, shape in group.items()}
        if len(trained) < sum(map(len, shapes)):
            raise CheckpointError(f"{url}/{archives[0].name} lists a parameter in two groups, so it has two masters.")
        _read_partitioned(root, found, checkpoint, shapes, options.working_weights)
    elif found.optimizer_files or checkpoint.stage == 3:
        raise CheckpointError(f"{url}/{archives[0].name} lists no parameters for ZeRO's files.\n{rank_state.DAMAGED}")
    else:

        def read(file: int, offset: int, size: int) -> bytes:
            return root.read(sources.files[file], offset, size)

        weights = parameter_views(checkpoint, views)
        read_stage0(checkpoint, weights, options.param_groups, read)
        names = [name for group in checkpoint.groups for name in group.names] or weights
        trained = {name: weights[name].shape for name in names}
    read_module(checkpoint, archives, views, trained)
    if options.working_weights:
        _keep_working_weights(checkpoint)
    elif options.param_groups and checkpoint.groups:
        apply_given(checkpoint, options.param_groups)
    read_vocabulary_padding(checkpoint)
    checkpoint.side_files = [SourceFile(file.path, file.size, file.version) for file in found.side_files]
    return checkpoint


def _start(
    url: str, found: Found, sources: Sources, archives: list[Archive], options: ReadOptions
) -> DeepSpeedCheckpoint:
    for archive in archives:
        if not isinstance(archive.value, dict) or not {"module", "dp_world_size"} <= archive.value.keys():
            raise CheckpointError(
                f"{url}/{archive.name} is not a DeepSpeed model file: it has no module or dp_world_size."
            )
    first = archives[0].value
    if first["module"] is None:
        raise unsupported(url, "a pipeline checkpoint")
    if first.get("mp_world_size", 1) != 1:
        raise unsupported(url, f"part of a checkpoint with {first['mp_world_size']} model-parallel ranks")
    ranks = first["dp_world_size"]
    if type(ranks) is not int or ranks < 1:
        raise CheckpointError(f"{url}/{archives[0].name} gives {ranks!r} as dp_world_size.\n{rank_state.DAMAGED}")
    zero3 = archives[0].name != model_file_name(None)
    if zero3:
        rank_state.check_ranks(url, found.model_files, ranks, archives[0].name)
    rank_state.check_names(url, archives)
    state = rank_state.merge_model_files(url, archives, options.per_rank_state)
    config = state_of_rank(state.get("ds_config"), 0)
    return DeepSpeedCheckpoint(
        url=url,
        tag=found.tag,
        topology=Topology(dp=ranks),
        sources=sources,
        model_state=state,
        pickle_protocol=archives[0].protocol,
        config=Config(config, f"the config saved in {url}") if isinstance(config, dict) else None,
        stage=3 if zero3 else 0,
    )


def _read_partitioned(
    root: Store, found: Found, checkpoint: DeepSpeedCheckpoint, shapes: list[Shapes], working_weights: bool
) -> None:
    url, ranks, zero3 = checkpoint.url, checkpoint.topology.dp, checkpoint.stage == 3
    declared = checkpoint.config.stage if checkpoint.config else None
    if working_weights:
        if zero3:
            raise CheckpointError(
                f"{url} is a ZeRO-3 checkpoint, whose weights are only in the optimizer files. "
                "There are no working weights for --working-weights to export."
            )
        has_fragments = checkpoint.model_state.get("frozen_param_shapes") is not None
        checkpoint.stage = declared if declared in (0, 1, 2) else 2 if has_fragments else 1
        checkpoint.groups = [ParameterGroup(list(group), None) for group in shapes]
        return
    files = found.optimizer_files
    bf16 = checkpoint.config is not None and checkpoint.config.precision == "bfloat16"
    example = files[0].name if files else optimizer_file_name(0, "bf16_" * bf16)
    remedy = "" if zero3 else "`export --working-weights` needs only the model file, but gives no fp32 masters."
    shard_group = checkpoint.config.get("zero_optimization", "mics_shard_size") if checkpoint.config else None
    if isinstance(shard_group, int) and 0 < shard_group < ranks:
        raise unsupported(url, "a MiCS checkpoint")
    rank_state.check_ranks(url, files, ranks, example, remedy)
    archives = open_archives(root, files, checkpoint.sources)
    rank_state.check_names(url, archives)
    for archive in archives:
        if not isinstance(archive.value, dict) or not isinstance(archive.value.get("optimizer_state_dict"), dict):
            raise CheckpointError(f"{url}/{archive.name} is not a ZeRO optimizer file: it has no optimizer_state_dict.")
    _check_partitioning(checkpoint, archives[0])
    wrapper = rank_state.merge_optimizer_files(url, archives)
    merged = wrapper["optimizer_state_dict"]
    checkpoint.bf16_optimizer = "zero_stage" not in merged
    stage = (0 if declared == 0 else 1) if checkpoint.bf16_optimizer else _stage_number(merged["zero_stage"])
    if (stage == 3) != zero3:
        raise CheckpointError(
            f"{url}/{archives[0].name} is from ZeRO stage {stage}, but {found.model_files[0].name} "
            f"is {'' if zero3 else 'not '}from stage 3.\n{rank_state.DAMAGED}"
        )
    checkpoint.stage = stage
    checkpoint.optimizer_wrapper = {key: value for key, value in wrapper.items() if key != "optimizer_state_dict"}
    checkpoint.optimizer_state = {key: value for key, value in merged.items() if key not in _LAYOUT_KEYS}
    read_partitions(checkpoint, archives, merged, shapes)


def _check_partitioning(checkpoint: DeepSpeedCheckpoint, archive: Archive) -> None:
    saved = archive.value["optimizer_state_dict"]
    inner = saved.get("base_optimizer_state") or saved.get("optimizer_state_dict")
    groups = inner.get("param_groups", ()) if isinstance(inner, dict) else ()
    if "ds_zero_partition_groups" in saved or any(group.get("moe") for group in groups):
        raise unsupported(checkpoint.url, "a mixture-of-experts checkpoint")
    counts = saved["partition_count"]
    for count in counts if isinstance(counts, list) else [counts]:
        if count != checkpoint.topology.dp:
            raise CheckpointError(
                f"{checkpoint.url}/{archive.name} is one of {count} partitions, but the model file was saved "
                f"by {checkpoint.topology.dp} ranks.\n{rank_state.DAMAGED}"
            )


def _stage_number(value: Any) -> int:
    """An enum, which some Python releases pickle by value and others by name."""
    value = value.args[-1] if isinstance(value, Record) else value
    return _STAGES[value]


def _keep_working_weights(checkpoint: DeepSpeedCheckpoint) -> None:
    checkpoint.tensors = {
        key: tensor for key, tensor in checkpoint.tensors.items() if tensor.role not in (Role.MASTER, Role.STATE)
    }
    checkpoint.masters_problem = None
    if checkpoint.precision != "float32":
        checkpoint.warnings.append(
            f"These are the {checkpoint.precision} working weights, which are less precise than the fp32 masters."
        )
