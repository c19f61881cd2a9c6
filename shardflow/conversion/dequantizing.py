"""Turns block-scaled FP8 and MXFP4 weights into plain ones. It is the first step on a source, whatever the target."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec.structs import replace

from shardflow.checkpoint.boxes import ceil_div
from shardflow.checkpoint.dtypes import CASTABLE
from shardflow.checkpoint.model import Checkpoint, Role, Tensor
from shardflow.checkpoint.pieces import Derived
from shardflow.checkpoint.tiling import view
from shardflow.errors import CheckpointError
from shardflow.text import counted, some
from shardflow.transforms.fp8 import MXFP4_GROUP
from shardflow.transforms.operations import DEQUANTIZE_FP8, DEQUANTIZE_MXFP4, derive

SETTINGS = "quantization_config"
_USUAL_BLOCK = (128, 128)
_BYTE_SCALES = ("uint8", "float8_e8m0fnu")
_ACTIVATION_SCALE = re.compile(r"[._](activation|input)_scale$")
_RESTORE = "Restore the model's files and its own config.json, or export it without --dtype."


class Quantized(NamedTuple):
    """A weight that is stored as codes and scales. `name` is the one that it has once it is dequantized."""

    name: str
    codes: Tensor
    scales: Tensor | None


def find_quantized(checkpoint: Checkpoint, config: Mapping[str, Any]) -> list[Quantized]:
    """Return the weights that can be dequantized, or should be but lack their scales.

    There are none in a model of another method, such as GPTQ, or one with FP8 scales that are not those of blocks.
    """
    settings, tensors = quantization_of(config), checkpoint.state_dict()
    method = str(settings.get("quant_method") or "").lower()
    if method not in ("", "fp8", "mxfp4"):
        return []
    found = []
    for name, tensor in tensors.items():
        # DeepSeek's own code calls them `scale`.
        scales = tensors.get(f"{name}_scale_inv") or tensors.get(re.sub(r"(?<=\.)weight$", "scale", name))
        scales = None if scales is tensor else scales
        if tensor.dtype.startswith("float8_e") and tensor.dtype not in _BYTE_SCALES and len(tensor.shape) > 1:
            if f"{name}_scale" in tensors and not scales:
                return []
            found.append(Quantized(name, tensor, scales))
        elif tensor.dtype == "int8" and method and scales and scales.dtype in _BYTE_SCALES:
            found.append(Quantized(name, tensor, scales))
        elif tensor.dtype == "uint8" and (match := re.fullmatch(r"(.+)([._])blocks", name)):
            found.append(Quantized(match[1], tensor, tensors.get(f"{match[1]}{match[2]}scales")))
    return found if method or any(weight.scales for weight in found) else []


def quantization_of(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """A model of several parts may have them in its language model's config."""
    places = (part.get(SETTINGS) for part in (config, config.get("text_config")) if isinstance(part, Mapping))
    return next((settings for settings in places if isinstance(settings, dict)), {})


def without_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    return {k: without_settings(v) if isinstance(v, dict) else v for k, v in config.items() if k != SETTINGS}


def dequantized(
    checkpoint: Checkpoint, weights: list[Quantized], config: Mapping[str, Any], dtype: str, notes: list[str]
) -> Checkpoint:
    """Return the checkpoint with these weights in `dtype`, and without their scales."""
    if lacking := [weight.codes.name for weight in weights if weight.scales is None]:
        raise CheckpointError(
            f"{checkpoint.url} holds quantized codes without their scales: {some(lacking)}. {_RESTORE}"
        )
    settings, tensors = quantization_of(config), checkpoint.state_dict()
    plain = {weight.codes.name: _plain(weight, settings, dtype) for weight in weights}
    scales = {weight.scales.name for weight in weights if weight.scales}
    layers = {name.removesuffix(".weight") for name in plain}
    unused = (name for name in tensors if (match := _ACTIVATION_SCALE.search(name)) and name[: match.start()] in layers)
    gone = {*scales, *unused}
    if stray := [name for name in tensors if name not in gone and re.search(r"(_scale_inv|_proj_scales)$", name)]:
        raise CheckpointError(f"{checkpoint.url} holds scales without quantized codes: {some(stray)}. {_RESTORE}")
    if taken := [new.name for name, new in plain.items() if new.name != name and new.name in tensors]:
        raise CheckpointError(f"{checkpoint.url} holds {some(taken)} both quantized and plain. {_RESTORE}")
    if trained := [name for group in checkpoint.groups for name in group.names if name in gone or name in plain]:
        raise CheckpointError(
            f"The optimizer in {checkpoint.url} trains quantized tensors: {some(trained)}. "
            "Export the weights without --dtype first, and then dequantize that export."
        )

    def new_name(name: str) -> str:
        return plain[name].name if name in plain else name

    result = dataclasses.replace(
        checkpoint,
        tensors={},
        aliases={alias: new_name(name) for alias, name in checkpoint.aliases.items() if name not in gone},
    )
    gone |= checkpoint.aliases.keys() - result.aliases.keys()
    result.module = {new_name(name): plain.get(name, v) for name, v in checkpoint.module.items() if name not in gone}
    for tensor in checkpoint.tensors.values():
        if tensor.name not in gone:
            result.add(plain.get(tensor.name, tensor))
    checkpoint.account.compute([*plain, *scales], f"dequantized to {dtype}")
    checkpoint.account.drop(sorted(gone - scales), "only a quantized model uses it")
    for name, new in plain.items():
        if new.name != name:
            checkpoint.account.rename(new.name, name)
    notes.append(f"{counted(len(plain), 'weight')} dequantized to {dtype}. Their scales are applied, and left out.")
    return result


