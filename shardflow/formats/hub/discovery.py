"""Finds the set of safetensors or torch files in a folder, from its listing."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from shardflow.errors import UnsupportedError
from shardflow.formats.hub.single_shards import refuse_single_shard
from shardflow.formats.side_files import MODEL_FILES, RANDOM_STATE_PATTERN
from shardflow.storage.base import Entry, Listing, Store
from shardflow.text import natural_key, some

INDEX = ".index.json"
_SUFFIXES = {"safetensors": ("safetensors",), "torch": ("bin", "pt", "pth", "ckpt", "tar")}
_FILE = re.compile(
    r"(?P<stem>[^.].*?)(-(?P<number>[0-9]{1,6})-of-(?P<count>[0-9]{1,6}))?\.(?P<suffix>\w+)(\.index\.json)?"
)
#: The stems that transformers, diffusers and PEFT load, in the order in which they are preferred.
_USUAL_STEMS = ("model", "pytorch_model", "diffusion_pytorch_model", "adapter_model")
_NOT_WEIGHTS = re.compile(r"training_args|optimizer|scheduler|scaler|rng_state.*|common|.*_(model|optim)_states.*")
_TRAINER_FILES = re.compile(rf"adapter_config\.json|trainer_state\.json|scheduler\.pt|{RANDOM_STATE_PATTERN}")


class FileSet(NamedTuple):
    """The files that share a stem and a suffix: one file, or shards, with or without their index."""

    format: str
    stem: str
    suffix: str

    @property
    def name(self) -> str:
        return f"{self.stem}.{self.suffix}"


@dataclass
class Found:
    """`tag` is the file that the user named, or empty. `entry` is the one to open first: the file, or its index."""

    tag: str
    entry: str
    listing: Listing
    side_files: list[Entry]
    warnings: list[str]


def set_of(name: str) -> FileSet | None:
    if match := _FILE.fullmatch(name):
        for format, suffixes in _SUFFIXES.items():
            if match["suffix"].lower() in suffixes and (match["suffix"] != "tar" or ".pt" in name):
                return FileSet(format, match["stem"], match["suffix"])
    return None


def file_sets(listing: Listing, format: str, any_name: bool) -> list[FileSet]:
    """The likeliest first. Much else ends in .bin or .pt, so without `any_name` a torch file needs a usual one."""
    sets = {found for name in listing.files if (found := set_of(name)) and found.format == format}
    if usual := [found for stem in _USUAL_STEMS for found in sorted(sets) if found.stem == stem]:
        return usual[:1]
    if format == "torch" and not any_name:
        return []
    return sorted(
        (found for found in sets if not _NOT_WEIGHTS.fullmatch(found.stem)), key=lambda s: natural_key(s.name)
    )


def single_files(listing: Listing, format: str) -> list[str]:
    """Those that are no shard. Data sets and much else end in .bin, so such a file needs a usual name."""
    sets = (found for name in listing.files if (found := set_of(name)) and found.name == name)
    own = (found for found in sets if found.format == format and not _NOT_WEIGHTS.fullmatch(found.stem))
    return [found.name for found in own if found.suffix != "bin" or found.stem in _USUAL_STEMS]


def format_of_file(store: Store, file: Entry) -> str | None:
    """By its name, or else by its first bytes."""
    if named := set_of(file.name):
        return named.format
    start = store.read(file, 0, min(file.size, 16))
    if start[4:9] == b"\0\0\0\0{":
        return "safetensors"
    return "torch" if start.startswith((b"PK\x03\x04", b"\x80\x02")) else None


def discover(store: Store, listing: Listing, format: str, file: str | None) -> Found:
    """`file` is the one that the user named in the folder, if any."""
    warnings = []
    if file:
        entry = file
    else:
        sets = file_sets(listing, format, any_name=True)
        if len(sets) > 1:
            names = some((entry_of(listing, found) for found in sets), 20)
            refuse_single_shard(store, listing, sets[0].name)
            raise UnsupportedError(f"{store.url()} holds several sets of weights: {names}.\nGive the path of one file.")
        entry = entry_of(listing, sets[0])
        if entry == sets[0].name and any(set_of(name) == sets[0] and shard_number(name) for name in listing.files):
            warnings.append(f"{store.url()} holds both {entry} and shards. {entry} is read, as in transformers.")
    if not entry.endswith(INDEX) and (file or not shard_number(entry)):
        refuse_single_shard(store, listing, entry)
    return Found(file or "", entry, listing, _side_files(listing), warnings)


def entry_of(listing: Listing, found: FileSet) -> str:
    """The single file, else the index, else the first shard."""
    shards = sorted((name for name in listing.files if set_of(name) == found), key=natural_key)
    return next(name for name in (found.name, found.name + INDEX, *shards) if name in listing.files)


def shard_number(name: str) -> tuple[int, int] | None:
    """A shard's number, and how many there are."""
    match = _FILE.fullmatch(name)
    return (int(match["number"]), int(match["count"])) if match and match["number"] else None


def _side_files(listing: Listing) -> list[Entry]:
    """Weights lie in any folder, among anything, so only what describes a model or its training comes along."""
    names = (name for name in listing.files if MODEL_FILES.fullmatch(name) or _TRAINER_FILES.fullmatch(name))
    return [listing.files[name] for name in sorted(names)]
