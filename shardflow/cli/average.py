"""The command that averages checkpoints."""

from shardflow.cli.commands import Json, Parameters, command
from shardflow.cli.convert import show_result
from shardflow.cli.running import run_verb
from shardflow.options.averaging import AverageOptions


@command(AverageOptions)
def average(parameters: Parameters, as_json: Json = False) -> None:
    """Write the weighted mean of several checkpoints of one model, as an export."""
    run_verb("average", parameters, show_result, as_json)
