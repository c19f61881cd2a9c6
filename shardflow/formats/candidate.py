"""A checkpoint as listings show it, before any of its files is opened."""

import fnmatch
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from shardflow.checkpoint.rank_files import parse_rank_file
from shardflow.formats.side_files import RANDOM_STATE_PATTERN
from shardflow.storage.base import Entry

#: A name such as `step-100` or `ckpt_100.pt`, which is that of one save of several.
NUMBERED_SAVE = re.compile(r"(?i)(?:step|iter|epoch|ckpt|checkpoint)\D{0,2}(\d+)")
#: A whole number at the end of a name or before its suffix, unlike those in `llama-7b` and `loss=0.25.ckpt`.
_LAST_NUMBER = re.compile(r"(?<!\d)(?<!\d\.)(\d+)(?:\.[a-z]+)*$")
_STEP = re.compile(r"(?:step|iter)\D{0,2}(\d+)")
_TRAINER_FILES = ("trainer_state.json", "training_args.bin")
#: verl has a folder for each model, such as `actor`, inside each step's folder.
_ROLE_IN_STEP = re.compile(r"(?P<step>(?P<run>(?:.*/)?)global_step_\d+)/(?P<role>[^/]+)")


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
    #: Whether `path` is a file, which is the whole checkpoint.
    is_file: bool = False
    #: Whether it is weights that lie among a run's training checkpoints, and so is no save of that run.
    is_export: bool = False

    @property
    def run(self) -> tuple[str, str]:
        """The folder that holds the saves of its run, and which of the run's models it is if there are several."""
        if self.format in ("verl", "megatron") and (match := _ROLE_IN_STEP.fullmatch(self.path)):
            return match["run"].rstrip("/"), match["role"]
        folder = posixpath.dirname(self.path)
        if self.is_file and self._is_in_step_folder:
            return posixpath.dirname(folder), re.sub(r"\d+", "", self.name)
        return folder, ""

    @property
    def _above(self) -> str:
        return posixpath.basename(posixpath.dirname(self.path))

    @property
    def _is_in_step_folder(self) -> bool:
        """As `step_100/state.pt` and `100/model-100.pt` are. `1234/last.ckpt` is in the folder of a job."""
        if numbers := re.findall(r"\d+", self.name):
            return numbers == re.findall(r"\d+", self._above)
        return bool(NUMBERED_SAVE.fullmatch(self._above.removeprefix("global_")))

    @property
    def stated_step(self) -> int | None:
        """The step where a name says that it is one, as `global_step500` and `checkpoint-500` do."""
        for name in (self.name, self.tag or ""):
            if found := _STEP.findall(name) or re.findall(r"^(?:checkpoint-)?(\d+)$", name):
                return int(found[-1])
        return self.step if self.run[1] else None

    @property
    def is_numbered(self) -> bool:
        """Whether `step` tells its place among the saves of its run."""
        by_name = NUMBERED_SAVE.search(self.name) or _LAST_NUMBER.search(self.name)
        return bool(by_name) or self.stated_step is not None

    @property
    def step(self) -> int | None:
        """The number in its name, or else in that of its tag or of the folder above."""
        if self.is_file:  # Its name often goes on with a metric, as in `epoch=3-val_loss=0.25.ckpt`.
            name = self._above if self._is_in_step_folder and not _STEP.search(self.name) else self.name
            found = _STEP.findall(name) or NUMBERED_SAVE.findall(name) or _LAST_NUMBER.findall(name)
            return int(found[-1]) if found else None
        for name in (self.name, self.tag or "", self._above):
            if found := _STEP.findall(name) or re.findall(r"(\d+)\D*$", name):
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
