"""`validate`: everything that is wrong with one checkpoint, at once."""

import logging
import posixpath
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace

from shardflow.checking import contents
from shardflow.checkpoint.model import Checkpoint, SourceFile
from shardflow.containers.read_errors import FILES_SHOWN, RESTORE
from shardflow.conversion import stages
from shardflow.conversion.consistency import check_consistency
from shardflow.errors import CheckpointError, IncompleteCheckpointError, UnsupportedError
from shardflow.findings import UNFINISHED, Code, Finding
from shardflow.formats.detection import locate
from shardflow.formats.protocol import FileCheck, Format
from shardflow.formats.state_dict.placeholders import find_placeholders
from shardflow.options.jobs import Check
from shardflow.storage.urls import open_store
from shardflow.text import counted, one_line, some
from shardflow.transfer.progress import Progress
from shardflow.transfer.publishing.manifest import recorded_crcs
from shardflow.transfer.reading.checksums import Span
from shardflow.transfer.reading.digests import file_crcs, missing, read_spans

logger = logging.getLogger("shardflow")


@dataclass(frozen=True)
class Validation:
    """What `validate` found. A checkpoint is `valid` when there are no `findings`."""

    url: str
    valid: bool
    deep: bool
    files: int
    size: int
    findings: tuple[str, ...]
    warnings: tuple[str, ...]
    notes: tuple[str, ...]
    seconds: float
    flow_run: str | None = None


class _Examined:
    """What the headers show. A reader stops at its first fault, and the format's `check` then finds the rest."""

    def __init__(self, check: Check) -> None:
        self.remarks = contents.Remarks()
        self.checkpoint: Checkpoint | None = None
        self.files: list[SourceFile] = []
        self.error: type[CheckpointError] = CheckpointError
        self.root = open_store(check.source.url, check.source.options)
        self.folder, self.url = "", self.root.url()
        self.format: Format | None = None
        try:
            discovered = stages.discover(check.source)
            self.root, self.url = discovered.root, discovered.root.url(discovered.found.tag)
            self.folder, self.format = discovered.found.tag, discovered.found.format
            self.checkpoint = stages.validate(discovered).checkpoint
        except CheckpointError as error:
            self._go_on_after(error, check)
            return
        self.files = self.checkpoint.sources.files
        problems = (self.checkpoint.masters_problem, self.checkpoint.optimizer_problem)
        self.remarks.warnings += [*self.checkpoint.warnings, *filter(None, problems)]
        if self.checkpoint.masters_problem and (placeholders := find_placeholders(self.checkpoint)):
            self.remarks.warnings.remove(self.checkpoint.masters_problem)
            self.remarks.findings.append(replace(placeholders, message=str(placeholders), remedy=""))
        try:
            self.remarks.warnings += check_consistency(self.checkpoint, self.root)
        except CheckpointError as error:
            self.remarks.findings += error.findings

    def _go_on_after(self, error: CheckpointError, check: Check) -> None:
        checked = self._check_files(check)
        self.files = checked.files
        self.remarks.findings += checked.findings
        if isinstance(error, UnsupportedError):
            if not checked.files:
                raise error
            self.remarks.warnings.append(f"Only the files were checked, and not the tensors in them. {error}")
            return
        codes = {finding.code for finding in checked.findings}
        if codes <= UNFINISHED if codes else isinstance(error, IncompleteCheckpointError):
            self.error = IncompleteCheckpointError
        if _file_names(checked.findings).isdisjoint(_file_names(error.findings[:1])):
            self.remarks.findings += _as_listed(error)

    def _check_files(self, check: Check) -> FileCheck:
        if not self.folder or not self.format:
            try:
                place = locate(open_store(check.source.url, check.source.options), check.source.reading.tag)
            except CheckpointError:
                return FileCheck()
            self.root, self.folder, self.format = place.store, place.name or "", place.format
        return self.format.check(self.root, self.folder, self.root.list_folder(self.folder))


def _file_names(findings: Iterable[Finding]) -> set[str]:
    return {posixpath.basename(url) for finding in findings for url in finding.files}


def _as_listed(error: CheckpointError) -> list[Finding]:
    """A reader's error as items of the list: one for each file that it cannot open, or else one line for it all."""
    first = error.findings[0]
    if first.code in (Code.CUT, Code.UNREADABLE):
        return list(error.findings)
    # The advice to restore the files would fit every finding, so the list leaves it out.
    specific = (replace(one, remedy="") if one.remedy == RESTORE else one for one in error.findings)
    return [replace(first, message=one_line(CheckpointError.of(*specific, shown=FILES_SHOWN)), remedy="")]


def validate(check: Check) -> Validation:
    """Raises CheckpointError, with the result as its `report`, if there are findings."""
    started, examined = time.monotonic(), _Examined(check)
    remarks, files = examined.remarks, examined.files
    if check.deep:
        _read_everything(examined, check)
    for warning in remarks.warnings:
        logger.warning(warning)
    result = Validation(
        url=examined.url,
        valid=not remarks.findings,
        deep=check.deep,
        files=len(files),
        size=sum(file.size for file in files),
        findings=tuple(finding.message for finding in remarks.findings),
        warnings=tuple(remarks.warnings),
        notes=tuple(remarks.notes),
        seconds=round(time.monotonic() - started, 3),
    )
    if remarks.findings:
        heading = f"{result.url} is not valid ({counted(len(remarks.findings), 'finding')}):"
        error = examined.error.listing(heading, result.findings, result)
        error.findings = remarks.findings
        raise error
    return result


def _read_everything(examined: _Examined, check: Check) -> None:
    root, files, remarks = examined.root, examined.files, examined.remarks
    progress, spans = Progress(0, sum(file.size for file in files)), []
    limits = check.memory, check.workers, progress
    if examined.checkpoint:
        spans = contents.check_values(examined.checkpoint, root, remarks, *limits)
    spans = contents.check_records(files, spans, root, remarks, *limits)
    bare = [
        index
        for index, file in enumerate(files)
        if any(record.crc is None for record in file.checksums) or file.path.endswith(".safetensors")
    ]
    recorded = recorded_crcs(root, examined.folder if root.stat(examined.folder) is None else "") if bare else {}
    _compare_with_manifest(examined, [i for i in bare if files[i].path in recorded], recorded, spans, check)
    if unchecked := [posixpath.basename(files[index].path) for index in bare if files[index].path not in recorded]:
        remarks.warnings.append(f"A changed value would go unseen in files saved without CRCs: {some(unchecked)}.")


def _compare_with_manifest(
    examined: _Examined, indices: list[int], recorded: dict[str, str], spans: list[Span], check: Check
) -> None:
    root, files = examined.root, examined.files
    spans = spans + read_spans(root, files, missing(files, spans, indices), check.memory, check.workers)
    for index, crc in file_crcs(files, spans, indices).items():
        if f"{crc:08x}" != recorded[files[index].path]:
            url = root.url(files[index].path)
            message = f"{url} does not match its manifest's CRC32."
            examined.remarks.findings.append(Finding(Code.BAD_CHECKSUM, message, files=(url,)))
    if indices:
        examined.remarks.notes.append(f"Compared {counted(len(indices), 'file')} with the manifest.")
