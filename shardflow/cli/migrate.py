"""The command that copies checkpoints between stores."""

from typing import TYPE_CHECKING

from shardflow.cli import output
from shardflow.cli.commands import Json, Parameters, command
from shardflow.cli.running import run_verb
from shardflow.options.checkpoints import MigrateOptions
from shardflow.text import counted, format_size

if TYPE_CHECKING:
    from shardflow import Migration

_STATUSES = {"written": "copied", "unchanged": "already there", "planned": "to copy", "failed": "left out"}


@command(MigrateOptions)
def migrate(parameters: Parameters, as_json: Json = False) -> None:
    """Copy checkpoints byte for byte between any two stores, and verify the copy."""
    run_verb("migrate", parameters, show, as_json)


def show(result: "Migration") -> None:
    amount = f"{format_size(result.copied_bytes)} of {format_size(result.size)}"
    if result.status == "planned":
        output.show(f"Would copy {amount} to {result.destination}. {output.describe_traffic(result)}")
        output.show_time(result)
    elif result.status == "written":
        output.show(f"Copied and verified {amount} to {result.destination} in {result.seconds:.1f} s.")
    elif not any(folder.reason for folder in result.folders):
        output.show(f"Nothing to do: {result.destination} already holds all of {result.source}.")
    output.show_table(
        [
            (folder.path or ".", counted(folder.files, "file"), format_size(folder.size), _STATUSES[folder.status])
            for folder in result.folders
        ]
    )
    output.show_notes((), result.flow_run)
