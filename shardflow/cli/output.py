"""Prints results, as plain text for people and as JSON for programs."""

import dataclasses
import json
import logging
import re
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TextIO

from shardflow.text import counted, format_duration, format_size

if TYPE_CHECKING:
    from shardflow import Migration, Result
    from shardflow.transfer.timing import Timed

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def show(text: str, stream: TextIO | None = None) -> None:
    """Names come from files, so a terminal gets no control characters, and nothing it cannot encode."""
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    text = _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


class _WarningPrinter(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        show(f"warning: {record.getMessage()}", sys.stderr)


def send_warnings_to_stderr() -> None:
    logger = logging.getLogger("shardflow")
    logger.handlers = [_WarningPrinter(logging.WARNING)]
    logger.setLevel(logging.WARNING)
    logger.propagate = False


def show_json(value: Any) -> None:
    print(json.dumps(value, indent=2, default=dataclasses.asdict))


def show_table(rows: Sequence[Sequence[str]], limit: int | None = None, hint: str = "") -> None:
    shown = rows[:limit]
    widths = [max(map(len, column)) for column in zip(*shown, strict=True)]
    for row in shown:
        show("  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
    if len(shown) < len(rows):
        show(f"  ... and {len(rows) - len(shown):,} more ({hint})")


def show_notes(notes: Sequence[str], flow_run: str | None) -> None:
    if flow_run:
        show(f"Prefect flow run: {flow_run}")
    for note in notes:
        show(note)


def show_time(result: "Timed") -> None:
    """A dry run's estimate, if it was given a bandwidth."""
    if result.bandwidth and (seconds := result.estimated_seconds) is not None:
        time = f"about {format_duration(seconds)}" if seconds >= 1 else "less than a second"
        show(f"At {format_size(result.bandwidth)}/s in each direction, that takes {time}.")


def describe_traffic(result: "Result | Migration") -> str:
    about = "about " * getattr(result, "estimated", False)
    reads = f"{about}{format_size(result.read_bytes or 0)} in {about}{counted(result.read_requests or 0, 'request')}"
    return f"Would read {reads}, and write {counted(result.write_requests or 0, 'part')}."
