"""The checks of `validate --deep`, which read every byte once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from shardflow.checkpoint.casting import all_finite, values_of
from shardflow.checkpoint.dtypes import CASTABLE
from shardflow.checkpoint.model import Checkpoint, Role, SourceFile, Sources, Tensor
from shardflow.conversion.consistency import masters_and_weights
from shardflow.conversion.replicas import differing_replicas
from shardflow.findings import Code, Finding, Severity
from shardflow.storage.base import Store
from shardflow.text import counted, some
from shardflow.transfer.planning.batching import files_of
from shardflow.transfer.planning.reads import Buffer
from shardflow.transfer.progress import Progress
from shardflow.transfer.reading import differences
from shardflow.transfer.reading.checksums import Span, compare_records, mismatch_in
from shardflow.transfer.reading.digests import read_spans, unread
from shardflow.transfer.reading.scanning import Looking, Row, Side, bytes_in, scan


@dataclass
class Remarks:
    findings: list[Finding] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add(self, finding: Finding) -> None:
        """Only an error makes a checkpoint invalid."""
        if finding.severity is Severity.ERROR:
            self.findings.append(finding)
        else:
            (self.warnings if finding.severity is Severity.WARNING else self.notes).append(finding.message)


class _Odd(NamedTuple):
    nans: int
    infinities: int
    first: int


class _Seen(NamedTuple):
    odd: list[_Odd | None]
    mismatch: differences.Mismatch | None


def _odd_values(start: int, data: Buffer, dtype: str) -> _Odd | None:
    if "float" not in dtype and "complex" not in dtype:
        return None
    if dtype in CASTABLE and all_finite(differences.bits_of(data, dtype), dtype):
        return None
    values = values_of(data, dtype)
    with np.errstate(all="ignore"):
        finite = np.isfinite(values)
        if finite.all():
            return None
        nans = int(np.isnan(values).sum())
    return _Odd(nans, int((~finite).sum()) - nans, start + int(finite.argmin()))


def _look(row: Row, start: int, data: list[Buffer]) -> _Seen | None:
    dtypes = [tensor.dtype for tensor in row.tensors]
    odd = [_odd_values(start, *typed) for typed in zip(data, dtypes, strict=True)]
    mismatch = differences.compare(start, data[0], dtypes[0], data[1], dtypes[1]) if data[1:] else None
    return _Seen(odd, mismatch) if mismatch or any(odd) else None


def check_values(
    checkpoint: Checkpoint, store: Store, remarks: Remarks, memory: int, workers: int, progress: Progress
) -> list[Span]:
    """Looks for NaN and Inf, and compares masters with working weights. Returns the CRCs of what it read."""
    pairs = [Row(pair, pair[0].numel) for pair in masters_and_weights(checkpoint)]
    paired = {tensor for row in pairs for tensor in row.tensors}
    # Tensors that lack a rule are in the model only as each tensor-parallel rank's own.
    unjoined = [tensor for key, held in checkpoint.shards.items() if key not in checkpoint.tensors for tensor in held]
    singles = [Row((t,), t.numel) for t in (*checkpoint.tensors.values(), *unjoined) if t not in paired]
    remarks.findings += differing_replicas(checkpoint, store)
    side = Side(checkpoint.sources, store)
    for rows in filter(bytes_in, (pairs, singles)):
        sides = [side] * len(rows[0].tensors)
        for row, seen in scan(sides, rows, Looking(_look), memory, workers, progress).items():
            _remark_on(checkpoint, rows[row].tensors, seen, remarks)
    if pairs:
        remarks.notes.append(f"Compared {counted(len(pairs), 'working weight')} with the masters.")
    return side.spans


def _remark_on(checkpoint: Checkpoint, tensors: Sequence[Tensor], seen: list[_Seen], remarks: Remarks) -> None:
    def file_at(tensor: Tensor, index: int) -> str:
        files = files_of(checkpoint.sources, tensor, index, index + 1)
        return some(checkpoint.sources.files[file].path for file in sorted(files))

    for position, tensor in enumerate(tensors):
        if odd := [found for window in seen if (found := window.odd[position])]:
            nans, infinities = sum(found.nans for found in odd), sum(found.infinities for found in odd)
            # Attention masks and running extremes hold infinities on purpose.
            harmless = tensor.role is Role.BUFFER and not nans
            message = (
                f"{tensor.name} ({tensor.kind}) holds {nans:,} NaN and {infinities:,} Inf among "
                f"{counted(math.prod(tensor.shape), 'value')}; the first is at "
                f"{list(differences.place(odd[0].first, tensor.shape))}, in {file_at(tensor, odd[0].first)}."
            )
            severity = Severity.WARNING if harmless else Severity.ERROR
            remarks.add(Finding(Code.NOT_FINITE, message, severity=severity, tensor=tensor.name))
    if mismatches := [window.mismatch for window in seen if window.mismatch]:
        mismatch, (master, weight) = differences.combined(mismatches), tensors
        message = (
            f"The master of {master.name} in {file_at(master, mismatch.first)} is not its working weight in "
            f"{file_at(weight, mismatch.first)}: {differences.describe(mismatch, master.shape)}."
        )
        remarks.findings.append(Finding(Code.COPIES_DIFFER, message, tensor=master.name))


def check_records(
    files: list[SourceFile],
    known: list[Span],
    store: Store,
    remarks: Remarks,
    memory: int,
    workers: int,
    progress: Progress,
) -> list[Span]:
    """Compares every CRC32 that torch saved, reading what is not yet `known`. Returns all the CRCs it has."""
    spans = known + read_spans(store, files, unread(files, known), memory, workers, progress)
    checks, damaged = compare_records(Sources(files), spans, store)
    remarks.findings += [Finding(Code.BAD_CHECKSUM, mismatch_in(record)) for record in damaged]
    if checks.records_checked:
        remarks.notes.append(f"Compared {counted(checks.records_checked, 'record')} with the CRC32 saved with each.")
    return spans
