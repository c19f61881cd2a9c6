"""A flow's signature as a model, which checks its parameters and the keys of its configs alike."""

import functools
import inspect
import operator
import os
import typing
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import GenericAlias, UnionType
from typing import Annotated, Any

import pydantic

from shardflow.options.trainer import TrainerModel
from shardflow.settings.files import Document

#: Flows have parameters such as `model_config`, which a model cannot call a field.
_FIELD_PREFIX = "given_"


def as_stored(kind: Any) -> Any:
    """An option's type as a flow takes it. Prefect stores parameters as JSON, so it needs concrete, plain types."""
    origin, members = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, UnionType):
        return functools.reduce(operator.or_, (as_stored(member) for member in members if member is not TrainerModel))
    if origin is Sequence:
        return GenericAlias(tuple, (*map(as_stored, members), ...))
    if origin is Mapping:
        return GenericAlias(dict, members)
    return Path if origin is os.PathLike else kind


def _listed(value: Any) -> Any:
    return [] if value is None else [value] if isinstance(value, str) else value


def _simplified(kind: Any) -> Any:
    """Paths are checked as text, and one value may stand for a list of one."""
    members = typing.get_args(kind)
    if typing.get_origin(kind) in (typing.Union, UnionType) and str in members and Path in members:
        return typing.Union[tuple(member for member in members if member is not Path)]  # noqa: UP007
    if kind == tuple[str | Path, ...]:
        kind = tuple[str, ...]
    if kind in (tuple[str, ...], list[str]):
        return Annotated[kind, pydantic.BeforeValidator(_listed, json_schema_input_type=list[str] | str)]
    return kind


def fields_of(function: Callable[..., Any]) -> dict[str, tuple[Any, Any]]:
    """Each parameter's type and default, which is `...` where there is none."""
    hints = typing.get_type_hints(function, include_extras=True)
    return {
        name: (_simplified(hints[name]), ... if parameter.default is parameter.empty else parameter.default)
        for name, parameter in inspect.signature(function).parameters.items()
    }


def model_of(name: str, fields: Mapping[str, tuple[Any, Any]]) -> type[pydantic.BaseModel]:
    config = pydantic.ConfigDict(extra="forbid", arbitrary_types_allowed=True, allow_inf_nan=False)
    definitions: dict[str, Any] = {
        _FIELD_PREFIX + key: (kind, pydantic.Field(default, alias=key, title=key))
        for key, (kind, default) in fields.items()
    }
    return pydantic.create_model(name, __config__=config, **definitions)


def given_in(model: pydantic.BaseModel) -> dict[str, Any]:
    """The keys that were given, with their checked values."""
    values = {name.removeprefix(_FIELD_PREFIX): value for name, value in model if name in model.model_fields_set}
    return {key: given_in(value) if type(value).__module__ == __name__ else value for key, value in values.items()}


def plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [plain(inner) for inner in value]
    if type(value).__module__ == "torch" and type(value).__name__ == "dtype":
        return str(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def checked(function: Callable[..., Any], parameters: Mapping[str, Any], what: str) -> dict[str, Any]:
    """Prefect's own check would log the parameters, secrets included."""
    return given_in(Document(what, plain(parameters)).validate(model_of("Parameters", fields_of(function))))
