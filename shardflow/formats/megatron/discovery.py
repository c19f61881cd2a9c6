"""Finds an iteration's folder, under a tracker file or inside the folders of NeMo and verl."""

import posixpath
import re
from dataclasses import dataclass

from shardflow.checkpoint.pointers import TRACKER, pointed_folder, read_pointer
from shardflow.containers.dcp.metadata import METADATA
from shardflow.errors import CheckpointError, IncompleteCheckpointError, UnsupportedError
from shardflow.findings import Code, Finding
from shardflow.formats.protocol import OtherFormatError, Place
from shardflow.formats.side_files import is_side_file
from shardflow.storage.base import Entry, Listing, Store, is_inside
from shardflow.text import KIB, json_object, natural_key, some

BACKEND, COMMON = "metadata.json", "common.pt"
RANK_FOLDER = re.compile(r"mp_rank_([0-9]{2})((?:_[0-9]{3}){0,2})")
_ITERATION = re.compile(r"iter_[0-9]{7,}|release")
#: The folder in which NeMo and verl keep the tensors, and the folder beside it that describes the model.
_WRAPPED = {"weights": "context", "dist_ckpt": "huggingface"}
_UNFINISHED = "The save did not finish, or a copy is under way. Wait for it, or pick another iteration with --tag."


@dataclass
class Files:
    #: The iteration's folder within the root, or empty.
    tag: str
    listing: Listing
    side_files: list[Entry]

    @property
    def is_legacy(self) -> bool:
        return not _is_distributed(self.listing)


def _is_distributed(listing: Listing) -> bool:
    has_chunks = METADATA in listing.files or any(name.endswith(".distcp") for name in listing.files)
    return has_chunks and BACKEND in listing.files


def is_iteration(listing: Listing) -> bool:
    return _is_distributed(listing) or any(map(RANK_FOLDER.fullmatch, listing.folders))


def _wrapped(listing: Listing) -> str | None:
    """`weights` is too common a name to count by itself."""
    if "dist_ckpt" in listing.folders:
        return "dist_ckpt"
    return "weights" if {"weights", "context"} <= set(listing.folders) else None


def shows(listing: Listing) -> bool:
    is_root = TRACKER in listing.files and any(map(_ITERATION.fullmatch, listing.folders))
    return is_root or is_iteration(listing) or bool(_wrapped(listing))


def discover(place: Place) -> tuple[Store, Files]:
    root, around, tag = place.store, place.listing, place.name or ""
    if not tag and not is_iteration(around):
        tag = _wrapped(around) or pointed_folder(TRACKER, read_pointer(root, around.files[TRACKER]), around.folders)
    elif not tag and (name := posixpath.basename(root.root)) in _WRAPPED and (parent := root.parent()):
        root, around, tag = parent, parent.list_folder(), name
    listing = around if not tag else root.list_folder(tag) if is_inside(tag) else Listing()
    if not listing.files and not listing.folders:
        others = some(sorted((name for name in around.folders if _ITERATION.fullmatch(name)), key=natural_key), 20)
        message = f"{root.url()} has no {tag!r}, which {'--tag' if place.name else TRACKER} names. It has: {others}."
        raise IncompleteCheckpointError.of(Finding(Code.MISSING, message, "Pick an iteration with --tag."))
    if not is_iteration(listing):
        message = f"{root.url(tag)} has neither {METADATA} with {BACKEND}, nor folders such as mp_rank_00."
        raise IncompleteCheckpointError.of(Finding(Code.MISSING, message, _UNFINISHED))
    if _is_distributed(listing):
        _check_backend(root, tag, listing)
    return root, Files(tag, listing, _side_files(root, tag, listing, around))


def _check_backend(root: Store, tag: str, listing: Listing) -> None:
    file = listing.files[BACKEND]
    backend = json_object(root.read(file, 0, min(file.size, 4 * KIB))).get("sharded_backend")
    if backend is None and (COMMON in listing.files or _ITERATION.fullmatch(tag)):
        raise CheckpointError(f"{root.url(file.path)} is empty or damaged. {_UNFINISHED}")
    if backend is None:
        raise OtherFormatError(root.child(tag) if tag else root)
    if backend != "torch_dist":
        raise UnsupportedError(f"{root.url(tag)} is in Megatron's {backend} format. Save it again as torch_dist.")
    if METADATA not in listing.files:
        message = f"{root.url(tag)} has no {METADATA}. A copy may have skipped this hidden file."
        raise IncompleteCheckpointError.of(Finding(Code.MISSING, message, _UNFINISHED))


def _side_files(root: Store, tag: str, listing: Listing, around: Listing) -> list[Entry]:
    files = [f for name, f in listing.files.items() if name not in (BACKEND, COMMON) and not name.endswith(".distcp")]
    folders = [posixpath.join(tag, name) for name in listing.folders if not RANK_FOLDER.fullmatch(name)]
    if tag in _WRAPPED:
        files += around.files.values()
        folders += [name for name in around.folders if name == _WRAPPED[tag]]
    files += [file for folder in folders for file in root.walk(folder)]
    return sorted((file for file in files if is_side_file(file.path) and is_inside(file.path)), key=lambda f: f.path)
