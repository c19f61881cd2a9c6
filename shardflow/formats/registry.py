"""The one place that finds, reads and lays out a checkpoint, whatever its format."""

from collections.abc import Mapping
from typing import Any

from shardflow.errors import CheckpointError
from shardflow.formats.deepspeed import discovery
from shardflow.formats.deepspeed.checkpoint import DeepSpeedCheckpoint
from shardflow.formats.deepspeed.config import Config
from shardflow.formats.deepspeed.group_settings import GivenGroups
from shardflow.formats.deepspeed.reader import ReadOptions, expecting_deepspeed, read_checkpoint
from shardflow.formats.deepspeed.target import ReshapeOptions
from shardflow.formats.deepspeed.writer import lay_out_reshape
from shardflow.formats.options import Export, Reading, Reshape
from shardflow.formats.outline import Outline
from shardflow.formats.settings_files import read_settings
from shardflow.formats.weights import lay_out_export
from shardflow.storage.base import Store

Found = discovery.Found


def discover(store: Store, tag: str | None) -> tuple[Store, Found]:
    """The checkpoint's files from listings, and the store that their paths are relative to."""
    return discovery.discover(store, tag)


def read(root: Store, found: Found, reading: Reading, storage_options: Mapping[str, Any]) -> DeepSpeedCheckpoint:
    """Read every header. `storage_options` are for the files of settings that `reading` names."""
    groups = None
    if reading.param_groups:
        groups = GivenGroups.parse(read_settings(reading.param_groups, "--param-groups", storage_options))
    return read_checkpoint(root, found, ReadOptions(reading.working_weights, reading.per_rank_state, groups))


def lay_out(
    checkpoint: DeepSpeedCheckpoint,
    target: Export | Reshape,
    reading: Reading,
    root: Store,
    storage_options: Mapping[str, Any],
) -> Outline:
    with expecting_deepspeed(checkpoint.url):
        if isinstance(target, Export):
            return lay_out_export(checkpoint, target, root, storage_options)
        if max(target.pp or 1, target.tp or 1, target.ep or 1) > 1 or target.format not in (None, "deepspeed"):
            raise CheckpointError("Writing this layout is not supported yet. Only --dp can change.")
        config = None
        if target.ds_config:
            config = Config.from_user(read_settings(target.ds_config, "--ds-config", storage_options), target.ds_config)
        return lay_out_reshape(checkpoint, ReshapeOptions(target.dp, target.zero_stage, config))
