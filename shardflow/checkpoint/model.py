"""A checkpoint: named global tensors with roles, their aliases and groups, and where their bytes are."""

import enum
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, TypeVar, final

import msgspec

from shardflow.checkpoint.account import Account
from shardflow.checkpoint.dtypes import itemsize
from shardflow.checkpoint.experts import NO_EXPERTS, Experts
from shardflow.checkpoint.extents import Extent, Locator
from shardflow.checkpoint.pieces import Pieces, Stripes
from shardflow.checkpoint.pipeline import Pipeline
from shardflow.checkpoint.topology import Topology
from shardflow.checkpoint.training import TrainingState
from shardflow.errors import CheckpointError
from shardflow.storage.base import is_address


class Role(enum.StrEnum):
    MASTER = "master"  # The optimizer's full-precision copy of a parameter.
    STATE = "state"  # An optimizer state with its parameter's shape, whatever it is called.
    WEIGHT = "weight"  # The working copy that the model computes with.
    FROZEN = "frozen"
    BUFFER = "buffer"
    OPAQUE = "opaque"  # Bytes that are carried without being understood.


class Tensor(msgspec.Struct, array_like=True, frozen=True):
    name: str
    role: Role
    dtype: str
    shape: tuple[int, ...]
    pieces: Pieces
    state: str = ""

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * itemsize(self.dtype)

    @property
    def kind(self) -> str:
        """`master`, `frozen`, `exp_avg`, ..."""
        return self.state or self.role.value