def is_dequantized(tensor: Tensor) -> bool:
    return isinstance(tensor.pieces, Derived) and tensor.pieces.operation in (DEQUANTIZE_FP8, DEQUANTIZE_MXFP4)


def _plain(weight: Quantized, settings: Mapping[str, Any], dtype: str) -> Tensor:
    name, codes, scales = weight
    assert scales
    result = _from_fp8(codes, scales, settings, dtype) if "float" in codes.dtype else _from_mxfp4(weight, scales, dtype)
    # Integers were taken for buffers.
    return replace(result, name=name, role=Role.FROZEN if codes.role is Role.FROZEN else Role.WEIGHT)


def _from_fp8(codes: Tensor, scales: Tensor, settings: Mapping[str, Any], dtype: str) -> Tensor:
    stacked, sides = codes.shape[:-2], codes.shape[-2:]
    block = settings.get("weight_block_size")
    if (
        block is None
        and scales.shape in ((), (1,), stacked, (*stacked, 1, 1))
        and scales.numel * sides[0] * sides[1] == codes.numel
    ):
        block, scales = sides, view(scales, (*stacked, 1, 1))  # One scale for the whole matrix.
    block = _USUAL_BLOCK if block is None else block
    if not isinstance(block, list | tuple) or len(block) != 2 or not all(type(n) is int and n > 0 for n in block):
        raise CheckpointError(f"weight_block_size in config.json must be two positive numbers, not {block!r}.")
    _require_grid(codes, scales, (*stacked, *map(ceil_div, sides, block)), f"blocks of {block[0]} by {block[1]}")
    if scales.dtype not in CASTABLE and scales.dtype not in _BYTE_SCALES:
        raise CheckpointError(f"{scales.name} is {scales.dtype}, which is no type of FP8 scales. {_RESTORE}")
    return derive(DEQUANTIZE_FP8, [codes, scales], dtype, codes.shape, block=tuple(block), result=dtype)


def _from_mxfp4(weight: Quantized, scales: Tensor, dtype: str) -> Tensor:
    """transformers holds gpt-oss's experts transposed. OpenAI's own files, which say `.blocks`, do not."""
    codes, size = weight.codes, MXFP4_GROUP // 2
    if codes.name != weight.name and len(codes.shape) > 2 and codes.shape[-1] == size:
        codes = view(codes, (*codes.shape[:-2], codes.shape[-2] * size))
    if len(codes.shape) < 2 or codes.shape[-1] % size or scales.dtype not in _BYTE_SCALES:
        raise CheckpointError(
            f"{codes.name} and {scales.name} are not MXFP4's groups of {size} bytes with one byte of scale. {_RESTORE}"
        )
    *stacked, rows, width = codes.shape
    _require_grid(weight.codes, scales, (*stacked, rows, width // size), f"groups of {MXFP4_GROUP}")
    transposed = codes.name.endswith("_blocks")
    shape = (*stacked, 2 * width, rows) if transposed else (*stacked, rows, 2 * width)
    inputs = [replace(codes, dtype="uint8"), scales]
    return replace(
        derive(DEQUANTIZE_MXFP4, inputs, dtype, shape, transposed=transposed, result=dtype), name=weight.name
    )


def _require_grid(codes: Tensor, scales: Tensor, grid: tuple[int, ...], blocks: str) -> None:
    if scales.shape != grid:
        raise CheckpointError(
            f"{scales.name} has the shape {list(scales.shape)}, but {codes.name} of shape {list(codes.shape)} needs "
            f"{list(grid)} for {blocks}. {_RESTORE}"
        )
