"""The command that analyses profiler traces."""

from typing import TYPE_CHECKING

from shardflow.cli import output
from shardflow.cli.commands import Json, Parameters, command
from shardflow.cli.running import run_verb
from shardflow.options.profiling import ProfileOptions

if TYPE_CHECKING:
    from shardflow import ProfileResult

_FILES_SHOWN = 20


@command(ProfileOptions)
def profile(parameters: Parameters, as_json: Json = False) -> None:
    """Report where each step's time went, and what caused the time that was lost."""
    run_verb("profile", parameters, show, as_json)


def show(result: "ProfileResult") -> None:
    from shardflow.profiling.report.summary import plain_text

    if result.status != "planned":
        output.show(plain_text(result))
    output.show(result.summary)
    output.show_time(result)
    if result.status == "planned":
        more = len(result.traces) - _FILES_SHOWN
        lines = result.traces[:_FILES_SHOWN] + [f"... and {more:,} more (--json lists them all)"] * (more > 0)
        output.show("\n".join(f"  {line}" for line in lines))
    output.show_notes((), result.flow_run)
