"""Prints results, as plain text for people and as JSON for programs."""

import dataclasses
import json
import logging
import re
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TextIO

from shardflow.text import counted, format_size

if TYPE_CHECKING:
    from shardflow import CheckpointInfo, Migration, Result

_ROWS_SHOWN = 40
_FORMAT_NAMES = {
    "deepspeed": "DeepSpeed",
    "universal": "DeepSpeed Universal",
    "dcp": "PyTorch DCP",
    "torch": "torch.save",
}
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


def describe_traffic(result: "Result | Migration") -> str:
    about = "about " * getattr(result, "estimated", False)
    reads = f"{about}{format_size(result.read_bytes or 0)} in {about}{counted(result.read_requests or 0, 'request')}"
    return f"Would read {reads}, and write {counted(result.write_requests or 0, 'part')}."


def show_result(result: "Result") -> None:
    amount = f"{counted(len(result.files), 'file')}, {format_size(result.size)}"
    if result.status == "planned":
        show(f"Would write {result.summary} to {result.destination}: {amount}.")
        rows = [
            (file.path, format_size(file.size), f"from {counted(len(file.reads), 'file')}" if file.reads else "")
            for file in result.files
        ]
        show_table(rows, _ROWS_SHOWN, "--json lists them all")
        show(f"{describe_traffic(result)} That is {counted(result.units, 'work unit')}.")
    elif result.status == "unchanged":
        show(f"Nothing to do: {result.destination} already holds this result ({result.summary}; {amount}).")
    else:
        show(f"Wrote {result.summary} to {result.destination}: {amount} in {result.seconds:.1f} s.")
        if result.units_resumed:
            show(f"{result.units_resumed:,} of {counted(result.units, 'work unit')} were done by an earlier run.")
    show_notes(result.notes, result.flow_run)


def show_checkpoint(info: "CheckpointInfo", all_tensors: bool) -> None:
    trainable = "" if info.trainable_parameters is None else f" ({info.trainable_parameters:,} trainable)"
    has_ranks = info.format in ("deepspeed", "dcp")
    facts = {
        "format": f"{_FORMAT_NAMES.get(info.format, info.format)} {info.deepspeed_version or ''}".strip(),
        "topology": f"{info.topology} ({counted(info.topology.world_size, 'rank')})" if has_ranks else None,
        "ZeRO stage": info.zero_stage,
        "expert parallel": info.expert_parallel_size,
        "stage starts": ",".join(map(str, info.stage_starts)) if info.stage_starts else None,
        "precision": info.precision,
        "step": info.step,
        "global batch": info.global_batch_size,
        "parameters": f"{info.parameters:,}{trainable}",
        "files": f"{info.files:,} ({format_size(info.size)})",
    }
    show(info.url)
    show_table([(label, str(value)) for label, value in facts.items() if value is not None])
    show("Size by role")
    show_table([(role, format_size(size)) for role, size in info.size_by_role.items()])
    rows: dict[str, list[str]] = {}
    for tensor in info.tensors:
        row = rows.setdefault(tensor.name, [tensor.name, str(list(tensor.shape)), tensor.dtype, ""])
        row[3] = f"{row[3]} {tensor.role}".strip()
    ties = [[alias, "", "", f"tied to {name}"] for alias, name in info.aliases.items()]
    show("Tensors")
    show_table([*rows.values(), *ties], None if all_tensors else _ROWS_SHOWN, "--all lists them")
