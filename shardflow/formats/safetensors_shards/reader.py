"""Joins the shards' boxes into whole tensors. A tensor's shape is not recorded, so it is that of its boxes together."""

import math
from collections import defaultdict
from typing import NamedTuple

from shardflow.checkpoint.model import Checkpoint, Role, SourceFile, Sources
from shardflow.checkpoint.tiling import assemble
from shardflow.checkpoint.topology import Topology
from shardflow.checkpoint.values import as_shape
from shardflow.containers.read_errors import read_all, refuse
from shardflow.containers.safetensors.reader import parse_json, read_safetensors
from shardflow.containers.stored import Stored, check_tensor
from shardflow.errors import CheckpointError, IncompleteCheckpointError
from shardflow.findings import Code
from shardflow.formats.options import ReadOptions
from shardflow.formats.safetensors_shards import completeness
from shardflow.formats.safetensors_shards.discovery import SHARD, describe
from shardflow.formats.state_dict.roles import add_model
from shardflow.storage.base import Entry, Listing, Store
from shardflow.text import natural_key, some

_ONE_SAVE = "Move the files of all but one save away."


class _Box(NamedTuple):
    corner: tuple[int, ...]
    stored: Stored
    file: str


def read_checkpoint(root: Store, listing: Listing, options: ReadOptions) -> Checkpoint:
    numbers = {name: tuple(map(int, m.groups())) for name in sorted(listing.files) if (m := SHARD.fullmatch(name))}
    ranks, parts, counts = (set(column) for column in zip(*numbers.values(), strict=True))
    if len(counts) > 1:
        refuse([f"{root.url()} holds shards for models of {some(sorted(counts))} files."], _ONE_SAVE, code=Code.MIXED)
    files = [listing.files[name] for name in numbers]
    sources = Sources([SourceFile(file.path, file.size, file.version) for file in files])
    checkpoint = Checkpoint(format="safetensors_shards", url=root.url(), sources=sources, native=None)
    checkpoint.topology, checkpoint.has_model_order = Topology(dp=max(*ranks, 1)), False
    boxes: dict[str, list[_Box]] = defaultdict(list)
    for own in read_all(lambda at: _read(root, files[at], at), range(len(files)), lambda at: root.url(files[at].path)):
        for name, box in own.items():
            boxes[name].append(box)
    shapes = {name: _bounds(checkpoint.url, name, boxes[name]) for name in sorted(boxes, key=natural_key)}

    described = describe(root, listing)
    holed = [name for name, shape in shapes.items() if _size(boxes[name]) < math.prod(shape)]
    faults = [f"the pieces of {some(holed, 3)} leave gaps"] if holed else []
    faults += [f"no rank has a part of model-{n:05d}" for n in range(1, max(counts) + 1) if n not in parts]
    faults += completeness.faults(shapes, described)
    gaps = [f"shard-{rank:05d}" for rank in range(1, max(ranks)) if rank not in ranks]
    if faults:
        suspects = some(gaps) or f"a file of shard-{max(ranks) + 1:05d}, or of another rank,"
        remedy = f"It seems that {suspects} is missing. Copy every rank's files here."
        refuse([f"{root.url()} is incomplete: {some(faults, 4)}."], remedy, IncompleteCheckpointError, Code.MISSING)
    cut_by_all = [name for name, held in boxes.items() if len(held) == len(ranks) > 1]
    checkpoint.warnings += completeness.doubts(checkpoint.url, shapes, described, cut_by_all, gaps)

    for name, shape in shapes.items():
        whole = assemble(shape, [(box.corner, box.stored.named(name, Role.OPAQUE)) for box in boxes[name]])
        checkpoint.module[name] = Stored(whole.dtype, shape, whole.pieces, (whole.dtype, shape, whole.pieces))
    checkpoint.account.hold(checkpoint.module)
    add_model(checkpoint, options.reading, root, {}, None)
    checkpoint.side_files = [SourceFile(file.path, file.size, file.version) for file in described.side_files]
    return checkpoint


def _read(root: Store, file: Entry, index: int) -> dict[str, _Box]:
    tensors, metadata = read_safetensors(root, file, index)
    places = parse_json(metadata.get("DCP_SHARDING_INFO", "{}"))
    boxes = {}
    for name, stored in tensors.items():
        corner = as_shape(places.get(name, {}).get("saved_offsets"))
        if corner is None or len(corner) != len(stored.shape):
            raise CheckpointError(f"its DCP_SHARDING_INFO does not say where its piece of {name} lies")
        boxes[name] = _Box(corner, stored, file.name)
    return boxes


def _size(boxes: list[_Box]) -> int:
    return sum(math.prod(box.stored.shape) for box in boxes)


def _bounds(url: str, name: str, boxes: list[_Box]) -> tuple[int, ...]:
    """The writer saves a replicated box in one file only, so a second copy is a repeated rank or another save's."""
    holders: dict[tuple[int, ...], str] = {}
    for box in boxes:
        if 0 not in box.stored.shape and holders.setdefault(box.corner, box.file) != box.file:
            message = f"In {url}, {holders[box.corner]} and {box.file} hold the same piece of {name}."
            refuse([message], _ONE_SAVE, code=Code.MIXED)
    ends = ([start + size for start, size in zip(box.corner, box.stored.shape, strict=True)] for box in boxes)
    shape = tuple(map(max, zip(*ends, strict=True)))
    check_tensor(name, shape)
    return shape
