"""The commands. Results go to standard output; progress, warnings and errors to standard error."""

import logging
import os
import signal
import sys
from typing import Annotated, Any

import typer

import shardflow
from shardflow import defaults
from shardflow.cli import options, output
from shardflow.errors import ShardflowError, UsageError

app = typer.Typer(
    help="Reshape and export distributed training checkpoints, bucket to bucket, bit for bit, in fixed memory.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # They would print local variables, credentials included.
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"shardflow {shardflow.__version__}")
        raise typer.Exit


@app.callback()
def _common(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
def demo(
    directory: Annotated[str | None, typer.Argument(metavar="DIR", help="Keep the files in this folder.")] = None,
    as_json: options.Json = False,
) -> None:
    """Make a small checkpoint, reshape and export it as Prefect flows, and check the result."""
    from shardflow.demo import run_demo

    steps = run_demo(directory, report=(lambda line: None) if as_json else output.show)
    if as_json:
        output.show_json({"steps": steps})


@app.command()
def inspect(
    source: options.Source,
    all_tensors: Annotated[bool, typer.Option("--all", help="List every tensor, however many there are.")] = False,
    tag: options.Tag = None,
    working_weights: options.WorkingWeights = False,
    param_groups: options.ParamGroups = None,
    per_rank_state: options.PerRankState = None,
    source_options: options.SourceOptions = None,
    as_json: options.Json = False,
) -> None:
    """Describe a checkpoint from its headers."""
    parameters = options.to_parameters(locals())
    del parameters["all_tensors"]
    info = shardflow.inspect(**parameters)
    for warning in info.warnings:
        logging.getLogger("shardflow").warning(warning)
    if as_json:
        output.show_json(info)
    else:
        output.show_checkpoint(info, all_tensors)


@app.command()
def export(
    source: options.Source,
    destination: options.Destination,
    format: Annotated[str, typer.Option(metavar="safetensors|torch", help="The kind of files.")] = "safetensors",
    dtype: Annotated[str | None, typer.Option(metavar="fp32|bf16|fp16", help="Cast the weights to this type.")] = None,
    max_shard_size: Annotated[
        str, typer.Option(metavar="SIZE", help="Start another file at this size.")
    ] = defaults.MAX_SHARD_SIZE,
    with_optimizer: Annotated[bool, typer.Option("--with-optimizer", help="Add the optimizer's state.")] = False,
    trainable_only: Annotated[bool, typer.Option("--trainable-only", help="No frozen weights or buffers.")] = False,
    working_weights: options.WorkingWeights = False,
    tag: options.Tag = None,
    param_groups: options.ParamGroups = None,
    per_rank_state: options.PerRankState = None,
    source_options: options.SourceOptions = None,
    destination_options: options.DestinationOptions = None,
    workers: options.Workers = defaults.WORKERS,
    memory: options.Memory = defaults.MEMORY,
    dry_run: options.DryRun = False,
    overwrite: options.Overwrite = False,
    prefect: options.Prefect = None,
    as_json: options.Json = False,
) -> None:
    """Write a checkpoint's weights as plain safetensors or torch files."""
    _convert("export", locals())


@app.command()
def reshape(
    source: options.Source,
    destination: options.Destination,
    dp: Annotated[int | None, typer.Option(help="The number of data-parallel ranks that will resume.")] = None,
    tp: Annotated[int | None, typer.Option(help="The tensor-parallel size. Only 1 is supported.")] = None,
    pp: Annotated[int | None, typer.Option(help="The pipeline-parallel size. Only 1 is supported.")] = None,
    zero_stage: Annotated[int | None, typer.Option(metavar="1|2|3", help="The ZeRO stage that will resume.")] = None,
    ds_config: Annotated[str | None, typer.Option(metavar="FILE", help="The resuming job's DeepSpeed config.")] = None,
    tag: options.Tag = None,
    param_groups: options.ParamGroups = None,
    per_rank_state: options.PerRankState = None,
    source_options: options.SourceOptions = None,
    destination_options: options.DestinationOptions = None,
    workers: options.Workers = defaults.WORKERS,
    memory: options.Memory = defaults.MEMORY,
    dry_run: options.DryRun = False,
    overwrite: options.Overwrite = False,
    prefect: options.Prefect = None,
    as_json: options.Json = False,
) -> None:
    """Write a checkpoint for another number of ranks or ZeRO stage. What is not given stays as it is."""
    _convert("reshape", locals())


def _convert(verb: str, arguments: dict[str, Any]) -> None:
    from shardflow.cli.progress import showing_progress

    with showing_progress(verb):
        result = getattr(shardflow, verb)(**options.to_parameters(arguments))
    if arguments["as_json"]:
        output.show_json(result)
    else:
        output.show_result(result)


def main() -> None:
    output.send_warnings_to_stderr()
    # Prefect's logs go to its API. Here they would repeat each error, and break up the progress bar.
    if "PREFECT_LOGGING_LEVEL" not in os.environ:
        os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    # Schedulers end a job with SIGTERM. Treat it as Ctrl-C, so that the destination is released.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(prog_name="shardflow")
    except ShardflowError as error:
        output.show(f"error: {error}", sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
