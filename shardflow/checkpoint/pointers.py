"""A pointer is a small file such as `latest`, which holds the name of the newest checkpoint in its folder."""

import re
from collections.abc import Iterable

from shardflow.storage.base import Entry, Store
from shardflow.text import decode_text

MAX_POINTER_BYTES = 4096
#: The pointer of verl and Megatron, which holds the step's number in place of its folder's name.
TRACKER = "latest_checkpointed_iteration.txt"


def pointed_tag(content: bytes) -> str:
    return decode_text(content).strip().rstrip("/")


def pointed_folder(name: str, tag: str, folders: Iterable[str]) -> str:
    """Return the folder that the pointer file `name` means by `tag`. `folders` are those beside it."""
    spelled = re.compile(f"(global_step_|iter_)0*{re.escape(tag)}")
    return next(filter(spelled.fullmatch, sorted(folders)), tag) if name == TRACKER else tag


def read_pointer(store: Store, file: Entry) -> str:
    return pointed_tag(store.read(file, 0, min(file.size, MAX_POINTER_BYTES)))
