"""The keys of each flow's config, taken from the flows' own signatures."""

import functools
from typing import Any, Literal

import pydantic

from shardflow.flows.config.starting import Schedule, Trigger
from shardflow.flows.runtime.base import flow_named
from shardflow.flows.runtime.parameters import fields_of, model_of
from shardflow.flows.runtime.steps import STEPS
from shardflow.options.fields import options_of
from shardflow.options.unattended import SWEPT, Selecting

VERBS = (
    "export",
    "reshape",
    "migrate",
    "validate",
    "verify",
    "diff",
    "profile",
    "place",
    "trainer",
    "relaunch",
    "average",
)
FLOWS = (*VERBS, "list", "post_training")
ALERT_KEYS = ("on_failure", "on_success")
SWEEP_KEYS = tuple(options_of(Selecting))
Fields = dict[str, tuple[Any, Any]]


def _section(step: str) -> type[pydantic.BaseModel]:
    fields = fields_of(flow_named(step).body)
    for key in () if step == "profile" else ("source", "tag"):
        fields.pop(key, None)
    if "destination" in fields:
        fields["destination"] = (str | None, None)
    return model_of(f"{step}_step", fields)


@functools.cache
def _sweep() -> type[pydantic.BaseModel]:
    fields = fields_of(flow_named("sweep").body)
    return model_of("sweep", {key: fields[key] for key in SWEEP_KEYS})


@functools.cache
def model_for(flow: str) -> type[pydantic.BaseModel]:
    fields: Fields = {"flow": (str, ...), **fields_of(flow_named(flow).body)}
    if flow == "post_training":
        fields |= {step: (_section(step) | None, None) for step in STEPS}
    if flow in SWEPT:
        fields["sweep"] = (_sweep() | None, None)
    fields |= {
        "format_version": (Literal[1], 1),
        "name": (str | None, None),
        "schedule": (Schedule | None, None),
        "trigger": (Trigger | None, None),
        "dask_scheduler": (str | None, None),
        **dict.fromkeys(ALERT_KEYS, (str | list[str] | None, None)),
        "$schema": (str | None, None),
    }
    return model_of(flow, fields)
