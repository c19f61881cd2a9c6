"""Gives each stored key its fate, from the layout that will be written and the reasons that were recorded."""

import functools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any

from shardflow.checkpoint.account import REDUNDANT
from shardflow.checkpoint.footprints import Coverage, Stretch, footprint
from shardflow.checkpoint.layout import Layout
from shardflow.checkpoint.model import Checkpoint, Role, Tensor
from shardflow.checkpoint.pieces import Pieces
from shardflow.checkpoint.values import Storage, View, as_view
from shardflow.containers.nested_tensors import AnyTensor, tensors_in
from shardflow.containers.stored import Stored
from shardflow.conversion.account.folding import Line
from shardflow.conversion.account.written import Outcome, Written
from shardflow.options.formats import Export, Reshape

_OPTIMIZER = "the optimizer's state"
_TRAINER = "the trainer's counters and settings"
NO_PLACE = "the target's format has no place for it"
UNUSED = "the reader of the source's format has no use for it"
_WEIGHTS_ONLY = "an export holds only the model's tensors"
_NO_OPTIMIZER = "an export holds the optimizer only with --with-optimizer"
_NOT_OPENED = "this job reads only the weights"
_WORKING_COPY = "it is a working copy, and its master is used in its place"
_PADDING = "its vocabulary padding is removed"
_PER_RANK = "it differs from rank to rank, and not every rank's is written"
#: A record of at most this size is a single number, which a reader takes by value.
_NUMBER_BYTES = 8


