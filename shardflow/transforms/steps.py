"""Reversible steps between a tensor as a framework stores it and the tensors inside it. No step reads any data."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from shardflow.checkpoint.model import Tensor
from shardflow.checkpoint.pieces import swapped
from shardflow.checkpoint.tiling import Shape, concatenate, narrow, pad, select, stack, transpose, view


class Step(Protocol):
    """`take` runs the step forwards, to read. `join` runs it backwards, to write. Equal steps compare equal."""

    def shape(self, inner: Sequence[Shape]) -> Shape:
        """The shape of the stored tensor, given those of the tensors inside it."""

    def problem(self, inner: Sequence[Shape]) -> str | None:
        """Why the step cannot hold tensors of these shapes, worded to follow the stored tensor's name."""

    def take(self, stored: Tensor, index: int) -> Tensor:
        """One of the tensors inside."""

    def join(self, inner: Sequence[Tensor]) -> Tensor:
        """The stored tensor, from all the tensors inside it."""


@dataclass(frozen=True)
class Unstack:
    """The first axis counts tensors of one shape, such as those of each layer or expert."""

    def shape(self, inner: Sequence[Shape]) -> Shape:
        return (len(inner), *inner[0])

    def problem(self, inner: Sequence[Shape]) -> str | None:
        return None

    def take(self, stored: Tensor, index: int) -> Tensor:
        return select(stored, index)

    def join(self, inner: Sequence[Tensor]) -> Tensor:
        return stack(inner)


@dataclass(frozen=True)
class Transpose:
    """The stored matrix has rows where the model has columns."""

    def shape(self, inner: Sequence[Shape]) -> Shape:
        return swapped(inner[0])

    def problem(self, inner: Sequence[Shape]) -> str | None:
        return None

    def take(self, stored: Tensor, index: int) -> Tensor:
        return transpose(stored)

    def join(self, inner: Sequence[Tensor]) -> Tensor:
        return transpose(inner[0])


@dataclass(frozen=True)
class Split:
    """An axis is `groups` equal groups, each with its share of every tensor in turn. `sizes` are their whole lengths.

    With sizes (4, 2, 2) and two groups, the order is q q k v q q k v. With a group for each row, the rows
    alternate.
    """

    axis: int
    sizes: tuple[int, ...]
    groups: int = 1

    def shape(self, inner: Sequence[Shape]) -> Shape:
        return self._with_axis(inner[0], sum(self.sizes))

    def problem(self, inner: Sequence[Shape]) -> str | None:
        if any(size % self.groups for size in self.sizes):
            unit = "columns" if self.axis else "rows"
            return f"has parts of {list(self.sizes)} {unit}, which are not {self.groups} groups"
        return None

    def take(self, stored: Tensor, index: int) -> Tensor:
        start, size = sum(self.sizes[:index]) // self.groups, self.sizes[index]
        shares = narrow(self._grouped(stored), self.axis + 1, start, start + size // self.groups)
        return view(shares, self._with_axis(stored.shape, size))

    def join(self, inner: Sequence[Tensor]) -> Tensor:
        groups = concatenate([self._grouped(tensor) for tensor in inner], self.axis + 1)
        return view(groups, self._with_axis(inner[0].shape, sum(self.sizes)))

    def _grouped(self, tensor: Tensor) -> Tensor:
        return view(tensor, self._with_axis(tensor.shape, self.groups, tensor.shape[self.axis] // self.groups))

    def _with_axis(self, shape: Shape, *sizes: int) -> Shape:
        return (*shape[: self.axis], *sizes, *shape[self.axis + 1 :])


@dataclass(frozen=True)
class UnpairRotary:
    """Within each head, the stored rows 0 1 2 3 4 5 become 0 2 4 1 3 5.

    Meta's rotary embedding rotates neighbouring rows together. transformers' pairs each row of a head's first half
    with the same row of its second half.
    """

    head_size: int

    def shape(self, inner: Sequence[Shape]) -> Shape:
        return inner[0]

    def problem(self, inner: Sequence[Shape]) -> str | None:
        if self.head_size % 2 or inner[0][0] % self.head_size:
            return f"has {inner[0][0]} rows, which are not heads of {self.head_size} rows in pairs"
        return None

    def take(self, stored: Tensor, index: int) -> Tensor:
        pairs, heads = self._splits(stored)
        return heads.join([pairs.take(stored, 0), pairs.take(stored, 1)])

    def join(self, inner: Sequence[Tensor]) -> Tensor:
        pairs, heads = self._splits(inner[0])
        return pairs.join([heads.take(inner[0], 0), heads.take(inner[0], 1)])

    def _splits(self, tensor: Tensor) -> tuple[Split, Split]:
        """Both orders hold the same two halves: one alternates them row by row, and the other head by head."""
        half = tensor.shape[0] // 2
        return Split(0, (half, half), half), Split(0, (half, half), tensor.shape[0] // self.head_size)


@dataclass(frozen=True)
class Pad:
    """Of `padded` stored rows, the first `rows` are real. Reading drops the others, and writing makes them zeros."""

    rows: int
    padded: int

    def shape(self, inner: Sequence[Shape]) -> Shape:
        return (self.padded, *inner[0][1:])

    def problem(self, inner: Sequence[Shape]) -> str | None:
        return f"has {self.rows} rows, which cannot be padded to {self.padded}" if self.padded < self.rows else None

    def take(self, stored: Tensor, index: int) -> Tensor:
        return narrow(stored, 0, 0, self.rows)

    def join(self, inner: Sequence[Tensor]) -> Tensor:
        return pad(inner[0], 0, self.padded)
