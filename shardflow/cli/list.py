"""The command that lists the checkpoints under a root."""

from collections import Counter
from typing import TYPE_CHECKING

import shardflow
from shardflow.cli import output
from shardflow.cli.commands import Json, Parameters, command
from shardflow.cli.running import run_and_show
from shardflow.options.unattended import ListOptions
from shardflow.text import counted, format_size

if TYPE_CHECKING:
    from shardflow import CheckpointList, ListedCheckpoint


@command(ListOptions)
def list(parameters: Parameters, as_json: Json = False) -> None:
    """Show every checkpoint under a root: its format, whether it is whole, and whether it is converted."""
    run_and_show("list", lambda: shardflow.list_checkpoints(**parameters), show, as_json)


def show(result: "CheckpointList") -> None:
    found = result.checkpoints
    if found:
        header = ("PATH", "FORMAT", "STEP", "SIZE", "STATE", *["RESULT"] * bool(result.destination))
        output.show_table([header, *(_cells(one)[: len(header)] for one in found)])
    for one in (one for one in found if one.detail):
        output.show(f"{_cells(one)[0]}: {one.detail}")
    states = ", ".join(f"{count:,} {state}" for state, count in Counter(map(_state, found)).items())
    total = f"{counted(len(found), 'checkpoint')}, {format_size(sum(one.size for one in found))}: {states}."
    output.show(total if found else f"{result.source} holds no checkpoints.")
    output.show_notes((), result.flow_run)


def _state(one: "ListedCheckpoint") -> str:
    return one.state if one.readable else "unreadable"


def _cells(one: "ListedCheckpoint") -> tuple[str, ...]:
    """A name with a line break or a tab must not pass for further rows or columns."""
    path = one.path if one.path.isprintable() else repr(one.path)
    step = "-" if one.step is None else str(one.step)
    return path, one.format or "-", step, format_size(one.size), _state(one), one.result or "-"
