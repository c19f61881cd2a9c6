"""The formulas in family and naming files. They are Jinja expressions, evaluated in Jinja's sandbox."""

import functools
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from shardflow.errors import CheckpointError, UsageError
from shardflow.settings.errors import nearest


def _words(value: Any) -> Iterator[str]:
    """The strings in nested lists."""
    if isinstance(value, str):
        yield value
    elif not isinstance(value, int | float):
        for item in value:
            yield from _words(item)


_ENVIRONMENT = ImmutableSandboxedEnvironment(undefined=jinja2.StrictUndefined)
_ENVIRONMENT.filters["words"] = _words
_ENVIRONMENT.filters["is_in"] = lambda value, values: value in values
UNKNOWN = jinja2.StrictUndefined()


class Settings:
    """Settings by attribute. One that is None is not set, and no key is mistaken for a method of dict."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        vars(self).update({key: value for key, value in values.items() if value is not None and key[:1] != "_"})


@functools.cache
def compiled(expression: str) -> Callable[..., Any]:
    try:
        return _ENVIRONMENT.compile_expression(expression)
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"{expression!r} is not a valid expression: {error.message}") from error


def evaluate(expression: str, scope: Mapping[str, Any]) -> Any:
    """Return the expression's value, or None if it needs something that is not known."""
    try:
        return compiled(expression)(scope)
    except jinja2.UndefinedError:
        return None
    except (ArithmeticError, TypeError, ValueError, jinja2.TemplateError) as error:
        raise CheckpointError(
            f"`{expression}` cannot be worked out ({error}). A setting that it names has the wrong type."
        ) from error


def evaluate_size(expression: str, scope: Mapping[str, Any], least: int = 1) -> int:
    value = evaluate(expression, scope)
    if not isinstance(value, int | float) or value < least or value % 1:
        raise UsageError(f"--hf: the size `{expression}` is {'not known' if value is None else repr(value)}.")
    return int(value)


def settings_in(expression: str) -> list[str]:
    """The names of the run's settings that the expression reads."""
    return list(dict.fromkeys(re.findall(r"\bargs\.(\w+)", expression)))


def unknown_variable(expression: str, variables: Collection[str]) -> str | None:
    """Describe a misspelt variable. Evaluating would take it for an absent setting, and so skip a check."""
    for node in _ENVIRONMENT.parse(f"{{{{ {expression} }}}}").find_all(nodes.Name):
        if node.name not in variables:
            return f"`{expression}` uses {node.name}, which the family does not define. {nearest(node.name, variables)}"
    return None
