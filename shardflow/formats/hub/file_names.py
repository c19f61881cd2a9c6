"""The names of a model's safetensors and torch files, and of the `optimizer/` that an export writes beside them."""

import posixpath
import re
from collections import Counter
from collections.abc import Collection

from shardflow.checkpoint.file_names import FileNames, Series
from shardflow.formats.hub.discovery import INDEX, set_of, shard_number

_DATA = r"[^.].*\.safetensors(\.index\.json)?|(diffusion_)?pytorch_model.*\.bin(\.index\.json)?"
_ENTRY_POINTS = (
    r".*\.index\.json|(adapter_|diffusion_pytorch_)?model\.safetensors|(diffusion_)?pytorch_model\.bin"
    r"|trainer_state\.json"
)
_OPTIMIZER_FOLDER = "optimizer"
_OPTIMIZER_FILE = re.compile(
    r"(?:(.*)/)?optimizer/(?:param_groups\.json|optimizer(?:-\d+-of-\d+)?\.safetensors(?:\.index\.json)?)"
)
#: For each library's torch file, the safetensors file that the library prefers to it.
_PREFERRED = {
    "pytorch_model.bin": "model.safetensors",
    "diffusion_pytorch_model.bin": "diffusion_pytorch_model.safetensors",
}
_MODELS = {*_PREFERRED, *_PREFERRED.values()}


class HubNames(FileNames):
    def __init__(self) -> None:
        super().__init__(_DATA, _ENTRY_POINTS)

    def series(self, path: str) -> Series | None:
        if match := _OPTIMIZER_FILE.fullmatch(path):
            return match[1] or "", _OPTIMIZER_FOLDER
        found = set_of(posixpath.basename(path))
        return (posixpath.dirname(path), found.name) if found else None

    def replaced_by(self, paths: Collection[str]) -> set[Series]:
        """A few shards of a model, or its index alone, are not that model. A model's `optimizer/` goes with it."""
        whole: set[Series] = set()
        shards: Counter[tuple[Series, int]] = Counter()
        for path in paths:
            if (series := self.series(path)) is None or path.endswith(INDEX):
                continue
            if shard := shard_number(posixpath.basename(path)):
                shards[series, shard[1]] += 1
            else:
                whole.add(series)
        whole |= {series for (series, count), present in shards.items() if present >= count}
        return whole | {(folder, _OPTIMIZER_FOLDER) for folder, kind in whole if kind in _MODELS}

    def other_folders(self, paths: Collection[str]) -> set[str]:
        return {posixpath.join(folder, kind) for folder, kind in self.replaced_by(paths) if kind == _OPTIMIZER_FOLDER}

    def is_opened_instead(self, path: str, paths: Collection[str], pointers: Collection[str]) -> bool:
        folder, series = posixpath.dirname(path), self.series(path)
        pairs = _PREFERRED.items()
        return any(series == (folder, safe) and (folder, torch) in self.replaced_by(paths) for torch, safe in pairs)
