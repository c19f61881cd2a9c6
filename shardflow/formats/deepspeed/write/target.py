"""Decides the layout that the resuming job expects, or refuses when it cannot be known."""

import json
from dataclasses import dataclass, field
from typing import Any

from shardflow.checkpoint.model import ParameterGroup, Role
from shardflow.errors import CheckpointError, UsageError
from shardflow.formats.deepspeed.checkpoint import DeepSpeedCheckpoint
from shardflow.formats.deepspeed.config import Config
from shardflow.formats.deepspeed.geometry import round_robin
from shardflow.formats.deepspeed.read.module import module_views
from shardflow.formats.deepspeed.write import batch
from shardflow.options.formats import Reshape
from shardflow.transforms.schedule_free import in_eval_mode


@dataclass(frozen=True)
class ReshapeOptions:
    dp: int | None
    zero_stage: int | None
    ds_config: Config | None
    pp: int | None = None
    tp: int | None = None
    ep: int | None = None
    stage_starts: tuple[int, ...] | None = None
    partition_method: str | None = None

    @classmethod
    def of(cls, asked: Reshape, config: Config | None) -> "ReshapeOptions":
        sizes = asked.pp, asked.tp, asked.ep
        return cls(asked.dp, asked.zero_stage, config, *sizes, asked.stage_starts, asked.partition_method)


@dataclass
class Target:
    ranks: int
    stage: int
    #: False for stage 0 without BF16_Optimizer, where one file holds everything.
    partitioned: bool
    bf16_optimizer: bool
    round_robin: bool
    parameter_alignment: bool
    sub_group_size: int
    offloads_optimizer: bool
    #: In the order in which the job's optimizer holds the parameters.
    groups: list[ParameterGroup]
    #: The config to store. None keeps the source's, which is then only a path.
    config: dict[str, Any] | None = None
    notes: list[str] = field(default_factory=list)
    #: Those of the notes and warnings that only say what to put in the resuming job's config.
    config_advice: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def choose_target(source: DeepSpeedCheckpoint, options: ReshapeOptions) -> Target:
    job = completed(options.ds_config, source.native.config) if options.ds_config else None
    settings = job or source.native.config or Config({}, "")
    stage = choose_stage(source.native.stage, options.zero_stage, options.ds_config)
    if job and job.precision not in (None, source.native.precision):
        raise CheckpointError(
            f"--ds-config trains in {job.precision}, but the checkpoint was trained in {source.native.precision}.\n"
            "A reshape keeps the working weights and the loss scaler, so it cannot change the precision."
        )
    if (stage == 3) != (source.zero_stage == 3) and in_eval_mode(source):
        raise CheckpointError(
            f"{source.url} was saved after a schedule-free optimizer's eval(), which moves the weights under every "
            "stage but 3. The job's train() would then start from the wrong ones.\n"
            f"Choose {'stage 1 or 2' if stage == 3 else 'stage 3'}, or save in train mode."
        )
    bf16_optimizer = source.native.bf16_optimizer
    if stage and (job or stage != source.native.stage):
        in_fp32 = source.native.precision == "bfloat16" and settings.accumulates_in_fp32
        bf16_optimizer = stage == 1 and in_fp32 and not settings.offloads_optimizer
    flat = stage in (1, 2) and not bf16_optimizer
    target = Target(
        ranks=options.dp or source.topology.dp,
        stage=stage,
        partitioned=stage > 0 or bf16_optimizer,
        bf16_optimizer=bf16_optimizer,
        round_robin=flat and (settings.round_robin or (not job and bool(source.native.round_robin))),
        parameter_alignment=flat
        and (settings.parameter_alignment or (not job and bool(source.native.parameter_alignment))),
        sub_group_size=settings.sub_group_size,
        offloads_optimizer=settings.offloads_optimizer,
        groups=source.groups,
    )
    if flat and not job and not source.native.config:
        _refuse_unknown_order(source, target)
    if (stage == 3) != (source.native.stage == 3) and not source.order_given:
        _order_muon_groups(source, target)
    pp = options.pp or len(options.stage_starts or ()) or source.topology.pp
    _describe(source, target, job, flat, pp * (options.tp or source.topology.tp))
    return target


def completed(job: Config, saved: Config | None) -> Config:
    """Return the job's config, with the saved ZeRO settings if it has none of its own."""
    if job.get("zero_optimization") is not None:
        return job
    if saved is None:
        raise UsageError(f"{job.origin} has no zero_optimization, and the checkpoint saved none. Give a whole config.")
    return job.updated({key: saved.get(key) for key in ("zero_optimization", "data_types") if job.get(key) is None})


