"""Describes one weight with its LoRA layer applied."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardflow.checkpoint.model import Tensor
from shardflow.checkpoint.tiling import transpose, view
from shardflow.conversion.lora.adapter import Adapter, Layer
from shardflow.transforms.low_rank import squares_along_rows
from shardflow.transforms.operations import DORA, LORA, OVER_NORMS, derive

#: Returns the bytes of a tensor's elements from one index up to another.
Read = Callable[[Tensor, int, int], NDArray[np.uint8]]

#: The model types that use transformers' `Conv1D`, which stores a weight as inputs by outputs, and its modules there.
_CONV1D_TYPES = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
_CONV1D_MODULES = ("c_attn", "q_attn", "c_proj", "c_fc")
#: It fixes the order in which a column's squares are added, so a change would change results.
_ELEMENTS_AT_ONCE = 1 << 20


def update_shape(layer: Layer) -> tuple[int, ...]:
    """The shape of the layer's product, as outputs by inputs. A convolution's kernel follows."""
    return layer.up.shape[0], *layer.down.shape[1:]


def transposed_layers(adapter: Adapter, weights: Mapping[str, Tensor], config: Mapping[str, Any]) -> set[str]:
    """Return the modules whose weight is stored as inputs by outputs. `weights` is by module.

    PEFT goes by each module's class, and saves as `fan_in_fan_out` only what held for the last one.
    """
    linear = {module: layer for module, layer in adapter.layers.items() if not layer.is_embedding}
    found = adapter.layers.keys() - linear.keys()
    if config.get("model_type") in _CONV1D_TYPES:
        return found | {module for module in linear if module.rpartition(".")[2] in _CONV1D_MODULES}
    if not adapter.settings.fan_in_fan_out:
        return found
    oblong = {module for module in linear if len(set(weights[module].shape)) > 1}
    plain = {module for module in oblong if weights[module].shape == update_shape(linear[module])}
    return found if plain and plain == oblong else found | (linear.keys() - plain)


def fits(weight: Tensor, layer: Layer, transposed: bool) -> bool:
    shape = update_shape(layer)
    vectors = (one.numel == shape[0] for one in (layer.magnitude, layer.bias) if one)
    return weight.shape == (shape[::-1] if transposed else shape) and set(layer.up.shape[2:]) <= {1} and all(vectors)


def merged_weight(weight: Tensor, layer: Layer, transposed: bool, dtype: str, read: Read) -> Tensor:
    matrix, up, down = (view(one, (one.shape[0], math.prod(one.shape[1:]))) for one in (weight, layer.up, layer.down))
    inputs = [matrix, transpose(down), transpose(up)] if transposed else [matrix, up, down]
    operation = LORA
    if layer.magnitude:
        magnitude = view(layer.magnitude, (layer.magnitude.numel,))
        if transposed:
            plain = derive(LORA, inputs, "float32", matrix.shape, scale=layer.scale, result="float32")
            norms = _column_norms(plain, read)
            inputs.append(derive(OVER_NORMS, [magnitude], "float32", magnitude.shape, norms=norms))
        else:
            operation, inputs = DORA, [*inputs, magnitude]
    return view(derive(operation, inputs, dtype, matrix.shape, scale=layer.scale, result=dtype), weight.shape)


def _column_norms(matrix: Tensor, read: Read) -> tuple[int, ...]:
    """Return the bits of each norm. They are found while planning, since every row of the result needs all of them."""
    columns = matrix.shape[1]
    total, step = np.zeros(columns), max(_ELEMENTS_AT_ONCE // columns, 1) * columns
    for start in range(0, matrix.numel, step):
        rows = read(matrix, start, min(start + step, matrix.numel)).view(np.float32).reshape(-1, columns)
        total += squares_along_rows(rows.T)
    return tuple(np.sqrt(total).astype(np.float32).view(np.uint32).tolist())
