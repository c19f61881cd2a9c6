"""The arithmetic behind `Derived` tensors. An operation has no inverse, and its result is rounded.

To add one, write its two functions and list them in `OPERATIONS`. Stored plans and fingerprints hold only the
operation's name, so a change that alters any result needs a new name, such as `sum.v2`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from shardflow.checkpoint.boxes import Bounds
from shardflow.checkpoint.casting import Rounded
from shardflow.checkpoint.model import Tensor
from shardflow.checkpoint.pieces import Computed, Derived, Input, Setting
from shardflow.errors import CheckpointError
from shardflow.transforms import fp8, low_rank, weighted_mean

SUM, CAST = "sum.v1", "cast.v1"
DEQUANTIZE_FP8, DEQUANTIZE_MXFP4 = "dequantize_fp8.v1", "dequantize_mxfp4.v1"
FP8_CODES, FP8_SCALES = "fp8_codes.v1", "fp8_scales.v1"
LORA, DORA, OVER_NORMS, ADD_SCALED = "lora.v1", "dora.v1", "over_norms.v1", "add_scaled.v1"
LERP, CODEBOOK = "lerp.v1", "codebook.v1"
MEAN = "weighted_mean.v1"


class Operation(NamedTuple):
    """The planner cuts a result into boxes that fit in memory, reads what each `needs`, and then calls `compute`.

    An element's value must not depend on the box that it is computed in. So add terms in a fixed order, and avoid
    `np.sum` and `@`, whose order varies with the shape.
    """

    #: For a box of the result, one box of each input.
    needs: Callable[[Derived, Bounds], Sequence[Bounds]]
    #: The values in a box of the result, from those input boxes, which it must not change. bfloat16 and 8-bit floats
    #: arrive as float32. Return float32 or wider: the caller rounds it and refuses an overflow. Or return `Rounded`.
    compute: Callable[[Derived, Bounds, Sequence[NDArray[Any]]], NDArray[Any] | Rounded]
    #: For each axis of the result, the size of the blocks that share work or inputs. Boxes are cut between blocks.
    block: Callable[[Derived], Sequence[int]] | None = None
    #: Whether the inputs arrive as their stored bits, in unsigned integers.
    takes_bits: bool = False
    #: Whether a result that is NaN or infinite is refused, even where an input already was.
    is_finite: bool = False
    #: From the inputs of a result that is not finite, whether that is what they ask for. It is then not refused.
    is_meant: Callable[[Derived, Sequence[NDArray[Any]]], bool] = lambda piece, inputs: False


def derive(operation: str, inputs: Sequence[Tensor], dtype: str, shape: Sequence[int], **settings: Setting) -> Tensor:
    """Describe the result of an operation. It keeps the name, role and state of the first input."""
    find_operation(operation)
    stored = tuple(Input(tensor.dtype, tensor.shape, tensor.pieces) for tensor in inputs)
    pieces = Derived(operation, tuple(sorted(settings.items())), tuple(shape), stored)
    return replace(inputs[0], dtype=dtype, shape=pieces.shape, pieces=pieces)


def as_derived(pieces: Computed | Derived, dtype: str) -> Derived:
    """A `Computed` piece is a sum whose terms have the result's type and shape."""
    if isinstance(pieces, Derived):
        return pieces
    inputs = tuple(Input(dtype, pieces.shape, term) for term in pieces.terms)
    return Derived(SUM, (("divisor", pieces.divisor),), pieces.shape, inputs)


def find_operation(name: str) -> Operation:
    if name not in OPERATIONS:
        raise CheckpointError(
            f"This version of shardflow has no operation {name}. Install the same version on every worker."
        )
    return OPERATIONS[name]


def _same_box(piece: Derived, box: Bounds) -> list[Bounds]:
    return [box] * len(piece.inputs)


def _sum(piece: Derived, box: Bounds, terms: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Add the terms in order, and divide by the setting `divisor`. With their number as the divisor it is the mean."""
    divisor = piece.setting("divisor")
    if divisor == 1 and all(term.dtype.kind in "iu" for term in terms):
        return np.asarray(sum(term.astype(object) for term in terms), object)  # numpy's integers wrap silently.
    total = terms[0].astype(np.float64)
    for term in terms[1:]:
        total += term
    if np.isnan(total.max()):
        # Which of two NaNs an addition returns varies with their place in the array, so the first one is kept.
        total[...] = -0.0  # Adding to +0 would lose a zero's sign.
        for term in terms:
            np.add(total, term, out=total, where=~np.isnan(total))
    if divisor & (divisor - 1):
        total /= divisor
    elif divisor > 1:
        total *= 1 / divisor  # For a power of two this is the same, and faster.
    return total


def _lerp(piece: Derived, box: Bounds, ends: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Go from the first input towards the second, by the share that the setting `weight` gives."""
    start, end = (values.astype(np.float64) for values in ends)
    return np.asarray(start + piece.setting("weight") * (end - start))


def _codebook_needs(piece: Derived, box: Bounds) -> list[Bounds]:
    (rows, columns), block = box, piece.setting("block")
    blocks = range(columns.start // block, (columns.stop - 1) // block + 1)
    return [box, (rows, blocks), tuple(map(range, piece.inputs[2].shape))]


def _codebook(piece: Derived, box: Bounds, inputs: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Look each code up in a table of one row, and scale it. A row of codes has a scale for each `block` of them."""
    (codes, scales, table), columns, block = inputs, box[1], piece.setting("block")
    blocks = np.arange(columns.start, columns.stop) // block - columns.start // block
    return np.asarray(table[0].astype(np.float64)[codes] * scales[:, blocks])


OPERATIONS = {
    SUM: Operation(_same_box, _sum),
    CAST: Operation(_same_box, lambda piece, box, inputs: inputs[0]),
    DEQUANTIZE_FP8: Operation(fp8.dequantize_needs, fp8.dequantize, fp8.block_of, takes_bits=True, is_finite=True),
    DEQUANTIZE_MXFP4: Operation(fp8.mxfp4_needs, fp8.mxfp4, fp8.mxfp4_block, takes_bits=True, is_finite=True),
    FP8_CODES: Operation(fp8.codes_needs, fp8.codes, fp8.block_of, takes_bits=True, is_finite=True),
    FP8_SCALES: Operation(fp8.scales_needs, fp8.scales, takes_bits=True, is_finite=True),
    LORA: Operation(low_rank.merge_needs, low_rank.merge, low_rank.merge_block, takes_bits=True, is_finite=True),
    DORA: Operation(low_rank.dora_needs, low_rank.dora, low_rank.dora_block, takes_bits=True, is_finite=True),
    OVER_NORMS: Operation(_same_box, low_rank.over_norms, is_finite=True),
    ADD_SCALED: Operation(_same_box, low_rank.add_scaled, is_finite=True),
    MEAN: Operation(
        _same_box, weighted_mean.mean, takes_bits=True, is_finite=True, is_meant=weighted_mean.has_same_infinities
    ),
    LERP: Operation(_same_box, _lerp),
    CODEBOOK: Operation(_codebook_needs, _codebook),
}
