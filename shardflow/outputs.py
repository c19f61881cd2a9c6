"""Small files that are written whole, such as a placement or a descriptor, and when to replace them."""

import logging
from collections.abc import Iterable, Mapping

from shardflow.errors import DestinationError
from shardflow.storage.base import STATE_FOLDER, Store
from shardflow.text import some
from shardflow.transfer.result import Status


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
