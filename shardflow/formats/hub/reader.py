"""Reads safetensors and `torch.save` files, single or sharded, and the optimizer that lies beside them."""

import contextlib
import json
import posixpath
from collections.abc import Mapping
from typing import Any

from shardflow.checkpoint.leaves import Leaf, Leaves
from shardflow.checkpoint.model import Checkpoint, SourceFile, Sources
from shardflow.checkpoint.rank_files import parse_rank_file
from shardflow.checkpoint.values import Record, as_view, type_name
from shardflow.containers.read_errors import read_all, refuse
from shardflow.containers.safetensors.reader import read_json, read_safetensors
from shardflow.containers.stored import add_leaves
from shardflow.containers.torch_zip.directory import HeaderReader
from shardflow.containers.torch_zip.reader import read_archive
from shardflow.errors import CheckpointError, IncompleteCheckpointError, UnsupportedError
from shardflow.findings import Code
from shardflow.formats.hub import discovery
from shardflow.formats.hub.discovery import INDEX, Found
from shardflow.formats.hub.single_shards import single_shard
from shardflow.formats.state_dict.optimizer import read_optimizer
from shardflow.formats.state_dict.param_groups import GivenGroups
from shardflow.formats.state_dict.roles import add_model
from shardflow.formats.state_dict.state import sort_state
from shardflow.options.formats import Reading
from shardflow.storage.base import Entry, Listing, Store, is_inside
from shardflow.text import natural_key, some

_OPTIMIZER_FOLDER = "optimizer"
_OPTIMIZER_FILES = discovery.FileSet("safetensors", "optimizer", "safetensors")
_PARAM_GROUPS = "param_groups.json"
_NEWEST_PARAM_GROUPS_VERSION = 1
_TRAINER_OPTIMIZERS = ("optimizer.pt", "optimizer.bin")
_UNREADABLE = "the optimizer cannot be read as it was saved"
_MODEL_PARALLEL = tuple(f"{kind}_model_parallel_size" for kind in ("tensor", "pipeline", "expert"))


def read_checkpoint(root: Store, found: Found, format: str, reading: Reading, given: GivenGroups | None) -> Checkpoint:
    checkpoint = Checkpoint(format=format, url=root.url(found.tag), tag=found.tag, sources=Sources(), native=None)
    checkpoint.warnings += found.warnings
    checkpoint.has_model_order = format != "safetensors"  # Its order is that of its bytes.
    leaves = _read_set(checkpoint, root, found.listing, found.entry, format)
    if format == "safetensors" and reading.source_model_prefix is None:  # It has no nesting to sort.
        checkpoint.module, has_optimizer = {key: leaf.value for key, leaf in leaves.items()}, False
        checkpoint.account.hold(checkpoint.module)
    else:
        has_optimizer = sort_state(checkpoint, leaves, reading, given)
    if sizes := [key for key in _MODEL_PARALLEL if checkpoint.architecture.get(key) not in (None, 0, 1)]:
        raise single_shard(root.url(found.entry), f"its args give a {sizes[0]} of {checkpoint.architecture[sizes[0]]}")
    if not found.tag and not has_optimizer:
        if _OPTIMIZER_FOLDER in found.listing.folders:
            _read_exported_optimizer(checkpoint, root)
        elif beside := [found.listing.files[name] for name in _TRAINER_OPTIMIZERS if name in found.listing.files]:
            _read_trainer_optimizer(checkpoint, root, beside[0], given)
    add_model(checkpoint, reading, root, {}, given)
    checkpoint.side_files = [SourceFile(file.path, file.size, file.version) for file in found.side_files]
    return checkpoint


