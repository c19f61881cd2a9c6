"""A trainer as a descriptor's bytes and text, and back."""

import re
import typing
from typing import Any

import numpy as np
from google.protobuf import message as protobuf
from google.protobuf import text_format, unknown_fields

from shardflow.errors import UsageError
from shardflow.trainer.classes import CLASSES, ThreadedTrainer, Trainer
from shardflow.trainer.fields import Message
from shardflow.trainer.schema import message_class, wire_fields

_WORKER_SUFFIX = "Worker"
# What Paddle's workers skip for inference: always, and then again where there is a parameter server.
_SKIPPED = {
    "Hogwild": ("feed", "push_sparse_v2", "push_dense", "distributed_push_sparse", "send"),
    "DownpourLite": ("feed", "push_sparse", "push_sparse_v2", "push_dense", "distributed_push_sparse", "send"),
}
_SKIPPED_WITH_TABLES = ("push_sparse", "push_sparse_v2", "push_dense")


def to_bytes(trainer: Trainer) -> bytes:
    return bytes(_to_message(trainer).SerializeToString())


def to_text(trainer: Trainer) -> str:
    """An embedded program stands as one escaped string. Paddle's own text spells it out, and cannot be read back."""
    return text_format.MessageToString(_to_message(trainer), as_utf8=True)


def _to_message(trainer: Trainer) -> Any:
    settings = trainer.model_dump(exclude_none=True, exclude={"trainer", "worker", "infer"})
    try:
        message = message_class()(
            class_name=trainer.trainer, device_worker_name=trainer.worker + _WORKER_SUFFIX, **settings
        )
    except UnicodeError as error:
        raise UsageError(f"A setting of the trainer is not valid Unicode: {error}.") from None
    if isinstance(trainer, ThreadedTrainer):
        _complete_worker(message, trainer)
    return message


def _complete_worker(message: Any, trainer: ThreadedTrainer) -> None:
    """What Paddle's workers derive from the other settings."""
    hogwild, downpour = message.hogwild_param, message.downpour_param
    has_tables = bool(downpour.program_config) or message.HasField("pull_dense_param")
    if has_tables and not message.pull_dense_param.HasField("device_num"):
        message.pull_dense_param.device_num = trainer.thread_num
    if trainer.worker == "Hogwild":
        for given, other in ((hogwild, downpour), (downpour, hogwild)):
            if given.stat_var_names and not other.stat_var_names:
                other.stat_var_names.extend(given.stat_var_names)
    if trainer.infer:
        own = hogwild if trainer.worker == "Hogwild" else downpour
        own.skip_ops[:] = [*_SKIPPED[trainer.worker], *own.skip_ops, *(_SKIPPED_WITH_TABLES if has_tables else ())]


def settings_from_bytes(data: bytes, name: str) -> dict[str, Any]:
    message = message_class()()
    try:
        message.ParseFromString(data)
    except protobuf.DecodeError:
        raise UsageError(f"{name} is not a whole trainer descriptor. It may have been cut short or edited.") from None
    return _settings(message, name)


def settings_from_text(text: str, name: str) -> dict[str, Any]:
    if re.search(r"^\s*program_desc:?\s*\{", text, re.MULTILINE):
        raise UsageError(f"{name} spells out a program, which only Paddle can encode. Give the descriptor's bytes.")
    message = message_class()()
    try:
        text_format.Parse(re.sub(r"(?m)^(\s*)table_denpendency_map\b", r"\1table_dependency_map", text), message)
    except text_format.ParseError as error:
        raise UsageError(f"{name} is not the text of a trainer descriptor: {error}") from None
    return _settings(message, name)


def _settings(message: Any, name: str) -> dict[str, Any]:
    names = {"trainer": message.class_name, "worker": message.device_worker_name.removesuffix(_WORKER_SUFFIX)}
    message.ClearField("class_name")
    message.ClearField("device_worker_name")
    return names | _values(message, CLASSES.get(names["trainer"], Trainer), name)


def _values(message: Any, model: type[Message], name: str) -> dict[str, Any]:
    if len(unknown := unknown_fields.UnknownFieldSet(message)):
        raise UsageError(
            f"{name}: {message.DESCRIPTOR.name} has a field number {unknown[0].field_number}, which none of "
            "Paddle's setters writes. It would be lost."
        )
    kinds = {field.name: field.kind for field in wire_fields(model)}
    # What the descriptor leaves out must not turn into a setter's default.
    values: dict[str, Any] = {
        key: None for key, field in model.model_fields.items() if type(None) in typing.get_args(field.annotation)
    }
    for field, value in message.ListFields():

        def plain(item: Any, field: Any = field) -> Any:
            if field.message_type:
                return _values(item, kinds.get(field.name, Message), name)
            if field.enum_type:
                return field.enum_type.values_by_number[item].name
            if isinstance(item, bytes) and field.type == field.TYPE_STRING:
                raise UsageError(f"{name}: {field.name} is not UTF-8 text.")
            return float(str(np.float32(item))) if isinstance(item, float) else item  # 0.1, not 0.10000000149

        values[field.name] = [plain(item) for item in value] if hasattr(value, "extend") else plain(value)
    return values
