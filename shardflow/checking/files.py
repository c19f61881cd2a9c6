"""What `verify` can only compare byte for byte: the files beside two checkpoints, and optimizers it cannot read."""

import posixpath
import re
from collections.abc import Iterable, Sequence

from shardflow.checking.opening import Opened
from shardflow.checking.pairing import Pair
from shardflow.checking.report import Tally
from shardflow.checking.saved_values import saved_values
from shardflow.checkpoint.model import Checksum, Role, SourceFile, Tensor
from shardflow.checkpoint.pieces import Whole
from shardflow.formats.registry import file_roles
from shardflow.formats.side_files import RANDOM_STATE_PATTERN
from shardflow.transfer.reading.checksums import Span, Spans, by_file

_STATE_FILE = re.compile(r".*\.(pt|pth|bin|pkl|ckpt|safetensors|npy|npz)")
#: Files that a conversion deals out or writes anew, and the Trainer's arguments, which name the run's own folders.
_MAY_DIFFER = re.compile(rf"{RANDOM_STATE_PATTERN}|adapter_model\.\w+|training_args\.bin")


def may_hold_tensors(path: str) -> bool:
    return bool(_STATE_FILE.fullmatch(path)) or file_roles().is_data(path)


def skip_files(tally: Tally, paths: Iterable[str], reason: str) -> None:
    for path in paths:
        tally.skip([path], reason, tensor=may_hold_tensors(path))


def _bytes(file: int, offset: int, size: int) -> Tensor:
    return Tensor("", Role.OPAQUE, "uint8", (size,), Whole(file, offset))


def side_file_pairs(sides: tuple[Opened, Opened], tally: Tally) -> list[Pair]:
    """Pair the files of the same name beside both checkpoints, and add them to the checkpoints' sources."""
    named = [_side_files(side) for side in sides]
    for side, own, other in zip(sides, named, named[::-1], strict=True):
        skip_files(tally, own.keys() - other.keys(), f"only {side.url} has these files")
    pairs = []
    for path in sorted(named[0].keys() & named[1].keys()):
        first, second = named[0][path], named[1][path]
        is_state = may_hold_tensors(path) and not _MAY_DIFFER.fullmatch(posixpath.basename(path))
        excuse = None if is_state else "these files differ, as they may after a conversion"
        if first.size == second.size:
            one, two = (
                _bytes(side.checkpoint.sources.add_file(file), 0, file.size)
                for side, file in zip(sides, (first, second), strict=True)
            )
            pairs.append(Pair(path, "file", (one, two), (first.size,), excuse=excuse))
        elif excuse:
            skip_files(tally, [path], excuse)
        else:
            tally.differ(path, "file", f"has {first.size:,} bytes against {second.size:,}")
    return pairs


def _side_files(side: Opened) -> dict[str, SourceFile]:
    """By their paths within the tag's folder or around it. Where both have a file of one name, the tag's has `./`."""
    checkpoint, found = side.checkpoint, dict[str, SourceFile]()
    read = {file.path for file in checkpoint.sources.files}
    for file in checkpoint.side_files:
        if file.path not in read:
            path = file.path.removeprefix(f"{checkpoint.tag}/")
            found[f"./{path}" if path in found else path] = file
    return found


def unread_optimizer_pairs(sides: tuple[Opened, Opened], read: Sequence[list[Span]], tally: Tally) -> list[Pair]:
    """Pair the stored tensors of optimizers that could not be read, if both sides have the same files and tensors.

    `read` has what was read from each side for the other comparisons.
    """
    unreadable = [side for side in sides if side.checkpoint.optimizer_problem]
    tally.notes += sorted({side.checkpoint.optimizer_problem or "" for side in unreadable})
    if all(map(_keeps_optimizer_as_values, unreadable)):
        return []
    first, second = (_unread_records(side, spans) for side, spans in zip(sides, read, strict=True))
    sizes = [{name: record.size for name, (_, record) in records.items()} for records in (first, second)]
    if len(unreadable) < 2 or not first or sizes[0] != sizes[1]:
        tally.skip(["optimizer"], "it cannot be read, and the two sides do not store it alike", tensor=True)
        return []
    tally.skip(["optimizer"], "it cannot be read, and only its tensors' bytes could be", tensor=False)
    pairs = []
    for name, size in sizes[0].items():
        one, two = (_bytes(file, record.offset, size) for file, record in (first[name], second[name]))
        pairs.append(Pair(name, "optimizer's bytes", (one, two), (size,)))
    return pairs


def _keeps_optimizer_as_values(side: Opened) -> bool:
    """A state dict's reader leaves an optimizer that it cannot read among the training state, under its own keys."""
    return any(saved.is_tensor and "optim" in key for key, saved in saved_values(side.checkpoint).items())


def _unread_records(side: Opened, spans: list[Span]) -> dict[str, tuple[int, Checksum]]:
    known, records = by_file(spans), {}
    for index, file in enumerate(side.checkpoint.sources.files):
        ranges, path = Spans(known[index]), file.path.removeprefix(f"{side.checkpoint.tag}/")
        for number, record in enumerate(file.checksums):
            if not ranges.within(record.offset, record.offset + record.size):
                records[f"{path}, tensor {number}"] = index, record
    return records
