"""The command that compares a checkpoint with another, or with its manifest."""

from typing import TYPE_CHECKING

from shardflow.cli import output
from shardflow.cli.commands import Json, Parameters, command
from shardflow.cli.running import run_verb
from shardflow.options.checkpoints import VerifyOptions
from shardflow.text import counted, format_size

if TYPE_CHECKING:
    from shardflow import Verification


@command(VerifyOptions)
def verify(parameters: Parameters, as_json: Json = False) -> None:
    """Compare two checkpoints of any layout tensor by tensor, or one folder with its manifest."""
    run_verb("verify", parameters, show, as_json)


def show(result: "Verification") -> None:
    size = format_size(result.size)
    if result.equal and result.destination:
        both, amount = f"{result.source} and {result.destination}", f"{counted(result.tensors, 'tensor')}, {size} read"
        if result.complete:
            output.show(f"{both} are equal: {amount}.")
        else:
            output.show(f"{both} are equal in what was compared ({amount}), but some tensors were not compared.")
    elif result.equal:
        limit = "" if result.complete else ", but some files that may hold tensors were not compared"
        output.show(f"{result.source} matches its manifest: {counted(result.files, 'file')}, {size}{limit}.")
    output.show_notes(result.notes, result.flow_run)
