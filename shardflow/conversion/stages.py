"""The five stages. Prefect's tasks wrap these functions, and `convert` calls them directly."""

import logging
import time
from collections.abc import Sequence
from dataclasses import replace

from shardflow.checkpoint.model import Checkpoint
from shardflow.conversion.account.settling import settle
from shardflow.conversion.combining import combined
from shardflow.conversion.consistency import check_consistency
from shardflow.conversion.engines import add_engines, other_engines
from shardflow.conversion.joining import Joined, Member
from shardflow.conversion.latest import LATEST, with_latest_resolved
from shardflow.conversion.reading import read_checkpoint
from shardflow.conversion.replicas import check_replicas
from shardflow.conversion.writing import lay_out
from shardflow.formats import detection, registry
from shardflow.formats.protocol import Found
from shardflow.options.formats import Export
from shardflow.options.jobs import Job, Source
from shardflow.storage.base import Store, is_address
from shardflow.storage.joined import paths_in
from shardflow.storage.urls import open_store
from shardflow.threads import in_parallel
from shardflow.transfer.partitioned import Partitioned
from shardflow.transfer.planning.plan import make_plan
from shardflow.transfer.preview import preview
from shardflow.transfer.publishing.overlap import refuse_overlap
from shardflow.transfer.result import Result
from shardflow.transfer.running.run import Run
from shardflow.transfer.running.tickets import Ticket, run_unit

logger = logging.getLogger("shardflow")


class Discovered:
    """Like the other stages' outcomes a plain class, which Prefect passes on without walking it."""

    def __init__(self, source: Source, given: Store, found: Found, started: float) -> None:
        self.source, self.given, self.root, self.found, self.started = source, given, found.root, found, started


class Validated:
    def __init__(self, discovered: Discovered, checkpoint: Checkpoint) -> None:
        self.discovered, self.checkpoint = discovered, checkpoint

    def as_member(self) -> Member:
        return Member(self.discovered.source, self.discovered.given, self.discovered.root, self.checkpoint)


def discover(source: Source) -> Discovered:
    """Find the checkpoint and its files, from listings."""
    started, given = time.monotonic(), open_store(source.url, source.options)
    if (resolved := with_latest_resolved(source, given)) is not source:
        source, given = resolved, open_store(resolved.url, resolved.options)
    return Discovered(source, given, detection.discover(given, source.reading.tag), started)


def validate(discovered: Discovered) -> Validated:
    """Read every header, and check that the files are one whole save."""
    source = discovered.source
    return Validated(
        discovered, read_checkpoint(discovered.found, source.reading, source.options, weights_only=source.weights_only)
    )


def join(first: Validated, others: Sequence[Source]) -> Joined:
    """Discover and validate a job's further sources, and join them to the first."""
    return Joined([first.as_member(), *(validate(discover(other)).as_member() for other in others)])


def partition(job: Job, validated: Validated, writes_config: bool = False) -> Partitioned:
    """Lay out the target files and cut the job into work units. Nothing is written.

    A caller that writes the resuming job's config itself needs no advice on it.
    """
    discovered, checkpoint = validated.discovered, validated.checkpoint
    if job.source.reading.tag == LATEST:
        job = replace(job, source=discovered.source)
    assert job.target is not None
    joined = join(validated, job.others)
    others, made = joined.members[1:], combined(joined, job.target)
    output = lay_out(made.model, replace(discovered.found, root=joined.root), job.source, job.target, made.export)
    made.pass_on_reasons(joined)
    output.notes[:0] = made.notes
    output.warnings[:0] = [*dict.fromkeys(w for one in joined.members for w in one.checkpoint.warnings), *made.warnings]
    tags = other_engines(discovered.found, discovered.given, job.source.reading.tag)
    engines = [checkpoint, *add_engines(output, checkpoint, discovered.root, tags, job.source, job.target)]
    settle(engines, output, job.target, discovered.given, discovered.root, joined.layouts(output.layout))
    for said in (output.notes, output.warnings) if writes_config else ():
        said[:] = [text for text in said if text not in output.config_advice]
    destination = open_store(job.destination, job.destination_options)
    written, read = ([file.path for file in files] for files in (output.layout.files, output.layout.sources.files))
    own = [path for path in read if not is_address(path)]
    refuse_overlap(destination, written, discovered.given, discovered.root, [one.tag for one in engines], own)
    for other in others:
        refuse_overlap(
            destination, written, other.given, other.root, [other.checkpoint.tag], paths_in(other.root, read)
        )
    plan = make_plan(joined.root, output.layout, destination, job.memory, job.workers, threads=job.cluster_threads)
    for warning in output.warnings:
        logger.warning(warning)

    def examine() -> None:
        read_from = [*((one, discovered.root) for one in engines), *((one.checkpoint, one.root) for one in others)]
        for engine, root in read_from:
            for warning in check_consistency(engine, root):
                output.warnings.append(warning)
                logger.warning(warning)
            check_replicas(engine, root, not isinstance(job.target, Export) or job.target.with_optimizer)

    return Partitioned(
        job,
        joined.root,
        checkpoint.tag,
        destination,
        output,
        plan,
        registry.file_roles(),
        discovered.started,
        examine,
    )


def merge(ticket: Ticket, unit: int) -> None:
    """Assemble and store one unit's parts, and leave a receipt. Doing it twice is harmless."""
    run_unit(ticket, unit)


def write(run: Run) -> Result:
    """Check every receipt and source CRC, complete the files, and publish."""
    return run.publish()


def convert(job: Job) -> Result:
    """The chain of `flows/convert.py`, with threads in place of Prefect."""
    partitioned = partition(job, validate(discover(job.source)))
    return preview(partitioned) if job.dry_run else carry_out(partitioned)


def carry_out(partitioned: Partitioned) -> Result:
    with Run(partitioned) as run:
        merge_pending(run)
        return write(run)


def merge_pending(run: Run) -> None:
    in_parallel(lambda unit: merge(run.ticket, unit), run.pending, run.ticket.workers, run.cancel)
