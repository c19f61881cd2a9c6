"""A config as a deployment's flow. Callers choose a source and a destination under its roots, and nothing else."""

import dataclasses
import functools
import posixpath
from collections.abc import Callable
from typing import Any

from prefect import Flow, get_client
from prefect.context import FlowRunContext
from prefect.logging import get_run_logger
from prefect.runtime import flow_run

from shardflow.errors import DestinationBusyError, ShardflowError, UsageError
from shardflow.flows.config.loading import Config, load
from shardflow.flows.config.roots import path_under
from shardflow.flows.runtime.announcing import alerting, announced
from shardflow.flows.runtime.base import flow_named, run_flow, shardflow_flow, short_name, with_credentials
from shardflow.flows.runtime.dask_cluster import dask_runner
from shardflow.flows.runtime.steps import STEPS, Parameters, below, pauses
from shardflow.options.checks import address
from shardflow.storage import addresses

FLOW_NAME = "shardflow"


def requested(config: Config, source: str | None, destination: str | None) -> tuple[str, Parameters]:
    """The flow to run, and its parameters."""
    verb, parameters = config.call()
    own = config.parameters
    path = path_under(config.root, source, "source") if source else ""
    if config.flow == "average":  # A new save only starts the run, which then takes the newest ones.
        path = ""
    if config.sweep is not None and not destination:
        return verb, parameters | ({"only": path} if source else {})
    # Without a destination of its own, a source lands at its relative path, as in a sweep.
    landing = path_under(own.get("destination"), destination, "destination") if destination else path
    if destination and not source and config.sweep is not None:
        return verb, dataclasses.replace(config, parameters=_moved(own, path, landing)).call()[1]
    moved = _moved(own, path, landing)
    return config.flow, moved | ({"source": addresses.join(address(own["source"], "source"), path)} if path else {})


def _moved(parameters: Parameters, path: str, landing: str) -> Parameters:
    """A step with a destination of its own keeps to the source's path."""
    steps = {key: value for key, value in below(parameters, path).items() if key in STEPS}
    return below(parameters, landing) | steps


def _run_name() -> str:
    parameters = flow_run.get_parameters()
    context = FlowRunContext.get()
    name = getattr(context and context.flow, "config_name", None)
    name = name or posixpath.splitext(posixpath.basename(str(parameters.get("config"))))[0]
    return f"{name} {short_name(parameters['source'])}" if parameters.get("source") else name


def _in_turn(run: Callable[[], Any]) -> Any:
    """Whoever starts a deployment takes its completion to mean a result, so it waits while another run writes there."""
    for _ in pauses():
        try:
            return run()
        except DestinationBusyError as error:
            get_run_logger().info("%s This one waits for it.", error.findings[0].message)


def flow_for(config: Config, report: Callable[[str], None]) -> Flow[..., Any]:
    """For `serve`. The config is no parameter, so it is neither stored in Prefect nor open to callers."""

    def served(source: str | None = None, destination: str | None = None) -> Any:
        try:
            verb, parameters = requested(config, source, destination)
            call = functools.partial(_in_turn, lambda: flow_named(verb).body(**with_credentials(parameters)))
            with alerting(config.receivers):
                result = announced(verb, parameters, call)
        except ShardflowError as error:
            report(f"{_run_name()}: error: {error}")
            raise
        report(f"{_run_name()}: {getattr(result, 'summary', None) or 'done'}")
        return result

    served.__doc__ = f"{config.flow}, as {config.file} says. `source` and `destination` must lie under its own."
    vars(served)["config_name"] = config.name
    runner = dask_runner(config.dask_scheduler) if config.dask_scheduler else None
    return shardflow_flow(served).with_options(name=FLOW_NAME, flow_run_name=_run_name, task_runner=runner)


def _from_config(config: str, source: str | None = None, destination: str | None = None) -> Any:
    """For work pools: run the config at `config`. `source` and `destination` must lie under its own."""
    context = FlowRunContext.get()
    if context and context.flow_run and (deployment := context.flow_run.deployment_id):
        with get_client(sync_client=True) as client:
            if client.read_deployment(deployment).parameters.get("config") != config:
                raise UsageError("A run cannot be given another config than its deployment's.")
    loaded = load(config, sweeping=None)
    with alerting(loaded.receivers):
        return _in_turn(lambda: run_flow(*requested(loaded, source, destination), loaded.dask_scheduler))


from_config = shardflow_flow(_from_config).with_options(name=FLOW_NAME, flow_run_name=_run_name)
