"""The command that shows the others at work."""

import contextlib
import io
from typing import Annotated

import typer

from shardflow.cli import output
from shardflow.cli.commands import Json

Folder = Annotated[
    str | None, typer.Argument(metavar="DIR", help="Where the files go. The default is a new temporary folder.")
]
Flows = Annotated[bool, typer.Option("--prefect/--no-prefect", help="Run two of the steps as Prefect flows.")]


def demo(directory: Folder = None, prefect: Flows = True, as_json: Json = False) -> None:
    """Take a toy checkpoint from DeepSpeed to FSDP2, check every step, and profile a slow run."""
    from shardflow.demo.tour import run_demo

    steps: list[str] = []
    run_demo(directory, prefect, steps.append if as_json else output.show, _run)
    if as_json:
        output.show_json({"steps": [line for step in steps for line in step.splitlines() if line]})


def _run(arguments: list[str]) -> str:
    from shardflow.cli.main import make_app

    with contextlib.redirect_stdout(io.StringIO()) as printed:
        status = make_app(arguments[:1])(arguments, prog_name="shardflow", standalone_mode=False)
    if status:  # Typer turns Ctrl-C into an exit status.
        raise typer.Exit(status)
    return printed.getvalue()
