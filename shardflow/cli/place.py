"""The command that places ranks on GPUs."""

from typing import TYPE_CHECKING

from shardflow.cli import output
from shardflow.cli.commands import Json, Parameters, command
from shardflow.cli.running import run_verb
from shardflow.options.placement import PlaceOptions
from shardflow.text import counted, some

if TYPE_CHECKING:
    from shardflow import PlacementResult

_HOSTS_SHOWN = 16


@command(PlaceOptions)
def place(parameters: Parameters, as_json: Json = False) -> None:
    """Choose a GPU for each rank, and write the files that start the job that way."""
    run_verb("place", parameters, show, as_json)


def show(result: "PlacementResult") -> None:
    by_host: dict[str, list[str]] = {}
    for placed in result.ranks:
        by_host.setdefault(placed.host, []).append(f"{placed.rank} on GPU {placed.local_id}")
    output.show(f"{counted(len(result.ranks), 'rank')} on {counted(len(by_host), 'host')}. {result.summary}")
    for host, ranks in list(by_host.items())[:_HOSTS_SHOWN]:
        output.show(f"  {host}: rank {some(ranks, 8)}")
    if len(by_host) > _HOSTS_SHOWN:
        output.show(f"  ... and {len(by_host) - _HOSTS_SHOWN:,} more (--json lists them all)")
    for note in result.notes:
        output.show(note)
    if result.assumptions:
        output.show("\n  ".join(["Assumptions", *result.assumptions]))
    done = {"planned": "Would write to", "written": "Wrote to", "unchanged": "Already in"}[result.status]
    output.show(f"{done} {result.destination}: {', '.join(result.files)}.")
    output.show_time(result)
    output.show("\n  ".join(["To start the job", *(f"{name}: {usage}" for name, usage in result.launchers.items())]))
    output.show_notes((), result.flow_run)
