"""Finds a DCP checkpoint's metadata, from listings."""

import posixpath
import re
from dataclasses import dataclass

from shardflow.containers.dcp.metadata import METADATA
from shardflow.errors import IncompleteCheckpointError, UnsupportedError
from shardflow.findings import Code, Finding
from shardflow.storage.base import Entry, Listing, Store
from shardflow.text import natural_key, some

DATA_FILE = re.compile(r"__([0-9]{1,7})_[0-9]+\.distcp")
OWN_FILE = re.compile(r"(__[0-9]+)?\.metadata|__[0-9]+_[0-9]+\.distcp")
_RANK_METADATA = re.compile(r"__([0-9]{1,7})\.metadata")
#: accelerate, and so the transformers Trainer, saves the model and the optimizer as a checkpoint each.
_MODEL_FOLDER, _OPTIMIZER_FOLDER = "pytorch_model_fsdp_0", "optimizer_0"
_FURTHER_FOLDER = re.compile(r"(pytorch_model_fsdp|optimizer)_[1-9][0-9]*")


@dataclass
class Found:
    #: By their paths from the root.
    listing: Listing
    #: One file for each folder, or one for each rank where the job saved without collectives.
    metadata: list[Entry]
    tag: str = ""
    #: How the folder was chosen, if there were others.
    warnings: tuple[str, ...] = ()


def shows(listing: Listing) -> bool:
    return _MODEL_FOLDER in listing.folders or any(map(OWN_FILE.fullmatch, listing.files))


def discover(store: Store, listing: Listing) -> Found:
    if any(map(OWN_FILE.fullmatch, listing.files)):
        return Found(listing, _metadata(store.url(), listing))
    if further := sorted(filter(_FURTHER_FOLDER.fullmatch, listing.folders)):
        raise UnsupportedError(
            f"{store.url()} holds several models or optimizers: also {some(further)}.\n"
            f"Give the path of one model's folder, such as {store.url(_MODEL_FOLDER)}."
        )
    files, metadata = dict(listing.files), []
    for folder in (_MODEL_FOLDER, _OPTIMIZER_FOLDER):
        if folder in listing.folders:
            inner = store.list_folder(folder)
            metadata += _metadata(store.url(folder), inner)
            files |= {posixpath.join(folder, name): file for name, file in inner.files.items()}
    return Found(Listing(files), metadata)


def _metadata(url: str, listing: Listing) -> list[Entry]:
    if METADATA in listing.files:
        return [listing.files[METADATA]]
    names = sorted(filter(_RANK_METADATA.fullmatch, listing.files), key=natural_key)
    if not names:
        raise IncompleteCheckpointError.of(
            Finding(
                Code.MISSING,
                f"{url} has DCP's data files but no {METADATA}, which is written last.",
                "The save did not finish, or a copy skipped this hidden file. "
                "Copy it here, or pick another checkpoint.",
            )
        )
    matches = (DATA_FILE.fullmatch(name) or _RANK_METADATA.fullmatch(name) for name in listing.files)
    wanted = (f"__{rank}{METADATA}" for rank in range(max(int(match[1]) for match in matches if match) + 1))
    if absent := [name for name in wanted if name not in listing.files]:
        raise IncompleteCheckpointError.of(
            Finding(
                Code.MISSING,
                f"{url} has metadata for each rank, but lacks {some(absent)}.",
                "The save did not finish. Copy the missing files here, or pick another checkpoint.",
            )
        )
    return [listing.files[name] for name in names]
