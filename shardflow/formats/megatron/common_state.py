"""Builds `common.pt`: the `args`, the optimizer's groups and the scheduler that the next job loads."""

from dataclasses import dataclass, field
from typing import Any

from shardflow.checkpoint.leaves import nested
from shardflow.checkpoint.model import Checkpoint, ParameterGroup, Role
from shardflow.checkpoint.values import Global, Record, as_number, same
from shardflow.errors import CheckpointError
from shardflow.formats.megatron.groups import INITIAL_LR, find_all, has_no_decay
from shardflow.formats.megatron.keys import parse_key
from shardflow.formats.megatron.next_job import NextJob
from shardflow.formats.megatron.saved import Saved
from shardflow.formats.megatron.settings import Settings
from shardflow.text import some

_FORMAT = "fully_reshardable"
_SCHEDULER = "opt_param_scheduler"
#: What describes the ranks of the job that saved, or is written anew.
_NOT_CARRIED = ("optimizer", _SCHEDULER, "rerun_state_machine")
#: Megatron compares these with the job's own.
_REQUIRED_ARGS = ("num_layers", "hidden_size", "num_attention_heads")
_OLDER_NAMES = {"layernorm_epsilon": "norm_epsilon", "layernorm_zero_centered_gamma": "apply_layernorm_1p"}


@dataclass
class Common:
    values: dict[str, Any]
    #: The flags that the next job needs in order to load these values.
    flags: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def common_state(
    source: Checkpoint, job: NextJob, settings: Settings, step: int | None, with_optimizer: bool, args: dict[str, Any]
) -> Common:
    """`args` are values to set in the written `args`, beside the architecture and the parallel sizes."""
    saved = source.native if isinstance(source.native, Saved) else Saved({}, {})
    common = Common({key: value for key, value in saved.common.items() if key not in _NOT_CARRIED})
    original = saved.common.get("args")
    if isinstance(original, Record) and isinstance(original.state, dict):
        state = dict(original.state)
    else:
        state = source.architecture | {
            old: source.architecture[new] for new, old in _OLDER_NAMES.items() if new in source.architecture
        }
        state.pop("params_dtype", None)
    state |= job.sizes | job.pipeline | args
    state |= {
        "data_parallel_size": job.dp,
        "world_size": job.tp * job.pp * job.dp * (state.get("context_parallel_size") or 1),
    }
    state |= {"ckpt_format": "torch_dist", "use_dist_ckpt": True, "no_save_optim": not with_optimizer}
    if step is not None and "consumed_train_samples" not in state:
        state["consumed_train_samples"] = _consumed_samples(source, settings, step, common)
    metadata = {"singleton_local_shards": False, "chained_optim_avoid_prefix": True}
    common.values |= {"checkpoint_version": 3.0, "iteration": step or 0, "content_metadata": metadata}
    if with_optimizer:
        state |= {"use_distributed_optimizer": True, "dist_ckpt_optim_fully_reshardable": True}
        common.values["content_metadata"] = metadata | {"distrib_optim_sharding_type": _FORMAT}
        common.flags.append("--use-distributed-optimizer")
        _add_optimizer(source, saved, job, settings, state.get("consumed_train_samples", 0), common)
    elif step is not None:
        common.flags.append("--no-load-optim")
    if all(state.get(name) for name in _REQUIRED_ARGS):
        common.values["args"] = Record(Global("argparse", "Namespace"), state=state, new=True)
    else:
        common.flags.append("--no-load-rng")
        common.warnings.append(f"{source.url} does not record its architecture, so the result has no `args`.")
    return common


def optimizer_step(source: Checkpoint) -> int:
    steps = {as_number(source.scalars.get(name, {}).get("step")) for group in source.groups for name in group.names}
    steps = steps - {None} or {as_number((group.settings or {}).get("step")) for group in source.groups} - {None}
    if len(steps) != 1:
        found = some(sorted(map(str, steps))) or "none"
        raise CheckpointError(
            f"Megatron keeps one step count for all parameters, and {source.url} has {found}.\n"
            "Pass --format-setting weights_only=true to write the weights alone."
        )
    return int(steps.pop() or 0)


def _is_current(source: Checkpoint) -> bool:
    """Whether Megatron's counters among the source's values are of its step. A job elsewhere leaves them behind."""
    leaf, step = source.training.values.get("iteration"), source.training.step
    return leaf is None or as_number(leaf.value) == (optimizer_step(source) if step is None else step)


