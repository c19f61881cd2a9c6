"""Reads a config and checks all of it, before anything starts."""

import os
import posixpath
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from shardflow.errors import UsageError
from shardflow.flows.config.models import ALERT_KEYS, FLOWS, SWEEP_KEYS, model_for
from shardflow.flows.config.starting import Schedule, Trigger
from shardflow.flows.config.variables import with_variables
from shardflow.flows.runtime.alerts import checked_receiver
from shardflow.flows.runtime.announcing import Receivers
from shardflow.flows.runtime.base import flow_named
from shardflow.flows.runtime.dask_cluster import scheduler_address
from shardflow.flows.runtime.parameters import fields_of, given_in, plain
from shardflow.flows.runtime.steps import STEPS, Parameters, check_parameters, steps_of
from shardflow.options.checks import several
from shardflow.options.credentials import refuse_credentials
from shardflow.options.errors import OptionError
from shardflow.options.fields import options_of
from shardflow.options.unattended import SWEPT
from shardflow.settings.errors import closest, nearest
from shardflow.settings.files import Document, read_document, scalars
from shardflow.settings.yaml_values import KeyPath
from shardflow.storage.secrets import remember
from shardflow.text import format_path

Problems = dict[KeyPath, str]

_OWN_KEYS = ("format_version", "flow", "name", "sweep", "schedule", "trigger", "dask_scheduler", "$schema", *ALERT_KEYS)
_SECTION_OF = dict.fromkeys(SWEEP_KEYS, "sweep") | dict.fromkeys(Schedule.model_fields, "schedule")
_SECTION_OF |= dict.fromkeys(Trigger.model_fields, "trigger")


@dataclass(frozen=True)
class Config:
    file: str
    name: str
    flow: str
    parameters: Parameters = field(repr=False)
    #: The keys under `sweep`, or None where `source` is one checkpoint.
    sweep: Parameters | None
    schedule: Schedule | None
    trigger: Trigger | None
    dask_scheduler: str | None
    receivers: Receivers

    @property
    def root(self) -> Any:
        """Its `source`, or the folder of an average with `last`. A caller's source must lie under it."""
        return self.parameters["sources"][0] if self.parameters.get("last") else self.parameters.get("source")

    def call(self) -> tuple[str, Parameters]:
        """The flow that this config stands for, and its parameters."""
        return (self.flow, self.parameters) if self.sweep is None else _as_sweep(self.flow, self.parameters, self.sweep)


def _as_sweep(flow: str, parameters: Parameters, sweep: Parameters) -> tuple[str, Parameters]:
    # An export has an `include` too, which picks tensors.
    own = fields_of(flow_named("sweep").body).keys() - set(SWEEP_KEYS)
    flags = {key: value for key, value in parameters.items() if key not in own}
    return "sweep", {key: parameters[key] for key in parameters if key in own} | sweep | {"flow": flow, "flags": flags}


def load(config: str | os.PathLike[str] | Mapping[str, Any], sweeping: bool | None = False) -> Config:
    """With `sweeping`, it is a sweep whether or not it has that section. With None, it is one if its flow can be."""
    if isinstance(config, Mapping):
        document = Document("The config", plain(config))
    else:
        refuse_credentials(os.fspath(config))
        document = read_document(os.fspath(config), "CONFIG")
    if not isinstance(document.data, dict):
        raise UsageError(f"{document.name} must hold keys and values, such as `flow: export`.")
    problems: Problems = {}
    data = with_variables(document.data, problems)
    remember([data, {"token": [url for key in ALERT_KEYS for _, url in scalars(data.get(key)) if "://" in str(url)]}])
    document.refuse(problems)
    flow = _flow(document, data)
    declined = data.get("sweep") is False
    if sweeping and (declined or flow not in SWEPT):
        choices = f"it takes the flows {', '.join(SWEPT)}" if flow not in SWEPT else "it says `sweep: false`"
        raise document.error(("flow",), f"this config cannot be swept: {choices}. Use `shardflow run`.")
    document.data = _spelled_out(data, flow)
    known = {field.alias for field in model_for(flow).model_fields.values()}
    misplaced = (key for key in data if key not in known and key in _SECTION_OF)
    document.refuse({(key,): f"the key {key!r} belongs under `{_SECTION_OF[key]}:`." for key in misplaced})
    given = given_in(document.validate(model_for(flow)))
    parameters = {key: value for key, value in given.items() if key not in _OWN_KEYS}
    sweep = given.get("sweep")
    if sweep is None and (sweeping or (sweeping is None and flow in SWEPT and not declined)):
        sweep = {}
    name = given.get("name") or posixpath.splitext(posixpath.basename(document.name))[0]
    scheduler = given.get("dask_scheduler") or None
    problems = dict(_missing_files(flow, parameters)) | _check_values(flow, parameters, sweep)
    if scheduler:
        problems |= _faults(lambda _: scheduler_address(scheduler), {"dask_scheduler": scheduler}, lambda key: (key,))
    if "name" in given and re.search(r"[/%&<>\x00-\x1f]", name):
        problems["name",] = "name must not hold a control character, or any of / % & < >."
    alerted = [_receivers(given.get(key), key, problems) for key in ALERT_KEYS]
    document.refuse(problems)
    name = re.sub(r"[/%&<>]", "-", name.strip())
    starting = given.get("schedule"), given.get("trigger")
    return Config(document.name, name, flow, parameters, sweep, *starting, scheduler, Receivers(name, *alerted))


