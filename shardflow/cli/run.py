"""The commands that take configs, and the one that tells a served config of a checkpoint."""

import functools
import importlib
import logging
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shardflow.cli import convert, output
from shardflow.cli.commands import Json
from shardflow.cli.running import run_and_show
from shardflow.errors import ShardflowError
from shardflow.options.common import RUNNING, FromSource, Writing
from shardflow.options.fields import options_of
from shardflow.options.unattended import Selecting

if TYPE_CHECKING:
    from shardflow.flows.config.loading import Config
    from shardflow.sweeping.report import Outcomes

ConfigFile = Annotated[str, typer.Argument(metavar="CONFIG", help="YAML or JSON: a flow and its verb's flags.")]
Check = Annotated[bool, typer.Option("--check", help="Only check the config.")]
DaskScheduler = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Do the work on this Dask cluster, whatever the config says.")
]
DryRun = Annotated[bool, typer.Option("--dry-run", help=options_of(Writing)["dry_run"].help, rich_help_panel=RUNNING)]
Bandwidth = Annotated[
    str | None, typer.Option(metavar="RATE", help=options_of(Writing)["bandwidth"].help, rich_help_panel=RUNNING)
]
Source = Annotated[str, typer.Argument(metavar="SRC", help=options_of(FromSource)["source"].help)]
_QUIET_ROWS_SHOWN = 20


def _print_schema(wanted: bool) -> None:
    if wanted:
        from shardflow.flows.config.schema import as_text, config_schema

        print(as_text(config_schema()))
        raise typer.Exit


def run(
    config: ConfigFile,
    check: Check = False,
    dask_scheduler: DaskScheduler = None,
    dry_run: DryRun = False,
    bandwidth: Bandwidth = None,
    as_json: Json = False,
    schema: Annotated[
        bool, typer.Option("--schema", callback=_print_schema, is_eager=True, help="Print the configs' JSON Schema.")
    ] = False,
) -> None:
    """Run a config once, as a Prefect flow."""
    from shardflow.flows.config.loading import load

    _run(load(config), check, dask_scheduler, dry_run, bandwidth, as_json)


def sweep(
    config: ConfigFile,
    check: Check = False,
    dask_scheduler: DaskScheduler = None,
    dry_run: DryRun = False,
    bandwidth: Bandwidth = None,
    as_json: Json = False,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help=options_of(Selecting)["retry_failed"].help)
    ] = False,
) -> None:
    """Convert every checkpoint under a config's source that is whole and not converted yet."""
    from shardflow.verbs.run import load_sweep

    _run(load_sweep(config, retry_failed), check, dask_scheduler, dry_run, bandwidth, as_json)


def serve(
    configs: Annotated[list[str], typer.Argument(metavar="CONFIG...", help="Each becomes a deployment.")],
    port: Annotated[
        int | None,
        typer.Option(
            min=0, max=65535, help="The port of the Prefect server that it starts. The default is 4200, if free."
        ),
    ] = None,
) -> None:
    """Run configs on their schedules, on events and on request. Without a Prefect API, start one on loopback."""
    from shardflow.verbs import run as verbs

    verbs.serve(*configs, port=port, report=output.show)


def notify(source: Source) -> None:
    """Tell the served configs that a checkpoint was saved, through the API at PREFECT_API_URL."""
    from shardflow.events import CHECKPOINT_SAVED, listeners, send_event

    address, logger = send_event(source), logging.getLogger("shardflow")
    try:
        found = listeners()
    except ShardflowError as error:
        output.show(f"Sent {CHECKPOINT_SAVED} for {address}.")
        logger.warning(f"Whether it starts a deployment is not known. {error}")
        return
    if started := [one for one in found if one.hears(address)]:
        output.show(f"Sent {CHECKPOINT_SAVED} for {address}.")
    else:
        heard = "; ".join(f"{one.deployment} takes {one.roots}" for one in found[:_QUIET_ROWS_SHOWN])
        advice = f"Check the address: {heard}." if found else "Serve a config that has `trigger: true`."
        logger.warning(f"No deployment listens for {address}, so nothing will start. {advice}")
    for one in started:
        output.show(f"It starts {one.deployment}.")
        if one.paused:
            logger.warning(f"{one.deployment} is paused, so its run waits until it is served again.")


def _run(
    config: "Config", check: bool, dask_scheduler: str | None, dry_run: bool, bandwidth: str | None, as_json: bool
) -> None:
    from shardflow.verbs.run import run_config

    verb = config.call()[0]
    if check:
        if as_json:
            output.show_json({"config": config.file, "flow": verb})
        else:
            output.show(f"{config.file} is a valid config for {verb}.")
        return
    start = functools.partial(run_config, config, dry_run, dask_scheduler, bandwidth)
    run_and_show(verb, start, functools.partial(_show, verb), as_json)


def _show(verb: str, result: Any) -> None:
    if verb in ("sweep", "post_training"):
        _show_outcomes(result)
    elif verb in ("export", "reshape", "average"):
        convert.show_result(result)
    else:
        importlib.import_module(f"shardflow.cli.{verb}").show(result)


def _show_outcomes(result: "Outcomes") -> None:
    """The error that follows gives the reasons for failures."""
    quiet = result.having("unchanged") + result.having("skipped")
    for outcome in result.outcomes:
        if outcome.status == "failed":
            output.show(f"{outcome.name}: failed")
        elif outcome.status not in ("unchanged", "skipped") or len(quiet) <= _QUIET_ROWS_SHOWN:
            output.show(str(outcome))
    output.show(f"{result.summary.capitalize()} in {result.seconds:.1f} s.")
    output.show_time(result)
    output.show_notes((), result.flow_run)