def _consumed_samples(source: Checkpoint, settings: Settings, step: int, common: Common) -> int:
    values = nested(source.training.values)
    recorded = values.get("consumed_train_samples") if _is_current(source) else None, values.get("global_samples")
    if counts := [count for value in recorded if (count := as_number(value)) is not None]:
        return int(counts[0])
    batch = settings.global_batch_size or source.training.global_batch
    if not batch and step:
        common.warnings.append(
            f"{source.url} does not record its batch size, so the next job's data and schedule start from sample 0. "
            "Pass --format-setting global_batch_size=N to go on from this step."
        )
    return step * (batch or 0)


def _add_optimizer(
    source: Checkpoint, saved: Saved, job: NextJob, settings: Settings, samples: int, common: Common
) -> None:
    step, groups = optimizer_step(source), source.groups
    scheduler = saved.common.get(_SCHEDULER) or (_is_current(source) and nested(source.training.values).get(_SCHEDULER))
    if not (saved.common or scheduler) or not all("wd_mult" in (group.settings or {}) for group in groups):
        groups = _rebuilt_groups(source, settings, common)
    first = groups[0].settings or {}
    if not scheduler:
        scheduler = {"max_lr": first.get("max_lr"), "min_lr": first.get("min_lr"), "num_steps": samples}
        scheduler |= {"lr_warmup_steps": 0, "lr_decay_steps": max(samples, 1), "lr_decay_style": "constant"}
        common.flags.append("--override-opt-param-scheduler")
        common.warnings.append(f"The next job's flags set its schedule, which goes on from sample {samples:,}.")
    chain, scaler = [], next(find_all(saved.optimizer, "grad_scaler"), None)
    for experts in (False, True)[: 1 + job.has_expert_optimizer]:
        held = [
            {key: value for key, value in (group.settings or {}).items() if key != INITIAL_LR}
            | {"is_expert_parallel": experts, "step": step}
            for group in groups
            if not job.has_expert_optimizer or _may_hold(group, experts, source)
        ]
        optimizer = {"optimizer": {"param_groups": held}, "param_state_sharding_type": _FORMAT}
        chain.append(optimizer | {"grad_scaler": scaler} if scaler else optimizer)
    common.values |= {"optimizer": dict(enumerate(chain)) if chain[1:] else chain[0], _SCHEDULER: scheduler}


def _may_hold(group: ParameterGroup, experts: bool, source: Checkpoint) -> bool:
    """Where the members are not known, the group goes to both optimizers. The distributed one ignores extra groups."""
    return bool(source.settings_problem) or any(parse_key(name).is_expert == experts for name in group.names)


def _rebuilt_groups(source: Checkpoint, settings: Settings, common: Common) -> list[ParameterGroup]:
    """Return the two groups that Megatron makes, with the settings of another framework's Adam."""
    if source.settings_problem:
        raise CheckpointError(source.settings_problem)
    given = [group.settings or {} for group in source.groups if group.names]
    if source.training.coupled_weight_decay or any(one.get("bias_correction") is False for one in given):
        common.warnings.append("Megatron's Adam decouples weight decay and corrects bias, and the source's did not.")
    shared = {}
    for key in ("lr", "betas", "eps"):
        if any(key not in one or not same(one[key], given[0][key]) for one in given):
            raise CheckpointError(
                f"Megatron has one {key} for all parameters, and the groups of {source.url} do not.\n"
                "Pass --format-setting weights_only=true to write the weights alone."
            )
        shared[key] = given[0][key]
    if any(one.get("amsgrad") or one.get("maximize") for one in given):
        common.warnings.append("Megatron's Adam has neither amsgrad nor maximize, and the source's used one.")
    decay = max(as_number(one.get("weight_decay")) or 0.0 for one in given)
    highest = settings.lr or as_number(given[0].get(INITIAL_LR, shared["lr"]))
    lowest = given[0].get("min_lr") if settings.min_lr is None else settings.min_lr
    shared |= {"max_lr": highest, "min_lr": lowest or 0.0, "lr_mult": 1.0, "bias_correction": True}
    shared |= {"is_decoupled_lr": False, "default_config": True, "betas": tuple(shared["betas"])}
    groups = [ParameterGroup([], shared | {"wd_mult": factor, "weight_decay": decay * factor}) for factor in (1.0, 0.0)]
    changed = []
    for group in source.groups:
        for name in group.names:
            no_decay = has_no_decay(name, len(source.tensors[Role.MASTER, name, ""].shape), source.architecture)
            groups[no_decay].names.append(name)
            changed += [name] * ((as_number((group.settings or {}).get("weight_decay")) or 0) != decay * (not no_decay))
    if changed:
        common.warnings.append(f"Megatron decays all but vectors and biases, which is new for {some(changed, 3)}.")
    common.flags += ["--lr", str(highest), "--min-lr", str(shared["min_lr"]), "--weight-decay", str(decay)]
    return [group for group in groups if group.names]
