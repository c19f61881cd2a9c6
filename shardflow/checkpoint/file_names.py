"""What a file is to a loader, from its name alone.

A series is the files that a loader reads together, such as the shards of one model. A stray is a file of a
checkpoint's series that the checkpoint does not list: rank 2's optimizer file beside a save of two ranks, or
`model-00001-of-00003.safetensors` beside a model in two shards. Another model's `lora.safetensors` is no stray.
"""

import posixpath
import re
from collections.abc import Collection, Iterable, Sequence

MANIFEST_NAME = "shardflow-manifest.json"
#: A folder, and a name for the kind of file.
Series = tuple[str, str]


class FileNames:
    """One format's file names. `data` and `entry_points` are regular expressions for a name without its folder.

    For example, `FileNames(data=r"part-\\d+\\.bin|index\\.json", entry_points=r"index\\.json")`.
    """

    def __init__(self, data: str, entry_points: str = "", pointers: tuple[str, ...] = ()) -> None:
        self._data, self._entry_points = re.compile(data), re.compile(entry_points)
        self.pointers = pointers

    def is_data(self, path: str) -> bool:
        """Whether a loader takes it as part of the checkpoint in its folder."""
        return bool(self._data.fullmatch(posixpath.basename(path)))

    def is_entry_point(self, path: str) -> bool:
        """Whether a loader starts from it, and so takes the checkpoint as whole once it is there."""
        return bool(path and self._entry_points.fullmatch(path))

    def series(self, path: str) -> Series | None:
        return (posixpath.dirname(path), self._data.pattern) if self.is_data(path) else None

    def replaced_by(self, paths: Collection[str]) -> set[Series]:
        """The series in which a checkpoint with these files, which are all this format's, tolerates no others."""
        return {series for path in paths if (series := self.series(path))}

    def other_folders(self, paths: Collection[str]) -> set[str]:
        """Where those series can have files, besides the folders that hold `paths`."""
        return set()

    def is_opened_instead(self, path: str, paths: Collection[str], pointers: Collection[str]) -> bool:
        """Whether a loader prefers the file `path` to a checkpoint of `paths`. `pointers` are those of all formats."""
        return False


class FileRoles:
    """Answers for all formats at once. Where two claim a file, it belongs to the earlier one's series."""

    def __init__(self, formats: Sequence[FileNames]) -> None:
        self._formats = formats
        self.pointers = tuple(dict.fromkeys(name for names in formats for name in names.pointers))

    def is_data(self, path: str) -> bool:
        return any(names.is_data(path) for names in self._formats)

    def is_entry_point(self, path: str) -> bool:
        return any(names.is_entry_point(path) for names in self._formats)

    def _series(self, path: str) -> Series | None:
        return next((series for names in self._formats if (series := names.series(path))), None)

    def _by_format(self, paths: Iterable[str]) -> dict[FileNames, set[str]]:
        claimed: dict[FileNames, set[str]] = {}
        for path in paths:
            if names := next((names for names in self._formats if names.series(path)), None):
                claimed.setdefault(names, set()).add(path)
        return claimed

    def _replaced_by(self, paths: Iterable[str]) -> set[Series]:
        return {series for names, own in self._by_format(paths).items() for series in names.replaced_by(own)}

    def may_hold_tensors(self, path: str) -> bool:
        """This is wider than `is_data`: it also holds for a lone `last.ckpt`, and for a rank's random state."""
        return self._series(path) is not None

    def folders_of_strays(self, checkpoint: Collection[str]) -> set[str]:
        """The folders in which the checkpoint with these paths can have strays."""
        others = (names.other_folders(own) for names, own in self._by_format(checkpoint).items())
        return set(map(posixpath.dirname, checkpoint)).union(*others)

    def siblings(self, files: Collection[str], present: Iterable[str]) -> list[str]:
        """The other files that a loader would read together with these, which may be only a part of a checkpoint."""
        own, series = set(files), (set(map(self._series, files)) | self._replaced_by(files)) - {None}
        return [path for path in present if path not in own and self._series(path) in series]

    def strays(self, checkpoint: Collection[str], present: Iterable[str]) -> list[str]:
        if not (others := _without(present, checkpoint)):
            return []
        series, folders = self._replaced_by(checkpoint), self.folders_of_strays(checkpoint)
        return [path for path in others if posixpath.dirname(path) in folders and self._series(path) in series]

    def shadowing(self, checkpoint: Collection[str], present: Iterable[str]) -> list[str]:
        """The files that a loader would open in place of the checkpoint."""
        others = _without(present, checkpoint)
        claimed = self._by_format(checkpoint if others else ()).items()
        return [p for p in others if any(names.is_opened_instead(p, paths, self.pointers) for names, paths in claimed)]


def _without(paths: Iterable[str], own: Iterable[str]) -> list[str]:
    taken = set(own)
    return [path for path in paths if path not in taken]
