"""What a destination already holds, and whether that is the result which a manifest describes."""

import posixpath
import re
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import msgspec

from shardflow.checkpoint.file_names import FileRoles
from shardflow.checkpoint.model import SourceFile
from shardflow.errors import DestinationError
from shardflow.storage.base import SYSTEM_FOLDER, Entry, Store
from shardflow.text import natural_key, some
from shardflow.threads import in_parallel
from shardflow.transfer.publishing.manifest import Manifest, ManifestFile, manifest_path
from shardflow.transfer.reading.digests import file_crcs, read_spans, whole

_NOT_CONTENT = re.compile(
    rf"\.shardflow(-failures)?|\.DS_Store|\.(git)?keep|Thumbs\.db|desktop\.ini|{SYSTEM_FOLDER.pattern}"
)


class Limits(NamedTuple):
    """What reading files for their CRCs may use."""

    memory: int
    workers: int


def list_folders(store: Store, folders: Iterable[str]) -> dict[str, Entry]:
    listings = in_parallel(store.list_folder, set(folders))
    return {file.path: file for listing in listings for file in listing.files.values()}


def list_around(store: Store, paths: Iterable[str]) -> dict[str, Entry]:
    """The files in the folders that hold these paths. A destination's other folders may be vast."""
    return list_folders(store, map(posixpath.dirname, paths))


def read_crcs(store: Store, files: Iterable[Entry], limits: Limits) -> list[str]:
    """Each file's CRC32, as a manifest spells it."""
    pinned = [SourceFile(file.path, file.size, file.version) for file in files]
    crcs = file_crcs(pinned, read_spans(store, pinned, whole(pinned), *limits)) if pinned else {}
    return [f"{crc:08x}" for crc in crcs.values()]


def intact(
    store: Store,
    files: Iterable[ManifestFile],
    present: Mapping[str, Entry],
    limits: Limits,
    since: float | None = None,
) -> list[ManifestFile]:
    """Those of `files` that are present with the recorded bytes, each with its present version.

    A file is trusted unread if it has the recorded version and nothing touched it after `since`, which is when the
    record was written. Any other is read, since a `chmod` or a copy changes no byte. An archived one cannot be read,
    and is judged by its size and version.
    """
    alike = [(file, found) for file in files if (found := present.get(file.path)) and found.size == file.size]
    same = {file.path for file, found in alike if file.version in ("", found.version)}
    doubtful = [(f, found) for f, found in alike if since is None or f.path not in same or found.modified > since]
    cold = in_parallel(lambda pair: store.is_archived(pair[1]), doubtful)
    readable = [pair for pair, archived in zip(doubtful, cold, strict=True) if not archived]
    for (file, _), crc in zip(readable, read_crcs(store, (found for _, found in readable), limits), strict=True):
        (same.add if crc == file.crc32 else same.discard)(file.path)
    return [msgspec.structs.replace(file, version=found.version) for file, found in alike if file.path in same]


def written_at(manifest: Manifest, present: Mapping[str, Entry]) -> float | None:
    file = present.get(manifest_path(manifest.folder))
    return file.modified if file else None


def is_whole(store: Store, manifest: Manifest, roles: FileRoles, limits: Limits, thorough: bool) -> bool:
    """Whether all its files are there with no stray among them. If `thorough`, it is read as `verify` would read it."""
    paths = [file.path for file in manifest.files]
    present = list_folders(store, {manifest.folder, *roles.folders_of_strays(paths)})
    if not present.keys() >= set(paths) or roles.strays(paths, present):
        return False
    if thorough and roles.shadowing(paths, present):
        return False
    since = None if thorough else written_at(manifest, present)
    return len(intact(store, manifest.files, present, limits, since)) == len(paths)


def refuse_other_content(store: Store, explain: Callable[[], str]) -> None:
    """`explain` gives a sentence about what is there, or nothing."""
    listing = store.list_folder()
    names = [name for name in listing.files if not _NOT_CONTENT.fullmatch(name)]
    for folder in listing.folders:
        if not _NOT_CONTENT.fullmatch(folder) and (names or _holds_files(store, folder)):
            names.append(f"{folder}/")
    if names:
        raise DestinationError(
            f"{store.url()} already holds something else: {some(sorted(names, key=natural_key))}. {explain()}".strip()
            + "\nChoose an empty folder, or pass --overwrite to replace the result there."
        )


def _holds_files(store: Store, folder: str) -> bool:
    """Empty folders are no content. Some buckets keep them, and some list those of unfinished uploads."""
    level, seen = [folder], set()
    while level:
        listings = in_parallel(store.list_folder, level)
        if any(listing.files for listing in listings):
            return True
        seen |= set(map(store.real_path, level))  # Links can form a loop.
        inner = (f"{path}/{name}" for path, listing in zip(level, listings, strict=True) for name in listing.folders)
        level = [path for path in inner if store.real_path(path) not in seen]
    return False
