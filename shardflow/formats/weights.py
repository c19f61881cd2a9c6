"""Lays out an export: a state dict as safetensors or torch files, sharded and indexed as transformers does."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from shardflow.checkpoint.dtypes import CASTABLE
from shardflow.checkpoint.layout import LayoutBuilder
from shardflow.checkpoint.model import Checkpoint, Role, SourceFile, Tensor
from shardflow.checkpoint.values import as_json
from shardflow.errors import CheckpointError
from shardflow.formats.options import Export
from shardflow.formats.outline import Outline
from shardflow.formats.safetensors import Item, add_safetensors
from shardflow.formats.side_files import MODEL_FILES
from shardflow.formats.torch_archive.writer import NewStorage, add_archive, pickle_archive
from shardflow.storage.base import Store
from shardflow.text import counted, decode_text, some

FILE_NAMES = {"safetensors": ("model", ".safetensors"), "torch": ("pytorch_model", ".bin")}
PARAM_GROUPS_VERSION = 1
_SHARD = r"(-\d+-of-\d+)?"
_OWN_PATHS = (
    rf"((model|optimizer/optimizer){_SHARD}\.safetensors|pytorch_model{_SHARD}\.bin)(\.index\.json)?"
    r"|optimizer/param_groups\.json"
)
_OUTPUT_HEAD = re.compile(r"(.+\.)?(lm_head|embed_out)\.weight")


def lay_out_export(checkpoint: Checkpoint, options: Export, root: Store, storage_options: Mapping[str, Any]) -> Outline:
    if options.with_optimizer:
        checkpoint.require_optimizer()
    tensors = _select(checkpoint, options.trainable_only)
    builder = LayoutBuilder(checkpoint.sources, checkpoint.tensors.values())
    outline = Outline(builder.layout, "", "", _OWN_PATHS, ("optimizer",))
    config = _add_model_files(
        checkpoint, builder, options.dtype, lambda file: root.read(file, 0, file.size), outline.notes
    )

    # Names that share their data stay together: torch files store it once.
    families: dict[str, list[Item]] = {}
    for name, tensor in tensors.items():
        dtype = options.dtype if tensor.dtype in CASTABLE else None
        families[name] = [_item(checkpoint, builder, name, tensor, dtype)]
    for alias, name in checkpoint.aliases.items():
        if name not in families:
            continue
        if options.format == "safetensors" and config.get("tie_word_embeddings") is True and _is_head(alias, name):
            outline.notes.append(f"{alias} is left out: config.json ties it to {name}.")
        else:
            families[name].append(families[name][0]._replace(key=alias))
    _add_shards(builder, options.format, *FILE_NAMES[options.format], list(families.values()), options.max_shard_size)

    if options.with_optimizer:
        _add_optimizer(checkpoint, builder, options.max_shard_size)
    if padded := [name for name in checkpoint.unpadded_rows if name in tensors]:
        outline.notes.append(f"Vocabulary padding is removed from {some(padded)}.")
    if differing := [name for name in checkpoint.differing if name in tensors]:
        outline.notes.append(f"These differ by rank, and rank 0's are exported: {some(differing)}.")
    outline.summary = f"{counted(sum(map(len, families.values())), 'tensor')} as {options.format}"
    outline.summary += " with the optimizer's state" if options.with_optimizer else ""
    return outline


def _select(checkpoint: Checkpoint, trainable_only: bool) -> dict[str, Tensor]:
    checkpoint.require_masters()
    tensors = checkpoint.state_dict()
    if trainable_only:
        if not checkpoint.groups:
            checkpoint.require_optimizer()
        trained = {name for group in checkpoint.groups for name in group.names}
        tensors = {name: tensor for name, tensor in tensors.items() if name in trained}
    if not tensors:
        raise CheckpointError(f"{checkpoint.url} holds no {'trainable ' * trainable_only}weights to export.")
    return tensors


def _is_head(alias: str, name: str) -> bool:
    return bool(_OUTPUT_HEAD.fullmatch(alias)) and not _OUTPUT_HEAD.fullmatch(name)


def _item(checkpoint: Checkpoint, builder: LayoutBuilder, key: str, tensor: Tensor, dtype: str | None) -> Item:
    shape = checkpoint.unpadded_shape(tensor)
    count = tensor.numel if shape == tensor.shape else tensor.numel // tensor.shape[0] * shape[0]
    return Item(key, shape, builder.whole(tensor, dtype, count))


def _add_model_files(
    checkpoint: Checkpoint,
    builder: LayoutBuilder,
    dtype: str | None,
    read_file: Callable[[SourceFile], bytes],
    notes: list[str],
) -> Mapping[str, Any]:
    """Bring the config and tokenizer along, and return the config."""
    # Of two with one name, the tag folder's is listed later and wins.
    by_name = {f.path.rpartition("/")[2]: f for f in checkpoint.side_files if f.path.count("/") < 2}
    config: dict[str, Any] = {}
    for name, file in by_name.items():
        if name == "config.json":
            config = _parse_config(read_file(file))
            stale = [key for key in ("dtype", "torch_dtype") if dtype and config.get(key, dtype) != dtype]
            if stale:  # transformers casts the weights to this type as it loads them.
                config |= dict.fromkeys(stale, dtype)
                builder.add_file(name, _json(config))
                notes.append(f"config.json now gives {dtype} as the model's type.")
                continue
        if MODEL_FILES.fullmatch(name):
            builder.copy_file(name, file)
    return config


def _parse_config(data: bytes) -> dict[str, Any]:
    try:
        config = json.loads(decode_text(data))
    except ValueError:
        return {}  # It is copied as it is, and declares no tie.
    return config if isinstance(config, dict) else {}


def _add_optimizer(checkpoint: Checkpoint, builder: LayoutBuilder, max_shard_size: int) -> None:
    states = [
        [_item(checkpoint, builder, f"{tensor.state}/{tensor.name}", tensor, None)]
        for tensor in checkpoint.with_role(Role.STATE)
    ]
    if states:
        _add_shards(builder, "safetensors", "optimizer/optimizer", ".safetensors", states, max_shard_size)
    groups = [{**(group.settings or {}), "params": group.names} for group in checkpoint.groups]
    document = {"format_version": PARAM_GROUPS_VERSION, "param_groups": groups, "state": checkpoint.scalars}
    builder.add_file("optimizer/param_groups.json", _json(as_json(document)))


def _add_shards(
    builder: LayoutBuilder, format: str, stem: str, suffix: str, families: list[list[Item]], max_size: int
) -> None:
    if format == "safetensors":  # It cannot share data, so each name is a tensor of its own.
        families = [[item] for family in families for item in family]
    shards: list[list[Item]] = []
    room = total = 0
    for family in families:
        size = builder.size_of(family[0].region)
        if not shards or size > room:
            shards.append([])
            room = max_size
        shards[-1] += family
        room, total = room - size, total + size
    add = add_safetensors if format == "safetensors" else _add_torch
    is_model = "/" not in stem
    if len(shards) == 1:
        add(builder, stem + suffix, shards[0], is_model)
        return
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        path = f"{stem}-{number:05d}-of-{len(shards):05d}{suffix}"
        add(builder, path, shard, False)
        weight_map |= {item.key: path.rpartition("/")[2] for item in shard}
    index = {"metadata": {"total_size": total}, "weight_map": dict(sorted(weight_map.items()))}
    builder.add_file(f"{stem}{suffix}.index.json", _json(index), entry_point=is_model)


def _add_torch(builder: LayoutBuilder, path: str, items: Sequence[Item], entry_point: bool) -> None:
    storages = {item.region: NewStorage(builder.dtype_of(item.region), item.region) for item in items}
    state_dict = {item.key: storages[item.region].tensor(item.shape) for item in items}
    add_archive(builder, path, pickle_archive(builder, state_dict), entry_point)


def _json(document: Any) -> bytes:
    return json.dumps(document, indent=2).encode() + b"\n"
