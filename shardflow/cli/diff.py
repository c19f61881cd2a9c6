"""The command that shows how far a model moved between two checkpoints."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from shardflow.cli import output
from shardflow.cli.commands import Json, Parameters, command
from shardflow.cli.running import run_verb
from shardflow.options.checkpoints import DiffOptions
from shardflow.text import counted

if TYPE_CHECKING:
    from shardflow import Change, Diff

_TENSORS_SHOWN, _LAYERS_SHOWN = 25, 150


@command(DiffOptions)
def diff(
    parameters: Parameters,
    everything: Annotated[bool, typer.Option("--all", help="List every tensor that moved.")] = False,
    as_json: Json = False,
) -> None:
    """Show which tensors moved between two checkpoints of one model, and by how much."""
    run_verb("diff", parameters, functools.partial(show, everything=everything), as_json)


def show(result: "Diff", everything: bool = False) -> None:
    moved = [change for change in result.tensors if change.changed_elements]
    count = f"{len(moved):,} of {counted(len(result.tensors), 'tensor')}"
    output.show(f"From {result.source} to {result.destination}, {count} moved.")
    if moved:
        output.show(f"The whole model's relative change, which is |B - A| / |A|, is {_relative(result.total)}.")
        _show_changes("tensor", moved, None if everything else _TENSORS_SHOWN)
        _show_changes("layer", result.layers, None if everything else _LAYERS_SHOWN)
    output.show_notes(result.notes, result.flow_run)


def _relative(change: "Change") -> str:
    if change.relative_change is None:
        return "not finite" if change.largest_change is None else "from zero"
    return f"{change.relative_change:.3g}"


def _show_changes(kind: str, changes: Sequence["Change"], limit: int | None) -> None:
    rows = [
        (
            change.name,
            _relative(change),
            "not finite" if change.largest_change is None else f"{change.largest_change:.3g}",
            f"{change.changed_elements:,} of {change.elements:,}",
        )
        for change in changes
    ]
    output.show(f"By {kind}")
    header = (kind, "relative change", "largest change", "values changed")
    output.show_table([header, *rows], limit and limit + 1, "--all lists them")
