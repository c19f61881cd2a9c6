"""Which tensors `--dtype` leaves alone, because the model would compute something else with them rounded."""

import functools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from typing import Any

from shardflow.checkpoint.dtypes import CASTABLE
from shardflow.checkpoint.model import Checkpoint, Tensor
from shardflow.text import counted, some
from shardflow.transforms.selection import all_names, matching

#: The bias that balances a router's experts. It changes in steps far below bfloat16's, and decides between near ties.
_ROUTER_BIAS = re.compile(r"(^|\.)((e_score_)?correction_bias|expert_bias(_E)?|router_bias|(ffn|mlp)\.gate\.bias)$")
#: What quantizers call a layer's codes, after the layer's own name.
_CODES = re.compile(r"(?:(?P<layer>.*?)\.)?(q?weight(_packed)?(\._data)*|_weight_qdata|W_q|codes|[^.]+_(blocks|proj))")
#: Codes can lie in a wide floating-point type, as bitsandbytes' do under FSDP. Only the state beside them shows that.
_PACKED = re.compile(r"(?P<layer>.+)\.([^.]+\.(absmax|quant_state\.[^.]+)|weight_scale_inv)")
_NO_CODES = CASTABLE | {"bool", "int64", "complex64", "complex128"}
#: State that need not lie beside codes, such as the scales of a quantized key-value cache.
_SCALE = re.compile(r"(^|\.)(weight|input|output|activation|[qkv]|kv|prob)_(\w+_)?(scale(_inv|_2)?|zero_point)$")


def named_tensors(model: Checkpoint) -> dict[str, Tensor]:
    """Return the model's tensors under every name that they have, a tied tensor's second name too."""
    tensors = model.state_dict()
    return {name: tensors[stored] for name, stored in all_names(model).items()}


def quantized_tensors(tensors: Mapping[str, Tensor]) -> list[str]:
    """Return the names of the codes, scales and other state of quantized layers. A layer's bias is not among them."""
    layers = {match["layer"] for name in tensors if (match := _PACKED.fullmatch(name))}
    for name, tensor in tensors.items():
        if tensor.dtype not in _NO_CODES and len(tensor.shape) > 1 and (match := _CODES.fullmatch(name)):
            layers.add(match["layer"] or "")

    def belongs(name: str) -> bool:
        parent, _, leaf = name.rpartition(".")
        if parent in layers:
            return not leaf.endswith("bias")
        while parent and parent not in tensors and not parent.endswith(".weight"):
            parent = parent.rpartition(".")[0]
        return bool(parent and parent.rpartition(".")[0] in layers) or bool(_SCALE.search(name))

    return list(filter(belongs, tensors)) if layers else []


def kept_from_cast(
    tensors: Mapping[str, Tensor],
    config: Mapping[str, Any],
    dtype: str,
    patterns: Sequence[str],
    notes: list[str],
    warnings: list[str],
) -> frozenset[str]:
    """Return the stored names of the tensors that keep their type, and say why each does.

    `tensors` is from `named_tensors`, and `patterns` are those of `--keep-dtype`.
    """
    kept: set[str] = set()

    def keep(names: Sequence[str], why: str) -> None:
        spared = {tensors[name].name for name in names if tensors[name].dtype in CASTABLE - {dtype}} - kept
        kept.update(spared)
        if spared:
            notes.append(f"{counted(len(spared), 'tensor')} not cast, {why}: {some(sorted(spared), 3)}.")

    if quantized := quantized_tensors(tensors):
        warnings.append(
            f"The quantized weights stay quantized, with their scales and other state as they are: "
            f"{some(quantized, 3)}. Only the other tensors are cast to {dtype}."
        )
        kept.update(tensors[name].name for name in quantized)
    keep(matching("--keep-dtype", patterns, tensors), "as --keep-dtype asks")
    if dtype != "float32":
        keep(list(filter(_ROUTER_BIAS.search, tensors)), "since a rounded router bias picks other experts")
        if wide := kept_in_fp32(config, dtype):
            keep(list(filter(re.compile("|".join(wide)).search, tensors)), "as transformers loads them in float32")
    return frozenset(kept)


def kept_in_fp32(config: Mapping[str, Any], dtype: str) -> list[str]:
    """Return the regular expressions for what transformers holds in float32 when it loads this model in `dtype`."""
    listed = (_by_model_type().get(model_type, {}) for model_type in _model_types(config))
    kinds = ("always", "in_float16") if dtype == "float16" else ("always",)
    return [glob.replace("*", ".*") for entry in listed for kind in kinds for glob in entry.get(kind, ())]


def _model_types(config: Mapping[str, Any]) -> Iterator[str]:
    """A model of several parts, such as a vision tower and a language model, has a config for each."""
    if isinstance(config.get("model_type"), str):
        yield config["model_type"]
    for part in config.values():
        if isinstance(part, dict):
            yield from _model_types(part)


@functools.cache
def _by_model_type() -> dict[str, dict[str, list[str]]]:
    """transformers' `_keep_in_fp32_modules_strict` and `_keep_in_fp32_modules`. A test holds the file to them."""
    table: dict[str, Any] = json.loads((resources.files("shardflow") / "configs" / "keep_in_fp32.json").read_bytes())
    return table
