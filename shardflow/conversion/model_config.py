"""Reads the `config.json` beside a checkpoint, and holds it against the tensors that are exported with it."""

import copy
import re
from collections.abc import Iterator, Mapping
from typing import Any

from shardflow.checkpoint.dtypes import CASTABLE
from shardflow.checkpoint.model import Checkpoint, Role, Tensor
from shardflow.conversion.casts import quantized_tensors
from shardflow.storage.base import Store
from shardflow.text import MIB, json_object

CONFIG = "config.json"
_MAX_CONFIG_BYTES = 16 * MIB
_TEXT = r"((model|language_model|transformer|gpt_neox|decoder|bert|roberta)\.)*"
_EMBEDDING = re.compile(_TEXT + r"(embed_tokens|wte|embed_in|(embeddings\.)?word_embeddings)\.weight")
_HEAD = re.compile(r"(language_model\.)?(lm_head|embed_out)\.weight")
_LAYER = re.compile(r"(?:(?:model|language_model|gpt_neox)\.)*layers\.(\d+)\.(.+)")
_CAUSAL = re.compile(r".*(ForCausalLM|LMHeadModel)")


def saved_config(checkpoint: Checkpoint, root: Store) -> dict[str, Any]:
    """The result is empty where there is none, or it is not a JSON object."""
    file = checkpoint.side_file(CONFIG)
    return json_object(root.read(file, 0, file.size)) if file and file.size <= _MAX_CONFIG_BYTES else {}


def with_dtype(config: Mapping[str, Any], dtype: str) -> dict[str, Any]:
    """transformers casts a model to the type in its config as it loads it."""
    return parts_with_dtype(config, dtype) | {key: dtype for key in ("dtype", "torch_dtype") if config.get(key)}


def parts_with_dtype(config: Mapping[str, Any], dtype: str) -> dict[str, Any]:
    """Each part of a model, such as its vision tower, has a config and a type of its own."""
    return {key: with_dtype(part, dtype) if _is_config(part) else part for key, part in config.items()}


def _is_config(value: object) -> bool:
    return isinstance(value, dict) and "model_type" in value


def fitted(
    config: Mapping[str, Any], model: Checkpoint, is_whole: bool, notes: list[str], warnings: list[str]
) -> dict[str, Any]:
    """Return the config with its vocabulary's size corrected, and warn of whatever else the tensors contradict.

    `is_whole` is False where a filter has left tensors out.
    """
    result = copy.deepcopy(dict(config))
    if not _is_config(config):
        return result
    text = result["text_config"] if isinstance(result.get("text_config"), dict) else result
    tensors = {name: tensor for name, tensor in model.entries().items() if tensor}
    # Packed codes have other shapes than the weights that they stand for.
    matrices = {name: t for name, t in tensors.items() if len(t.shape) == 2 and t.dtype in CASTABLE and t.shape[1] > 1}
    embeddings, heads = ([matrices[name] for name in filter(kind.fullmatch, matrices)] for kind in (_EMBEDDING, _HEAD))
    is_causal = any(_CAUSAL.fullmatch(str(name)) for name in config.get("architectures") or ())
    found = list(_contradictions(text, tensors, matrices, is_whole))

    rows, stated = {tensor.shape[0] for tensor in embeddings + heads}, text.get("vocab_size")
    if embeddings and type(stated) is int and stated not in rows:
        # Some models add rows to what their config states, and a model's own code may do anything.
        if len(rows) == 1 and (heads or is_causal) and "auto_map" not in config:
            text["vocab_size"] = rows.pop()
            notes.append(f"{CONFIG} now gives vocab_size {text['vocab_size']}, as the tensors do, and not {stated}.")
        else:
            found.append(f"vocab_size is {stated}, but {embeddings[0].name} has {embeddings[0].shape[0]} rows")
    tied = config.get("tie_word_embeddings")
    if tied is True and len({t.name for t in embeddings[:1] + heads if t.role is Role.MASTER}) > 1:
        found.append(f"tie_word_embeddings is true, but {heads[0].name} was trained apart from {embeddings[0].name}")
    if tied is False and is_whole and is_causal and embeddings and not any(map(_is_any_head, tensors)):
        found.append("tie_word_embeddings is false, but there is no output head")
    if is_whole and config.get("quantization_config") and all(t.dtype in CASTABLE for t in tensors.values()):
        found += ["it has a quantization_config, but no weight is quantized"] * (not quantized_tensors(tensors))
    if found:
        warnings.append(
            f"{CONFIG} does not fit the tensors: {'; '.join(found)}. Correct it, or give another with --model-config."
        )
    return result


def _is_any_head(name: str) -> bool:
    return bool(re.search(r"(^|\.)(\w*head|embed_out|output\w*)\.", name))


def _contradictions(
    config: Mapping[str, Any], tensors: Mapping[str, Tensor], matrices: Mapping[str, Tensor], is_whole: bool
) -> Iterator[str]:
    """Layers may differ in size, so a field is contradicted only if no layer agrees with it."""
    sizes = {key: value for key, value in config.items() if type(value) is int}
    layers = {name: match for name in tensors if (match := _LAYER.fullmatch(name))}
    count, stated = max((int(match[1]) + 1 for match in layers.values()), default=0), sizes.get("num_hidden_layers")
    extra = sizes.get("num_nextn_predict_layers", 0)
    if is_whole and count and stated is not None and not stated <= count <= stated + extra:
        yield f"num_hidden_layers is {stated}, but there are {count} layers"
    for field, factor, name, axis in (
        ("hidden_size", 1, "mlp.up_proj.weight", 1),
        ("intermediate_size", 1, "mlp.up_proj.weight", 0),
        ("num_attention_heads", sizes.get("v_head_dim") or sizes.get("head_dim"), "self_attn.o_proj.weight", 1),
        ("num_key_value_heads", sizes.get("head_dim"), "self_attn.k_proj.weight", 0),
    ):
        held = [matrices[key] for key, match in layers.items() if match[2] == name and key in matrices]
        if held and factor and field in sizes and all(t.shape[axis] != sizes[field] * factor for t in held):
            yield f"{field} is {sizes[field]}, but {held[0].name} has the shape {list(held[0].shape)}"
    labels = config.get("id2label")
    for name in ("classifier.weight", "classifier.out_proj.weight", "score.weight"):
        if isinstance(labels, dict) and name in matrices and matrices[name].shape[0] != len(labels):
            yield f"id2label has {len(labels)} labels, but {name} has {matrices[name].shape[0]} rows"
