"""The command that writes a Paddle trainer descriptor."""

from typing import TYPE_CHECKING, Annotated

import typer

from shardflow.cli import options, output
from shardflow.cli.running import run_verb

if TYPE_CHECKING:
    from shardflow import TrainerResult

Settings = Annotated[
    str, typer.Argument(metavar="SETTINGS", help="A trainer's settings as YAML or JSON, or a descriptor to read back.")
]


def trainer(
    source: Settings,
    destination: options.Destination,
    source_options: options.SourceOptions = None,
    destination_options: options.DestinationOptions = None,
    dry_run: options.DryRun = False,
    overwrite: options.Overwrite = False,
    prefect: options.Prefect = None,
    as_json: options.Json = False,
) -> None:
    """Write a Paddle trainer descriptor, as bytes and as text, without Paddle."""
    run_verb("write_trainer", locals(), show)


def show(result: "TrainerResult") -> None:
    what = f"a {result.trainer} with the worker {result.worker}"
    if result.status == "planned":
        output.show(f"Would write {what} to {result.destination}:\n{result.text.rstrip()}")
    elif result.status == "unchanged":
        output.show(f"Nothing to do: {result.destination} already holds this descriptor ({what}).")
    else:
        output.show(f"Wrote {what} to {result.destination}: {' and '.join(result.files)}.")
    output.show_notes((), result.flow_run)
