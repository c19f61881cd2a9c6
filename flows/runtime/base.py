"""What every shardflow flow has in common, however it is started."""

import contextlib
import contextvars
import copy
import dataclasses
import functools
import importlib
import inspect
import posixpath
import time
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

from prefect import Flow
from prefect.context import FlowRunContext
from prefect.exceptions import Abort, CancelledRun
from prefect.runtime import flow_run
from prefect.states import Cancelled, Completed
from prefect.task_runners import ThreadPoolTaskRunner

from shardflow.errors import DestinationBusyError, IncompleteCheckpointError, ShardflowError
from shardflow.flows.runtime import summary
from shardflow.flows.runtime.announcing import announced, is_step
from shardflow.flows.runtime.dask_cluster import cluster_of, dask_runner
from shardflow.flows.runtime.monitor import monitored
from shardflow.flows.runtime.parameters import as_stored, checked, plain
from shardflow.flows.runtime.server import connected
from shardflow.options import defaults
from shardflow.options.fields import Options, parameters_of, with_parameters
from shardflow.storage.secrets import errors_without_secrets, masked, remember
from shardflow.tasks.blocks import with_blocks_read
from shardflow.tasks.logs import install_filters
from shardflow.transfer.progress import Stopped

P = ParamSpec("P")
R = TypeVar("R")
Declared = TypeVar("Declared", bound=Options)

#: Whether a flow above this one has checked the Dask cluster that they share.
_cluster_checked = contextvars.ContextVar("cluster_checked", default=False)
#: Whether a sweep above this flow comes back later to a checkpoint that is not whole yet.
in_sweep = contextvars.ContextVar("in_sweep", default=False)
#: Takes an error that is no failure past Prefect, from the run to its caller.
_held: contextvars.ContextVar[list[ShardflowError]] = contextvars.ContextVar("held")

install_filters()


class Threads(ThreadPoolTaskRunner[Any]):
    """The runner of a flow for which nobody chose one."""


class ShardflowFlow(Flow[P, R]):
    #: The flow as a plain function, which takes the same parameters.
    body: Callable[..., Any]
    #: Only a verb's flow has these two: the class of its options, and the checks that the class cannot make itself.
    declared: type[Options]
    check: Callable[[Any], object] | None

    def __init__(self, function: Callable[P, R], **options: Any) -> None:
        # Prefect's own validation cannot take a parameter called `model_config`.
        super().__init__(function, **options, validate_parameters=False)
        self.should_validate_parameters = True

    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        return super().serialize_parameters(masked(parameters))

    def validate_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        remember(parameters)
        with errors_without_secrets():
            return checked(self.body, parameters, f"The parameters of {self.name}")

    def with_options(self, **options: Any) -> "ShardflowFlow[P, R]":
        options["validate_parameters"] = False
        made: Any = super().with_options(**options)
        made.__class__, made.should_validate_parameters = type(self), True
        return made  # type: ignore[no-any-return]

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        parent = FlowRunContext.get()
        chosen = self
        if isinstance(self.task_runner, Threads):
            workers = keywords.get("workers")
            runner: Any = Threads(workers if type(workers) is int and workers > 0 else defaults.WORKERS)
            if parent and isinstance(parent.flow, ShardflowFlow) and not isinstance(parent.flow.task_runner, Threads):
                runner = parent.flow.task_runner
            chosen = copy.copy(self)  # `with_options` would derive the parameters' schema again.
            chosen.task_runner = runner
        remember([arguments, keywords])
        with errors_without_secrets(), contextlib.nullcontext() if parent else connected():
            held: list[ShardflowError] = []
            token = _held.set(held)
            try:
                result = Flow.__call__(chosen, *arguments, **keywords)
            except (CancelledRun, Abort):  # Prefect aborts a run that has been given a final state from outside.
                if not held:
                    raise Stopped("The run was cancelled. Start it again to go on from here.") from None
            finally:
                _held.reset(token)
            if held and not keywords.get("return_state"):
                raise held[0]
            return result


def verb_flow(
    declared: Callable[P, Declared], *, check: Callable[[Declared], object] | None = None
) -> Callable[[Callable[[Declared], R]], Flow[P, R]]:
    """Turn a function of checked options into a flow that has a parameter for each, except `prefect`.

    `check` runs when a config is loaded. It makes the checks that the class cannot, and touches no store.
    """

    def decorate(body: Callable[[Declared], R]) -> Flow[P, R]:
        make: Callable[..., Declared] = declared
        options = (one for one in parameters_of(declared) if one.name != "prefect")
        parameters = [one.replace(annotation=as_stored(one.annotation)) for one in options]
        function = with_parameters(parameters, body, lambda given: body(make(**given)))
        vars(function).update(declared=declared, check=check)
        return shardflow_flow(function)

    return decorate


