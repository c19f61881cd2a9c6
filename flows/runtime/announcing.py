"""Tells others what became of a checkpoint: by a Prefect event, and by an alert where a config asks for one."""

import contextlib
import contextvars
import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

from prefect.events import emit_event
from prefect.runtime import flow_run

from shardflow.errors import DestinationBusyError, IncompleteCheckpointError, ShardflowError
from shardflow.events import resource_id
from shardflow.flows.runtime import alerts
from shardflow.options.unattended import SWEPT
from shardflow.storage.secrets import Secrets, hide, masked
from shardflow.sweeping.report import Outcomes
from shardflow.text import printable
from shardflow.transfer.progress import Stopped

#: The first three are about a checkpoint, and have events. `finished` is for a flow that converts nothing.
What = Literal["converted", "failed", "given-up", "finished"]
_WORDS = {"converted": "wrote", "failed": "failed on", "given-up": "gave up on", "finished": "finished"}
_LONGEST_DETAIL = 1500


@dataclasses.dataclass(frozen=True)
class Receivers:
    """A config's name, and whom it alerts. They are no flow's parameters, so Prefect never stores a webhook's URL."""

    config: str = ""
    on_failure: tuple[str, ...] = dataclasses.field(default=(), repr=False)
    on_success: tuple[str, ...] = dataclasses.field(default=(), repr=False)


receivers = contextvars.ContextVar("receivers", default=Receivers())  # noqa: B039
#: Whether a flow above this one announces the outcome of both.
is_step = contextvars.ContextVar("is_step", default=False)


@contextlib.contextmanager
def alerting(wanted: Receivers) -> Iterator[None]:
    token = receivers.set(wanted)
    try:
        yield
    finally:
        receivers.reset(token)


@dataclasses.dataclass(frozen=True)
class News:
    what: What
    flow: str
    source: str
    destination: str | None
    detail: str = ""
    step: int | None = None
    #: The address of each result, by the verb that wrote it.
    results: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def _payload(self) -> dict[str, Any]:
        secrets = Secrets()

        def clean(text: str) -> str:
            return printable(secrets.hide(masked(text)))

        return {
            "source": clean(resource_id(self.source)),
            "destination": self.destination and clean(resource_id(self.destination)),
            "results": {verb: clean(resource_id(url)) for verb, url in self.results.items()},
            "flow": self.flow,
            "step": self.step,
            "detail": clean(self.detail)[:_LONGEST_DETAIL],
            "config": receivers.get().config or None,
        }

    def emit(self) -> None:
        payload = self._payload()
        labels = {f"shardflow.{key}": payload[key] for key in ("flow", "destination", "config") if payload[key]}
        resource = {"prefect.resource.id": payload["source"], **labels}
        emit_event(f"shardflow.checkpoint.{self.what}", resource, payload=payload)

    def alert(self) -> bool:
        """Return False if there are receivers, and none took it."""
        wanted = receivers.get()
        if not (to := wanted.on_success if self.what in ("converted", "finished") else wanted.on_failure):
            return True
        payload = self._payload()
        address = payload["destination" if self.what == "converted" else "source"]
        subject = f"shardflow {wanted.config}: {self.flow} {_WORDS[self.what]} {address}"
        origin = f"It was made from {payload['source']}. " * (self.what == "converted")
        fields = {"status": self.what, **payload, "flow_run": printable(hide(str(flow_run.name)))}
        return alerts.deliver(to, subject, origin + (payload["detail"] or "It is done."), fields)


def announced(flow: str, parameters: Mapping[str, Any], run: Callable[[], Any]) -> Any:
    """Run a flow's function, and announce how it ended, unless it is a step of another flow or a dry run."""
    is_dry = parameters.get("dry_run") or (parameters.get("flags") or {}).get("dry_run")
    if is_step.get():
        return run()
    source, destination = (parameters.get(side) and str(parameters[side]) for side in ("source", "destination"))
    token = is_step.set(True)
    try:
        result = run()
    except Exception as error:
        # A sweep that got to its end has announced each checkpoint. One that never appeared may have been pruned.
        is_told = flow == "sweep" and (getattr(error, "report", None) or isinstance(error, IncompleteCheckpointError))
        if not (is_dry or is_told or isinstance(error, Stopped | DestinationBusyError)):
            _tell(News("failed", flow, source or destination or ".", destination, describe(error)))
        raise
    finally:
        is_step.reset(token)
    if flow in SWEPT and result.status == "written":
        steps = result.having("written") if isinstance(result, Outcomes) else []
        results = {one.name: str(one.destination) for one in steps} or {flow: result.destination}
        summary = getattr(result, "summary", "")
        _tell(News("converted", flow, result.source, result.destination or destination, summary, results=results))
    elif flow not in (*SWEPT, "sweep") and not is_dry:
        _tell(News("finished", flow, source or destination or ".", destination))
    return result


def _tell(news: News) -> None:
    try:
        if news.flow in SWEPT:
            news.emit()
        news.alert()
    except (ShardflowError, ValueError) as error:  # The run failed because its address is not one.
        logging.getLogger("shardflow").warning(f"The run's outcome was not announced ({type(error).__name__}).")


def describe(error: Exception) -> str:
    return hide(str(error) if isinstance(error, ShardflowError) else f"{type(error).__name__}: {error}")
