"""The protobuf message, derived from the typed models, so that each field is declared once."""

import functools
import types
import typing
from collections.abc import Iterator
from typing import Any, NamedTuple

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import FieldDescriptorProto

from shardflow.trainer.classes import CLASSES
from shardflow.trainer.fields import Message, Tag

_PACKAGE = "paddle.framework"
_TYPES = {bool: "bool", int: "int32", float: "float", str: "string", bytes: "bytes"}


class WireField(NamedTuple):
    name: str
    tag: Tag
    repeated: bool
    #: A scalar's type, a nested model, or a `Literal`.
    kind: Any


def wire_fields(model: type[Message]) -> Iterator[WireField]:
    for name, field in model.model_fields.items():
        kind: Any = field.annotation
        repeated = False
        while (origin := typing.get_origin(kind)) in (typing.Annotated, typing.Union, types.UnionType, tuple):
            kind, repeated = typing.get_args(kind)[0], repeated or origin is tuple
        yield from (WireField(name, tag, repeated, kind) for tag in field.metadata if isinstance(tag, Tag))


@functools.cache
def message_class() -> Any:
    """`TrainerDesc`, in a pool of its own, since Paddle may be loaded in the same process."""
    file = descriptor_pb2.FileDescriptorProto(name="trainer_desc.proto", package=_PACKAGE, syntax="proto2")
    names = [WireField("class_name", Tag(1), False, str), WireField("device_worker_name", Tag(2), False, str)]
    fields = {field.name: field for model in CLASSES.values() for field in wire_fields(model)}
    _declare(file, "TrainerDesc", [*names, *fields.values()])
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(f"{_PACKAGE}.TrainerDesc"))


def _declare(file: descriptor_pb2.FileDescriptorProto, name: str, fields: list[WireField]) -> None:
    if any(declared.name == name for declared in file.message_type):
        return
    message = file.message_type.add(name=name)
    for field in fields:
        label = FieldDescriptorProto.LABEL_REPEATED if field.repeated else FieldDescriptorProto.LABEL_OPTIONAL
        declared = message.field.add(name=field.name, number=field.tag.number, label=label)
        kind = field.tag.type or _TYPES.get(field.kind, "string")
        if kind == "enum":
            declared.type_name = f".{_PACKAGE}.{name}.{field.name.title()}"
            values = message.enum_type.add(name=field.name.title()).value
            for number, value in enumerate(typing.get_args(field.kind)):
                values.add(name=value, number=number)
        elif isinstance(field.kind, type) and issubclass(field.kind, Message):
            kind, declared.type_name = "message", f".{_PACKAGE}.{field.kind.__name__}"
            _declare(file, field.kind.__name__, list(wire_fields(field.kind)))
        declared.type = FieldDescriptorProto.Type.Value(f"TYPE_{kind.upper()}")