class Keys:
    """A line that is dropped or trimmed and has no reason is one that nobody explained."""

    def __init__(self, checkpoint: Checkpoint, layout: Layout, target: Export | Reshape) -> None:
        self._checkpoint, self._account = checkpoint, checkpoint.account
        self._is_export = isinstance(target, Export)
        self._no_optimizer = _NO_OPTIMIZER * (isinstance(target, Export) and not target.with_optimizer)
        self._held = {key: _tensors(values) for key, values in self._account.stored.items()}
        #: The trainer's state, and the entries of the model's state dict that are not among its tensors.
        self._values = {key: leaf.value for key, leaf in checkpoint.training.values.items()}
        self._values |= {
            name: checkpoint.module[name]
            for name, tensor in checkpoint.entries().items()
            if tensor is None and name in checkpoint.module
        }
        self._in_values = {key: _tensors([value]) for key, value in self._values.items()}
        self._written = Written(layout, _storages([*self._held.values(), *self._in_values.values()]))
        self._stored_keys: dict[Pieces, list[str]] = defaultdict(list)
        for key, tensors in self._held.items():
            if len(tensors) == 1 and isinstance(tensors[0], Stored) and _numel(tensors[0]):
                self._stored_keys[tensors[0].pieces].append(key)

    def lines(self, folder: str) -> list[Line]:
        """Only the source files under `folder` are this checkpoint's, where several share their sources."""
        known = [*self._of_model(), *self._of_values()]
        known += self._of_unopened()
        return [*known, *self._of_other_keys({line.key for line in known}), *self._of_other_records(folder)]

    def _of_unopened(self) -> Iterator[Line]:
        for key, is_optimizer in self._account.unopened.items():
            reason = self._no_optimizer if is_optimizer else _WEIGHTS_ONLY * self._is_export
            yield Line(key, "dropped", reason or _NOT_OPENED, topic=_OPTIMIZER if is_optimizer else _TRAINER)

    def _of_model(self) -> Iterator[Line]:
        checkpoint, fates = self._checkpoint, {}
        for tensor in checkpoint.tensors.values():
            key = self._key_of(tensor, tensor.name) or f"{tensor.kind}/{tensor.name}"
            line = self._line(key, self._written.outcome(tensor, tensor.numel), tensor.name)
            if tensor.role is Role.STATE:
                line = _explained(line, self._no_optimizer)
                line = line._replace(topic=_OPTIMIZER if self._no_optimizer else line.topic)
            elif tensor.role is Role.WEIGHT and checkpoint.find(Role.MASTER, tensor.name):
                line = _explained(line, _WORKING_COPY)._replace(topic="")
            else:
                fates[tensor.name] = line
            padded = line.fate == "trimmed" and tensor.name in checkpoint.unpadded_rows
            yield _explained(line, _PADDING * padded)
        for alias, name in checkpoint.aliases.items():
            key = self._key_of(checkpoint.module.get(alias), alias) or alias
            if reason := _reason(self._account.dropped, alias):
                yield Line(key, "dropped", reason, topic=alias)
            elif name in fates:
                yield Line(key, fates[name].fate, f"it is a second name of {name}", topic=alias)

    def _key_of(self, tensor: object, name: str) -> str | None:
        """Return the key that a tensor is stored under, if it is stored whole under one."""
        keys = self._stored_keys.get(tensor.pieces, []) if isinstance(tensor, Tensor | Stored) else []
        return min(keys, key=lambda key: (name not in key, len(key)), default=None)

    def _line(self, key: str, outcome: Outcome, name: str) -> Line:
        fate, reason, written_as = outcome
        if fate == "computed":
            reason = _reason(self._account.computed, name, key) or reason
        elif fate != "carried":
            reason = _reason(self._account.trimmed, name, key) if fate == "trimmed" else ""
            reason = reason or _reason(self._account.dropped, name, key)
        return Line(key, fate, reason, None if written_as == name else written_as, name)

    def _of_values(self) -> Iterator[Line]:
        otherwise = _WEIGHTS_ONLY if self._is_export else NO_PLACE
        for key, value in self._values.items():
            if large := [tensor for tensor in self._in_values[key] if _numel(tensor) > 1]:
                yield _explained(self._of_tensors(key, large), otherwise)._replace(topic=key.partition(".")[0])
            elif value is not None and value != {}:
                top = key.partition(".")[0]
                topic = key if key in self._checkpoint.module else _TRAINER if self._is_export else top
                yield self._of_plain(key, _WEIGHTS_ONLY * self._is_export, topic)

    def _of_tensors(self, key: str, tensors: list[AnyTensor]) -> Line:
        """Of equal copies, such as every rank's, one that is written is enough."""
        by_content: dict[Hashable, Outcome] = {}
        for tensor in tensors:
            content: Hashable = id(tensor)
            if isinstance(tensor, View) and tensor.storage.crc is not None:
                content = tensor.storage.crc, *tensor[1:]
            if content not in by_content or by_content[content].fate == "dropped":
                by_content[content] = self._written.outcome(tensor, _numel(tensor))._replace(name=None)
        outcomes = set(by_content.values())
        return self._line(key, outcomes.pop() if len(outcomes) == 1 else Outcome("trimmed"), key)

    def _of_plain(self, key: str, reason: str, topic: str, word: str = "") -> Line:
        """A value that is no tensor has no bytes to follow. It counts as carried if the layout holds its name."""
        word = word or next((part for part in reversed(key.split(".")) if not part.isdigit()), key)
        if not reason and self._written.mentions(word):
            return Line(key, "carried")
        if not reason and key in self._account.computed:
            return Line(key, "computed", self._account.computed[key])
        reason = reason or _reason(self._account.dropped, key) or f"{NO_PLACE}, or makes it anew"
        return Line(key, "dropped", reason, topic=topic)

    def _of_other_keys(self, done: set[str]) -> Iterator[Line]:
        """Yield the keys that the containers hold, and that the reader did not put into the checkpoint as they are."""
        groups, has_settings = self._checkpoint.groups, False
        for key, tensors in self._held.items():
            if key in done or (tensors and not any(map(_numel, tensors))):
                continue
            unread = [tensor for tensor in tensors if _numel(tensor) and not self._is_read(tensor)]
            if any(_numel(tensor) > 1 for tensor in unread):
                line = self._of_tensors(key, unread)._replace(topic=key.partition(":")[0])  # A file, or else the key.
                yield _explained(line, _PER_RANK * (len(unread) < len(tensors)))
            elif (unread or not tensors) and "optim" in key:
                has_settings |= not tensors
                yield self._of_plain(key, self._no_optimizer, _OPTIMIZER if self._no_optimizer else key)
            elif unread or key in self._account.dropped:
                yield self._of_plain(key, _WEIGHTS_ONLY * self._is_export, key)
        if groups and groups[0].settings and not has_settings:
            yield self._of_plain("param_groups", self._no_optimizer, _OPTIMIZER, str(next(iter(groups[0].settings))))

    def _of_other_records(self, folder: str) -> Iterator[Line]:
        """Yield the records of torch's archives that no key covers, as with a reader that lists no keys."""
        listed = {(one.file, one.offset) for one in _storages(self._held.values())}
        for index, file in enumerate(self._checkpoint.sources.files):
            names = {
                record.name
                for record in (file.checksums if file.path.startswith(folder) and not file.is_elsewhere else ())
                if record.size > _NUMBER_BYTES and record.name not in self._held
                if (index, record.offset) not in listed
                if not self._read.touches(stretch := Stretch(index, record.offset, record.offset + record.size))
                if (record.size, record.crc) not in self._read_records and not self._written.touches(stretch)
            }
            for name in sorted(names):
                reason = _reason(self._account.dropped, name) or self._account.dropped_files.get(file.path, UNUSED)
                is_keyed = not name.startswith("data/")
                topic = name.partition(".")[0] if is_keyed else f"part of {file.path}" * (reason == UNUSED)
                yield Line(
                    name if is_keyed else f"{file.path}:{name}", "dropped", reason, topic=topic * (reason != REDUNDANT)
                )

    def _is_read(self, tensor: AnyTensor) -> bool:
        """Return whether the checkpoint holds a stored tensor's bytes, or an equal copy of them."""
        if any(map(self._read.touches, footprint(tensor.pieces, tensor.dtype, tensor.shape))):
            return True
        return isinstance(tensor, View) and (tensor.storage.nbytes, tensor.storage.crc) in self._read_records

    @functools.cached_property
    def _read(self) -> Coverage:
        checkpoint = self._checkpoint
        groups: list[Iterable[AnyTensor]] = [checkpoint.tensors.values(), *checkpoint.shards.values()]
        groups += [*checkpoint.replicas, *self._in_values.values()]
        groups.append(_tensors(checkpoint.module.get(alias) for alias in checkpoint.aliases))
        stretches = [one for group in groups for t in group for one in footprint(t.pieces, t.dtype, t.shape)]
        # A buffer that ranks share out is read from each rank's part of it.
        for index in {one.space[0] for one in stretches if isinstance(one.space, tuple)}:
            stripes = checkpoint.sources.stripes[index]
            stretches += [Stretch(file, at, at + 1) for file, at in zip(stripes.files, stripes.offsets, strict=True)]
        return Coverage(stretches)

    @functools.cached_property
    def _read_records(self) -> set[tuple[int, int | None]]:
        return {
            (record.size, record.crc)
            for index, file in enumerate(self._checkpoint.sources.files)
            for record in file.checksums
            if record.crc is not None and self._read.touches(Stretch(index, record.offset, record.offset + record.size))
        }


def _explained(line: Line, reason: str) -> Line:
    return line._replace(reason=line.reason or reason) if line.fate in ("dropped", "trimmed") else line


def _reason(reasons: Mapping[str, str], *names: str) -> str:
    """Return the reason for one of the names, or else for the longest prefix of one."""
    for name in names if reasons else ():
        parts = name.split(".")
        for candidate in (name, *(".".join(parts[:count]) + "." for count in range(len(parts) - 1, 0, -1))):
            if candidate in reasons:
                return reasons[candidate]
    return ""


def _numel(tensor: AnyTensor) -> int:
    return math.prod(tensor.shape)


def _tensors(values: Iterable[Any]) -> list[AnyTensor]:
    return [tensor for value in values for _, tensor in tensors_in(value)]


def _storages(groups: Iterable[list[AnyTensor]]) -> Iterator[Storage]:
    for tensor in (tensor for group in groups for tensor in group):
        view = as_view(tensor.record) if isinstance(tensor, Stored) else tensor
        if isinstance(view, View):
            yield view.storage
