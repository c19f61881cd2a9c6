"""Registers configs as Prefect deployments, and runs what their schedules, triggers and callers ask for."""

import asyncio
import contextlib
import glob
import signal
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from uuid import UUID

from prefect import get_client, settings
from prefect.events import DeploymentEventTrigger
from prefect.runner import Runner
from prefect.types.entrypoint import EntrypointType

from shardflow.errors import UsageError
from shardflow.events import CHECKPOINT_SAVED, resource_id
from shardflow.flows.config.loading import Config
from shardflow.flows.deployment import FLOW_NAME, flow_for
from shardflow.flows.runtime.local_server import local_server
from shardflow.flows.runtime.server import check_reachable, connected
from shardflow.storage.addresses import absolute_path, local_path
from shardflow.storage.secrets import masked
from shardflow.text import format_duration

Report = Callable[[str], None]


def serve(configs: Sequence[Config], port: int | None, report: Report) -> None:
    """Returns after Ctrl-C or SIGTERM, when the schedules are paused and the runs stopped."""
    for name, count in Counter(config.name for config in configs).items():
        if count > 1:
            files = " and ".join(config.file for config in configs if config.name == name)
            raise UsageError(f"{files} would share the deployment {FLOW_NAME}/{name}. Give each a `name`.")
    flows = [flow_for(config, report) for config in configs]
    with _server(port) as api, connected():
        report(f"Prefect UI:  {masked(settings.get_current_settings().ui_url or api.removesuffix('/api'))}")
        report(f"Prefect API: {masked(api)}")
        runner = Runner(name=FLOW_NAME)
        for config, flow in zip(configs, flows, strict=True):
            _register(runner, config, flow)
            report(f"Serving {FLOW_NAME}/{config.name}: {_describe(config)}.")
        try:
            with contextlib.suppress(KeyboardInterrupt):
                asyncio.run(_run(runner))
        except Exception:
            check_reachable()
            raise


@contextlib.contextmanager
def _server(port: int | None) -> Iterator[str]:
    if url := settings.get_current_settings().api.url:
        if port is not None:
            raise UsageError("--port is for a server that shardflow starts, and PREFECT_API_URL names another.")
        yield url
        return
    with local_server(port) as url:
        ours: dict[Any, Any] = {settings.PREFECT_API_URL: url, settings.PREFECT_UI_URL: url.removesuffix("/api")}
        with settings.temporary_settings(ours):
            yield url


def _register(runner: Runner, config: Config, flow: Any) -> None:
    deployment = runner.add_flow(
        flow,
        name=config.name,
        schedules=[config.schedule.for_prefect()] if config.schedule else None,
        triggers=[_trigger(config)] if config.trigger else None,
        entrypoint_type=EntrypointType.MODULE_PATH,
    )
    assert isinstance(deployment, UUID)
    if not config.schedule:  # Prefect keeps the schedule that a deployment of this name had before.
        with get_client(sync_client=True) as client:
            for schedule in client.read_deployment_schedules(deployment):
                client.delete_deployment_schedule(deployment, schedule.id)


def _trigger(config: Config) -> Any:
    """Events are kept apart by resource, or Prefect would make one run of a burst of them."""
    assert config.trigger
    match: dict[str, Any] = dict(config.trigger.match)
    source = "event.payload.get('source')"
    if config.trigger.event == CHECKPOINT_SAVED:
        source = "event.resource.id"
        if isinstance(root := config.root, str):
            spellings = {resource_id(root), absolute_path(root) if local_path(root) == root else root.rstrip("/")}
            patterns = [glob.escape(spelling) + below for spelling in sorted(spellings) for below in ("", "/*")]
            match = {"prefect.resource.id": patterns} | match
    options: dict[str, Any] = {"expect": {config.trigger.event}, "match": match, "for_each": {"prefect.resource.id"}}
    return DeploymentEventTrigger(
        name=f"{FLOW_NAME} {config.name}", parameters={"source": f"{{{{ {source} }}}}"}, **options
    )


def _describe(config: Config) -> str:
    ways = ["on request"]
    if config.trigger:
        ways.insert(0, f"on the event {config.trigger.event}")
    if schedule := config.schedule:
        when = f"at '{schedule.cron}'" if schedule.cron else f"every {format_duration(float(schedule.interval or 0))}"
        ways.insert(0, f"{when} ({schedule.timezone})")
    return f"{config.flow}{'' if config.sweep is None else ' of each checkpoint'}, {', '.join(ways)}"


async def _run(runner: Runner) -> None:
    """Ctrl-C ends it as gently as SIGTERM does, which the runner handles itself."""
    if threading.current_thread() is not threading.main_thread():
        return await runner.start()
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    signal.signal(signal.SIGINT, runner.handle_sigterm)
    try:
        await runner.start()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
