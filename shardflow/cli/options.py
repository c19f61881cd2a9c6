"""The arguments that several commands share."""

from typing import Annotated, Any

from typer import Argument, Option

from shardflow.errors import UsageError

_READING, _RUNNING = "Reading the source", "Running"

Source = Annotated[str, Argument(metavar="SRC", help="A checkpoint's root or tag folder: a path or an fsspec URL.")]
Destination = Annotated[str, Argument(metavar="DST", help="The folder to write: a path or an fsspec URL.")]
Tag = Annotated[str | None, Option(help="The tag to read, in place of the one in `latest`.", rich_help_panel=_READING)]
WorkingWeights = Annotated[
    bool,
    Option(
        "--working-weights",
        help="Use the model file's weights, and no optimizer files.",
        rich_help_panel=_READING,
    ),
]
ParamGroups = Annotated[
    str | None,
    Option(metavar="FILE", help="Names or settings of the optimizer's groups, as JSON.", rich_help_panel=_READING),
]
PerRankState = Annotated[
    list[str] | None,
    Option(metavar="KEY", help="A key path of client state that is each rank's own.", rich_help_panel=_READING),
]
SourceOptions = Annotated[
    list[str] | None,
    Option("--source-option", metavar="K=V", help="An fsspec option for SRC.", rich_help_panel=_READING),
]
DestinationOptions = Annotated[
    list[str] | None,
    Option("--destination-option", metavar="K=V", help="An fsspec option for DST.", rich_help_panel=_RUNNING),
]
Workers = Annotated[int, Option(help="Work units to run at once.", rich_help_panel=_RUNNING)]
Memory = Annotated[str, Option(metavar="SIZE", help="The most tensor data to hold at once.", rich_help_panel=_RUNNING)]
DryRun = Annotated[bool, Option("--dry-run", help="Show the plan, and write nothing.", rich_help_panel=_RUNNING)]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the result that DST holds.", rich_help_panel=_RUNNING)]
Prefect = Annotated[
    bool | None,
    Option(
        "--prefect/--no-prefect",
        help="Run as a Prefect flow. The default does when a Prefect API is configured.",
        rich_help_panel=_RUNNING,
    ),
]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.", rich_help_panel=_RUNNING)]


def to_parameters(arguments: dict[str, Any]) -> dict[str, Any]:
    """A command's arguments as its function takes them."""
    parameters = {key: value for key, value in arguments.items() if key != "as_json"}
    parameters["per_rank_state"] = parameters["per_rank_state"] or ()
    for key in {"source_options", "destination_options"} & parameters.keys():
        pairs = [pair.partition("=") for pair in parameters[key] or ()]
        if not all(name.strip() and equals for name, equals, _ in pairs):
            # The value is not repeated: it may be a secret.
            raise UsageError(
                f"--{key[:-1].replace('_', '-')} takes KEY=VALUE, such as endpoint_url=http://localhost:9000."
            )
        parameters[key] = {name.strip(): value.strip() for name, _, value in pairs}
    return parameters
