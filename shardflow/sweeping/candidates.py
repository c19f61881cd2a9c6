"""Finds the checkpoints under a root, from listings alone."""

import fnmatch
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from shardflow.checkpoint.rank_files import parse_rank_file
from shardflow.errors import StorageError
from shardflow.formats.detection import format_of, is_tag_folder
from shardflow.formats.protocol import Shape
from shardflow.formats.registry import file_roles
from shardflow.formats.side_files import MODEL_FILES, RANDOM_STATE_PATTERN, is_side_file
from shardflow.storage.base import Entry, Listing, Store, is_within
from shardflow.text import natural_key
from shardflow.threads import in_parallel

#: The Trainer, Lightning and accelerate make a folder for each save, with DeepSpeed's tag folder inside it.
_FOLDER_PER_SAVE = re.compile(r"checkpoint-\d+|.*\.ckpt")
_ROLE_IN_STEP = re.compile(r"(.*global_step_)\d+/([^/]+)")
_CONSTANT_TAGS = ("checkpoint", "pytorch_model", "weights", "dist_ckpt")
_TRAINER_FILES = ("trainer_state.json", "training_args.bin")
_TRAINER_SIGNS = re.compile(r"trainer_state\.json|training_args\.bin|generation_config\.json|rng_state.*\.pth")
_IGNORED = re.compile(r"\..*|tmp-.*|.*[.-]tmp|lost\+found|optimizer_\d+")
#: These have a folder for each parameter, so listing them would cost requests by the model's size.
_VAST = ("zero", "offloaded_tensors")


@dataclass
class Candidate:
    """A checkpoint at `path` under the root, which is read as `folder` with `tag`. Paths are relative to the root."""

    path: str
    folder: str
    tag: str | None
    #: The last part of its address, which is the root's own name where `path` is empty.
    name: str
    format: str | None
    files: list[Entry]
    #: Configs and tokenizers that it shares with the other tags of its folder.
    shared: list[Entry] = field(default_factory=list)
    #: Its folder's `latest`, if it is the newest there.
    pointers: list[Entry] = field(default_factory=list)
    #: The names of all files in and beside it, and its folders that were not listed.
    names: set[str] = field(default_factory=set)
    unlisted: list[str] = field(default_factory=list)
    by_trainer: bool = False

    @property
    def step(self) -> int | None:
        for name in (self.name, self.tag or "", posixpath.basename(posixpath.dirname(self.path))):
            if found := re.findall(r"(?:step|iter)\D{0,2}(\d+)", name) or re.findall(r"(\d+)\D*$", name):
                return int(found[-1])
        return None

    @property
    def modified(self) -> float:
        return max((file.modified for file in self.files), default=0.0)

    @property
    def saved(self) -> float:
        """When its content was last written. Unlike `modified`, a change of permissions does not move it."""
        return max((file.content_time for file in self.files), default=0.0)

    def missing(self, required: Sequence[str] | None) -> list[str]:
        """The side files that are still to come: those asked for, or else those that its framework saves."""
        if required is None:
            required = [*_TRAINER_FILES] if self.by_trainer else []
            required += ["config.json"] if self.by_trainer and "generation_config.json" in self.names else []
            ranks = sum(rank.kind == "optimizer" for file in self.files if (rank := parse_rank_file(file.path)))
            numbered = (name for name in self.names if re.fullmatch(RANDOM_STATE_PATTERN, name))
            for pattern in {re.sub(r"\d+", "{}", name) for name in numbered}:
                required += [pattern.format(rank) for rank in range(ranks)] if "{}" in pattern else []
        return [name for name in required if not fnmatch.filter(self.names, name)]


def _is_part(file: Entry) -> bool:
    return is_side_file(file.name) or file_roles().is_data(file.name)


def find_candidates(
    root: Store, only: str = "", excluded: Collection[str] = ()
) -> tuple[list[list[Candidate]], dict[str, str]]:
    """One list for each folder of checkpoints, oldest first, and the errors of folders that cannot be listed.

    `only` is a path under the root to keep to, and `excluded` are the addresses of results.
    """
    finder = _Finder(root, only, excluded)
    series: dict[str, list[Candidate]] = defaultdict(list)
    for candidate in finder.candidates():
        if is_within(candidate.path, only) or is_within(only, candidate.path):
            series[_series_of(candidate)].append(candidate)
    for found in series.values():
        trainer = any(_TRAINER_SIGNS.fullmatch(name) for candidate in found for name in candidate.names)
        for candidate in found:
            candidate.by_trainer = trainer and bool(re.fullmatch(r"checkpoint-\d+", candidate.name))
        numbered = all(candidate.step is not None for candidate in found)
        found.sort(key=lambda one: (one.step if numbered else one.saved, natural_key(one.path)))
        for candidate in found[:-1]:
            candidate.pointers = [file for file in candidate.pointers if is_within(file.path, candidate.path)]
    return [series[folder] for folder in sorted(series, key=natural_key)], finder.unreadable


def _series_of(candidate: Candidate) -> str:
    """Return a key that the saves of one model share. verl has a folder for each model inside each step's folder."""
    if candidate.format == "verl" and (match := _ROLE_IN_STEP.fullmatch(candidate.path)):
        return f"{match[1]}*/{match[2]}"
    return posixpath.dirname(candidate.path)