class Checksum(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """The CRC32 that a source file records for a range of itself; None if it was saved without."""

    offset: int
    size: int
    crc: int | None
    name: str


class SourceFile(msgspec.Struct, array_like=True):
    path: str
    size: int
    version: str
    checksums: list[Checksum] = []

    @property
    def is_elsewhere(self) -> bool:
        """Whether it belongs to another of the job's sources. Its path is then a whole address."""
        return is_address(self.path)


class Sources(msgspec.Struct):
    """The files that pieces point into, by index."""

    files: list[SourceFile] = []
    stripes: list[Stripes] = []

    def add_file(self, file: SourceFile) -> int:
        self.files.append(file)
        return len(self.files) - 1

    def add_stripes(self, buffers: list[tuple[int, int]]) -> int:
        self.stripes.append(Stripes(*zip(*buffers, strict=True)))
        return len(self.stripes) - 1

    def locate(self, tensor: Tensor, start: int, stop: int, max_span: int) -> Iterator[Extent]:
        """Where the elements `start:stop` of the flattened tensor come from. No grid spans more than `max_span`."""
        return Locator(self.stripes, itemsize(tensor.dtype), max_span).locate(tensor.pieces, tensor.shape, start, stop)


@dataclass
class ParameterGroup:
    """Parameters in the optimizer's order. `settings` is None where the checkpoint did not save them."""

    names: list[str]
    settings: dict[str, Any] | None


TensorKey = tuple[Role, str, str]
if TYPE_CHECKING:  # Python's own TypeVar takes a default only from 3.13 on.
    import typing_extensions

    Native_co = typing_extensions.TypeVar("Native_co", covariant=True, default=object)
else:
    Native_co = TypeVar("Native_co", covariant=True)


@final
@dataclass(kw_only=True)
class Checkpoint(Generic[Native_co]):
    """A checkpoint of any format, as its headers describe it. A format's reader fills one in, step by step.

    Weights alone need `format`, `url`, `sources`, `native` and tensors with the role WEIGHT. With an optimizer, each
    parameter in `groups` has the role MASTER, and every other tensor of the model is FROZEN or a BUFFER.
    """

    format: str
    url: str
    #: The checkpoint's folder or file within its root, or empty.
    tag: str = ""
    sources: Sources
    #: What only the format that set it reads. Other code sees a `Checkpoint[object]`, so mypy keeps it out.
    native: Native_co
    #: Files that lie beside the tensors' files. One becomes a source when a writer copies it.
    side_files: list[SourceFile] = field(default_factory=list)
    #: In a save of several models, the files that belong to none of them, by their paths within the save's folder.
    outer_files: dict[str, SourceFile] = field(default_factory=dict)
    #: The highest protocol that its values were pickled with, which writing them back needs.
    pickle_protocol: int = 2
    warnings: list[str] = field(default_factory=list)
    #: The keys that the files hold, and the reasons for leaving any of them out.
    account: Account = field(default_factory=Account)

    # The model.
    #: Whole tensors by role, name and state, in the order of their bytes, so that neighbours can be read together.
    tensors: dict[TensorKey, Tensor] = field(default_factory=dict)
    #: Second names of tied parameters, and the names that they are stored under.
    aliases: dict[str, str] = field(default_factory=dict)
    #: Entries of the model's state dict as they were saved. Those that are not tensors are only here.
    module: dict[str, Any] = field(default_factory=dict)
    #: False if the file format, and not the model, decided the order of `module`.
    has_model_order: bool = True
    #: The rows of padded vocabularies that are real.
    unpadded_rows: dict[str, int] = field(default_factory=dict)
    #: Buffers that differ from rank to rank, such as running statistics. The model holds rank 0's.
    differing: list[str] = field(default_factory=list)
    #: What the run recorded about its model among its values, such as Megatron's `args`.
    architecture: dict[str, Any] = field(default_factory=dict)
    #: An adapter_config.json for its LoRA tensors, where the run recorded their settings in another form.
    adapter_config: bytes | None = None
    #: For a model that is combined from several sources: the fields that change in its config.json, and the address of
    #: another source's folder, if that holds its licence and the files that its library needs.
    config_changes: dict[str, Any] = field(default_factory=dict)
    described_in: str = ""

    # The optimizer and the run.
    groups: list[ParameterGroup] = field(default_factory=list)
    #: False where the optimizer's groups are known, but not the order of their parameters.
    has_order: bool = True
    #: Whether the user said in which order the resuming job holds the parameters.
    order_given: bool = False
    #: Each parameter's optimizer state that is a single value, such as its step count.
    scalars: dict[str, dict[str, Any]] = field(default_factory=dict)
    training: TrainingState = field(default_factory=TrainingState)

    # How ranks share the tensors.
    topology: Topology = field(default_factory=Topology)
    pipeline: Pipeline | None = None
    experts: Experts = NO_EXPERTS
    #: The ZeRO stage whose layout the files have, if they have one.
    zero_stage: int | None = None
    #: Each tensor as the tensor-parallel ranks hold it.
    shards: dict[TensorKey, list[Tensor]] = field(default_factory=dict)
    #: Copies that must be equal, which only their values can show. None are listed if the user chose among them.
    replicas: list[list[Tensor]] = field(default_factory=list)
    #: Saved values whose tensors only say how the ranks share the others, such as device meshes.
    layout_values: list[Any] = field(default_factory=list)
    #: The names whose `shards` are only presumed to be different parts, and may turn out to be copies.
    presumed_splits: list[str] = field(default_factory=list)
    #: The names whose `shards` no rule joins. `tensors` has the first shard, and `masters_problem` says so.
    unjoined: frozenset[str] = frozenset()

    # What cannot be used, and why. Only the jobs that need it are refused.
    masters_problem: str | None = None
    optimizer_problem: str | None = None
    #: Why the groups' settings are not enough for a job to resume with.
    settings_problem: str | None = None
    #: Why a job that loads the whole state dict would miss a second name of a tied parameter.
    ties_problem: str | None = None
    #: Whether the optimizer is a separate entry, so that a writer may carry the rest despite an `optimizer_problem`.
    optimizer_is_optional: bool = False

    @property
    def precision(self) -> str:
        """The type that the model computes in. If the run did not record it, the type of most of its values."""
        if self.training.precision:
            return self.training.precision
        counts: Counter[str] = Counter()
        for tensor in self.state_dict().values():
            counts[tensor.dtype] += tensor.numel
        return max(counts, key=counts.__getitem__, default="float32")

    def add(self, tensor: Tensor) -> None:
        self.tensors[tensor.role, tensor.name, tensor.state] = tensor

    def find(self, role: Role, name: str, state: str = "") -> Tensor | None:
        return self.tensors.get((role, name, state))

    def with_role(self, *roles: Role) -> list[Tensor]:
        return [tensor for tensor in self.tensors.values() if tensor.role in roles]

    def state_dict(self) -> dict[str, Tensor]:
        """The most precise copy of each of the model's tensors, without aliases."""
        best: dict[str, Tensor] = {}
        for role in (Role.MASTER, Role.WEIGHT, Role.FROZEN, Role.BUFFER):
            for tensor in self.with_role(role):
                best.setdefault(tensor.name, tensor)
        return best

    def entries(self) -> dict[str, Tensor | None]:
        """Every name in the model's state dict, in order, with its tensor. None stands for a value in `module`."""
        tensors, trained = self.state_dict(), (name for group in self.groups for name in group.names)
        names = (*self.module, *trained, *tensors, *self.aliases)
        return {name: tensors.get(self.aliases.get(name, name)) for name in names}

    def side_file(self, name: str) -> SourceFile | None:
        """The side file of this name at the root or in the tag's folder. If both have one, the tag's is returned."""
        return self.files_near().get(name)

    def files_near(self) -> dict[str, SourceFile]:
        """The side files at the root, in the tag's folder, and in the `huggingface/` that verl saves there, by name.

        Those that were taken from another source count as well.
        """
        folders = self.tag, f"{self.tag}/huggingface"
        near = (
            file
            for file in self.side_files
            if file.path.count("/") < 2 or file.path.rpartition("/")[0] in folders or file.is_elsewhere
        )
        return {file.path.rpartition("/")[2]: file for file in near}

    def unpadded_shape(self, tensor: Tensor) -> tuple[int, ...]:
        rows = self.unpadded_rows.get(tensor.name)
        return tensor.shape if rows is None else (rows, *tensor.shape[1:])

    def require_masters(self) -> None:
        if self.masters_problem:
            raise CheckpointError(self.masters_problem)

    def require_optimizer(self) -> None:
        self.require_masters()
        if self.optimizer_problem:
            raise CheckpointError(self.optimizer_problem)
