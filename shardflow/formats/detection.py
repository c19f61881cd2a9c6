"""Tells from listings which folder or file is meant, and which format it has."""

import contextlib
import posixpath
from collections.abc import Iterable

from shardflow.checkpoint.file_names import MANIFEST_NAME
from shardflow.checkpoint.pointers import read_pointer
from shardflow.errors import CheckpointError, StorageError
from shardflow.formats import registry
from shardflow.formats.protocol import Format, Found, OtherFormatError, Place, Shape
from shardflow.storage.base import Listing, Store, is_inside
from shardflow.text import natural_key, some
from shardflow.threads import in_parallel

_MAX_FOLDERS_SEARCHED = 2000
_MAX_DEPTH = 3


def format_of(listing: Listing) -> Format | None:
    """The format of the checkpoint that a folder is, or is the root of. It reads nothing."""
    return next((format for format in registry.formats().values() if format.detect(listing)), None)


def is_tag_folder(listing: Listing) -> bool:
    """Whether it holds the data of a format that keeps each checkpoint under a tag."""
    tagged = (format for format in registry.formats().values() if format.shape is Shape.TAGGED)
    return any(format.is_tag_folder(listing) for format in tagged)


def discover(store: Store, tag: str | None) -> Found:
    """The checkpoint's files, from listings."""
    place = locate(store, tag)
    try:
        return place.format.discover(place)
    except OtherFormatError as error:
        listing = error.folder.list_folder()
        for format in registry.formats().values():
            if format is not place.format and format.detect(listing):
                return format.discover(Place(format, error.folder, listing))
        raise


def locate(store: Store, tag: str | None) -> Place:
    """`store` is a checkpoint's folder or file, a root with `latest`, or a folder that holds checkpoints."""
    listing = store.list_folder()
    if not listing.files and not listing.folders:
        return _file(store, tag)
    if above := next((f for f in registry.formats().values() if f.detect_above(store, listing, tag)), None):
        return Place(above, store, listing, tag)
    own = format_of(listing)
    named = tag or _read_pointer(store, listing)
    if named and is_inside(named) and named.split("/")[0] in listing.folders:
        inner = store.list_folder(named)
        if format := _any_format(inner):
            return _inside(store, listing, named, format, inner)
    if tag in listing.files:
        return _file(store.child(tag), None)
    if own and own.shape is Shape.TAGGED:
        return Place(own, store, listing, tag)
    below = {} if own and own.shape is Shape.FOLDER else _checkpoints_below(store, listing)
    if tag:
        remedy = f"Pick one with --tag: {some(below, 20)}." if below else "Leave --tag out, or check the path."
        raise CheckpointError(f"--tag names {tag!r}, but {store.url()} holds no checkpoint of that name.\n{remedy}")
    # Beside a tag folder that lost its `latest`, weights are only the 16-bit copy of it.
    if own and not any(map(is_tag_folder, below.values())):
        return Place(own, store, listing)
    deeper = [] if own else _deeper_checkpoints(store, [name for name in listing.folders if name not in below])
    if len(runs := [*below, *deeper]) > 1:
        tags = some(runs, 50)
        raise CheckpointError(
            f"{store.url()} holds {len(runs)} checkpoints and no `latest` file. Pick one with --tag: {tags}. "
            "`--tag latest` takes the newest whole one."
        )
    for name, inner in below.items():
        if format := format_of(inner):
            return _inside(store, listing, name, format, inner)
    if format := _any_format(listing):
        return Place(format, store, listing)
    names = sorted([*listing.files, *(f"{name}/" for name in listing.folders)], key=natural_key)
    raise _unknown(f"{store.url()} holds no checkpoint in a known format, only: {some(names, 12)}.")


def _any_format(listing: Listing) -> Format | None:
    return format_of(listing) or next((f for f in registry.formats().values() if f.detect_when_named(listing)), None)


def _inside(store: Store, listing: Listing, name: str, format: Format, inner: Listing) -> Place:
    if is_tag_folder(inner):
        return Place(format, store, listing, name)
    folder = store.child(name)
    return Place(format, folder, folder.list_folder())  # A listing's paths are relative to its store.


def _read_pointer(store: Store, listing: Listing) -> str | None:
    file = next((listing.files[name] for name in registry.file_roles().pointers if name in listing.files), None)
    return None if file is None else read_pointer(store, file)


def listings_of(store: Store, folders: Iterable[str]) -> dict[str, Listing]:
    """List those of the folders that are not hidden, in their natural order."""

    def look(folder: str) -> Listing:
        with contextlib.suppress(StorageError):  # Such as lost+found.
            return store.list_folder(folder)
        return Listing()

    visible = sorted((name for name in folders if not posixpath.basename(name).startswith(".")), key=natural_key)
    names = visible[:_MAX_FOLDERS_SEARCHED]
    return dict(zip(names, in_parallel(look, names), strict=True))


def _checkpoints_below(store: Store, listing: Listing) -> dict[str, Listing]:
    found = {name: inner for name, inner in listings_of(store, listing.folders).items() if format_of(inner)}
    return {name: inner for name, inner in found.items() if not _is_export(inner)} or found


def _is_export(listing: Listing) -> bool:
    """Whether shardflow exported these weights. Beside a checkpoint, they are then no run of their own."""
    format = format_of(listing)
    return format is not None and format.shape is Shape.FILES and MANIFEST_NAME in listing.files


def _deeper_checkpoints(store: Store, folders: list[str]) -> list[str]:
    """Find the runs in folders that are no checkpoint themselves, as `other-run/checkpoints/step-100` is in."""
    found = []
    for _ in range(_MAX_DEPTH):
        listings, folders = listings_of(store, folders), []
        for path, inner in listings.items():
            if format_of(inner) is None:
                folders += [posixpath.join(path, name) for name in inner.folders]
            elif not _is_export(inner):
                found.append(path)
    return found


def _file(store: Store, tag: str | None) -> Place:
    folder, name = store.parent(), posixpath.basename(store.root)
    file = folder.stat(name) if folder else None
    if folder is None or file is None:
        raise CheckpointError(f"{store.url()} does not exist or is empty. Check the path or URL.")
    known = registry.formats().values()
    is_part = any(format.file_names.is_data(name) for format in known if format.shape is not Shape.FILES)
    if is_part or name in registry.file_roles().pointers:
        raise CheckpointError(f"{store.url()} is a file. Give the checkpoint's folder, such as {folder.url()}.")
    if tag is not None:
        raise CheckpointError(f"{store.url()} is a file, so --tag has no folder to pick.")
    format = next((format for format in known if format.detect_file(folder, file)), None)
    if format is None:
        raise _unknown(f"{store.url()} is a file in no known format.")
    listing = Listing()
    with contextlib.suppress(StorageError):  # Access may be granted for the one file.
        listing = folder.list_folder()
    return Place(format, folder, Listing(listing.files | {name: file}, listing.folders), name)


def _unknown(found: str) -> CheckpointError:
    signs = (f"  {format.name}: {format.sign}" for format in registry.formats().values())
    return CheckpointError("\n".join([found, "These formats are supported:", *signs]))
