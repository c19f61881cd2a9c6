"""What a file is to a reader of checkpoints, from its name alone."""

import posixpath
import re

from shardflow.checkpoint.rank_files import parse_rank_file
from shardflow.storage.base import Entry, Store
from shardflow.text import decode_text

POINTERS = ("latest", "latest_universal")
MAX_POINTER_BYTES = 4096
_DATA = re.compile(
    r"(__\d+)?\.metadata|__\d+_\d+\.distcp|[^.].*\.safetensors(\.index\.json)?|pytorch_model.*\.bin(\.index\.json)?"
)
_OPENED_FIRST = re.compile(
    r"\.metadata|.*\.index\.json|(adapter_)?model\.safetensors|pytorch_model\.bin|trainer_state\.json"
)


def is_checkpoint_file(path: str) -> bool:
    """Whether a reader would take it as part of the checkpoint in its folder."""
    return bool(parse_rank_file(path) or _DATA.fullmatch(posixpath.basename(path)))


def is_entry_point(path: str) -> bool:
    """Whether a reader starts from it, and so takes the checkpoint as whole once it is there."""
    ranks = parse_rank_file(path)
    return ranks.kind == "model" if ranks else bool(_OPENED_FIRST.fullmatch(path))


def pointed_tag(content: bytes) -> str:
    return decode_text(content).strip().rstrip("/")


def read_pointer(store: Store, file: Entry) -> str:
    return pointed_tag(store.read(file, 0, min(file.size, MAX_POINTER_BYTES)))
