"""Reads the state of bitsandbytes' optimizers, which may be nested, and may be quantized in blocks.

Each rank quantizes its own part of a flat buffer, so the blocks of another number of ranks begin elsewhere. The codes
are therefore read as the float32 values that they stand for. bitsandbytes chooses its kernel by the state's type, and
resumes from either.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from shardflow.checkpoint import tiling
from shardflow.checkpoint.boxes import ceil_div
from shardflow.checkpoint.merging import Partitioned
from shardflow.checkpoint.model import Role, Sources, Tensor
from shardflow.checkpoint.pieces import Striped
from shardflow.checkpoint.values import View, same
from shardflow.formats.state_dict.optimizer import BITSANDBYTES_STATE
from shardflow.transforms.operations import CODEBOOK, derive

WIDENED = (
    "The optimizer's 8-bit state is read as the float32 values that it stands for, since its blocks belong to these "
    "ranks. A job that resumes from converted state keeps it in 32 bits, which takes four times the memory."
)
#: Older releases of bitsandbytes used the larger size.
_BLOCK_SIZES = (256, 2048)
_CODES = 256


def is_quantized(state: Mapping[Any, Any]) -> bool:
    return "qmap1" in state or "qmap1" in state.get(BITSANDBYTES_STATE, ())


def take_moments(state: dict[Any, Any], width: int, sources: Sources) -> dict[str, Tensor]:
    """Remove nested or quantized moments from a buffer's merged state, and return each with a row for every rank.

    Whatever has another form stays in `state`, at its top level.
    """
    nested = state.pop(BITSANDBYTES_STATE, {})
    state |= nested
    moments = {}
    for key, book, scales in (("state1", "qmap1", "absmax1"), ("state2", "qmap2", "absmax2")):
        parts = _parts(state.get(key), width)
        if parts and key in nested and parts[0].dtype != "uint8":
            moments[key] = _rows(key, parts)
        elif parts and parts[0].dtype == "uint8":
            books = _parts(state.get(book), _CODES)
            block = next((size for size in _BLOCK_SIZES if _parts(state.get(scales), ceil_div(width, size))), None)
            if not (books and block and all(same(books[0].storage, other.storage) for other in books)):
                continue
            codes = _rows(key, parts) if key in nested else _striped(key, parts, sources)
            inputs = codes, _rows(key, state.pop(scales).parts), _rows(key, state.pop(book).parts[:1])
            moments[key] = derive(CODEBOOK, inputs, "float32", codes.shape, block=block)
        if key in moments:
            del state[key]
    return moments


def _parts(value: Any, length: int) -> list[View]:
    parts = value.parts if isinstance(value, Partitioned) else []
    return parts if all(part.numel == length and not part.pieces.strides for part in parts) else []


def _rows(key: str, parts: Sequence[View]) -> Tensor:
    """Tiles add nothing to the checkpoint's sources, so the fingerprint of an export does not depend on them."""
    return tiling.concatenate([Tensor("", Role.STATE, p.dtype, (1, p.numel), p.pieces, key) for p in parts])


def _striped(key: str, parts: Sequence[View], sources: Sources) -> Tensor:
    pieces = Striped(sources.add_stripes([(part.storage.file, part.byte_offset) for part in parts]), parts[0].numel)
    return Tensor("", Role.STATE, parts[0].dtype, (len(parts), parts[0].numel), pieces, key)
