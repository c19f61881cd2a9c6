"""Makes a Typer command from a verb's options."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import typer

from shardflow.errors import UsageError
from shardflow.options.common import RUNNING
from shardflow.options.errors import flag_for
from shardflow.options.fields import Option, Options, options_of, parameters_of, with_parameters
from shardflow.storage.secrets import is_option_name, remember

#: A command's options, as the keyword arguments of its verb's function.
Parameters = dict[str, Any]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.", rich_help_panel=RUNNING)]


def command(declared: type[Options]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command a flag for each option in `declared`.

    The decorated function receives their values as its first parameter. Its other parameters are further flags.
    """
    options, parameters = options_of(declared), parameters_of(declared)
    kinds = {parameter.name: _kinds(parameter.annotation) for parameter in parameters}

    def decorate(body: Callable[..., None]) -> Callable[..., None]:
        _, *others = inspect.signature(body).parameters.values()

        def call(values: dict[str, Any]) -> None:
            given = {name: values[name] for name in options if values[name] is not None}
            given |= {name: _mapping(name, pairs) for name, pairs in given.items() if kinds[name] == {Mapping}}
            remember(given)
            body(given, **{one.name: values[one.name] for one in others})

        flags = [_for_typer(one, options[one.name], kinds[one.name]) for one in parameters]
        return with_parameters(flags + [one.replace(kind=one.KEYWORD_ONLY) for one in others], body, call)

    return decorate


def _kinds(annotation: Any) -> set[Any]:
    """The types that an option may be given as, without None and without their arguments."""
    members = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
    return {get_origin(member) or member for member in members} - {NoneType}


def _for_typer(parameter: inspect.Parameter, option: Option, kinds: set[Any]) -> inspect.Parameter:
    """Text stands for any type that may be given as text, and a list or a mapping is a flag that can be repeated."""
    kind: Any = str if str in kinds else list[str] if kinds <= {Sequence, Mapping} else next(iter(kinds))
    default = ... if parameter.default is parameter.empty else None if kind == list[str] else parameter.default
    shown: dict[str, Any] = {"help": option.help, "metavar": option.metavar, "rich_help_panel": option.panel}
    if parameter.kind is not parameter.KEYWORD_ONLY:
        return parameter.replace(annotation=kind, default=typer.Argument(default, **shown))
    flag = flag_for(parameter.name)
    if kind is bool and default is not False:
        flag += f"/--no-{flag.removeprefix('--')}"
    return parameter.replace(annotation=kind, default=typer.Option(default, flag, **shown))


def _mapping(name: str, values: list[str]) -> dict[str, str]:
    pairs = [pair.partition("=") for pair in values]
    if not all(equals and is_option_name(key.strip(), text) for key, equals, text in pairs):
        example = ", such as endpoint_url=http://localhost:9000" if name.endswith("_options") else ""
        raise UsageError(f"{flag_for(name)} takes KEY=VALUE{example}.")  # The value is not shown: it may be a secret.
    return {key.strip(): text.strip() for key, _, text in pairs}
