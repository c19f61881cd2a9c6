"""Runs a verb for its command, with progress, and prints the outcome."""

from collections.abc import Callable
from typing import Any

import shardflow
from shardflow.cli import options, output
from shardflow.errors import ShardflowError


def run_verb(verb: str, arguments: dict[str, Any], show: Callable[[Any], None]) -> None:
    """A verb that got to its end and found faults has its report printed, and then its error."""
    from shardflow.cli.progress import showing_progress

    present = output.show_json if arguments["as_json"] else show
    try:
        with showing_progress(verb):
            result = getattr(shardflow, verb)(**options.to_parameters(arguments))
    except ShardflowError as error:
        if error.report is not None:
            present(error.report)
        raise
    present(result)
