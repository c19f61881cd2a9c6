"""Reads `torch_dist`, which is DCP with flat keys, a common state, and one of several optimizer formats."""

import functools
import math
import re
from collections.abc import Iterable
from typing import Any

from shardflow.checkpoint.account import REDUNDANT
from shardflow.checkpoint.model import Checkpoint, Role, SourceFile, Sources, Tensor
from shardflow.containers.dcp.archives import FOREIGN
from shardflow.containers.dcp.glance import glance
from shardflow.containers.dcp.metadata import METADATA, Item, Metadata
from shardflow.containers.dcp.reader import Archives, read_metadata
from shardflow.containers.read_errors import read_all
from shardflow.containers.torch_zip.reader import open_archives
from shardflow.errors import CheckpointError, IncompleteCheckpointError, UnsupportedError
from shardflow.formats.megatron.architecture import read_architecture
from shardflow.formats.megatron.buckets import MASTER, Bucket, Buffer, States, decode, joined_buffers
from shardflow.formats.megatron.discovery import BACKEND, COMMON, Files
from shardflow.formats.megatron.keys import EXTRA_STATE, Box, Shape
from shardflow.formats.megatron.module_order import Ranks
from shardflow.formats.megatron.proof import OptimizerError, Prover
from shardflow.formats.megatron.saved import Saved
from shardflow.formats.megatron.slicing import Flat
from shardflow.storage.base import Listing, Store
from shardflow.text import natural_key, some

_COMMON_KEY = "common_state/shard_0_1"
#: NeMo's wrapper around the model.
_WRAPPER = re.compile(r"^(?:module\.)+")
_OPTIMIZER = re.compile(r"(?:chained_[0-9]+\.)*optimizer\.")
_NAMED = re.compile(r"(?:chained_[0-9]+\.)*optimizer\.state\.([^.]+)\.(?:module\.)*(.+)")
_GROUP = r"(?:chained_([0-9]+)\.)?optimizer\.distributed\.dp_group_idx_([0-9]+)\."
_GROUP_START = re.compile(_GROUP)
_BUCKET = re.compile(_GROUP + r"gbuf_idx_([0-9]+)\.dtype_.*\.bucket_idx_([0-9]+)\.(\w+)")
_GROUP_OBJECT = re.compile(_GROUP + r"(\w+)/shard_0_1")
_RANDOM_STATE = re.compile(r"rng_state/shard_[0-9.]+_([0-9]+)\.([0-9]+)(\.[0-9]+)*")


def read_torch_dist(checkpoint: Checkpoint, root: Store, files: Files, weights_only: bool) -> Saved:
    """With `weights_only`, no header of the optimizer or of an opaque object is read."""
    own = [files.listing.files[name] for name in (METADATA, BACKEND)]
    checkpoint.sources.files += [SourceFile(file.path, file.size, file.version) for file in own]
    metadata = read_all(lambda file: read_metadata(root, file), own[:1], lambda file: root.url(file.path))[0]
    items = {
        key: item
        for key, item in metadata.items.items()
        if not weights_only or key == _COMMON_KEY or (item.dtype and not _OPTIMIZER.match(key))
    }
    # Under their modules' keys, the many opaque objects would read like weights.
    unopened = (EXTRA_STATE if EXTRA_STATE in key else key for key in metadata.items if key not in items)
    checkpoint.account.unopened = {key: bool(_OPTIMIZER.match(key)) for key in unopened}
    by_path = Listing({file.path: file for file in files.listing.files.values()})
    archives = Archives(root, by_path, Metadata(items), checkpoint.sources)
    objects = {key: _value(key, archives, checkpoint) for key, item in items.items() if not item.dtype}
    common = _common(checkpoint, root, files, objects.pop(_COMMON_KEY, None))
    saved = Saved(common, read_architecture(root, common.get("args"), files.side_files))
    _add_sizes(saved.architecture, metadata.items)
    if (common.get("content_metadata") or {}).get("singleton_local_shards"):
        raise UnsupportedError(f"{checkpoint.url} was saved with singleton_local_shards. Save it again without.")
    saved.objects = {_WRAPPER.sub("", key): value for key, value in objects.items() if not _OPTIMIZER.match(key)}
    for key in sorted((key for key in items if not _OPTIMIZER.match(key)), key=natural_key):
        if items[key].dtype:
            stored, name = archives.stored(key), _WRAPPER.sub("", key)
            saved.weights[name] = stored.named(name, Role.WEIGHT)
            checkpoint.account.hold({key: stored})
            checkpoint.account.rename(name, key)
    optimizer = {key: item for key, item in items.items() if _OPTIMIZER.match(key)}
    account = checkpoint.account
    account.hold({key: value for key, value in objects.items() if value != [None] and not _OPTIMIZER.match(key)})
    account.drop(filter(_GROUP_START.match, optimizer), REDUNDANT)
    account.drop((key for key in objects if not _OPTIMIZER.match(key)), "only Megatron can load it, on the same ranks")
    groups = [(match, value) for key, value in objects.items() if (match := _GROUP_OBJECT.fullmatch(key))]
    saved.optimizer = [common.get("optimizer"), *({m[3]: v[0]} for m, v in groups if m[3] != "param_state")]
    if any(map(_NAMED.fullmatch, optimizer)):
        saved.is_plain = any(".fp32_param." in key for key in optimizer)
        saved.find_states = functools.partial(_named_states, saved, optimizer, archives)
    elif optimizer:
        joined = {(int(m[1] or 0), int(m[2])): value[0] for m, value in groups if m[3] == "param_state"}
        saved.find_states = functools.partial(_bucket_states, saved, optimizer, archives, joined)
    return saved