def _read_set(checkpoint: Checkpoint, root: Store, listing: Listing, entry: str, format: str) -> Leaves:
    """Read the file `entry`, or the shards that it indexes. A shard is read with all the others."""
    first, weight_map = listing.files[entry], None
    folder, names = posixpath.dirname(first.path), [entry]
    if entry.endswith(INDEX):
        (weight_map,) = read_all(lambda file: _read_index(root, file), [first], lambda file: root.url(file.path))
        checkpoint.sources.add_file(SourceFile(first.path, first.size, first.version))
        names = sorted(set(weight_map.values()), key=natural_key)
    elif (shard := discovery.shard_number(entry)) and shard[1] > 1:
        names = _series(root, listing, entry)
    elif not folder:
        _refuse_indexed(root, listing, entry)
    files = {name: listing.files.get(name) or root.stat(posixpath.join(folder, name)) for name in names}
    missing = [
        f"{root.url(posixpath.join(folder, name))} is missing. {entry} says that it holds "
        f"{some((key for key, shard in (weight_map or {}).items() if shard == name), 3)}."
        for name, file in files.items()
        if file is None
    ]
    present = [(f, checkpoint.sources.add_file(SourceFile(f.path, f.size, f.version))) for f in files.values() if f]
    read = _read_safetensors if format == "safetensors" else _read_torch
    shards = read_all(lambda item: read(checkpoint, root, *item), present, lambda item: root.url(item[0].path), missing)
    return _join(checkpoint, dict(zip(names, shards, strict=True)), entry, weight_map)


def _refuse_indexed(root: Store, listing: Listing, name: str) -> None:
    """Refuse a file that an index beside it lists as one of several, whatever the file is called."""
    for index in (file for other, file in listing.files.items() if other.endswith(INDEX) and other != name + INDEX):
        shards: set[str] = set()
        with contextlib.suppress(CheckpointError):  # A damaged index says nothing about this file.
            shards = set(_read_index(root, index).values())
        if name in shards and len(shards) > 1:
            raise single_shard(root.url(name), f"{index.name} lists it among {len(shards)} files")


def _read_index(root: Store, file: Entry) -> dict[str, str]:
    document = read_json(root, file)
    weight_map = document.get("weight_map") if isinstance(document, dict) else None
    if not isinstance(weight_map, dict) or not weight_map or not all(isinstance(v, str) for v in weight_map.values()):
        raise CheckpointError("it has no weight_map from tensors' names to files")
    shards = {key: name.removeprefix("./") for key, name in weight_map.items()}
    if outside := {name for name in set(shards.values()) if not is_inside(name) or not name.isprintable()}:
        raise CheckpointError(f"it names files outside its folder: {some(map(ascii, sorted(outside)))}")
    return shards


def _series(root: Store, listing: Listing, first: str) -> list[str]:
    """Return the names of shards that have no index, and refuse them unless their numbers show a whole set."""
    names = sorted((n for n in listing.files if discovery.set_of(n) == discovery.set_of(first)), key=natural_key)
    numbers = [discovery.shard_number(name) or (0, 0) for name in names]
    start, count = min(numbers[0][0], 1), numbers[0][1]
    if numbers != [(number, count) for number in range(start, start + count)]:
        only_fewer = len(names) < count and all(total == count for _, total in numbers)
        raise (IncompleteCheckpointError if only_fewer else CheckpointError)(
            f"{root.url(posixpath.dirname(listing.files[first].path))} has no index, and its shards are not the "
            f"{count} of one save: {some(names)}.\nCopy the missing files here, or move an older save's away."
        )
    return names


def _read_safetensors(checkpoint: Checkpoint, root: Store, file: Entry, index: int) -> Leaves:
    tensors, metadata = read_safetensors(root, file, index)
    corners = json.loads(metadata.get("DCP_SHARDING_INFO", "{}"))
    if corners and (file.name.startswith("shard-") or any(any(info["saved_offsets"]) for info in corners.values())):
        raise UnsupportedError(
            "it holds one rank's pieces of tensors, as DCP's HuggingFaceStorageWriter saves them; "
            "give the folder that holds every rank's shard-*.safetensors"
        )
    return {name: Leaf((name,), tensor) for name, tensor in tensors.items()}


def _read_torch(checkpoint: Checkpoint, root: Store, file: Entry, index: int) -> Leaves:
    archive = read_archive(HeaderReader(root, file), file.size, checkpoint.sources.files[index], index)
    value = archive.value
    checkpoint.pickle_protocol = max(checkpoint.pickle_protocol, archive.protocol)
    if parse_rank_file(f"{archive.saved_as}.pt"):
        raise CheckpointError(f"it is DeepSpeed's {archive.saved_as}.pt, a part of a checkpoint; give its folder")
    if isinstance(value, Record) and not as_view(value):
        raise UnsupportedError(f"it holds a whole {type_name(value)}; load it and save its state_dict()")
    leaves: Leaves = {}
    add_leaves(leaves, () if isinstance(value, dict) else (posixpath.splitext(file.name)[0],), value)
    return leaves


