"""`verify` with one argument: every file under a folder against the manifest that lists it."""

import posixpath

from shardflow.checking.files import skip_files
from shardflow.checking.report import Difference, Tally, Verification
from shardflow.checkpoint.file_names import MANIFEST_NAME
from shardflow.checkpoint.model import SourceFile
from shardflow.checkpoint.pointers import TRACKER, pointed_folder, read_pointer
from shardflow.conversion.latest import with_latest_resolved
from shardflow.errors import CheckpointError
from shardflow.formats.detection import format_of
from shardflow.formats.registry import file_roles
from shardflow.options.jobs import Check
from shardflow.storage.base import STATE_FOLDER, Entry, Listing, Store, is_inside
from shardflow.storage.urls import open_store
from shardflow.text import some
from shardflow.threads import in_parallel
from shardflow.transfer.progress import Progress
from shardflow.transfer.publishing.manifest import ManifestFile, load_manifest, placed
from shardflow.transfer.reading.digests import file_crcs, read_spans, whole
from shardflow.transfer.reading.tree import list_tree


def verify_manifests(check: Check) -> Verification:
    tally, store = Tally(), open_store(check.source.url, check.source.options)
    if (source := with_latest_resolved(check.source, store, from_root=True)).url != check.source.url:
        # It is one file, and its manifest lies beside it.
        store = open_store(source.url, source.options).parent() or store
    if tag := source.reading.tag:
        if not is_inside(tag):
            raise CheckpointError(f"The tag {tag!r} is not the name of a folder in {store.url()}.")
        store = store.child(tag)
    tree = list_tree(store)
    present = {file.path: file for listing in tree.values() for file in listing.files.values()}
    folders = [folder for folder, listing in tree.items() if MANIFEST_NAME in listing.files]
    if not folders:
        raise _no_manifest(store, tree)
    manifests = in_parallel(lambda folder: load_manifest(store, tree[folder].files[MANIFEST_NAME]), folders)
    listed: dict[str, list[ManifestFile]] = {}
    for folder, manifest in zip(folders, manifests, strict=True):
        for path, file in placed(manifest, folder).items():
            listed.setdefault(path, []).append(file)

    outside = [posixpath.basename(path) for path in listed if not is_inside(path)]
    skip_files(tally, outside, "they belong in the folder above")
    differences, moved = _check_pointers(store, tree)
    due = {path: files for path, files in listed.items() if is_inside(path) and path not in moved}
    differences += _check_files(store, due, present, check)
    unlisted = sorted(p for p in present.keys() - listed.keys() - moved if present[p].name != MANIFEST_NAME)
    strangers = []
    for folder, manifest in zip(folders, manifests, strict=True):
        own = placed(manifest, folder)
        near = [
            file.path for at in file_roles().folders_of_strays(own) for file in tree.get(at, Listing()).files.values()
        ]
        mixed_up = file_roles().strays(own, near) + (
            file_roles().shadowing(own, near) if manifest.verb != "migrate" else []
        )
        strangers += [path for path in mixed_up if path not in listed and path not in moved]
        for path, left in manifest.left_out.items():
            if (path := posixpath.join(folder, path)) not in folders:
                differences.append(Difference(path, f"{path} was left out of the copy of {left.source}. {left.reason}"))
        if manifest.incomplete:
            lacking = f"{store.url(folder)} is not a whole checkpoint: {some(manifest.incomplete, 3)}"
            if manifest.weights_only:
                tally.notes.append(lacking)
            else:
                differences.append(Difference(folder, lacking))
    differences += [
        Difference(path, f"{path} is not in the manifest, and a reader would take it as part of the checkpoint.")
        for path in strangers
    ]
    for folder, listing in tree.items():
        if STATE_FOLDER in listing.folders and folder not in folders and not format_of(listing):
            differences.append(Difference(folder, f"A run into {store.url(folder)} has not finished."))
    skip_files(tally, set(unlisted) - set(strangers), "no manifest lists them")
    tally.differences += differences
    size = sum(files[0].size for files in due.values())
    return tally.conclude(store.url(), None, files=len(due), size=size)


def _no_manifest(store: Store, tree: dict[str, Listing]) -> CheckpointError:
    if any(STATE_FOLDER in listing.folders for listing in tree.values()):
        return CheckpointError(f"A run into {store.url()} has not finished. Run the same command again.")
    if not any(listing.files for listing in tree.values()):
        return CheckpointError(f"{store.url()} is not a folder with files in it. Check the path or URL.")
    return CheckpointError(
        f"{store.url()} holds no {MANIFEST_NAME}, so there is nothing to compare it with.\n"
        "Give a second checkpoint, or check this one with `shardflow validate --deep`."
    )


def _check_pointers(store: Store, tree: dict[str, Listing]) -> tuple[list[Difference], set[str]]:
    """`latest` moves on with each save, so it only has to name a checkpoint that is there."""
    pointers = [
        listing.files[name] for listing in tree.values() for name in file_roles().pointers if name in listing.files
    ]
    differences = []
    for file, tag in zip(pointers, in_parallel(lambda file: read_pointer(store, file), pointers), strict=True):
        folder = posixpath.dirname(file.path)
        named = tree.get(posixpath.join(folder, pointed_folder(file.name, tag, tree[folder].folders)), Listing())
        if not tag or not (named.files or (file.name == TRACKER and named.folders)):
            differences.append(Difference(file.path, f"{file.path} names {tag!r}, which is not there."))
    return differences, {file.path for file in pointers}


def _check_files(
    store: Store, due: dict[str, list[ManifestFile]], present: dict[str, Entry], check: Check
) -> list[Difference]:
    """A file beside several tags may be in several manifests, and is the last one's."""
    differences, files = [], []
    for path, wanted in due.items():
        if (found := present.get(path)) is None:
            differences.append(Difference(path, f"{path} is missing."))
        elif all(found.size != file.size for file in wanted):
            message = f"{path} has {found.size:,} bytes, and was written with {wanted[0].size:,}."
            differences.append(Difference(path, message))
        else:
            files.append(SourceFile(path, found.size, found.version))
    progress = Progress(0, sum(file.size for file in files))
    spans = read_spans(store, files, whole(files), check.memory, check.workers, progress)
    for index, crc in file_crcs(files, spans).items():
        path = files[index].path
        if all(f"{crc:08x}" != file.crc32 for file in due[path]):
            message = f"{path} has the CRC32 {crc:08x}, and was written with {due[path][0].crc32}."
            differences.append(Difference(path, message))
    return differences
