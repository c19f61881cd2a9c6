"""The stages of `profile`: discover, analyse, combine and write. The verb and the flow call the same ones."""

import contextlib
import dataclasses
import hashlib
import logging
import time
from collections.abc import Sequence

import msgspec

from shardflow.errors import CheckpointError, DestinationError
from shardflow.options.profiling import ProfileOptions
from shardflow.profiling.analysis.baseline import Baseline, read_baseline
from shardflow.profiling.analysis.combine import combine
from shardflow.profiling.analysis.ranks import assemble
from shardflow.profiling.discovery import find_traces
from shardflow.profiling.model import TIMELINE, Report
from shardflow.profiling.report.files import REPORT_FILES, REPORT_JSON, decode_report, render
from shardflow.profiling.report.timeline import Track
from shardflow.profiling.result import ProfileResult
from shardflow.profiling.workers import Outcome, Unit, analyse_all, make_units
from shardflow.storage.base import Entry, Store
from shardflow.storage.urls import open_store
from shardflow.text import counted, some
from shardflow.transfer.publishing.small_files import SmallFiles, write_small_files
from shardflow.transfer.result import Status
from shardflow.transfer.timing import with_time

_UNREADABLE_SHOWN = 10
# The first release hashed its own number. It stays fixed, so that a finished report is still recognised.
_FINGERPRINT_VERSION = "0.1.0"
_log = logging.getLogger("shardflow")


class Discovered(msgspec.Struct, frozen=True):
    job: ProfileOptions
    whole: Unit
    baseline: Baseline | None
    #: The report in the destination, if that is this job's. Otherwise an empty one with the source and the options.
    report: Report
    #: Empty when there is nothing to do.
    units: list[Unit]
    started: float
    #: A report with any of these is this job's.
    fingerprints: tuple[str, ...]


class Combined(msgspec.Struct, frozen=True):
    """Wraps the report, because Prefect walks through every field of a dataclass that is passed between tasks."""

    report: Report
    tracks: list[Track]


def discover(job: ProfileOptions) -> Discovered:
    """Find the traces, and check the baseline and the destination, so that a mistake shows before the long read."""
    started = time.time()
    store, files = find_traces(job.source, job.source_options)
    baseline = read_baseline(job.baseline, job.destination_options, job.definitions) if job.baseline else None
    # The first release did not look at SQLite files, so they are not in the fingerprints of its reports.
    as_released = [file for file in files if not file.name.lower().removesuffix(".gz").endswith(".sqlite")]
    fingerprints = tuple(_fingerprint(job, store, listed, baseline) for listed in (files, as_released))
    whole = Unit(job.source, store.root, job.source_options, files, job.definitions, job.communication, in_child=False)
    try:
        done = _earlier_report(job, *fingerprints)
    except DestinationError as refusal:
        if not job.dry_run:
            raise
        _log.warning(f"A real run would stop: {refusal}")
        done = None
    report = done or Report(source=store.url(), definitions=job.definitions, fingerprint=fingerprints[0])
    units = [] if done or job.dry_run else make_units(whole, store, job.workers)
    return Discovered(job, whole, baseline, report, units, started, fingerprints)


def _fingerprint(job: ProfileOptions, store: Store, files: Sequence[Entry], baseline: Baseline | None) -> str:
    versions = [(file.path, file.size, file.version) for file in files]
    against = baseline and (baseline.url, baseline.report.fingerprint)
    facts = _FINGERPRINT_VERSION, store.url(), versions, job.definitions, job.communication, against
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]


def _earlier_report(job: ProfileOptions, fingerprint: str, as_released: str) -> Report | None:
    """The report in the destination, if it is whole and the one that this job would write."""
    store = open_store(job.destination, job.destination_options)
    present = [name for name in REPORT_FILES if store.stat(name)]
    if job.overwrite or not present:
        return None
    if (data := store.read_whole(REPORT_JSON)) is not None:
        with contextlib.suppress(ValueError):
            report = decode_report(data)
            if report.fingerprint == fingerprint or (report.fingerprint == as_released and not report.timeline):
                # A report with unreadable files is made again, because the cause may have been a passing outage.
                expected = {name for name in REPORT_FILES if name != TIMELINE or report.timeline}
                return report if expected <= set(present) and not report.unreadable else None
    elif any(one.encode() in (store.read_whole(REPORT_FILES[0]) or b"") for one in (fingerprint, as_released)):
        return None  # This job was stopped while it wrote.
    raise DestinationError(
        f"{store.url()} already holds another {some(present)}, of other traces or options.\n"
        "Choose another folder, or pass --overwrite to replace the result there."
    )


def combine_ranks(found: Discovered, outcomes: Sequence[Outcome]) -> Combined:
    run = assemble(found.whole.store(), outcomes)
    return Combined(*combine(run, found.report, found.job.communication, found.baseline))


def write_report(found: Discovered, combined: Combined) -> ProfileResult:
    store = open_store(found.job.destination, found.job.destination_options)
    _earlier_report(found.job, *found.fingerprints)  # Another report may have arrived meanwhile.
    write_small_files(store, SmallFiles(render(combined.report, combined.tracks)), overwrite=True, dry_run=False)
    return _result(found, combined.report, "written")


def without_work(found: Discovered) -> ProfileResult:
    if found.report.ranks and not found.report.timeline:
        _log.warning("An earlier version made this report, with no causes or timeline. Pass --overwrite to get them.")
    result = _result(found, found.report, "planned" if found.job.dry_run else "unchanged")
    return with_time(result, found.job.bandwidth, result.size, 0)


def _result(found: Discovered, report: Report, status: Status) -> ProfileResult:
    for warning in report.warnings:
        _log.warning(warning)
    return ProfileResult(
        **{field.name: getattr(report, field.name) for field in dataclasses.fields(report)},
        status=status,
        destination=open_store(found.job.destination, found.job.destination_options).url(),
        traces=[file.path for file in found.whole.files],
        size=sum(file.size for file in found.whole.files),
        seconds=time.time() - found.started,
    )


def unless_unreadable(result: ProfileResult) -> ProfileResult:
    """Return the result, or raise if a file was unreadable. The report of the other files is already written."""
    if not result.unreadable:
        return result
    lines = [file.message for file in result.unreadable[:_UNREADABLE_SHOWN]]
    if len(result.unreadable) > len(lines):
        lines.append(f"{REPORT_JSON} lists {len(result.unreadable) - len(lines):,} more.")
    error = CheckpointError(
        f"{counted(len(result.unreadable), 'file')} could not be read. "
        f"The report in {result.destination} covers the rest.\n" + "\n".join(lines)
    )
    error.report = result
    raise error


def run(job: ProfileOptions) -> ProfileResult:
    found = discover(job)
    if not found.units:
        return without_work(found)
    return unless_unreadable(write_report(found, combine_ranks(found, analyse_all(found.units, job.workers))))