def _join(
    checkpoint: Checkpoint, shards: Mapping[str, Leaves], entry: str, weight_map: Mapping[str, str] | None
) -> Leaves:
    leaves: Leaves = {}
    homes: dict[str, str] = {}
    findings = []
    for name, shard in shards.items():
        for key in shard:
            if homes.setdefault(key, name) != name:
                findings.append(f"In {checkpoint.url}, {key} is in both {homes[key]} and {name}.")
        leaves |= shard
    for key, name in (weight_map or {}).items():
        if key not in shards[name] and not any(leaf.path[0] == key for leaf in shards[name].values()):
            findings.append(f"In {checkpoint.url}, {entry} puts {key} in {name}, which does not hold it.")
    refuse(findings, "The files come from different saves. Restore them from one.", code=Code.MIXED)
    if weight_map and (unlisted := [key for key, leaf in leaves.items() if leaf.path[0] not in weight_map]):
        checkpoint.warnings.append(f"{entry} does not list {some(unlisted)}. They are read all the same.")
    return leaves


def _read_trainer_optimizer(checkpoint: Checkpoint, root: Store, file: Entry, given: GivenGroups | None) -> None:
    """Read the optimizer file of the transformers Trainer or accelerate. A fault in it leaves the weights usable."""
    index = checkpoint.sources.add_file(SourceFile(file.path, file.size, file.version))
    try:
        (leaves,) = read_all(lambda f: _read_torch(checkpoint, root, f, index), [file], lambda f: root.url(f.path))
    except CheckpointError as error:
        checkpoint.optimizer_problem = str(error)
        checkpoint.account.drop_file(file.path, _UNREADABLE)
        return
    _add_optimizer(checkpoint, file.name, {key: leaf.value for key, leaf in leaves.items()}, given)


def _add_optimizer(checkpoint: Checkpoint, file: str, saved: Mapping[str, Any], given: GivenGroups | None) -> None:
    checkpoint.account.hold({f"{file}:{key}": value for key, value in saved.items()})
    if not read_optimizer(checkpoint, saved, given):
        checkpoint.account.drop((f"{file}:{key}" for key in saved), _UNREADABLE)


def _read_exported_optimizer(checkpoint: Checkpoint, root: Store) -> None:
    listing = root.list_folder(_OPTIMIZER_FOLDER)
    has_states = any(discovery.set_of(name) == _OPTIMIZER_FILES for name in listing.files)
    file = listing.files.get(_PARAM_GROUPS)
    if file is None:
        if has_states:
            checkpoint.optimizer_problem = f"{root.url(_OPTIMIZER_FOLDER)} lacks its {_PARAM_GROUPS}."
        return
    (saved,) = read_all(lambda file: _read_param_groups(root, file), [file], lambda file: root.url(file.path))
    checkpoint.sources.add_file(SourceFile(file.path, file.size, file.version))
    if has_states:
        entry = discovery.entry_of(listing, _OPTIMIZER_FILES)
        for key, leaf in _read_set(checkpoint, root, listing, entry, "safetensors").items():
            state, _, name = key.partition("/")
            saved[f"state.{name}.{state}"] = leaf.value
    elif any(key.startswith("state.") for key in saved):
        raise CheckpointError(
            f"{root.url(file.path)} counts optimizer steps, but {_OPTIMIZER_FILES.name} is missing beside it.\n"
            f"Copy it here, or remove the folder {_OPTIMIZER_FOLDER} to read the weights alone."
        )
    _add_optimizer(checkpoint, _OPTIMIZER_FOLDER, saved, None)


def _read_param_groups(root: Store, file: Entry) -> dict[str, Any]:
    """Return the content of `param_groups.json` under the dotted keys of an optimizer's state dict."""
    document = read_json(root, file)
    if document["format_version"] > _NEWEST_PARAM_GROUPS_VERSION:
        raise CheckpointError(f"it has format version {document['format_version']}; upgrade shardflow to read it")
    saved = {}
    for index, group in enumerate(document["param_groups"]):
        for key, value in group.items():
            saved[f"param_groups.{index}.{key}"] = tuple(value) if key == "betas" else value
    for name, scalars in document["state"].items():
        saved |= {f"state.{name}.{key}": value for key, value in scalars.items()}
    return saved
