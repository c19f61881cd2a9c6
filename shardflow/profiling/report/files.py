"""Encodes the files of a report, and reads its JSON back."""

import csv
import dataclasses
import io
import json
import posixpath
import re
from collections.abc import Mapping
from typing import Any

import msgspec

from shardflow.errors import CheckpointError
from shardflow.profiling.model import FORMAT_VERSION, TIMELINE, Report, Step
from shardflow.profiling.report.page import page
from shardflow.profiling.report.timeline import Track, chrome_trace
from shardflow.profiling.report.worst_step import worst_step
from shardflow.storage.urls import open_store
from shardflow.text import MIB, decode_text

REPORT_JSON = "report.json"
#: They are written in this order, so a folder that has the last one has them all.
REPORT_FILES = ("report.html", "steps.csv", TIMELINE, REPORT_JSON)
_MAX_REPORT_BYTES = 1024 * MIB


class _Versioned(msgspec.Struct):
    format_version: int


def render(report: Report, tracks: list[Track]) -> dict[str, bytes]:
    texts = page(report, worst_step(report, tracks)), _steps(report), _json(report)
    html, table, data = (text.encode(errors="replace") for text in texts)  # A file's name can hold any bytes.
    files = html, table, chrome_trace(report, tracks), msgspec.json.format(data, indent=1) + b"\n"
    return dict(zip(REPORT_FILES, files, strict=True))


def _json(report: Report) -> str:
    return json.dumps(msgspec.to_builtins(report), ensure_ascii=False)


def _steps(report: Report) -> str:
    names = [field.name for field in dataclasses.fields(Step)]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["rank", *names, "host"])
    for rank in report.ranks:
        host = _as_text(rank.host or "")
        writer.writerows([rank.rank, *(getattr(step, name) for name in names), host] for step in rank.steps)
    return text.getvalue()


def _as_text(name: str) -> str:
    """Make a name safe for a CSV cell. Spreadsheets run `=a`, `+a`, `-a` and `@a` as formulas, and may split at `;`."""
    name = re.sub(r"[\x00-\x1f;]", " ", name).strip()
    return f"'{name}" if name.startswith(tuple("=+-@")) else name


def decode_report(data: bytes) -> Report:
    """Decode report.json. Raise ValueError, with the reason, if the data is not a report."""
    text = decode_text(data)
    try:
        version = msgspec.json.decode(text, type=_Versioned).format_version
        report = msgspec.json.decode(text, type=Report, strict=False) if version <= FORMAT_VERSION else None
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"it is not a profile report ({error})") from None
    if report is None:
        raise ValueError(f"its format is version {version}, which needs a newer shardflow")
    if not report.rank_steps:
        raise ValueError("it has no steps")
    return report


def read_report(url: str, options: Mapping[str, Any], flag: str) -> tuple[str, Report]:
    """The address of an earlier report, and the report. `url` names its JSON, its HTML page or their folder."""
    store = open_store(url, options)
    file = store.stat(REPORT_JSON)
    if not file and (parent := store.parent()):
        name = posixpath.basename(store.root)
        store, file = parent, parent.stat(name.removesuffix(".html") + ".json" if name.endswith(".html") else name)
    remedy = f"{flag} takes the report.json of an earlier `shardflow profile`, or its folder."
    if not file:
        raise CheckpointError(f"Found no report at {url}.\n{remedy}")
    address = store.url(file.path)
    if file.size > _MAX_REPORT_BYTES:
        raise CheckpointError(f"{address} is larger than {_MAX_REPORT_BYTES // MIB:,} MiB, the limit.\n{remedy}")
    try:
        report = decode_report(store.read(file, 0, file.size))
    except ValueError as error:
        raise CheckpointError(f"{address} cannot be used: {error}.\n{remedy}") from None
    return address, report
