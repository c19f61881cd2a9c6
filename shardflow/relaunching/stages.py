"""The stages of a relaunch. All is decided, and may be refused, before the first byte is written.

The launch files are written last. With `--overwrite`, the old ones are removed only once the new checkpoint has been
written and checked, just before the old checkpoint is.
"""

import dataclasses
import logging
import uuid

from shardflow.conversion import stages
from shardflow.errors import UsageError
from shardflow.formats.deepspeed.config import Config
from shardflow.formats.deepspeed.write.batch import GLOBAL, MICRO, SHIFT, STEPS
from shardflow.placement import stages as placing
from shardflow.placement.cluster.model import Cluster
from shardflow.placement.traffic import estimate
from shardflow.placement.traffic.estimate import Training
from shardflow.profiling.report.files import read_report
from shardflow.relaunching import job_config, memory
from shardflow.relaunching.profile_advice import Advice
from shardflow.relaunching.request import RelaunchJob
from shardflow.relaunching.result import RelaunchResult
from shardflow.relaunching.sizes import choose_sizes
from shardflow.storage.base import Store
from shardflow.storage.urls import open_store
from shardflow.text import counted
from shardflow.transfer.partitioned import Partitioned
from shardflow.transfer.preview import preview
from shardflow.transfer.publishing.overlap import refuse_overlap
from shardflow.transfer.publishing.small_files import write_small_files
from shardflow.transfer.result import Result
from shardflow.transfer.running.run import Run

#: A folder of their own, so that a later reshape does not carry them along as side files.
LAUNCH_FOLDER, CONFIG_FILE = "launch", "ds_config.json"

logger = logging.getLogger("shardflow")


class Prepared:
    """The new job, and the files that start it. A plain class, which Prefect passes on without walking it."""

    def __init__(self, job: RelaunchJob, old: Training, new: Training, config: bytes, placed: placing.Placed) -> None:
        self.job, self.old, self.new = job, old, new
        self.destination: Store = open_store(job.reshape.destination, job.reshape.destination_options)
        self.placed = placed if job.reshape.overwrite else placed.as_begun_in(self.destination.child(LAUNCH_FOLDER))
        self.launch = self.placed.as_result(LAUNCH_FOLDER, {CONFIG_FILE: config})
        self.memory_bytes = 0
        self.notes: list[str] = []
        self.warnings: list[str] = []


def prepare(job: RelaunchJob, cluster: Cluster, validated: stages.Validated) -> Prepared:
    """Choose the topology, write its config in memory, and place its ranks."""
    asked, old = job.asked, estimate.training_of(validated)
    config = job_config.starting_config(validated.checkpoint, old.zero_stage, asked, job.placing.options)
    batch, warnings = _global_batch(job, old, config)
    advice = Advice.of(read_report(job.profile, job.placing.options, "--profile")[1]) if job.profile else Advice()
    cluster = advice.healthy_part(cluster)
    traffic = placing.given_traffic(job.placing)
    sizes = choose_sizes(old, asked, batch, cluster, traffic.ranks if traffic else None)
    if starts := advice.stage_starts(validated.checkpoint.pipeline, asked, sizes.topology.pp):
        target = dataclasses.replace(asked, stage_starts=starts)
        job = dataclasses.replace(job, reshape=dataclasses.replace(job.reshape, target=target))
    share = batch // sizes.topology.dp
    new = dataclasses.replace(
        old,
        topology=sizes.topology,
        ep=sizes.ep,
        zero_stage=asked.zero_stage or (old.zero_stage if config.stage is None else config.stage),
        global_batch=batch,
        data_before_experts=bool(config.flag("use_data_before_expert_parallelism")),
        micro_steps=share // job_config.micro_batch(config, old, share),
    )
    file, changed = job_config.resuming_config(config, new, universal=asked.format == "universal")
    if traffic is None:
        model = estimate.model_of(validated)
        traffic = estimate.estimated_traffic(model, new, job.placing.sequence_length, job.placing.volumes)
    placed = placing.find_placement(job.placing, cluster, traffic)
    prepared = Prepared(job, old, new, file, placed)
    capacity = min((device.memory_gb for device in placed.devices if device.memory_gb), default=None)
    needed = memory.memory_on_each_gpu(validated.checkpoint, new, config, new.zero_stage)
    prepared.memory_bytes = needed.total
    prepared.notes = [*advice.notes, memory.describe(needed, new.zero_stage, capacity)]
    prepared.warnings = [*warnings, *advice.warnings, *sizes.warnings, *changed]
    prepared.warnings += memory.memory_warnings(validated.checkpoint, new, config, capacity)
    for warning in prepared.warnings:
        logger.warning(warning)
    return prepared


