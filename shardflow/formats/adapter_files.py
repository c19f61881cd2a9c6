"""Writes LoRA adapters in PEFT's files, which go beside a result of any format."""

import posixpath
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from shardflow.checkpoint.layout import LayoutBuilder
from shardflow.checkpoint.model import Tensor
from shardflow.checkpoint.output import Output
from shardflow.containers.safetensors.writer import Item, add_safetensors
from shardflow.text import counted

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


@dataclass
class Adapter:
    """`folder` is relative to the checkpoint's root. `tensors` has the keys of PEFT's file."""

    folder: str
    config: bytes
    tensors: dict[str, Tensor] = field(default_factory=dict)


def add_adapters(
    output: Output, builder: LayoutBuilder, adapters: Sequence[Adapter], dtype_of: Callable[[Tensor], str]
) -> None:
    for adapter in adapters:
        items = [
            Item(key, tensor.shape, builder.whole(tensor, dtype_of(tensor))) for key, tensor in adapter.tensors.items()
        ]
        path, config = (posixpath.join(adapter.folder, name) for name in (WEIGHTS, CONFIG))
        add_safetensors(builder, path, items, True)
        if all(file.path != config for file in builder.layout.files):
            builder.add_file(config, adapter.config)
        output.notes.append(f"{path} is built from the checkpoint, for PEFT: {counted(len(items), 'tensor')}.")
