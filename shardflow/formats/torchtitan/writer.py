"""Lays out a checkpoint that has torchtitan's names as the DCP folder that torchtitan is given."""

import json
import posixpath
from typing import cast

from shardflow.checkpoint.layout import LayoutBuilder
from shardflow.checkpoint.leaves import Leaves
from shardflow.checkpoint.model import Checkpoint, Role
from shardflow.checkpoint.output import Output
from shardflow.containers.dcp.metadata import METADATA, pickle_metadata
from shardflow.containers.dcp.writer import add_data
from shardflow.containers.stored import add_leaves
from shardflow.errors import CheckpointError
from shardflow.formats.options import WriteOptions
from shardflow.formats.side_files import MODEL_FILES
from shardflow.formats.state_dict.data_loader import loader_ranks
from shardflow.formats.torchtitan.optimizer import WEIGHTS_ONLY, flat_optimizer
from shardflow.formats.torchtitan.settings import Settings
from shardflow.formats.torchtitan.trainer_state import is_own, new_state, older_scheduler, resized
from shardflow.options.formats import Reshape
from shardflow.transforms.renaming import unpadded

_CONFIG = "config.json"
_START = "Start torchtitan with --checkpoint.enable and --checkpoint.initial_load_path at this folder's absolute path"


def lay_out_torchtitan(source: Checkpoint, options: WriteOptions[Reshape]) -> Output:
    source.require_masters()
    builder = LayoutBuilder(source.sources, ())
    output, saved = Output(builder.layout, "", ""), loader_ranks(source) if is_own(source) else None
    ranks = options.target.dp or saved or source.topology.dp
    if _keeps_its_keys(source, options):
        leaves = cast(Leaves, source.native)
    else:
        leaves = _model(source) | _training(source, options.settings, ranks, output)
    is_run = "train_state.step" in leaves
    if is_run and saved and saved != ranks:
        leaves = resized(leaves, saved, ranks, output)
    if source.format != "translated":
        output.notes.append("The names are the source's own. The setting version gives those of torchtitan 0.2 or 0.3.")
    else:
        output.notes.append(f"The job's flavor must be the model in {_CONFIG}. torchtitan compares only the shapes.")
    if options.target.tp or options.target.pp or options.target.ep:
        output.notes.append("torchtitan loads it under any TP, PP and EP, so those sizes change nothing in the files.")
    metadata = add_data(builder, source, leaves, ranks, output)
    _add_side_files(builder, source, options)
    builder.add_file(METADATA, pickle_metadata(metadata), entry_point=True)
    flag = ", and --checkpoint.no_initial_load_model_only" * is_run
    output.notes.append(f"{_START}{flag}. A step-N in the job's own checkpoint folder would be loaded in its place.")
    output.summary = f"a torchtitan checkpoint for DP {ranks}" if is_run else "a torchtitan checkpoint of weights"
    return output


def _keeps_its_keys(source: Checkpoint, options: WriteOptions[Reshape]) -> bool:
    """Whether torchtitan saved it as it is, so that even entries which shardflow cannot read are carried."""
    if source.format != "dcp" or not is_own(source) or options.settings.weights_only or options.reading.param_groups:
        return False
    return source.module.keys() <= cast(Leaves, source.native).keys()


def _model(source: Checkpoint) -> Leaves:
    leaves: Leaves = {}
    for name, tensor in source.entries().items():
        if tensor is not None or name in source.module:  # A fused parameter's weight is there in parts.
            add_leaves(leaves, (name,), source.module[name] if tensor is None else unpadded(source, tensor))
    return leaves


def _training(source: Checkpoint, settings: Settings, ranks: int, output: Output) -> Leaves:
    if settings.weights_only:
        reason = "the setting weights_only leaves it out"
        source.account.drop([tensor.name for tensor in source.with_role(Role.STATE)], reason)
        source.account.drop(source.training.values, reason)
        return {}
    if source.optimizer_problem:
        raise CheckpointError(f"{source.optimizer_problem}\n{WEIGHTS_ONLY}")
    if not any(group.names for group in source.groups):
        return {}
    leaves: Leaves = {}
    add_leaves(leaves, ("optimizer",), flat_optimizer(source, settings.lr, output))
    state = source.training.values if is_own(source) else new_state(source, ranks, output)
    return leaves | state | (older_scheduler(source, settings, state, output) if settings.is_older else {})


def _add_side_files(builder: LayoutBuilder, source: Checkpoint, options: WriteOptions[Reshape]) -> None:
    """The config and the tokenizer make the folder fit for --hf_assets_path, and for the way back to the hub."""
    files = {name: file for name, file in source.files_near().items() if MODEL_FILES.fullmatch(name)}
    if source.format == "dcp":
        files |= {file.path: file for file in source.side_files if not posixpath.dirname(file.path)}
    if options.config:
        files.pop(_CONFIG, None)
        builder.add_file(_CONFIG, json.dumps(options.config, indent=2).encode() + b"\n")
    for name, file in files.items():
        builder.copy_file(name, file)
