"""Lays out an export: a state dict as safetensors or torch files, sharded and indexed as transformers does."""

import re
from collections.abc import Sequence

from shardflow.checkpoint.layout import LayoutBuilder
from shardflow.checkpoint.model import Checkpoint, Role
from shardflow.checkpoint.output import Output
from shardflow.checkpoint.values import as_json
from shardflow.containers.safetensors.writer import Item, add_safetensors
from shardflow.containers.torch_zip.writer import NewStorage, add_archive, pickle_archive
from shardflow.formats.adapter_files import add_adapters
from shardflow.formats.hub.config_and_tokenizer import (
    CONFIG,
    add_files,
    add_model_files,
    as_json_file,
    files_beside,
    read_tokenizer,
)
from shardflow.formats.options import WriteOptions
from shardflow.options.formats import Export
from shardflow.text import counted

FILE_NAMES = {"safetensors": ("model", ".safetensors"), "torch": ("pytorch_model", ".bin")}
PARAM_GROUPS_VERSION = 1
_OUTPUT_HEAD = re.compile(r"(.+\.)?(lm_head|embed_out)\.weight")


def lay_out_export(model: Checkpoint, given: WriteOptions[Export]) -> Output:
    options = given.target
    builder = LayoutBuilder(model.sources, model.tensors.values())
    output = Output(builder.layout, "", "")
    beside = files_beside(model)
    if given.adapters:  # With a config.json there, transformers would take the folder for the base model.
        beside.pop(CONFIG, None)
    tokenizer = (url, read_tokenizer(url, given.storage_options)) if (url := options.tokenizer) else None
    config = add_model_files(builder, given.root, beside, given.config, options.dtype, tokenizer, output.notes)
    written = {file.path for file in builder.layout.files}
    add_files(builder, {path: file for path, file in given.library_files.items() if path not in written})

    # Names that share their data stay together: torch files store it once.
    families: dict[str, list[Item]] = {}
    for name, tensor in model.state_dict().items():
        families[name] = [Item(name, tensor.shape, builder.whole(tensor, given.dtype_of(tensor)))]
    for alias, name in model.aliases.items():
        if options.format == "safetensors" and config.get("tie_word_embeddings") is True and _is_head(alias, name):
            output.notes.append(f"{alias} is left out: config.json ties it to {name}.")
        else:
            families[name].append(families[name][0]._replace(key=alias))
    stem, suffix = FILE_NAMES[options.format]
    stem = "diffusion_pytorch_model" if given.is_diffusers else stem
    _add_shards(builder, options.format, stem, suffix, list(families.values()), options.max_shard_size)
    add_adapters(output, builder, given.adapters, given.dtype_of)

    if options.with_optimizer:
        _add_optimizer(model, builder, options.max_shard_size)
    output.summary = f"{counted(sum(map(len, families.values())), 'tensor')} as {options.format}"
    output.summary += f" for {config['architectures'][0]}" if options.hf and config.get("architectures") else ""
    output.summary += " with the optimizer's state" if options.with_optimizer else ""
    return output


def _is_head(alias: str, name: str) -> bool:
    return bool(_OUTPUT_HEAD.fullmatch(alias)) and not _OUTPUT_HEAD.fullmatch(name)


def _add_optimizer(checkpoint: Checkpoint, builder: LayoutBuilder, max_shard_size: int) -> None:
    states = [
        [Item(f"{tensor.state}/{tensor.name}", tensor.shape, builder.whole(tensor))]
        for tensor in checkpoint.with_role(Role.STATE)
    ]
    if states:
        _add_shards(builder, "safetensors", "optimizer/optimizer", ".safetensors", states, max_shard_size)
    groups = [{**(group.settings or {}), "params": group.names} for group in checkpoint.groups]
    document = {"format_version": PARAM_GROUPS_VERSION, "param_groups": groups, "state": checkpoint.scalars}
    builder.add_file("optimizer/param_groups.json", as_json_file(as_json(document)))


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
    builder.add_file(f"{stem}{suffix}.index.json", as_json_file(index), entry_point=is_model)


def _add_torch(builder: LayoutBuilder, path: str, items: Sequence[Item], entry_point: bool) -> None:
    storages = {item.region: NewStorage(builder.dtype_of(item.region), item.region) for item in items}
    state_dict = {item.key: storages[item.region].tensor(item.shape) for item in items}
    add_archive(builder, path, pickle_archive(builder, state_dict), entry_point)
