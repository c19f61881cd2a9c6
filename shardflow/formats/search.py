"""Finds the checkpoints under a root, from listings alone."""

import contextlib
import dataclasses
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from shardflow.checkpoint.file_names import MANIFEST_NAME
from shardflow.errors import StorageError
from shardflow.formats.candidate import NUMBERED_SAVE, Candidate
from shardflow.formats.detection import format_of, is_tag_folder
from shardflow.formats.protocol import Format, Shape
from shardflow.formats.registry import file_roles, formats
from shardflow.formats.side_files import MODEL_FILES, is_side_file
from shardflow.storage.base import Entry, Listing, Store, is_within
from shardflow.storage.snapshot import Snapshot
from shardflow.text import natural_key
from shardflow.threads import in_parallel

#: The Trainer, Lightning and accelerate make a folder for each save, with DeepSpeed's tag folder inside it.
_FOLDER_PER_SAVE = re.compile(r"checkpoint-\d+|.*\.ckpt")
_WEIGHTS = re.compile(r"(?i)model|weights|final|best|last|ema|checkpoint|ckpt|\.safetensors$")
_CONSTANT_TAGS = ("checkpoint", "pytorch_model", "weights", "dist_ckpt")
_TRAINER_SIGNS = re.compile(r"trainer_state\.json|training_args\.bin|generation_config\.json|rng_state.*\.pth")
_IGNORED = re.compile(r"\..*|tmp-.*|.*[.-]tmp|lost\+found|optimizer_\d+")
#: These have a folder for each parameter, so listing them would cost requests by the model's size.
_VAST = ("zero", "offloaded_tensors")
#: Folders that belong to the weights beside them: an export's optimizer, and the shards that torchtitan joined.
_PARTS = ("optimizer", "sharded")


def is_part(file: Entry) -> bool:
    """Whether a file in a checkpoint's folder belongs to it, unlike a log or an editor's backup."""
    return is_side_file(file.name) or file_roles().is_data(file.name)


def search(root: Store, only: str = "", excluded: Collection[str] = ()) -> tuple[list[list[Candidate]], dict[str, str]]:
    """One list for each run, oldest first, and the errors of folders that cannot be listed.

    `only` is a path under the root to keep to, and `excluded` are the addresses of results.
    """
    finder = _Finder(root if isinstance(root, Snapshot) else Snapshot(root), only, excluded)
    series: dict[tuple[str, str, bool], list[Candidate]] = defaultdict(list)
    for candidate in finder.candidates():
        if is_within(candidate.path, only) or is_within(only, candidate.path):
            series[*candidate.run, candidate.is_export].append(candidate)
    for found in series.values():
        trainer = any(_TRAINER_SIGNS.fullmatch(name) for candidate in found for name in candidate.names)
        for candidate in found:
            candidate.by_trainer = trainer and bool(re.fullmatch(r"checkpoint-\d+", candidate.name))
        sort_by_age(found)
        for candidate in found[:-1]:
            candidate.pointers = [file for file in candidate.pointers if is_within(file.path, candidate.path)]
    ordered = sorted(series, key=lambda key: (natural_key(key[0]), key[1:]))
    return [series[key] for key in ordered], finder.unreadable


def sort_by_age(saves: list[Candidate]) -> None:
    """Put the oldest first. Numbered saves are in the order of their steps, since a copy does not keep the times.

    Any other, such as `final`, stands among them by its time of writing.
    """
    saves.sort(key=lambda one: (one.saved, natural_key(one.path)))
    places = [place for place, one in enumerate(saves) if one.is_numbered]
    by_step = sorted((saves[place] for place in places), key=lambda one: (one.step or 0, natural_key(one.path)))
    for place, one in zip(places, by_step, strict=True):
        saves[place] = one


def _format_in(listing: Listing) -> Format | None:
    """Files for each rank under a job's own names are one checkpoint too, and not one checkpoint each."""
    by_rank = (one for one in formats().values() if one.shape is Shape.FOLDER and one.detect_when_named(listing))
    return format_of(listing) or next(by_rank, None)