def _global_batch(job: RelaunchJob, old: Training, config: Config) -> tuple[int, list[str]]:
    configured = config.count(GLOBAL)
    batch = job.global_batch or old.global_batch or configured
    if not batch:
        raise UsageError("Neither the checkpoint nor the config records the global batch. Give --global-batch.")
    if job.global_batch and old.global_batch not in (None, batch):
        return batch, [f"--global-batch changes the global batch from {old.global_batch:,} to {batch:,}. {SHIFT}."]
    if job.global_batch or configured in (None, batch):
        return batch, []
    return batch, [
        f"--ds-config has {GLOBAL} {configured:,}, but the run's global batch of {batch:,} is kept. "
        "To change it, give --global-batch."
    ]


def partition(prepared: Prepared, validated: stages.Validated) -> Partitioned:
    """Plan the reshape from the very config that the job will read, so that the two cannot disagree."""
    job, new = prepared.job.reshape, prepared.new
    found = validated.discovered
    read = [file.path for file in validated.checkpoint.sources.files]
    refuse_overlap(prepared.destination, prepared.launch.paths, found.given, found.root, [found.found.tag], read)
    target = dataclasses.replace(
        prepared.job.asked,
        **dataclasses.asdict(new.topology),
        ep=new.ep if new.ep != prepared.old.ep else prepared.job.asked.ep,
        format=prepared.job.asked.format or "deepspeed",
    )
    memory = open_store(f"memory://shardflow-{uuid.uuid4().hex}", None)
    memory.write(CONFIG_FILE, prepared.launch.files[CONFIG_FILE])
    try:
        configured = dataclasses.replace(target, ds_config=memory.url(CONFIG_FILE))
        partitioned = stages.partition(dataclasses.replace(job, target=configured), validated, writes_config=True)
    finally:
        memory.delete(CONFIG_FILE)
    partitioned.job = dataclasses.replace(job, target=target)
    # An older config beside the new checkpoint could make DeepSpeed load it scrambled.
    partitioned.beside = prepared.launch
    return partitioned


def write_launch_files(prepared: Prepared, reshaped: Result) -> RelaunchResult:
    """Unless this is a dry run, the caller still holds the run that wrote the checkpoint."""
    job, new, launch = prepared.job.reshape, prepared.new, prepared.launch
    store = prepared.destination.child(LAUNCH_FOLDER)
    if job.dry_run:
        status = write_small_files(prepared.destination, launch, overwrite=job.overwrite, dry_run=True)
    else:
        status = launch.write()
    placement = dataclasses.replace(prepared.placed.result(status, store), files=tuple(sorted(launch.files)))
    assert new.global_batch is not None
    micro = new.global_batch // (new.topology.dp * new.micro_steps)
    batch = (
        f"The config has {MICRO} {micro} and {STEPS} {new.micro_steps}. "
        "A job that also takes these, or its parallel sizes, as arguments must be given the same."
    )
    return RelaunchResult(
        status="written" if reshaped.status == "written" else status,
        destination=reshaped.destination,
        summary=f"{new.topology}{f' with EP {new.ep}' * (new.ep > 1)} on {counted(new.topology.world_size, 'GPU')}, "
        f"with a global batch of {new.global_batch:,}",
        topology=new.topology,
        ep=new.ep,
        global_batch=new.global_batch,
        micro_batch=micro,
        gradient_accumulation_steps=new.micro_steps,
        ds_config=store.url(CONFIG_FILE),
        checkpoint=reshaped,
        bandwidth=reshaped.bandwidth,
        estimated_seconds=reshaped.estimated_seconds,
        placement=placement,
        notes=(batch, *prepared.notes, *reshaped.notes),
        warnings=(*prepared.warnings, *placement.warnings, *reshaped.warnings),
        memory_bytes_per_gpu=prepared.memory_bytes,
    )


def relaunch(job: RelaunchJob) -> RelaunchResult:
    """The chain of `flows/relaunch.py`, with threads in place of Prefect."""
    cluster = placing.read_cluster(job.placing)
    validated = stages.validate(stages.discover(job.reshape.source))
    prepared = prepare(job, cluster, validated)
    partitioned = partition(prepared, validated)
    if job.reshape.dry_run:
        return write_launch_files(prepared, preview(partitioned))
    with Run(partitioned) as run:
        stages.merge_pending(run)
        return write_launch_files(prepared, stages.write(run))
