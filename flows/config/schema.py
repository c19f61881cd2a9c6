"""The JSON Schema of configs. Its keys, types, defaults and descriptions come from the verbs' options."""

import json
from typing import Any

from shardflow.flows.config.models import FLOWS, model_for
from shardflow.flows.runtime.base import flow_named
from shardflow.options.fields import options_of

_VARIABLE = {"$ref": "#/$defs/variable"}
#: The keys that a config has beside its verb's options.
OWN_KEYS = {
    "format_version": "The version of the configs' format.",
    "name": "The deployment's name. The default is the file's.",
    "sweep": "Treat `source` as a root of many checkpoints.",
    "schedule": "When `serve` starts a run: `cron` or `interval`, and `timezone`.",
    "trigger": "The event on which `serve` starts a run. `true` means the one that `notify` sends.",
    "on_failure": "Whom to tell of a failure: a webhook's URL, or a Prefect block as TYPE/NAME.",
    "on_success": "Whom to tell of each conversion, in the same form.",
    "dask_scheduler": "The address of the Dask scheduler that does the work.",
}
#: What a section may be in place of its keys, where that is not `true` or `false`.
_SHORT_FORMS = {"Schedule": ["string", "number"], "Trigger": ["string", "boolean"]}


def config_schema() -> dict[str, Any]:
    definitions: dict[str, Any] = {"variable": {"type": "string", "pattern": r"\$"}}
    for flow in FLOWS:
        schema = model_for(flow).model_json_schema()
        for name, definition in (schema.pop("$defs", {}) | {flow: schema}).items():
            definitions[name] = _for_people(definition, _helps(name.removesuffix("_step")) | OWN_KEYS)
        definitions[flow]["properties"]["flow"] = {"const": flow}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "shardflow config",
        "type": "object",
        "required": ["flow"],
        "properties": {"flow": {"enum": list(FLOWS)}},
        "allOf": [
            {"if": {"properties": {"flow": {"const": flow}}, "required": ["flow"]}, "then": {"$ref": f"#/$defs/{flow}"}}
            for flow in FLOWS
        ],
        "$defs": definitions,
    }


def as_text(value: Any, depth: int = 0) -> str:
    """JSON with one line for each key of a config."""
    if depth == 4 or not isinstance(value, dict | list) or len(json.dumps(value)) < 80:
        return json.dumps(value)
    pairs = value.items() if isinstance(value, dict) else ((None, item) for item in value)
    lines = [f"{json.dumps(key) + ': ' if key else ''}{as_text(inner, depth + 1)}" for key, inner in pairs]
    opening, closing = "{}" if isinstance(value, dict) else "[]"
    indent = "  " * depth
    return f"{opening}\n{indent}  " + f",\n{indent}  ".join(lines) + f"\n{indent}{closing}"


def _helps(section: str) -> dict[str, str]:
    options = {} if section in _SHORT_FORMS else options_of(flow_named(section).declared)
    return {name: option.help for name, option in options.items()}


def _for_people(definition: dict[str, Any], helps: dict[str, str]) -> dict[str, Any]:
    """Any value may be a variable, and a section has its short forms."""
    properties = {}
    for key, schema in definition.get("properties", {}).items():
        own = {name: value for name, value in schema.items() if name not in ("title", "default", "description")}
        choices = own.get("anyOf", [own])
        types = [choice["type"] for choice in choices if choice.keys() == {"type"}]
        others = [choice for choice in choices if choice.keys() != {"type"}]
        for section in (choice["$ref"].rpartition("/")[2] for choice in others if "$ref" in choice):
            types += _SHORT_FORMS.get(section, ["boolean"])
        if "string" not in types and {"integer", "number", "boolean"} & {*types}:
            others.append(_VARIABLE)
        choices = [{"type": types}, *others] if types else others
        properties[key] = dict(choices[0]) if len(choices) == 1 else {"anyOf": choices}
        if helps.get(key):
            properties[key]["description"] = helps[key]
        if schema.get("default") not in (None, [], {}):
            properties[key]["default"] = schema["default"]
    return {key: value for key, value in definition.items() if key != "title"} | {"properties": properties}
