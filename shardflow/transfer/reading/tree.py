"""Walks a tree of folders, from listings alone."""

import posixpath
from collections.abc import Callable

from shardflow.storage.base import FAILURES_FOLDER, STATE_FOLDER, Listing, Store
from shardflow.text import natural_key
from shardflow.threads import in_parallel


def list_tree(
    store: Store, descend: Callable[[str, Listing], bool] = lambda folder, listing: True
) -> dict[str, Listing]:
    """Each folder's listing by its path, in natural order, with "" for the top. One level is listed at a time.

    A run's own state is left out, and so is a link that leads back to a folder above it.
    """
    tree: dict[str, Listing] = {}
    level: dict[str, frozenset[str]] = {"": frozenset()}
    while level:
        below = {}
        for folder, listing in zip(level, in_parallel(store.list_folder, level), strict=True):
            tree[folder] = listing
            above = level[folder] | {store.real_path(folder)}
            for name in listing.folders if descend(folder, listing) else ():
                path = posixpath.join(folder, name)
                if name not in (STATE_FOLDER, FAILURES_FOLDER) and store.real_path(path) not in above:
                    below[path] = above
        level = below
    return {folder: tree[folder] for folder in sorted(tree, key=natural_key)}
