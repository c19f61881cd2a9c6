"""The command that writes a Paddle trainer descriptor."""

from typing import TYPE_CHECKING

from shardflow.cli import output
from shardflow.cli.commands import Json, Parameters, command
from shardflow.cli.running import run_verb
from shardflow.options.trainer import TrainerOptions

if TYPE_CHECKING:
    from shardflow import TrainerResult


@command(TrainerOptions)
def trainer(parameters: Parameters, as_json: Json = False) -> None:
    """Write a Paddle trainer descriptor, as bytes and as text, without Paddle."""
    run_verb("write_trainer", parameters, show, as_json)


def show(result: "TrainerResult") -> None:
    what = f"a {result.trainer} with the worker {result.worker}"
    if result.status == "planned":
        output.show(f"Would write {what} to {result.destination}:\n{result.text.rstrip()}")
        output.show_time(result)
    elif result.status == "unchanged":
        output.show(f"Nothing to do: {result.destination} already holds this descriptor ({what}).")
    else:
        output.show(f"Wrote {what} to {result.destination}: {' and '.join(result.files)}.")
    output.show_notes((), result.flow_run)
