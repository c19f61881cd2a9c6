"""What a destination already holds, whether it may be written to, and clearing the way for a result."""

import posixpath
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import PurePosixPath

from shardflow.errors import DestinationError
from shardflow.formats.outline import Outline
from shardflow.storage.base import Entry, Store, is_inside, is_within
from shardflow.text import natural_key, some
from shardflow.threads import in_parallel
from shardflow.transfer.manifest import Manifest, ManifestFile, manifest_path, read_manifest

_NOT_CONTENT = re.compile(r"\.shardflow|\.DS_Store|\.(git)?keep|lost\+found|Thumbs\.db|desktop\.ini")
_AZURE_SCHEMES = {"az://", "abfs://", "abfss://"}


def list_around(store: Store, paths: Iterable[str]) -> dict[str, Entry]:
    """The files in the folders that hold these paths. A destination's other folders may be vast."""
    folders = {posixpath.dirname(path) for path in paths}
    return {file.path: file for listing in in_parallel(store.list_folder, folders) for file in listing.files.values()}


def _same_kind(one: Store, other: Store) -> bool:
    return one.scheme == other.scheme or {one.scheme, other.scheme} <= _AZURE_SCHEMES


def refuse_overlap(destination: Store, outline: Outline, given: Store, root: Store, tag: str) -> None:
    """The source is never written to. `given` is the folder that the user named, at or near `root`."""
    if not _same_kind(destination, root):
        return
    folders = {destination.real_path(posixpath.dirname(file.path)) for file in outline.layout.files}
    # Links can lead a source's files, or a destination's folders, anywhere.
    source_files = {root.real_path(file.path) for file in outline.layout.sources.files}
    overlaps = (
        destination.real_path() == root.real_path()
        or any(is_within(folder, inside) for folder in folders for inside in (given.real_path(), root.real_path(tag)))
        or any(posixpath.dirname(path) in folders for path in source_files)
        or not source_files.isdisjoint(map(destination.real_path, _older_result(destination, outline)))
    )
    if overlaps:
        _refuse_same_service(destination, given, root, outline.layout.sources.files[0].path)


def refuse_copy_onto_source(destination: Store, given: Store, root: Store, paths: list[str]) -> None:
    """`paths` are the files to copy, relative to both `root` and the destination."""
    if not _same_kind(destination, root) or not paths:
        return
    folders = {posixpath.dirname(path) for path in paths} | {""}
    sources = {given.real_path(), *(root.real_path(folder) for folder in folders if folder)}
    holding = {posixpath.dirname(root.real_path(path)) for path in paths}
    for target in map(destination.real_path, folders):
        above = {target, *map(str, PurePosixPath(target).parents)}
        if target in holding or above & sources:
            _refuse_same_service(destination, given, root, paths[0])
            return


def _refuse_same_service(destination: Store, given: Store, root: Store, witness: str) -> None:
    """Two services can use the same bucket name, and then differ in the file `witness`, if only in its time."""
    if not destination.remote or root.stat(witness) == destination.at(root.root).stat(witness):
        raise DestinationError(
            f"The destination {destination.url()} overlaps the source {given.url()}, which is never written to.\n"
            "Choose a folder outside it."
        )


def finished_result(store: Store, folder: str, fingerprint: str) -> Manifest | None:
    """The manifest, if this very result is there and none of its files was touched since."""
    manifest = read_manifest(store, folder)
    if manifest is None or manifest.fingerprint != fingerprint:
        return None
    present = list_around(
        store, (manifest_path(folder), *(file.path for file in manifest.files if is_inside(file.path)))
    )
    return manifest if len(untouched(manifest, present)) == len(manifest.files) else None


def untouched(manifest: Manifest, present: Mapping[str, Entry]) -> list[ManifestFile]:
    """The files that are still the very versions which the manifest describes."""
    written = present.get(manifest_path(manifest.folder))
    return [
        file
        for file in manifest.files
        if written
        and (found := present.get(file.path))
        and found.size == file.size
        and file.version in ("", found.version)
        and found.modified <= written.modified
    ]


def refuse_other_content(store: Store, explain: Callable[[], str]) -> None:
    """`explain` gives a sentence about what is there, or nothing."""
    listing = store.list_folder()
    names = [name for name in listing.files if not _NOT_CONTENT.fullmatch(name)]
    for folder in listing.folders:
        if not _NOT_CONTENT.fullmatch(folder) and (names or _holds_anything(store, folder)):
            names.append(f"{folder}/")
    if names:
        raise DestinationError(
            f"{store.url()} already holds something else: {some(sorted(names, key=natural_key))}. {explain()}".strip()
            + "\nChoose an empty folder, or pass --overwrite to replace the result there."
        )


def _holds_anything(store: Store, folder: str) -> bool:
    inner = store.list_folder(folder)
    return bool(inner.files or inner.folders)


def _older_result(store: Store, outline: Outline) -> set[str]:
    """The files of the conversion that this one replaces.

    A copy's manifest lists whatever lay in its source, and one from a renamed folder the files of another tag.
    """
    older = read_manifest(store, outline.folder)
    if older is None or older.verb == "migrate" or older.folder != outline.folder:
        return set()
    return {file.path for file in older.files if is_inside(file.path)}


def withdraw_older_result(store: Store, outline: Outline) -> None:
    """Remove what a reader would mix up with the new files, its manifest and entry point first.

    Other tags and unrelated files stay: --overwrite replaces a result, and never empties a folder.
    """
    planned = {file.path for file in outline.layout.files}
    listed = _older_result(store, outline)
    present = list_around(store, {*planned, *listed, *(f"{folder}/" for folder in outline.own_folders)})
    stale = [path for path in present if path in planned or path in listed or re.fullmatch(outline.own_paths, path)]
    entry_points = {file.path for file in outline.layout.files if file.entry_point}
    first = [path for path in stale if path in entry_points or path.endswith(".index.json")]
    for paths in ([manifest_path(outline.folder)], first, [path for path in stale if path not in first]):
        in_parallel(store.delete, paths)
    emptied = {str(folder) for path in stale for folder in PurePosixPath(path).parents} - {"."}
    for folder in sorted(emptied, key=len, reverse=True):
        store.prune(folder)
