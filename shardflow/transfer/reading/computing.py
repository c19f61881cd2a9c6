"""Runs an operation on operands that have been read, and rounds its result to the tensor's type."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardflow.checkpoint.boxes import Bounds
from shardflow.checkpoint.casting import Rounded, all_finite, cast_into, values_of
from shardflow.checkpoint.dtypes import CASTABLE, itemsize
from shardflow.checkpoint.model import Tensor
from shardflow.errors import CheckpointError
from shardflow.transfer.planning.moves import Computation, Operand
from shardflow.transfer.planning.reads import Buffer
from shardflow.transfer.reading.allocator import keep_temporaries
from shardflow.transfer.reading.transposing import copy_bits
from shardflow.transforms.operations import find_operation

#: The most elements in one call's result and inputs. Its temporary arrays then stay in the processor's cache, and are
#: too small to budget.
_ELEMENTS_AT_ONCE = 1 << 19


def compute(computation: Computation, operands: Sequence[tuple[Operand, Buffer]], target: NDArray[Any]) -> float:
    """Fill `target`, which has the shape of the computation's box, with bits of the computation's type.

    Returns the largest error that the operation reported.
    """
    keep_temporaries()
    piece, tensor = computation.piece, computation.tensor
    operation, largest = find_operation(piece.operation), 0.0
    held = [data.view(f"u{itemsize(one.tensor.dtype)}").reshape(one.shape) for one, data in operands]
    for bits in held:
        bits.flags.writeable = False  # Other computations may share the operand.
    for place, part in _parts(computation, sum(bits.size for bits in held)):
        bounds = part.bounds
        needed = zip(held, operands, operation.needs(piece, bounds), strict=True)
        inputs = [bits[_within(one.bounds, box)] for bits, (one, _), box in needed]
        if not operation.takes_bits:
            inputs = [values_of(bits, source.dtype) for bits, source in zip(inputs, piece.inputs, strict=True)]
        try:
            # An infinity or a NaN in an input sets neither of the two flags that raise.
            with np.errstate(all="ignore", over="raise", divide="raise"):
                result = operation.compute(piece, bounds, inputs)
        except FloatingPointError:
            raise _overflow(tensor, "an infinite value from finite ones") from None
        values = _in_box(np.asarray(result.bits if isinstance(result, Rounded) else result), part, bounds)
        is_cast = computation.dtype != tensor.dtype
        own = np.empty(values.shape, f"u{itemsize(tensor.dtype)}") if is_cast else target[place]
        if isinstance(result, Rounded):
            own[...], largest = values, max(largest, result.error)
        else:
            _round_into(values, tensor, own)
        if operation.is_finite and not all_finite(own, tensor.dtype) and not operation.is_meant(piece, inputs):
            raise CheckpointError(
                f"Computing {tensor.name} gives NaN, or a value that overflows {tensor.dtype}. Choose a type with "
                "more range, or run `shardflow validate --deep` on the source to find values that are not finite."
            )
        if is_cast:
            copy_as(own, tensor, target[place], computation.dtype)
    return largest


def copy_as(source: NDArray[Any], tensor: Tensor, target: NDArray[Any], dtype: str) -> None:
    """Copy some of a tensor's elements, and cast them to `dtype`."""
    if tensor.dtype == dtype:
        copy_bits(source, target)
    elif (value := cast_into(source, tensor.dtype, target, dtype)) is not None:
        raise CheckpointError(
            f"{tensor.name} holds {value:g}, which would become infinite in {dtype}. Choose a type with more range."
        )


def _parts(computation: Computation, inputs: int) -> Iterator[tuple[tuple[Any, ...], Computation]]:
    """Cut a computation whose operands have `inputs` elements along its outer axes. Each part comes with its slices."""
    box, sizes = computation.box, list(computation.box.sizes)
    wanted = _ELEMENTS_AT_ONCE * math.prod(sizes) // (math.prod(map(len, computation.bounds)) + inputs)
    spans = []
    for axis, size in enumerate(box.sizes):
        grain, past = computation.grain(axis)
        if math.prod(sizes) > wanted:
            sizes[axis] = min(max(wanted * size // math.prod(sizes) // grain, 1) * grain, size)
        edges = [0, *range(sizes[axis] - past, size, sizes[axis]), size] if sizes[axis] < size else [0, size]
        spans.append(list(itertools.pairwise(edges)))
    for chosen in itertools.product(*spans):
        part = box
        for axis, (start, stop) in enumerate(chosen):
            part = part if stop - start == box.sizes[axis] else part.cut(axis, start, stop)
        yield (*itertools.starmap(slice, chosen), ...), computation._replace(box=part)


def _within(outer: Bounds, inner: Bounds) -> tuple[Any, ...]:
    if any(part.start < whole.start or part.stop > whole.stop for whole, part in zip(outer, inner, strict=True)):
        raise ValueError(f"An operation needs {inner} for a part of a box, but only {outer} for all of it.")
    return (*(slice(b.start - a.start, b.stop - a.start) for a, b in zip(outer, inner, strict=True)), ...)


def _in_box(result: NDArray[Any], computation: Computation, bounds: Bounds) -> NDArray[Any]:
    """View the wanted elements of a result in the shape of the computation's box."""
    box = computation.box
    if result.shape != tuple(map(len, bounds)):
        raise ValueError(f"{computation.piece.operation} returned the shape {result.shape} for {bounds}.")
    indices = list(zip(box.positions[1:], result.strides, strict=False))
    strides = tuple(sum(index.steps[axis] * stride for index, stride in indices) for axis in range(len(box.sizes)))
    if (box.sizes, strides) == (result.shape, result.strides):
        return result
    return np.lib.stride_tricks.as_strided(result, box.sizes, strides)


def _round_into(values: NDArray[Any], tensor: Tensor, bits: NDArray[Any]) -> None:
    dtype = tensor.dtype
    lost: float | None
    if dtype in CASTABLE:
        wide = "float32" if values.dtype in (np.float16, np.float32) else "float64"
        lost = cast_into(values.astype(wide, copy=False).view(f"u{itemsize(wide)}"), wide, bits, dtype)
    elif dtype.startswith("float8"):
        import ml_dtypes

        with np.errstate(all="ignore"):
            bits.view(getattr(ml_dtypes, dtype))[...] = values
        lost = next(iter(values[np.isfinite(values) & ~np.isfinite(values_of(bits, dtype))]), None)
    else:
        whole = np.rint(values) if values.dtype.kind == "f" else values
        limits, extremes = np.iinfo(dtype), (np.asarray(extreme).item() for extreme in (whole.min(), whole.max()))
        lost = next((value for value in extremes if not limits.min <= value <= limits.max), None)
        if lost is None:
            bits.view(dtype)[...] = whole
    if lost is not None:
        raise _overflow(tensor, f"{lost:g}, which {dtype} cannot hold")


def _overflow(tensor: Tensor, outcome: str) -> CheckpointError:
    return CheckpointError(
        f"Computing {tensor.name} ({tensor.kind}) overflows: it gives {outcome}. "
        "Choose a type with more range, or check the rule that combines its parts."
    )
