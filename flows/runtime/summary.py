"""The artifact that says what a run did."""

import contextlib
import dataclasses
import re
from collections.abc import Iterable, Sequence
from typing import Any

import httpx
from prefect import get_client
from prefect.client.schemas.actions import ArtifactCreate
from prefect.context import FlowRunContext

from shardflow.storage.secrets import Secrets, hide
from shardflow.sweeping.listing import CheckpointList
from shardflow.sweeping.report import Outcomes
from shardflow.text import as_markdown, format_size

_ROWS_SHOWN = 500
_LINES_SHOWN = 20


def as_text(value: object) -> str:
    """Names come from files, and must not become markup."""
    return as_markdown(hide(str(value)))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    every, secrets = list(rows), Secrets()  # Finding the secrets once for each cell would take seconds.
    cells = [[as_markdown(secrets.hide(str(cell))) for cell in row] for row in every[:_ROWS_SHOWN]]
    lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *cells)]
    return "\n".join(lines) + (f"\n\n... and {len(every) - _ROWS_SHOWN:,} more" if len(every) > _ROWS_SHOWN else "")


def describe(result: Any, seconds: float) -> str:
    """The plain fields of any verb's result, and then its lists of sentences."""
    if isinstance(result, Outcomes):
        return _outcomes(result)
    if isinstance(result, CheckpointList):
        return _checkpoints(result)
    fields = dataclasses.fields(result) if dataclasses.is_dataclass(result) else ()
    values = {field.name: getattr(result, field.name) for field in fields if field.name not in ("flow_run", "seconds")}
    rows: list[tuple[str, object]] = []
    sentences: list[str] = []
    for name, value in values.items():
        if isinstance(value, int) and name.endswith(("size", "bytes")):
            rows.append(("bytes" if name == "size" else name, f"{format_size(value)} ({value:,})"))
        elif isinstance(value, str | int | float):
            rows.append((name, f"{value:.6g}" if isinstance(value, float) else value))
        elif isinstance(value, list | tuple) and value:
            if name != "files" and all(isinstance(item, str) for item in value):
                sentences += [f"\n**{name.capitalize()}**\n", *(f"- {as_text(item)}" for item in value[:_LINES_SHOWN])]
            else:
                rows.append((name, f"{len(value):,}"))
    rows.append(("time", f"{seconds:.1f} s"))
    return "\n".join([table(("", ""), ((name.replace("_", " "), value) for name, value in rows)), *sentences])


def _outcomes(result: Outcomes) -> str:
    """What needs attention comes first, since a long table is cut."""
    ordered = sorted(result.outcomes, key=lambda one: (one.status != "failed", one.status in ("unchanged", "skipped")))
    rows = [
        (one.name, one.status, format_size(one.size), f"{one.seconds:.1f} s", one.destination or "", one.detail)
        if one.size
        else (one.name, one.status, "", "", one.destination or "", one.detail)
        for one in ordered
    ]
    total = f"{result.summary}. Wrote {format_size(result.size)} in {result.seconds:.1f} s."
    return f"{as_text(total)}\n\n{table(('', 'status', 'bytes', 'time', 'destination', 'detail'), rows)}"


def _checkpoints(result: CheckpointList) -> str:
    rows = [
        (one.path, one.format or "", "" if one.step is None else one.step, format_size(one.size),
         one.state if one.readable else "unreadable", one.result or "", one.detail)
        for one in result.checkpoints
    ]  # fmt: skip
    return table(("path", "format", "step", "size", "state", "result", "detail"), rows)


def publish(markdown: str) -> None:
    context = FlowRunContext.get()
    if context and context.flow and context.flow_run:
        key = re.sub(r"[^a-z0-9]+", "-", context.flow.name.lower())
        title, run = as_text(context.flow_run.name), context.flow_run.id
        artifact = ArtifactCreate(key=key, type="markdown", data=markdown, description=title, flow_run_id=run)
        # The result is already published, and a server that is briefly away must not make the run fail.
        with contextlib.suppress(httpx.HTTPError), get_client(sync_client=True) as client:
            client.create_artifact(artifact)
