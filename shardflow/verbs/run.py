"""Running configs: once, over every checkpoint under a root, or as Prefect deployments."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any

from shardflow.errors import UsageError
from shardflow.flows.config.loading import Config, load
from shardflow.flows.runtime import serving
from shardflow.flows.runtime.announcing import alerting
from shardflow.flows.runtime.base import flow_named, run_flow
from shardflow.flows.runtime.parameters import fields_of
from shardflow.flows.runtime.steps import STEPS
from shardflow.options.checks import rate
from shardflow.options.fields import check_option
from shardflow.storage.secrets import hides_secrets
from shardflow.sweeping.report import Outcomes

#: A YAML or JSON file, or the keys that it would hold.
ConfigSource = str | os.PathLike[str] | Mapping[str, Any]


@hides_secrets
def run(
    config: ConfigSource,
    *,
    dry_run: bool = False,
    bandwidth: int | str | None = None,
    dask_scheduler: str | None = None,
) -> Any:
    """Run a config once, as a Prefect flow, and return what its verb returns."""
    return run_config(load(config), dry_run, dask_scheduler, bandwidth)


@hides_secrets
def sweep(
    config: ConfigSource,
    *,
    dry_run: bool = False,
    bandwidth: int | str | None = None,
    dask_scheduler: str | None = None,
    retry_failed: bool = False,
) -> Outcomes:
    """Convert the checkpoints under a config's source that are whole and not converted yet.

    If some fail, the error is raised after the others are done, with all outcomes as its `report`.
    A checkpoint that failed for its content is skipped from then on, until it changes or `retry_failed` is given.
    """
    outcomes: Outcomes = run_config(load_sweep(config, retry_failed), dry_run, dask_scheduler, bandwidth)
    return outcomes


@hides_secrets
def serve(*configs: ConfigSource, port: int | None = None, report: Callable[[str], None] = print) -> None:
    """Serve configs as Prefect deployments until Ctrl-C or SIGTERM. `report` must be picklable."""
    if not configs:
        raise UsageError("Give at least one config to serve.")
    serving.serve([load(config, sweeping=None) for config in configs], port, report)


def load_sweep(config: ConfigSource, retry_failed: bool) -> Config:
    loaded = load(config, sweeping=True)
    return dataclasses.replace(loaded, sweep={**(loaded.sweep or {}), "retry_failed": True}) if retry_failed else loaded


def run_config(config: Config, dry_run: bool, dask_scheduler: str | None, bandwidth: int | str | None = None) -> Any:
    dry: dict[str, Any] = {"dry_run": True} if dry_run else {}
    if bandwidth is not None:
        dry["bandwidth"] = check_option("bandwidth", rate, bandwidth)
    if dry and "dry_run" in fields_of(flow_named(config.flow).body):  # A verb without it writes nothing.
        steps = {key: own | dry for key, own in config.parameters.items() if key in STEPS and "dry_run" in (own or {})}
        config = dataclasses.replace(config, parameters=config.parameters | steps | dry)
    with alerting(config.receivers):
        return run_flow(*config.call(), dask_scheduler or config.dask_scheduler)
