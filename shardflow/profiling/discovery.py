"""Finds the files under a URL that may be traces."""

import re
from collections.abc import Mapping
from typing import Any

from shardflow.errors import CheckpointError
from shardflow.profiling.model import TIMELINE
from shardflow.storage.base import Entry, Store
from shardflow.storage.urls import open_store
from shardflow.text import natural_key
from shardflow.threads import in_parallel

_MAY_BE_A_TRACE = re.compile(
    r"(?!\.|report\.json$)(.*\.(json|pb|trace|sqlite)(\.gz)*|(?!.*\.[a-z]{2,7}\.gz$).*\.gz)", re.I
)
_NOT_ENTERED = re.compile(r"\..*|__MACOSX")


def find_traces(url: str, options: Mapping[str, Any]) -> tuple[Store, list[Entry]]:
    """`url` is a folder, searched at any depth, or one file."""
    store = open_store(url, options)
    files = _walk(store)
    parent = store.parent()
    if not files and parent and (file := parent.stat(store.root.removeprefix(parent.root).lstrip("/"))):
        return parent, [file]
    if not files:
        raise no_traces(store)
    return store, sorted(files, key=lambda file: natural_key(file.path))


def no_traces(store: Store, reasons: str = "") -> CheckpointError:
    return CheckpointError(
        f"Found no profiler trace at {store.url()}.\n{reasons}"
        "Expected the .json or .json.gz files of torch.profiler, Paddle's .paddle_trace.json or .pb, or the .sqlite "
        "that `nsys export --type sqlite` makes of an .nsys-rep. "
        "Name the folder that holds them, or one file."
    )


def _walk(store: Store) -> list[Entry]:
    files: dict[str, Entry] = {}
    folders, seen = [""], {store.real_path()}
    while folders:
        listings = dict(zip(folders, in_parallel(store.list_folder, folders), strict=True))
        folders = []
        for folder, listing in listings.items():
            for name, file in sorted(listing.files.items()):
                is_ours = name == TIMELINE and "report.html" in listing.files
                if _MAY_BE_A_TRACE.fullmatch(name) and not is_ours:
                    files.setdefault(store.real_path(file.path), file)
            for name in sorted(listing.folders):
                path = f"{folder}/{name}".lstrip("/")
                if not _NOT_ENTERED.fullmatch(name) and store.real_path(path) not in seen:  # Links can form a loop.
                    seen.add(store.real_path(path))
                    folders.append(path)
    return list(files.values())
