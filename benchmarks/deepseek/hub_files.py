"""Saves the model as the hub has it: FP8 codes with a scale for each block of 128 × 128, in shards of 4.3 GB."""

import json
import math
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.deepseek.model import Model, Shape

BLOCK = 128
_SHARD_BYTES = 4_300_000_000
_ITEM_BYTES = {"F8_E4M3": 1, "BF16": 2, "F32": 4}
_PIECE_BYTES = 1 << 20


def _tensors(model: Model) -> Iterator[tuple[str, str, Shape]]:
    for one in model.parameters():
        for name in one.parts:
            yield name, "F8_E4M3" if one.is_linear else "F32" if one.is_buffer else "BF16", one.shape
            if one.is_linear:
                yield f"{name}_scale_inv", "F32", tuple(-(-size // BLOCK) for size in one.shape)


def _values(dtype: str, size: int, random: np.random.Generator) -> np.ndarray:
    """Scales are powers of two, and every block has the largest code. So quantizing again gives the same bits."""
    if dtype == "F32":
        return np.exp2(random.integers(-14, -8, size // 4)).astype(np.float32)
    data = random.bit_generator.random_raw(-(-size // 8)).view(np.uint8)[:size]
    # Neither type may be NaN.
    return data - ((data & 0x7F) == 0x7F) if dtype == "F8_E4M3" else data.view(np.uint16) & 0xBFFF


def save_hub(root: Path, model: Model, sparse: bool) -> Path:
    """Sparse files have only their headers. The others hold random values."""
    root.mkdir()
    headers, end, total = [{}], 0, 0
    for name, dtype, shape in _tensors(model):
        size = math.prod(shape) * _ITEM_BYTES[dtype]
        if end + size > _SHARD_BYTES:
            headers, end = [*headers, {}], 0
        headers[-1][name] = {"dtype": dtype, "shape": shape, "data_offsets": (end, end + size)}
        end, total = end + size, total + size
    files, random = {}, np.random.default_rng(0)
    for number, header in enumerate(headers, 1):
        path, text = root / f"model-{number:05}-of-{len(headers):06}.safetensors", json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        files |= dict.fromkeys(header, path.name)
        with path.open("wb") as file:
            file.write(struct.pack("<Q", len(text)) + text)
            for entry in header.values():
                start, stop = entry["data_offsets"]
                for at in () if sparse else range(start, stop, _PIECE_BYTES):
                    file.write(_values(entry["dtype"], min(_PIECE_BYTES, stop - at), random))
            file.truncate(8 + len(text) + stop)
    index = {"metadata": {"total_size": total}, "weight_map": files}
    (root / "model.safetensors.index.json").write_text(json.dumps(index))
    (root / "config.json").write_text(json.dumps(model.hub_config()))
    return root
