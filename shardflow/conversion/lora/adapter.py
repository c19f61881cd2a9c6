"""Sorts a checkpoint's tensors into one adapter's LoRA layers, its whole tensors, and the base's tensors.

All of them get the names that the model has without PEFT, such as `model.layers.0.self_attn.q_proj.weight`.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from shardflow.checkpoint.dtypes import CASTABLE
from shardflow.checkpoint.model import Checkpoint, Tensor
from shardflow.conversion import lora_adapters
from shardflow.conversion.casts import named_tensors
from shardflow.conversion.lora.settings import Settings, read_settings, refuse_other_kind, settings_data
from shardflow.errors import CheckpointError, UnsupportedError
from shardflow.formats.adapter_files import CONFIG
from shardflow.storage.base import Store
from shardflow.text import some
from shardflow.transforms.renaming import unpadded

#: While training, the adapter's name follows the kind. PEFT's files leave it out.
_PART = re.compile(
    r"(?P<module>.+)\.(?P<kind>lora_(?:embedding_)?[AB]|lora_magnitude_vector|modules_to_save)"
    r"(?:\.(?!(?:weight|bias)$)(?P<adapter>[^.]+))?(?P<rest>\..+)?"
)
_OTHER_KIND = re.compile(r"(^|\.)(lora_|trainable_tokens_|token_adapter\.)")
_WRAPPER = re.compile(r"\.(base_layer|original_module)(?=\.)")


class Layer(NamedTuple):
    """A module's LoRA tensors. `down` is PEFT's A, `up` its B, and `magnitude` is DoRA's."""

    down: Tensor
    up: Tensor
    magnitude: Tensor | None
    bias: Tensor | None
    is_embedding: bool
    scale: float

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in (self.down, self.up, self.magnitude, self.bias) if tensor]


@dataclass
class Adapter:
    settings: Settings
    #: By module.
    layers: dict[str, Layer]
    #: The trained copies of `modules_to_save`.
    saved: dict[str, Tensor]
    #: The other tensors that PEFT's file has or would have: trained biases and resized embeddings.
    trained: dict[str, Tensor]
    #: What else the checkpoint holds of the model. `trained` is among these, except what only PEFT's file has.
    model: dict[str, Tensor]
    holds_base: bool
    #: The tensors of the checkpoint's other adapters.
    others: list[Tensor]
    #: The untrained originals of `modules_to_save`.
    originals: list[Tensor]


def find_adapter(checkpoint: Checkpoint, root: Store, config: bytes | None) -> Adapter:
    """Of several adapters, the one called `default` is taken. `config` is the user's, in place of the checkpoint's."""
    parts: dict[str, dict[tuple[str, str], Tensor]] = {}
    model: dict[str, Tensor] = {}
    originals = []
    for name, stored in named_tensors(checkpoint).items():
        tensor, bare = unpadded(checkpoint, stored), lora_adapters.under_prefix(name).removeprefix(lora_adapters.PREFIX)
        if match := _PART.fullmatch(bare):
            parts.setdefault(match["adapter"] or "", {})[match["module"], match["kind"] + (match["rest"] or "")] = (
                tensor
            )
        elif ".original_module." in bare:
            model.setdefault(_WRAPPER.sub("", bare), tensor)
            originals.append(tensor)
        else:
            model[_WRAPPER.sub("", bare)] = tensor
    names = [name for name, held in parts.items() if any(kind.startswith("lora_") for _, kind in held)]
    chosen = names[0] if len(names) == 1 else "default"
    found = lora_adapters.with_config(checkpoint, root, chosen or "default", True, config or checkpoint.adapter_config)
    where = f"The {CONFIG} of {checkpoint.url}"
    if found:
        refuse_other_kind(settings_data(found.config, where), where)
    if not names:
        raise CheckpointError(
            f"{checkpoint.url} holds no LoRA tensors. Give the adapter as SRC, and its base as --base."
        )
    if chosen not in names:
        raise UnsupportedError(
            f"{checkpoint.url} holds the adapters {some(names)}, and none is called default.\n"
            "Export it without --merge-lora, and merge the folder of the one that you want."
        )
    if found is None:
        raise CheckpointError(
            f"{checkpoint.url} has no {CONFIG}, which alone records lora_alpha. Give the run's with --model-config."
        )
    settings = read_settings(found.config, where)
    _refuse_unknown(checkpoint, [tensor for name, tensor in model.items() if _OTHER_KIND.search(name)])

    own = parts.pop(chosen)
    saved = {
        module + kind.removeprefix("modules_to_save"): own.pop((module, kind))
        for module, kind in list(own)
        if kind.startswith("modules_to_save")
    }
    layers = _layers(checkpoint, own, settings)
    weights = [f"{module}.weight" for module in layers]
    # PEFT's file holds the weights of the embeddings that it adapts, and no others.
    holds_base = all(name in model for name in weights) and bool(chosen or not all(map(is_embedding, weights)))
    if chosen or holds_base:
        trained = _trained(checkpoint, model, layers, settings)
        beside = lora_adapters.saved_embeddings(checkpoint, root, found.folder) if chosen and not holds_base else {}
        for key, tensor in beside.items():
            name = _WRAPPER.sub("", key.removeprefix(lora_adapters.PREFIX))
            if name not in saved:
                trained[name] = model.get(name, tensor)
    else:
        saved = {name: tensor for name, tensor in model.items() if settings.saves(name)} | saved
        trained = {name: tensor for name, tensor in model.items() if name not in saved}
    others = [tensor for held in parts.values() for tensor in held.values()]
    originals += [model[name] for name in saved.keys() & model.keys()]
    return Adapter(settings, layers, saved, trained, model, holds_base, others, originals)


