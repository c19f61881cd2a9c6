"""Small files that are read and written whole, such as a placement or a descriptor, and when to replace them."""

import logging
import posixpath
from collections.abc import Iterable, Mapping
from typing import Any

from shardflow.errors import DestinationError, UsageError
from shardflow.storage.base import STATE_FOLDER, Store
from shardflow.storage.urls import open_store
from shardflow.text import format_size, some
from shardflow.transfer.result import Status


def read_file(url: str, options: Mapping[str, Any] | None, max_bytes: int) -> bytes | None:
    """The whole content at an address, or None if there is no such file."""
    folder, name = posixpath.split(url)
    store = open_store(folder or ".", options)
    file = store.stat(name) if name else None
    if file and file.size > max_bytes:
        raise UsageError(f"{url} has {format_size(file.size)}, which is more than can be right here. Check the name.")
    return store.read(file, 0, file.size) if file else None


def check_files(store: Store, files: Mapping[str, bytes], own: Iterable[str], overwrite: bool) -> bool:
    """Whether the store holds these very files already. `own` names every file that such a result can have.

    Another result is refused unless it may be overwritten. Files of other names do not matter.
    """
    present = {name: store.read_whole(name) for name in {*files, *own}}
    different = sorted(name for name, data in present.items() if data is not None and data != files.get(name))
    if different and not overwrite:
        raise DestinationError(
            f"{store.url()} already holds another {some(different)}.\n"
            "Choose another folder, or pass --overwrite to replace the result there."
        )
    return not different and all(present[name] is not None for name in files)


def write_files(
    store: Store, files: Mapping[str, bytes], own: Iterable[str] = (), *, overwrite: bool, dry_run: bool
) -> Status:
    """The last file is withdrawn first and written last, so a folder that has it holds one whole result."""
    own = set(own)
    try:
        unchanged = check_files(store, files, own, overwrite)
    except DestinationError as refusal:
        if not dry_run:
            raise
        logging.getLogger("shardflow").warning(f"A real run would stop: {refusal}")
    if dry_run:
        return "planned"
    if unchanged:
        return "unchanged"
    for name in [list(files)[-1], *(own - files.keys())]:
        store.delete(name)
    for name, data in files.items():
        store.write(name, data)
    store.prune(STATE_FOLDER)
    return "written"
