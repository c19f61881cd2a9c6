"""What a format tells the rest of shardflow. A format says which files make a checkpoint, and how they are laid out."""

import enum
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

from shardflow.checkpoint.file_names import FileNames
from shardflow.checkpoint.model import Checkpoint, SourceFile, Sources, Tensor
from shardflow.checkpoint.output import Output
from shardflow.errors import CheckpointError
from shardflow.findings import Finding
from shardflow.formats.options import NoSettings, ReadOptions, WriteOptions
from shardflow.options.formats import Reshape
from shardflow.storage.base import Entry, Listing, Store


class Shape(enum.Enum):
    """How a format's checkpoints lie in a tree of folders."""

    #: Each is a folder, called its tag, in a root whose pointer names the newest.
    TAGGED = enum.auto()
    #: Each is a folder of its own.
    FOLDER = enum.auto()
    #: Each is one or more files in any folder. Beside training checkpoints, they are taken for exports of those.
    FILES = enum.auto()


class Place(NamedTuple):
    """A folder with its listing. `name` is a tag folder or a file in it that the format's own search starts from."""

    format: "Format"
    store: Store
    listing: Listing
    name: str | None = None


@dataclass(frozen=True)
class Found:
    """A checkpoint's files, as far as listings show them."""

    format: "Format"
    #: The folder that the checkpoint's paths are relative to.
    root: Store
    #: The checkpoint's folder or file within the root, or empty.
    tag: str
    #: Whatever the format's own reader needs.
    files: Any
    #: The folders of the save's other models within the root, such as a critic's, which `read` does not return.
    others: tuple[str, ...] = ()


class OtherFormatError(CheckpointError):
    """Raised by `discover` where a file's content shows that `folder` only looks like the format. The next is tried."""

    def __init__(self, folder: Store) -> None:
        super().__init__(f"{folder.url()} holds no checkpoint in a known format.")
        self.folder = folder


@dataclass
class FileCheck:
    """What is wrong with a folder's files. It is found without reading the checkpoint as a whole."""

    #: Their codes are MISSING, CUT, UNREADABLE or MIXED.
    findings: list[Finding] = field(default_factory=list)
    #: The files that were checked, with the CRCs that were saved with their records.
    files: list[SourceFile] = field(default_factory=list)
    #: The names of the files that cannot be opened. One that is only unsupported has no finding.
    unreadable: set[str] = field(default_factory=set)
    #: Whether files without findings are known to be sound, even if `read` then refuses them.
    is_conclusive: bool = False
    #: All that the folder lacks is its optimizer files, as when a trainer has pruned them.
    weights_only: bool = False
    #: It holds the sound files of consecutive ranks and lacks the others', as the disk of one node does.
    one_nodes_ranks: bool = False


class WeightSample(NamedTuple):
    """`length` masters from element `start`. In one save, the first elements of `weight` are a cast of them."""

    file: str
    model_file: str
    masters: Tensor
    start: int
    length: int
    weight: Tensor


class Format(Protocol):
    """A format subclasses this for its defaults. The methods are called in the order in which they stand."""

    name: str
    #: What shows the format in a folder, for the message that lists the formats.
    sign: str
    file_names: FileNames
    shape: Shape = Shape.FOLDER
    #: The formats that this one is preferred to where a folder shows both.
    outranks: tuple[str, ...] = ()
    #: The fields of `Reading`, `Export` and `Reshape` that it acts on, among those that not every format can. Any other
    #: that the user gives is warned of if the format is the source's, and refused if it is the target's.
    options: frozenset[str] = frozenset()
    #: The naming in configs/namings/ that its tensors always have. A reshape into it translates any other source.
    naming: str | None = None

    def detect_above(self, store: Store, listing: Listing, tag: str | None) -> bool:
        """Whether a folder that the user has named holds its checkpoints in folders that only it can choose among.

        It may list those folders. If so, `discover` starts from this folder, with the user's `tag` as the place's name.
        """
        return False

    @abstractmethod
    def detect(self, listing: Listing) -> bool:
        """Whether a folder is such a checkpoint, or the root of one."""

    def is_tag_folder(self, listing: Listing) -> bool:
        """For a tagged format, whether a folder holds one checkpoint's data, unlike the root around such folders."""
        return any(map(self.file_names.is_data, listing.files))

    def detect_when_named(self, listing: Listing) -> bool:
        """A wider test, for a folder that the user has named and that shows no format."""
        return False

    def detect_file(self, store: Store, file: Entry) -> bool:
        """Whether one file that the user has named is such a checkpoint. It may read the file's first bytes."""
        return False

    def single_files(self, listing: Listing) -> list[str]:
        """The names of those files in a folder that could each be a whole checkpoint. It reads nothing."""
        return []

    @abstractmethod
    def discover(self, place: Place) -> Found:
        """Find the checkpoint's files from listings alone."""

    @abstractmethod
    def read(self, found: Found, options: ReadOptions) -> Checkpoint:
        """Read every header. Where only values can settle something, `formats.sampling` reads a few."""

    def looks_whole(self, found: Found) -> bool:
        """For `list`, where `read` would cost a request for each tensor. Unless it returns True, `read` decides."""
        return False

    def check(self, store: Store, folder: str, listing: Listing) -> FileCheck:
        """Report every fault of a folder's files at once, where `read` would stop at the first."""
        return FileCheck()

    def compare_parts(self, store: Store, files: Sequence[Entry], sources: Sources) -> list[WeightSample]:
        """Raise CheckpointError if these files, which may be only some of a checkpoint's, are of different saves.

        Returns samples whose values can show more. They point into `sources`, to which the files are added.
        """
        return []


@runtime_checkable
class WritableFormat(Format, Protocol):
    #: The command that writes it.
    verb: Literal["export", "reshape"]
    #: A dataclass with a field for each key that it takes in `format_settings`.
    settings: type = NoSettings
    #: Those of the keys that change its naming. Giving one translates even a source that has the naming.
    naming_settings: frozenset[str] = frozenset()

    def takes_over(self, checkpoint: Checkpoint, target: Reshape) -> bool:
        """Whether its framework saved the checkpoint in another format's files, and only it can do this reshape."""
        return False

    @abstractmethod
    def lay_out(self, checkpoint: Checkpoint, options: WriteOptions[Any]) -> Output:
        """Describe the files to write, as literal bytes and regions of tensors. No data moves.

        The checkpoint can be of any format. For an export it is already filtered and renamed, and has no `native`.
        Nor has one that was translated into the format's `naming`: its `architecture` is the naming's `args`, and
        `options.config` is its config.json.
        """