def _receivers(given: str | list[str] | None, key: str, problems: Problems) -> tuple[str, ...]:
    try:
        return tuple(checked_receiver(one) for one in several(given) if one.strip())
    except ValueError as error:
        problems[key,] = f"{key}: {error}."
        return ()


def _flow(document: Document, data: dict[str, Any]) -> str:
    if "flow" not in data:
        near = [key for key in data if closest(key, ["flow"])]
        text = f"unknown key {near[0]!r}. Did you mean 'flow'?" if near else "the key 'flow' is missing."
        raise UsageError(f"{document.where(tuple(near[:1]))}: {text} It is one of {', '.join(FLOWS)}.")
    flow = re.sub(r"[-\s]", "_", str(data["flow"]).strip().lower())
    if flow == "sweep":
        raise document.error(("flow",), "name what to do with each checkpoint, such as export, and add `sweep: true`.")
    if flow not in FLOWS:
        raise document.error(("flow",), f"there is no flow {data['flow']!r}. {nearest(flow, FLOWS)}")
    return flow


def _spelled_out(data: dict[str, Any], flow: str) -> dict[str, Any]:
    """A section may be `true` or empty for its defaults, and `false` to turn it off. Some have a short form."""
    data = dict(data)
    for key in ("sweep", "trigger", *(STEPS if flow == "post_training" else ())):
        if key in data and (data[key] is None or isinstance(data[key], bool)):
            data[key] = None if data[key] is False else {}
    if isinstance(line := data.get("schedule"), str | int | float) and not isinstance(line, bool):
        data["schedule"] = {"cron" if re.search(r"[*@]|^\S+(\s+\S+){4}", str(line)) else "interval": line}
    if isinstance(data.get("trigger"), str):
        data["trigger"] = {"event": data["trigger"]}
    return data


def _missing_files(flow: str, parameters: Parameters, path: KeyPath = ()) -> Iterator[tuple[KeyPath, str]]:
    options = options_of(flow_named(flow).declared)
    for key, value in parameters.items():
        if key in STEPS and isinstance(value, dict):
            yield from _missing_files(key, value, (*path, key))
        elif isinstance(value, str) and ":/" not in value:
            names = options[key].names
            is_file = names == "file" or (names == "file or preset" and re.search(r"[/.]", value))
            if is_file and not any(os.path.exists(os.path.expanduser(name)) for name in (value, value.strip())):
                where = "" if os.path.isabs(value) else f" in the working directory, {os.getcwd()}"
                yield (*path, key), f"{format_path((*path, key))}: there is no {value}{where}."


def _check_values(flow: str, parameters: Parameters, sweep: Parameters | None) -> Problems:
    """The verbs' own checks, from the parts to the whole, so that each fault is reported at its key."""
    problems: Problems = {}

    def check(verb: str, values: Parameters, section: str = "", its_keys: Collection[str] = ()) -> None:
        def place(key: str) -> KeyPath:
            return (section, key) if key in its_keys else (key,)

        problems.update(_faults(lambda rest: check_parameters(verb, rest), values, place))

    if flow == "post_training":
        try:
            steps = steps_of(parameters)
        except OptionError as error:
            return {error.options[:1]: error.spelled(str)}
        for step, own in steps.items():
            check(step, own, step, parameters.get(step) or ())
    if not problems:
        check(flow, parameters)
    if not problems and sweep is not None:
        check(*_as_sweep(flow, parameters, sweep), "sweep", SWEEP_KEYS)
    return problems


def _faults(check: Callable[[Parameters], object], values: Parameters, place: Callable[[str], KeyPath]) -> Problems:
    """Find every fault. A check stops at its first, so it is run again without the key that was at fault."""
    values = dict(values)
    problems: Problems = {}
    while True:
        try:
            check(values)
            return problems
        except OptionError as error:
            key = next((key for key in error.options if key in values), None)
            if key is None:  # After a first fault, the check may only miss the key that was taken away.
                return problems or {place(error.options[0]): _with_keys(error, place)}
            problems[place(key)] = _with_keys(error, place)
            del values[key]
        except UsageError as error:
            return problems or {(): str(error)}


def _with_keys(error: OptionError, place: Callable[[str], KeyPath]) -> str:
    """The error's text with keys in place of flags, and a suggestion if the value is close to a valid one."""
    text = error.spelled(lambda option: format_path(place(option)))
    meant = closest(str(error.values["value"]), error.values["choices"]) if "choices" in error.values else None
    return f"{text} Did you mean {meant!r}?" if meant else text
