"""The files beside two checkpoints, which `verify` compares byte for byte."""

import posixpath
import re
from collections.abc import Iterable

from shardflow.checking.opening import Opened
from shardflow.checking.pairing import Pair
from shardflow.checking.report import Tally
from shardflow.checkpoint.model import Role, SourceFile, Tensor
from shardflow.checkpoint.pieces import Whole
from shardflow.formats.registry import file_roles
from shardflow.formats.side_files import RANDOM_STATE_PATTERN

_STATE_FILE = re.compile(r".*\.(pt|pth|bin|pkl|ckpt|safetensors|npy|npz)")
#: Files that a conversion deals out or writes anew, and the Trainer's arguments, which name the run's own folders.
_MAY_DIFFER = re.compile(rf"{RANDOM_STATE_PATTERN}|adapter_model\.\w+|training_args\.bin")


def may_hold_tensors(path: str) -> bool:
    return bool(_STATE_FILE.fullmatch(path)) or file_roles().is_data(path)


def skip_files(tally: Tally, paths: Iterable[str], reason: str) -> None:
    for path in paths:
        tally.skip([path], reason, tensor=may_hold_tensors(path))


def _bytes(file: int, size: int) -> Tensor:
    return Tensor("", Role.OPAQUE, "uint8", (size,), Whole(file, 0))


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
                _bytes(side.checkpoint.sources.add_file(file), file.size)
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
    return found | {f"../{path}": file for path, file in checkpoint.outer_files.items()}
