"""What a format is given to read a checkpoint, and to lay one out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from shardflow.checkpoint.dtypes import CASTABLE
from shardflow.checkpoint.model import Role, SourceFile, Sources, Tensor
from shardflow.formats.adapter_files import Adapter
from shardflow.formats.state_dict.param_groups import GivenGroups
from shardflow.options.arguments import StorageOptions
from shardflow.options.formats import Export, Reading, Reshape
from shardflow.storage.base import Store

Target = TypeVar("Target", Export, Reshape)


@dataclass(frozen=True)
class ReadOptions:
    reading: Reading
    #: For the files of settings that `reading` names.
    storage_options: StorageOptions
    #: The file that `reading.param_groups` names, parsed.
    param_groups: GivenGroups | None = None
    #: Where several tags of one root make one result, a tagged format adds its files to these sources.
    sources: Sources | None = None
    #: Whether the job writes no optimizer. A format whose saved weights are what an export takes need not read it.
    weights_only: bool = False


@dataclass(frozen=True)
class NoSettings:
    """The settings of a format that has none of its own."""


@dataclass(frozen=True)
class WriteOptions(Generic[Target]):
    """`target` is an `Export` or a `Reshape`, as the format's verb says. Filters and renames are already applied."""

    target: Target
    #: An instance of the format's `settings` dataclass, made from the user's `format_settings`.
    settings: Any
    #: How the source was read, and the store that it was read from.
    reading: Reading
    root: Store
    #: For the files of settings that `target` names.
    storage_options: StorageOptions
    #: What config.json is to hold in place of the source's, and in an export the LoRA adapters to write beside it.
    config: dict[str, Any] | None = None
    adapters: Sequence[Adapter] = ()
    #: The names of the tensors that --dtype leaves alone.
    kept: frozenset[str] = frozenset()
    #: What the model's library needs beside its config and tokenizer, by path, and whether that library is diffusers.
    library_files: Mapping[str, SourceFile | bytes] = field(default_factory=dict)
    is_diffusers: bool = False

    def dtype_of(self, tensor: Tensor) -> str:
        """Return the type to write a tensor in. An export's --dtype casts the model's floating-point tensors."""
        asked = self.target.dtype if isinstance(self.target, Export) else None
        is_spared = tensor.dtype not in CASTABLE or tensor.role is Role.STATE or tensor.name in self.kept
        return asked if asked and not is_spared else tensor.dtype