class _Finder:
    def __init__(self, root: Store, only: str, excluded: Collection[str]) -> None:
        self._root, self._excluded = root, excluded
        above = posixpath.dirname(only)
        self._top = above if only and self._is_one_save(above, posixpath.basename(only)) else only
        if self._top and root.stat(self._top):  # It is one file.
            self._top = above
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
        shown = {path: _format_in(listing) for path, listing in self._tree.items()}
        shapes = {path: format.shape if format else None for path, format in shown.items()}
        found += [self._whole_folder(path) for path, shape in shapes.items() if shape is Shape.FOLDER]
        wrapped = {one.path: one for path, format in shown.items() if (one := self._around(path, format))}
        found = [one for one in found if wrapped.keys().isdisjoint(_folders_above(one.path))] + [*wrapped.values()]
        holders = {folder for one in found for folder in _folders_above(one.path)}
        runs = {one.run[0] for one in found if one.tag or one.step is not None}
        taken = {one.path for one in found}
        free = [path for path in shapes if path not in self.unreadable and taken.isdisjoint(_folders_above(path))]
        singles = {path: list(self._single_files(path)) for path in free}
        others = [
            path
            for path in free
            if path not in holders
            and not self._is_folder_of_saves(path, singles[path])
            # One that has just begun shows no format yet.
            and (shapes[path] is Shape.FILES or self._is_one_save(path, ""))
        ]
        others = self._without_nesting(others, shapes)
        for path in others:
            found.append(weights := self._whole_folder(path))
            above, is_result = posixpath.dirname(path), MANIFEST_NAME in weights.names
            beside = above in runs or (is_result and above in holders)
            weights.is_export = beside and not self._is_one_save(path, "")
        taken = set(others)
        loose = (one for path in free if taken.isdisjoint(_folders_above(path)) for one in singles[path])
        return found + list(_saves_among(loose, found))

    def _around(self, path: str, format: Format | None) -> Candidate | None:
        """The folder above loose files, where their format takes it for the checkpoint, as with NeMo AutoModel."""
        above = posixpath.dirname(path)
        if not (path and format and format.shape is Shape.FILES and above in self._tree):
            return None
        with contextlib.suppress(StorageError):
            if format.detect_above(self._root.child(above), self._tree[above], None):
                return dataclasses.replace(self._whole_folder(above), format=format.name)
        return None

    def _without_nesting(self, folders: list[str], shapes: dict[str, Shape | None]) -> list[str]:
        """The innermost are checkpoints, except for the parts of one, such as its optimizer or its raw shards."""
        known = set(folders)
        parts = {path for path in folders if self._name(path) in _PARTS and posixpath.dirname(path) in known}
        parts = {path for path in parts if path and shapes[posixpath.dirname(path)] is Shape.FILES}
        outer = {folder for path in known - parts for folder in _folders_above(path)[:-1]}
        return [path for path in folders if path not in outer and path not in parts]

    def _single_files(self, folder: str) -> Iterator[Candidate]:
        listing = self._tree[folder]
        named = [(format.name, name) for format in formats().values() for name in format.single_files(listing)]
        shared = [file for name, file in listing.files.items() if MODEL_FILES.fullmatch(name)] if named else []
        names = set(listing.files) if named else set()
        for format, name in named:
            if not _IGNORED.fullmatch(name):
                file = listing.files[name]
                yield Candidate(file.path, file.path, None, name, format, [file], shared, names=names, is_file=True)

    def _is_folder_of_saves(self, folder: str, files: list[Candidate]) -> bool:
        """Whether its files are a checkpoint each. With a file that a library would load, the folder is the one."""
        if self._is_one_save(folder, "") or any(map(file_roles().is_entry_point, self._tree[folder].files)):
            return False
        if len(files) == 1:  # It is the first of several if it has a number, and its folder has none.
            return bool(NUMBERED_SAVE.search(files[0].name)) and not files[0].run[1]
        return bool(files)

    def _whole_folder(self, path: str, tag: str | None = None) -> Candidate:
        folders = self._below(path)
        files = [file for folder in folders for file in self._tree[folder].files.values()]
        inner = posixpath.join(path, tag) if tag else path
        format = _format_in(self._tree[inner])
        candidate = Candidate(path, path, tag, self._name(path), format.name if format else None, [])
        candidate.files, candidate.names = list(filter(is_part, files)), {file.name for file in files}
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


def _saves_among(files: Iterable[Candidate], checkpoints: list[Candidate]) -> Iterator[Candidate]:
    """Beside other checkpoints a trainer keeps files of its own, such as verl's `data.pt`, so the name decides."""
    beside = {posixpath.dirname(one.path) for one in checkpoints if one.path}
    steps = {posixpath.dirname(one.path) for one in checkpoints if one.run[1]}
    for file in files:
        folder = posixpath.dirname(file.path)
        if folder not in beside or NUMBERED_SAVE.search(file.name):
            yield file
        # A Trainer leaves its final weights in the run's folder, under a name that a library loads.
        elif folder not in steps and _WEIGHTS.search(file.name) and not file_roles().is_entry_point(file.name):
            yield dataclasses.replace(file, is_export=True)


def _folders_above(path: str) -> list[str]:
    """From the root down to the path itself."""
    parts = path.split("/") if path else []
    return ["/".join(parts[:length]) for length in range(len(parts) + 1)]
