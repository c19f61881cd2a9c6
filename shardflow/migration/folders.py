"""Shares a tree's files out among its checkpoints, from listings alone."""

import posixpath
from dataclasses import dataclass, field

import msgspec

from shardflow.checkpoint.file_names import MANIFEST_NAME
from shardflow.checkpoint.pointers import MAX_POINTER_BYTES
from shardflow.errors import CheckpointError
from shardflow.formats.detection import format_of, is_tag_folder
from shardflow.formats.protocol import Format, Shape
from shardflow.formats.registry import file_roles
from shardflow.storage.base import Entry, Listing, Store, is_inside
from shardflow.text import natural_key, some
from shardflow.transfer.reading.tree import list_tree


@dataclass
class Folder:
    """A checkpoint, or the files around some. `files` are by their paths within it, and so is each entry's path."""

    path: str
    #: None where it holds no checkpoint's data itself.
    format: Format | None
    files: dict[str, Entry] = field(default_factory=dict)
    pointers: list[Entry] = field(default_factory=list)
    manifest: Entry | None = None
    #: Whether the user named its one file, and not the folder.
    is_one_file: bool = False

    @property
    def is_trainer_folder(self) -> bool:
        """The Trainer resumes from the newest such folder, whether or not the tag folder in it is whole."""
        return "trainer_state.json" in self.files


def find_folders(store: Store, tag: str | None) -> tuple[Store, list[Folder], list[str]]:
    """The store that paths are relative to, each folder after those inside it, and the paths that cannot be copied."""
    if tag and not is_inside(tag):
        raise CheckpointError(f"The tag {tag!r} is not the name of a folder in {store.url()}.")

    def wanted(path: str) -> bool:
        return not tag or not path or f"{path}/".startswith(f"{tag}/") or f"{tag}/".startswith(f"{path}/")

    tree = {path: at for path, at in list_tree(store, lambda path, _: wanted(path)).items() if wanted(path)}
    if tag and tag not in tree:
        tags = some(sorted(tree[""].folders, key=natural_key), 20) or "it holds none"
        raise CheckpointError(f"--tag names {tag!r}, which is no folder in {store.url()}: {tags}.")
    if is_one_file := not any(listing.files for listing in tree.values()):
        store, tree = _single_file(store)
    folders: dict[str, Folder] = {}
    owners: dict[str, Folder] = {}
    odd = []
    for path in sorted(tree, key=len):
        listing, above = tree[path], owners.get(posixpath.dirname(path)) if path else None
        format = format_of(listing) if is_tag_folder(listing) or any(map(file_roles().is_data, listing.files)) else None
        is_root = any(name in listing.files for name in (*file_roles().pointers, MANIFEST_NAME))
        is_part = (
            above
            and above.format
            and posixpath.basename(path) == "optimizer"
            and format
            and format.shape is Shape.FILES
        )
        if above is None or ((format or is_root) and not is_part):
            above = folders[path] = Folder(path, format, is_one_file=is_one_file)
        owners[path] = above
        odd += [posixpath.join(path, name) for name in listing.others]
        for file in listing.files.values():
            if is_inside(file.path):
                _add(above, file)
            else:
                odd.append(file.path)
    ordered = sorted(folders.values(), key=lambda folder: _after_contents(folder.path))
    return store, [folder for folder in ordered if folder.files or folder.pointers or folder.manifest], odd


def _add(folder: Folder, file: Entry) -> None:
    path = file.path.removeprefix(f"{folder.path}/") if folder.path else file.path
    within = msgspec.structs.replace(file, path=path)
    if path in file_roles().pointers and file.size <= MAX_POINTER_BYTES:
        folder.pointers.append(within)
    elif path == MANIFEST_NAME:
        folder.manifest = within
    else:
        folder.files[path] = within


def _after_contents(path: str) -> list[tuple[int, list[int | str]]]:
    return [*((0, natural_key(name)) for name in path.split("/") if name), (1, [])]


def _single_file(store: Store) -> tuple[Store, dict[str, Listing]]:
    parent, name = store.parent(), posixpath.basename(store.root)
    file = parent.stat(name) if parent else None
    if parent is None or file is None:
        raise CheckpointError(f"{store.url()} does not exist or is empty. Check the path or URL.")
    return parent, {"": Listing({name: file})}
