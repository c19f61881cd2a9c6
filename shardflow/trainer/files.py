"""From a settings file or a descriptor to a trainer, and from a trainer to its two files."""

import copy
import logging
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shardflow.errors import UsageError
from shardflow.options.trainer import TrainerOptions
from shardflow.settings.errors import nearest
from shardflow.settings.files import Document, parse_document, read_file
from shardflow.storage import addresses
from shardflow.storage.urls import open_store
from shardflow.text import MIB, decode_text
from shardflow.trainer import codec
from shardflow.trainer.classes import CLASSES, Trainer
from shardflow.transfer.publishing.small_files import SmallFiles, write_small_files
from shardflow.transfer.result import Status
from shardflow.transfer.timing import Timed, with_time

BYTES_FILE, TEXT_FILE = "trainer_desc.bin", "trainer_desc.prototxt"
_MAX_BYTES = 512 * MIB
_FIRST_BYTES = re.compile(rb"\n[\x01-\x1f]\w*Trainer(\x12|$)")
_TEXT_FORM = re.compile(r"""^\s*class_name\s*:\s*["']""", re.MULTILINE)
_PROGRAM = ("section_config", "program_desc")


@dataclass(frozen=True)
class TrainerResult(Timed):
    """`text` is the descriptor's text form, and `size` the length of its bytes."""

    status: Status
    destination: str
    trainer: str
    worker: str
    files: tuple[str, ...]
    size: int
    text: str
    flow_run: str | None = None


def write(options: TrainerOptions) -> TrainerResult:
    """Load the settings that `options` name, and save their descriptor."""
    trainer, storage = load(options.source, options.source_options), options.destination_options
    result = save(trainer, options.destination, storage, overwrite=options.overwrite, dry_run=options.dry_run)
    return with_time(result, options.bandwidth, 0, result.size + len(result.text.encode()))


def load(source: str | Mapping[str, Any] | Trainer, options: Mapping[str, Any] | None = None) -> Trainer:
    """`source` is a trainer, its settings, or the address of settings or of a descriptor in either form."""
    if isinstance(source, Trainer):
        return source
    if not isinstance(source, str):
        return _check(Document("The settings", copy.deepcopy(dict(source))), "", options)
    content = read_file(source, options, _MAX_BYTES)
    if content is None:
        raise UsageError(f"There is no file {source}. Give a trainer's settings, as YAML or JSON, or a descriptor.")
    if _FIRST_BYTES.match(content):
        document = Document(source, codec.settings_from_bytes(content, source))
    elif _TEXT_FORM.search(text := decode_text(content)) and not re.search(r"(?m)^trainer\s*:", text):
        document = Document(source, codec.settings_from_text(text, source))
    else:
        document = parse_document(content, source)
    return _check(document, addresses.split(source)[0], options)


def _check(document: Document, folder: str, options: Mapping[str, Any] | None) -> Trainer:
    settings = document.data
    if not isinstance(settings, dict):
        raise document.error((), "a trainer's settings are keys and values, such as `trainer: MultiTrainer`.")
    if "trainer" not in settings:
        raise document.error((), f"the key 'trainer' is missing. It names the class: {', '.join(CLASSES)}.")
    name = str(settings["trainer"])
    if name not in CLASSES:
        raise document.error(("trainer",), f"there is no class {name!r}. {nearest(name, CLASSES)}")
    for key in ("section_param", "heter_section_param"):
        section = settings[key].get(_PROGRAM[0]) if isinstance(settings.get(key), dict) else None
        if isinstance(section, dict) and isinstance(address := section.get(_PROGRAM[1]), str | os.PathLike):
            url = addresses.seen_from(folder, os.fspath(address))
            section[_PROGRAM[1]] = read_file(url, options, _MAX_BYTES)
            if section[_PROGRAM[1]] is None:
                raise document.error((key, *_PROGRAM), f"there is no file {url} with the program.")
        elif isinstance(settings.get(key), dict) and section is None:
            settings[key][_PROGRAM[0]] = {}  # So that the message names the program.
    return document.validate(CLASSES[name])


def save(
    trainer: Trainer, destination: str, options: Mapping[str, Any] | None, *, overwrite: bool, dry_run: bool
) -> TrainerResult:
    if "thread_num" not in trainer.model_fields_set:
        logging.getLogger("shardflow").warning(
            f"thread_num is not set. As in Paddle, it is this machine's number of processors, {trainer.thread_num}."
        )
    store, text, data = open_store(destination, options), codec.to_text(trainer), codec.to_bytes(trainer)
    files = {TEXT_FILE: text.encode(), BYTES_FILE: data}
    status = write_small_files(store, SmallFiles(files), overwrite=overwrite, dry_run=dry_run)
    return TrainerResult(status, store.url(), trainer.trainer, trainer.worker, tuple(sorted(files)), len(data), text)
