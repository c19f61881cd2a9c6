"""The commands. Results go to standard output; progress, warnings and errors to standard error."""

import atexit
import gc
import importlib
import os
import signal
import sys
from collections.abc import Container
from typing import Annotated

import typer

import shardflow
from shardflow.cli import output, secrets
from shardflow.errors import ShardflowError, UsageError
from shardflow.storage.secrets import hide

#: Under each heading of `--help`: a command's module, its name, and the first paragraph of its docstring.
_COMMANDS = {
    "Convert and move": [
        ("demo", "demo", "Take a toy checkpoint from DeepSpeed to FSDP2, check every step, and profile a slow run."),
        ("convert", "inspect", "Describe a checkpoint from its headers."),
        ("convert", "export", "Write a checkpoint's weights as plain safetensors or torch files."),
        (
            "convert",
            "reshape",
            "Write a checkpoint for another topology, ZeRO stage or format. What is not given stays as it is.",
        ),
        ("average", "average", "Write the weighted mean of several checkpoints of one model, as an export."),
        ("migrate", "migrate", "Copy checkpoints byte for byte between any two stores, and verify the copy."),
    ],
    "Check": [
        (
            "list",
            "list",
            "Show every checkpoint under a root: its format, whether it is whole, and whether it is converted.",
        ),
        ("validate", "validate", "Check that a checkpoint's files are one whole save, and report all that is wrong."),
        (
            "verify",
            "verify",
            "Compare two checkpoints of any layout tensor by tensor, or one folder with its manifest.",
        ),
        ("diff", "diff", "Show which tensors moved between two checkpoints of one model, and by how much."),
    ],
    "Prepare the next run": [
        ("profile", "profile", "Report where each step's time went, and what caused the time that was lost."),
        ("place", "place", "Choose a GPU for each rank, and write the files that start the job that way."),
        (
            "relaunch",
            "relaunch",
            "Reshape a checkpoint for a cluster's free GPUs, and write a DeepSpeed config and launcher files.",
        ),
        ("trainer", "trainer", "Write a Paddle trainer descriptor, as bytes and as text, without Paddle."),
    ],
    "Run unattended": [
        ("run", "run", "Run a config once, as a Prefect flow."),
        ("run", "sweep", "Convert every checkpoint under a config's source that is whole and not converted yet."),
        (
            "run",
            "serve",
            "Run configs on their schedules, on events and on request. Without a Prefect API, start one on loopback.",
        ),
        ("run", "notify", "Tell the served configs that a checkpoint was saved, through the API at PREFECT_API_URL."),
    ],
}


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"shardflow {shardflow.__version__}")
        raise typer.Exit


def _common(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def make_app(wanted: Container[str] | None = None) -> typer.Typer:
    """Loading a command takes time. So those that are not `wanted` are only listed, and cannot be run."""
    app = typer.Typer(
        cls=secrets.Group,
        help="Reshape and export distributed training checkpoints, bucket to bucket, bit for bit, in fixed memory.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,  # They would print local variables, credentials included.
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_common)
    for panel, commands in _COMMANDS.items():
        for module, name, summary in commands:
            if wanted is None or name in wanted:
                command = getattr(importlib.import_module(f"shardflow.cli.{module}"), name)
                app.command(cls=secrets.Command, rich_help_panel=panel)(command)
            else:
                app.command(name, help=summary, rich_help_panel=panel)(lambda: None)
    return app


def __getattr__(name: str) -> typer.Typer:
    """`app` is the application with every command loaded."""
    if name != "app":
        raise AttributeError(name)
    return make_app()


def main() -> None:
    # Imports and headers make many objects that live on. Searching them for cycles would add a fifth to a small job.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
    secrets.filter_what_python_prints()
    output.send_warnings_to_stderr()
    # Prefect's logs go to its API. Here they would repeat each error, and break up the progress bar.
    if "PREFECT_LOGGING_LEVEL" not in os.environ:
        os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    # Schedulers end a job with SIGTERM. Treat it as Ctrl-C, so that the destination is released.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        make_app(sys.argv[1:])(prog_name="shardflow")
    except ShardflowError as error:
        output.show(hide(f"error: {error}"), sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except Exception as error:
        secrets.print_traceback(error)
        sys.exit(1)