class _Finder:
    def __init__(self, root: Store, only: str, excluded: Collection[str]) -> None:
        self._root, self._excluded = root, excluded
        above = posixpath.dirname(only)
        self._top = above if only and self._is_one_save(above, posixpath.basename(only)) else only
        self._unlisted: dict[str, list[str]] = {}
        self._tree: dict[str, Listing] = {}
        self.unreadable: dict[str, str] = {}
        self._seen = {root.real_path(self._top)}
        level = [self._top]
        while level:
            self._tree |= dict(zip(level, in_parallel(self._list, level), strict=True))
            level = [inner for folder in level for inner in self._worth_listing(folder)]

    def _list(self, folder: str) -> Listing:
        try:
            return self._root.list_folder(folder)
        except StorageError as error:
            if folder == self._top:
                raise
            self.unreadable[folder] = str(error)
            return Listing()

    def _is_new(self, path: str) -> bool:
        """A link such as `last` is another name for a folder that is found anyway, or it leads in a circle."""
        real, top = self._root.real_path(path), self._root.real_path(self._top)
        if is_within(real, top):
            return real == posixpath.join(top, path.removeprefix(self._top).lstrip("/"))
        known = real in self._seen or is_within(top, real)
        self._seen.add(real)
        return not known

    def _worth_listing(self, folder: str) -> list[str]:
        listing = self._tree[folder]
        paths = {name: posixpath.join(folder, name) for name in sorted(listing.folders, key=natural_key)}
        vast = [name for name in _VAST if name in paths and (is_tag_folder(listing) or "step" in self._name(folder))]
        self._unlisted[folder] = [paths[name] for name in vast]
        return [
            path
            for name, path in paths.items()
            if name not in vast
            and not _IGNORED.fullmatch(name)
            and self._root.url(path) not in self._excluded
            and self._is_new(path)
        ]

    def _name(self, path: str) -> str:
        return posixpath.basename(self._root.full_path(path).rstrip("/"))

    def _is_one_save(self, folder: str, tag: str) -> bool:
        return bool(_FOLDER_PER_SAVE.fullmatch(self._name(folder))) or tag in _CONSTANT_TAGS

    def candidates(self) -> list[Candidate]:
        tags: dict[str, list[str]] = defaultdict(list)
        for path in (path for path, listing in self._tree.items() if is_tag_folder(listing)):
            tags[posixpath.dirname(path)].append(path)
        found = [self._from_tag(path, len(paths) == 1) for paths in tags.values() for path in paths]
        formats = {path: format_of(listing) for path, listing in self._tree.items()}
        shapes = {path: format.shape if format else None for path, format in formats.items()}
        found += [self._whole_folder(path) for path, shape in shapes.items() if shape is Shape.FOLDER]
        holders = {folder for one in found for folder in _folders_above(one.path)}
        taken = {one.path for one in found}
        others = [
            path
            for path, shape in shapes.items()
            if path not in holders
            and path not in self.unreadable
            and taken.isdisjoint(_folders_above(path))
            and (
                self._is_one_save(path, "")  # One that has just begun shows no format yet.
                # Weights among training checkpoints are their exports.
                or (shape is Shape.FILES and posixpath.dirname(path) not in holders)
            )
        ]
        outer = {folder for path in others for folder in _folders_above(path)[:-1]}
        return found + [self._whole_folder(path) for path in others if path not in outer]

    def _whole_folder(self, path: str, tag: str | None = None) -> Candidate:
        folders = self._below(path)
        files = [file for folder in folders for file in self._tree[folder].files.values()]
        inner = posixpath.join(path, tag) if tag else path
        format = format_of(self._tree[inner])
        candidate = Candidate(path, path, tag, self._name(path), format.name if format else None, [])
        candidate.files, candidate.names = list(filter(_is_part, files)), {file.name for file in files}
        candidate.pointers = [file for file in files if file.name in file_roles().pointers]
        candidate.unlisted = [inner for folder in folders for inner in self._unlisted[folder]]
        return candidate

    def _below(self, path: str) -> list[str]:
        inner = (posixpath.join(path, name) for name in self._tree[path].folders)
        return [path, *(found for folder in inner if folder in self._tree for found in self._below(folder))]

    def _from_tag(self, path: str, alone: bool) -> Candidate:
        folder, tag = posixpath.split(path)
        if path and alone and folder in self._tree and self._is_one_save(folder, tag):
            return self._whole_folder(folder, tag)
        candidate = self._whole_folder(path)
        if path:
            around = self._tree.get(folder) or self._root.list_folder(folder)
            candidate.folder, candidate.tag = folder, tag
            candidate.shared = [file for name, file in around.files.items() if MODEL_FILES.fullmatch(name)]
            candidate.pointers = [file for name, file in around.files.items() if name in file_roles().pointers]
            candidate.names |= around.files.keys()
        return candidate


def _folders_above(path: str) -> list[str]:
    """From the root down to the path itself."""
    parts = path.split("/") if path else []
    return ["/".join(parts[:length]) for length in range(len(parts) + 1)]