def choose_stage(saved: int, asked: int | None, job: Config | None) -> int:
    declared = job.stage if job else None
    if declared is not None and asked not in (None, declared):
        raise UsageError(f"--zero-stage is {asked}, but --ds-config says stage {declared}.")
    stage = asked or (saved if declared is None else declared)
    if stage not in (1, 2, 3, saved):
        raise UsageError(f"--ds-config asks for ZeRO stage {stage}, but a reshape writes stage 1, 2 or 3.")
    return stage


def _refuse_unknown_order(source: DeepSpeedCheckpoint, target: Target) -> None:
    """Refuse a layout whose parameter order depends on a setting that was not saved.

    DeepSpeed loads flat buffers by position, so a wrong guess would scramble the weights with no error.
    """
    reorders = any(round_robin(group.names, target.ranks) != group.names for group in source.groups)
    has_muon = any(is_muon(group) for group in source.groups)
    if (source.native.round_robin is None and reorders) or has_muon:
        setting = "offload_optimizer" if has_muon else "round_robin_gradients"
        raise CheckpointError(
            f"{source.url} stores only the path of its DeepSpeed config, and the new layout depends on {setting}.\n"
            "Pass the resuming job's config with --ds-config."
        )


def is_muon(group: ParameterGroup) -> bool:
    return (group.settings or {}).get("use_muon") is True


def _order_muon_groups(source: DeepSpeedCheckpoint, target: Target) -> None:
    """Order Muon's groups for the target's stage.

    Muon sorts its parameters by shape. Under `zero.Init` they all look empty, and keep the model's order.
    """

    def shape(name: str) -> tuple[int, ...]:
        return source.tensors[Role.MASTER, name, ""].shape

    if target.stage != 3:
        target.groups = [
            ParameterGroup(sorted(group.names, key=shape, reverse=True), group.settings) if is_muon(group) else group
            for group in source.groups
        ]
        return
    position = {name: index for index, name in enumerate(module_views(source))}
    orders = ([position.get(name, -1) for name in group.names] for group in source.groups if is_muon(group))
    if any(order != sorted(order) for order in orders):
        doubt = (
            "Muon's parameters are written sorted by shape. A job that builds its model under zero.Init holds them "
            "in the model's order, and would load them scrambled. For such a job, give the order with --param-groups."
        )
        if any(file.path == "trainer_state.json" for file in source.side_files):
            raise CheckpointError(f"{doubt}\nThe transformers Trainer uses zero.Init under ZeRO-3.")
        target.warnings.append(doubt)


def _describe(source: DeepSpeedCheckpoint, target: Target, job: Config | None, flat: bool, gpus_each: int) -> None:
    """Say what the job must be set to, and record that in the config that the result stores."""
    size = batch.recorded_batch(source)
    advice = batch.advise(size, source.native.config, source.topology.dp, target.ranks, job, gpus_each)
    target.notes += advice.notes
    target.config_advice += advice.notes + advice.warnings
    target.warnings += advice.warnings

    layout: dict[str, Any] = {"stage": target.stage}
    if flat:
        layout |= {
            "round_robin_gradients": target.round_robin,
            "parameter_alignment": target.parameter_alignment,
        }
    if target.stage == 3:
        layout["sub_group_size"] = target.sub_group_size
    if target.partitioned:
        other = "" if job else " For other settings, reshape with --ds-config."
        target.notes.append(f"The resuming job's zero_optimization must have {json.dumps(layout)[1:-1]}.{other}")
        target.config_advice.append(target.notes[-1])
    if flat and source.native.round_robin and not target.round_robin:
        target.warnings.append(
            "The source used round_robin_gradients and --ds-config does not. "
            "A job that still has it on would load this result scrambled, with no error."
        )
    if target.bf16_optimizer and target.stage == 0:
        target.notes.append("DeepSpeed 0.20 loads this layout only as stage 1 with data_types.grad_accum_dtype fp32.")
    if source.native.elastic:
        target.notes.append("The result is not elastic. Turn elastic_checkpoint off in the resuming job.")

    if not (job or source.native.config or target.round_robin or target.parameter_alignment):
        return
    stored = Config({}, "").updated(job.values) if job else source.native.config or Config({}, "")
    # Only what differs is written, so an unchanged config stays as it was saved.
    defaults = {"stage": stored.stage or 0, "round_robin_gradients": stored.round_robin}
    defaults |= {"parameter_alignment": stored.parameter_alignment, "sub_group_size": stored.sub_group_size}
    zero = {key: value for key, value in layout.items() if value != defaults[key]}
    if stored.flag("zero_optimization", "elastic_checkpoint"):
        zero["elastic_checkpoint"] = False
    if zero:
        stored = stored.updated({"zero_optimization": zero})
    if not (job and batch.planned_batch(job, target.ranks)):
        stored = stored.updated(advice.settings or ({batch.GLOBAL: size} if job else {}))
    target.config = stored.values
