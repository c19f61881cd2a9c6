"""What `--quantize fp8` does: which weights become E4M3 codes with block scales, and what loaders are told of it."""

import dataclasses
import re
from collections.abc import Container, Mapping
from typing import Any

from msgspec.structs import replace

from shardflow.checkpoint.boxes import ceil_div
from shardflow.checkpoint.dtypes import CASTABLE
from shardflow.checkpoint.model import Checkpoint, Tensor
from shardflow.conversion.casts import quantized_tensors
from shardflow.errors import CheckpointError, UsageError
from shardflow.text import counted, some
from shardflow.transforms.operations import FP8_CODES, FP8_SCALES, derive

BLOCK = (128, 128)
#: GPT-2's `c_proj` is a convolution, which no loader would scale.
_PROJECTION = re.compile(
    r"(.*\.)?\d+\.((.*\.)?(\w*(attn|[aA]ttention|mlp|ffn|feed_forward|experts?|DenseReluDense)|intermediate|output)\."
    r"(.*\.)?((?!c_)\w+_proj(_with_mqa)?|w[123qkvo]|wqkv|wk?[qv]_[ab]|wi(_[01])?|[qkvo]|fc[12]|query|key|value"
    r"|query_key_value|dense(_h_to_4h|_4h_to_h)?)|fc[12])\.weight"
)
#: Published FP8 models leave these parts as they are, and servers expect that.
_OTHER_MODALITY = re.compile(r"(^|\.)(visual|vision_\w+|audio_\w+|\w*projector|router)\.")
_EXPERTS = re.compile(r"(.+\.experts)\..+")


def quantized(
    model: Checkpoint, kept: Container[str], notes: list[str], warnings: list[str]
) -> tuple[Checkpoint, dict[str, Any]]:
    """Return the model with its projections quantized, except those in `kept`, and its `quantization_config`."""
    tensors = model.state_dict()
    if already := quantized_tensors(tensors):
        raise CheckpointError(
            f"{model.url} is quantized already: {some(already, 3)}. Leave --quantize out. "
            "Block-scaled FP8 and MXFP4 can be quantized anew if --dtype is given too."
        )
    tied = set(model.aliases.values())
    chosen = {name for name in tensors if _is_projection(name, tensors) and name not in kept and name not in tied}
    if not chosen:
        raise CheckpointError(
            f"{model.url} has no projection of attention, an MLP or an expert to quantize, among {some(tensors, 3)}. "
            "They are found by transformers' names, which --hf or --rename can give them."
        )
    result = dataclasses.replace(model, tensors={})
    for name, tensor in tensors.items():
        if name in chosen:
            grid = (*tensor.shape[:-2], *map(ceil_div, tensor.shape[-2:], BLOCK))
            result.add(derive(FP8_CODES, [tensor], "float8_e4m3fn", tensor.shape, block=BLOCK))
            result.add(replace(derive(FP8_SCALES, [tensor], "float32", grid, block=BLOCK), name=f"{name}_scale_inv"))
        else:
            result.add(tensor)
    model.account.compute(sorted(chosen), "quantized to FP8")
    notes.append(f"{counted(len(chosen), 'weight')} quantized to FP8, in blocks of {BLOCK[0]} by {BLOCK[1]}.")
    if ragged := [name for name in sorted(chosen) if any(n > 128 and n % 128 for n in tensors[name].shape[-2:])]:
        warnings.append(
            f"Blocks of 128 do not divide {some(ragged, 3)}, so their last blocks are smaller, as in DeepSeek-V3. "
            "transformers reads such weights wrongly when it dequantizes, as on a CPU. To load the result there, "
            "keep them with --keep-dtype."
        )
    settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": list(BLOCK)}
    return result, settings | {"modules_to_not_convert": _plain_modules(model, chosen)}


def _is_projection(name: str, tensors: Mapping[str, Tensor]) -> bool:
    tensor, (module, _, leaf) = tensors[name], name.rpartition(".")
    if tensor.dtype not in CASTABLE or not tensor.numel or _OTHER_MODALITY.search(name):
        return False
    if len(tensor.shape) == 2:
        return bool(_PROJECTION.fullmatch(name))
    # Loaders take stacked experts only as [expert, output, input]. gpt-oss and Llama 4 have them transposed.
    up, down = (tensors.get(f"{module}.{part}") for part in ("gate_up_proj", "down_proj"))
    stacked = up and down and len(down.shape) == 3 and up.shape == (down.shape[0], 2 * down.shape[2], down.shape[1])
    return bool(stacked) and leaf in ("gate_up_proj", "down_proj")


def _plain_modules(model: Checkpoint, chosen: set[str]) -> list[str]:
    """A loader takes every linear layer for quantized unless it is listed, and a layer's experts all alike."""
    matrices = {name: t for name, t in model.entries().items() if t and len(t.shape) > 1 and not name.endswith("bias")}
    plain = [name for name in matrices if name not in chosen]
    experts = {match[1]: name for name in plain if (match := _EXPERTS.fullmatch(name))}
    if mixed := [experts[match[1]] for name in chosen if (match := _EXPERTS.fullmatch(name)) and match[1] in experts]:
        raise UsageError(
            f"{min(mixed)} would stay as it is, while other weights of its layer's experts are quantized. "
            "No loader takes that. Widen --keep-dtype to all of that layer's experts."
        )
    modules = {name.removesuffix(".weight") for name in plain if name.endswith(".weight")}
    in_memory = {name.replace(".block_sparse_moe.", ".mlp.") for name in experts}
    return sorted({"lm_head", *modules, *experts, *in_memory})
