"""Running a verb as its Prefect flow."""

import importlib
import os
from collections.abc import Mapping
from typing import Any

from shardflow import defaults
from shardflow.orchestration import api_is_configured, as_references


def wants_flow(prefect: bool | None) -> bool:
    return api_is_configured() if prefect is None else prefect


def run_as_flow(verb: str, parameters: Mapping[str, Any]) -> Any:
    """Call `shardflow.flows.VERB.VERB`. Prefect stores its parameters, so storage options go by reference."""
    flow = getattr(importlib.import_module(f"shardflow.flows.{verb}"), verb)
    from prefect.task_runners import ThreadPoolTaskRunner

    from shardflow.flows.server import connected

    plain = {key: os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in parameters.items()}
    for key in plain.keys() & defaults.REPEATED:
        plain[key] = [plain[key]] if isinstance(plain[key], str) else list(plain[key] or ())
    if "workers" in plain:
        flow = flow.with_options(task_runner=ThreadPoolTaskRunner(max_workers=plain["workers"]))
    with (
        as_references(plain["source_options"]) as reading,
        as_references(plain["destination_options"]) as writing,
        connected(),
    ):
        return flow(**plain | {"source_options": reading, "destination_options": writing})