def is_embedding(name: str) -> bool:
    """Whether it is the weight of a model's input or output embedding."""
    return bool(lora_adapters.EMBEDDING.fullmatch(f".{name}")) or f".{name}".endswith(".shared.weight")


def _trained(
    checkpoint: Checkpoint, model: Mapping[str, Tensor], layers: Mapping[str, Layer], settings: Settings
) -> dict[str, Tensor]:
    """An optimizer may list frozen parameters too, and then the adapted weights are among them."""
    listed = {name for group in checkpoint.groups for name in group.names}
    if any(model[name].name in listed for module in layers if (name := f"{module}.weight") in model):
        listed = {tensor.name for tensor in checkpoint.tensors.values() if tensor.state}

    def is_trained(name: str) -> bool:
        module, _, last = name.rpartition(".")
        is_bias = last == "bias" and (settings.bias == "all" or (settings.bias == "lora_only" and module in layers))
        return (is_bias or model[name].name in listed) and model[name].dtype in CASTABLE and not settings.saves(name)

    return {name: model[name] for name in filter(is_trained, model)}


def _layers(checkpoint: Checkpoint, parts: dict[tuple[str, str], Tensor], settings: Settings) -> dict[str, Layer]:
    layers = {}
    for module in dict.fromkeys(module for module, _ in parts):
        embeds = (module, "lora_embedding_A") in parts or (module, "lora_embedding_B") in parts
        kinds = [f"lora_embedding_{side}" if embeds else f"lora_{side}.weight" for side in "AB"]
        vector = "lora_magnitude_vector" + ".weight" * ((module, "lora_magnitude_vector.weight") in parts)
        wanted = [*kinds, *[vector] * settings.use_dora, *["lora_B.bias"] * settings.lora_bias]
        if lacking := [f"{module}.{kind}" for kind in wanted if (module, kind) not in parts]:
            raise CheckpointError(f"{checkpoint.url} lacks {some(lacking)}, which its {CONFIG} calls for.")
        held = {kind: parts.pop((module, kind)) for kind in wanted}
        down, up, rank = held[kinds[0]], held[kinds[1]], settings.rank_of(module)
        if empty := [tensor.name for tensor in held.values() if not tensor.numel]:
            raise CheckpointError(
                f"In {checkpoint.url}, {some(empty)} is empty, as in an adapter file that was saved under ZeRO-3.\n"
                "Give the training checkpoint in place of that file."
            )
        if min(len(down.shape), len(up.shape)) < 2 or (down.shape[0], up.shape[1]) != (rank, rank):
            raise CheckpointError(
                f"The {CONFIG} of {checkpoint.url} gives {module} the rank {rank}, but its tensors have the shapes "
                f"{list(down.shape)} and {list(up.shape)}. Give the run's {CONFIG} with --model-config."
            )
        _refuse_unknown(checkpoint, [tensor for tensor in held.values() if tensor.dtype not in CASTABLE])
        layers[module] = Layer(down, up, held.get(vector), held.get("lora_B.bias"), embeds, settings.scale_of(module))
    _refuse_unknown(checkpoint, list(parts.values()))
    return layers


def _refuse_unknown(checkpoint: Checkpoint, tensors: list[Tensor]) -> None:
    if tensors:
        raise UnsupportedError(
            f"{checkpoint.url} holds adapter tensors that --merge-lora does not cover, or that its {CONFIG} does not "
            f"describe: {some((tensor.name for tensor in tensors), 3)}.\nMerge it with PEFT's merge_and_unload."
        )