def _value(key: str, archives: Archives, checkpoint: Checkpoint) -> Any:
    opened = archives.value(key)
    if opened.value is FOREIGN:
        raise CheckpointError(f"In {checkpoint.url}, {key} is damaged: torch.save did not write it.")
    checkpoint.pickle_protocol = max(checkpoint.pickle_protocol, opened.protocol)
    return opened.value


def looks_whole(root: Store, files: Files) -> bool:
    metadata = glance(root, files.listing.files[METADATA])
    if metadata and COMMON in files.listing.files:
        return bool(open_archives(root, [files.listing.files[COMMON]], Sources()))
    return metadata is not None and _COMMON_KEY in metadata.items


def _common(checkpoint: Checkpoint, root: Store, files: Files, stored: Any) -> dict[str, Any]:
    if stored is not None:
        return dict(stored[0])
    if COMMON not in files.listing.files:
        raise IncompleteCheckpointError(f"{checkpoint.url} has no {COMMON}. Copy it here, or pick another iteration.")
    archive = open_archives(root, [files.listing.files[COMMON]], checkpoint.sources)[0]
    checkpoint.pickle_protocol = max(checkpoint.pickle_protocol, archive.protocol)
    return dict(archive.value)


def _add_sizes(architecture: dict[str, Any], keys: Iterable[str]) -> None:
    """Where no settings were saved, the key of a random state still shows PP and TP."""
    if match := next(filter(None, map(_RANDOM_STATE.fullmatch, keys)), None):
        architecture.setdefault("pipeline_model_parallel_size", int(match[1]))
        architecture.setdefault("tensor_model_parallel_size", int(match[2]))


def _named_states(saved: Saved, items: dict[str, Item], archives: Archives, prover: Prover) -> States:
    states: States = {}
    for key, item in items.items():
        match = _NAMED.fullmatch(key)
        if not match or match[2] not in saved.weights or not item.dtype:
            raise OptimizerError(f"its {key} belongs to no weight")
        name, shape, chunks = match[2], saved.weights[match[2]].shape, archives.chunks(key)
        if item.shape == shape:
            boxes = {Box(name, corner, tensor.shape): tensor for corner, tensor in chunks}
        elif len(item.shape) == len(shape) + 1 and math.prod(item.shape) == math.prod(shape):
            boxes = _unflattened(name, shape, item.shape, chunks)
        else:
            raise OptimizerError(f"its {key} has the shape {list(item.shape)}, and the weight {list(shape)}")
        states.setdefault(MASTER if match[1] == "fp32_param" else match[1], {}).update(boxes)
    if keys := prover.mismatches(states.get(MASTER, {})):
        cause = ""
        if (saved.common.get("content_metadata") or {}).get("distrib_optim_sharding_type") == "fully_reshardable":
            cause = (
                ". Megatron-Core 0.15 to 0.19 saves corrupt fully_reshardable state when a buffer has several "
                "buckets, as with --overlap-grad-reduce or with tied embeddings in a pipeline"
            )
        raise OptimizerError(f"the masters of {some(keys, 3)} do not cast to the saved weights{cause}")
    return states


def _unflattened(name: str, shape: Shape, stored: Shape, chunks: list[tuple[Shape, Tensor]]) -> dict[Box, Tensor]:
    """`fully_sharded_model_space` stores a grid of blocks, with each block flattened along one more axis."""
    block = tuple(size // parts for size, parts in zip(shape, stored, strict=False))
    cells: dict[Shape, list[tuple[int, Tensor]]] = {}
    for corner, tensor in chunks:
        cells.setdefault(corner[:-1], []).append((corner[-1], tensor))
    return {
        Box(name, tuple(at * size for at, size in zip(cell, block, strict=True)), block): Flat(stored[-1], parts).cut(
            0, block
        )
        for cell, parts in cells.items()
    }


def _bucket_states(
    saved: Saved, items: dict[str, Item], archives: Archives, joined: dict[tuple[int, int], Any], prover: Prover
) -> States:
    found: dict[tuple[int, int, int], dict[int, Bucket]] = {}
    for key, item in items.items():
        if match := _BUCKET.fullmatch(key):
            buckets = found.setdefault((int(match[1] or 0), int(match[2]), int(match[3])), {})
            chunks = ((corner[0], tensor) for corner, tensor in archives.chunks(key))
            buckets.setdefault(int(match[4]), {})[match[5]] = Flat(item.shape[0], chunks)
        elif not _GROUP_OBJECT.fullmatch(key):
            raise OptimizerError(f"its {key} is in no known format")
    buffers = {at: Buffer([buckets[number] for number in sorted(buckets)]) for at, buckets in found.items()}
    for group, value in joined.items():
        buffers |= {(*group, number): buffer for number, buffer in enumerate(joined_buffers(value))}
    ranks = Ranks(saved.weights, saved.architecture, has_expert_optimizer=any(chained for chained, _, _ in buffers))
    return decode(buffers, ranks, prover)