def shardflow_flow(function: Callable[P, R]) -> Flow[P, R]:
    """Make the flow `shardflow-NAME`, which has the function's parameters and attributes."""

    @functools.wraps(function)
    def run(*arguments: Any, **keywords: Any) -> Any:
        parameters = inspect.signature(function).bind(*arguments, **keywords).arguments
        return contextvars.copy_context().run(_run, function, parameters)

    vars(run).update(body=function)  # Prefect copies a function's attributes to its flow.
    options: dict[str, Any] = {"task_runner": Threads(defaults.WORKERS), "persist_result": False}
    return ShardflowFlow(run, name=f"shardflow-{function.__name__.replace('_', '-')}", flow_run_name=_name, **options)


def short_name(location: object) -> str:
    """The end of an address, which is what tells one run from the next."""
    parts = str(masked(plain(location))).split("://")[-1].strip().strip("/").split("/")
    return "/".join(parts[-2:])[-80:]


def _name() -> str:
    verb, parameters = str(flow_run.flow_name).removeprefix("shardflow-"), flow_run.get_parameters()
    subject = next(iter(inspect.signature(FlowRunContext.get().flow.fn).parameters))  # type: ignore[union-attr]
    location, tag = parameters.get(subject), masked(parameters.get("tag"))
    if isinstance(location, list | tuple) and location:
        location = location[-1]
    if not isinstance(location, str):
        return verb
    return f"{verb} {short_name(posixpath.join(location, tag) if tag else location)}"


def with_credentials(parameters: Mapping[str, Any]) -> dict[str, Any]:
    remember(parameters)
    options = {key: value for key, value in parameters.items() if key.endswith("_options") and value}
    return {**parameters, **{key: with_blocks_read(value) for key, value in options.items()}}


def _run(function: Callable[..., Any], parameters: Mapping[str, Any]) -> Any:
    context, started = FlowRunContext.get(), time.monotonic()
    if context is None or context.flow_run is None:
        return function(**parameters)
    try:
        with errors_without_secrets(), monitored(context):
            if not _cluster_checked.get() and (cluster := cluster_of(context.task_runner)):
                cluster.check()
                _cluster_checked.set(True)
            result = _call(function, parameters)
    except Stopped as stopped:
        return Cancelled(message=str(stopped))
    except ShardflowError as error:
        if error.report is not None:
            error.report = _reported(error.report, context.flow_run.name, started)
        is_busy = isinstance(error, DestinationBusyError)
        if is_busy or (in_sweep.get() and isinstance(error, IncompleteCheckpointError)):
            _held.get([]).append(error)
            # A run of its own must not pass for one that has left a result. For a step, the flow above decides.
            if is_step.get():
                return Completed(name="Busy" if is_busy else "Waiting", message=str(error), data=False)
            return Cancelled(name="Busy", message=str(error))
        raise
    return _reported(result, context.flow_run.name, started)


def _call(function: Callable[..., Any], parameters: Mapping[str, Any]) -> Any:
    def call() -> Any:
        return function(**with_credentials(parameters))

    return announced(function.__name__, parameters, call) if hasattr(function, "declared") else call()


def _reported(result: Any, run_name: str, started: float) -> Any:
    if dataclasses.is_dataclass(result) and not isinstance(result, type) and hasattr(result, "flow_run"):
        result = dataclasses.replace(result, flow_run=run_name)
    own = getattr(result, "markdown", None)
    summary.publish(own() if callable(own) else summary.describe(result, time.monotonic() - started))
    return result


def flow_named(verb: str) -> ShardflowFlow[..., Any]:
    module = "convert" if verb in ("export", "reshape") else verb
    found: ShardflowFlow[..., Any] = getattr(importlib.import_module(f"shardflow.flows.{module}"), verb)
    return found


def run_flow(verb: str, parameters: Mapping[str, Any], dask_scheduler: str | None = None) -> Any:
    """How the package's functions and commands start a flow."""
    flow = flow_named(verb)
    if dask_scheduler:
        flow = flow.with_options(task_runner=dask_runner(dask_scheduler))
    return flow(**plain(parameters))
