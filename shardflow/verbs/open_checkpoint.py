"""A checkpoint that stays open, and gives its tensors and slices of them to torch."""

import functools
import operator
from collections.abc import Iterator, KeysView
from typing import TYPE_CHECKING, Any, Self

from shardflow.checking.inspection import CheckpointInfo, describe
from shardflow.checking.tensor_reader import TensorReader
from shardflow.checkpoint.model import Tensor
from shardflow.conversion import stages
from shardflow.options.checkpoints import OpenOptions
from shardflow.options.jobs import source_in
from shardflow.storage.secrets import errors_without_secrets
from shardflow.verbs.dispatch import verb

if TYPE_CHECKING:
    import torch


class TensorSlice:
    """A tensor that has not been read. Indexing it with integers, slices and `...` reads that part."""

    def __init__(self, reader: TensorReader, tensor: Tensor) -> None:
        self._reader, self._tensor = reader, tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return self._tensor.shape

    @property
    def dtype(self) -> str:
        return self._tensor.dtype

    def __getitem__(self, index: Any) -> "torch.Tensor":
        import torch

        box, within = _box_around(index, self.shape)
        with errors_without_secrets():
            data = self._reader.read(self._tensor, box)
        kind, shape = getattr(torch, self.dtype), [stop - start for start, stop in box]
        read = torch.from_numpy(data).view(kind).reshape(shape) if data.size else torch.empty(shape, dtype=kind)
        return read[within].contiguous()


def _box_around(index: Any, shape: tuple[int, ...]) -> tuple[list[tuple[int, int]], tuple[int | slice, ...]]:
    """The start and stop on each axis of the box that holds the indexed elements, and their index within that box."""
    given = list(index) if isinstance(index, tuple) else [index]
    at = next((place for place, part in enumerate(given) if part is Ellipsis), len(given))
    before, after = given[:at], given[at + 1 :]
    if (left := len(shape) - len(before) - len(after)) < 0:
        raise IndexError(f"{len(before) + len(after)} indices are too many for a tensor of shape {list(shape)}.")
    box, within = [], list[int | slice]()
    for part, size in zip([*before, *[slice(None)] * left, *after], shape, strict=True):
        if isinstance(part, slice):
            chosen = range(size)[part]
            if chosen.step < 0:
                raise IndexError("A slice's step must be positive, as in torch.")
            box.append((chosen[0], chosen[-1] + 1) if chosen else (0, 0))
            within.append(slice(None, None, chosen.step))
        elif isinstance(part, bool) or not hasattr(part, "__index__") or getattr(part, "ndim", 0) > 0:
            raise TypeError(f"Only integers, slices and one `...` can be read, and not {type(part).__name__}.")
        elif -size <= (place := operator.index(part)) < size:
            box.append((place % size, place % size + 1))
            within.append(0)
        else:
            raise IndexError(f"The index {place} is outside an axis of size {size}.")
    return box, tuple(within)


class OpenCheckpoint:
    """A checkpoint whose headers have been read. It holds no tensor, and threads may share it.

    Its keys are the names that an export would have. `role` picks `master`, `weight`, or a state such as `exp_avg`.
    """

    def __init__(self, validated: stages.Validated) -> None:
        self._validated, self._reader = validated, TensorReader(validated)

    @functools.cached_property
    def info(self) -> CheckpointInfo:
        """What `inspect` returns."""
        return describe(self._validated)

    def keys(self) -> KeysView[str]:
        return self._reader.names.keys()

    def get_tensor(self, name: str, role: str | None = None) -> "torch.Tensor":
        return self.get_slice(name, role)[...]

    def get_slice(self, name: str, role: str | None = None) -> TensorSlice:
        with errors_without_secrets():
            return TensorSlice(self._reader, self._reader.find(name, role))

    def __getitem__(self, name: str) -> "torch.Tensor":
        return self.get_tensor(name)

    def __contains__(self, name: object) -> bool:
        return name in self._reader.names

    def __iter__(self) -> Iterator[str]:
        return iter(self._reader.names)

    def __len__(self) -> int:
        return len(self._reader.names)

    def __enter__(self) -> Self:
        """As with safetensors' `safe_open`. There is nothing to close."""
        return self

    def __exit__(self, *error: object) -> None:
        return None


@verb(OpenOptions)
def open_checkpoint(options: OpenOptions) -> OpenCheckpoint:
    """Read a checkpoint's headers once. The result then reads any tensor, or any slice of one."""
    return OpenCheckpoint(stages.validate(stages.discover(source_in(options))))
