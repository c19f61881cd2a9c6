"""Restates DeepSpeed's own bookkeeping in the fields of a checkpoint that every format and check understands."""

import contextlib
import functools
import operator
import re
from typing import Any

from shardflow.checkpoint.leaves import Leaf, dotted
from shardflow.checkpoint.merging import per_rank_paths, state_of_rank
from shardflow.checkpoint.splits import Kind
from shardflow.checkpoint.values import as_view
from shardflow.errors import CheckpointError, UsageError
from shardflow.formats.deepspeed.checkpoint import DEEPSPEED_KEYS, DeepSpeedCheckpoint, DeepSpeedState
from shardflow.formats.deepspeed.param_groups import require_settings
from shardflow.formats.deepspeed.read.module import entries
from shardflow.formats.deepspeed.write import batch


def fill_common_fields(checkpoint: DeepSpeedCheckpoint) -> None:
    """This is the last step of reading a native or a Universal checkpoint."""
    native, rules = checkpoint.native, checkpoint.native.rules
    module = state_of_rank(native.model_state.get("module"), 0)
    checkpoint.module = {name: value for name, value in entries(module or {}) if not as_view(value)}
    checkpoint.zero_stage = None if native.origin else native.stage
    checkpoint.presumed_splits = [name for name in rules.presumed if rules.splits[name].kind is Kind.SPLIT]
    checkpoint.unjoined = frozenset(rules.unknown if checkpoint.topology.tp > 1 else ())
    _fill_training(checkpoint)
    # A malformed value in the saved config must stop only the jobs that need it, and never an export.
    with contextlib.suppress(UsageError):
        _fill_batch(checkpoint)
    try:
        _fill_settings(checkpoint)
        require_settings(checkpoint)
    except (CheckpointError, UsageError) as error:
        checkpoint.settings_problem = str(error)


def _fill_training(checkpoint: DeepSpeedCheckpoint) -> None:
    native, training = checkpoint.native, checkpoint.training
    client = _client_state(native)
    first = state_of_rank(client, 0)
    training.values = {str(key): Leaf((str(key),), value) for key, value in first.items() if value is not None}
    training.differing = list(per_rank_paths(client))
    training.other_ranks = {
        f"by_rank.{dotted(path)}": functools.reduce(operator.getitem, path, client) for path in training.differing
    } | {f"mp_rank_{index:02d}": _client_state(rank.native) for index, rank in enumerate(native.ranks) if index}
    training.step_files = [file.path for file in checkpoint.sources.files if file.path.endswith("model_states.pt")]
    training.optimizer_steps = _optimizer_steps(native, training.step or 0)
    training.sharding_stage = native.stage
    if isinstance(version := native.model_state.get("ds_version"), str):
        training.versions = {"deepspeed": version}


def _client_state(native: DeepSpeedState) -> dict[str, Any]:
    return {key: value for key, value in native.model_state.items() if key not in DEEPSPEED_KEYS}


def _optimizer_steps(native: DeepSpeedState, step: int) -> frozenset[int]:
    """fp16 skips steps that overflow. Before 0.14, DeepSpeed made the optimizer's state with a step of its own."""
    taken = frozenset({step, step - (native.count("skipped_steps") or 0)})
    release = tuple(map(int, re.findall("[0-9]{1,6}", str(native.model_state.get("ds_version")))[:2]))
    return taken | {count + 1 for count in taken} if release < (0, 14) else taken


def _fill_batch(checkpoint: DeepSpeedCheckpoint) -> None:
    training, config = checkpoint.training, checkpoint.native.config
    size = training.global_batch = batch.recorded_batch(checkpoint)
    if config:
        micro = config.count(batch.MICRO)
        implied = size and micro and size // (micro * checkpoint.topology.dp)
        training.micro_steps = config.count(batch.STEPS) or implied or 1


def _fill_settings(checkpoint: DeepSpeedCheckpoint) -> None:
    training, config = checkpoint.training, checkpoint.native.config
    training.precision = checkpoint.native.precision
    training.not_portable = ["DeepSpeed's loss scaler"] * (training.precision == "float16")
    if training.not_portable:  # Without ZeRO, its counters lie among the optimizer's keys.
        saved = checkpoint.native.optimizer_state
        training.loss_scaler = saved.get("loss_scaler") or {"cur_scale": saved.get("cur_scale")}
    if config and str(config.get("optimizer", "type")).lower() == "adam":
        training.coupled_weight_decay = config.flag("optimizer", "params", "adam_w_mode") is False
