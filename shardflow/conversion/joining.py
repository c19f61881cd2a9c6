"""Joins several checkpoints, so that one plan can read the tensors of all of them.

The other checkpoints' files are added to the first one's `sources`, with their whole addresses as paths. A plan's
fingerprint therefore covers the address and version of every file of every source.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from shardflow.checkpoint.layout import Layout
from shardflow.checkpoint.model import Checkpoint, SourceFile, Sources, Tensor
from shardflow.checkpoint.pieces import Stripes, shifted
from shardflow.conversion.exported import Exported
from shardflow.errors import UsageError
from shardflow.options.jobs import Source
from shardflow.storage.base import Store
from shardflow.storage.joined import JoinedStore, OtherRoot, paths_in


class Member(NamedTuple):
    """One source of a job. `given` is the folder or file that the user named, and `root` the one it was read from."""

    source: Source
    given: Store
    root: Store
    checkpoint: Checkpoint


class Joined:
    """`members` are the sources as they were read, and `models` the same with tensors that point into one `sources`.

    A model shares its member's account. `root` reads the files of all of them.
    """

    def __init__(self, members: Sequence[Member]) -> None:
        self.members = list(members)
        first, *others = members
        roots = [OtherRoot(one.root, one.checkpoint.tag, bool(one.source.options)) for one in others]
        self.root = JoinedStore(first.root, roots) if others else first.root
        self._shifts: list[tuple[int, int]] = []
        self.models = [first.checkpoint, *map(self._adopt, others)]

    def _adopt(self, member: Member) -> Checkpoint:
        sources, own = self.members[0].checkpoint.sources, member.checkpoint
        self._refuse_same_address(member)
        files, stripes = len(sources.files), len(sources.stripes)
        self._shifts.append((files, stripes))
        sources.files += [addressed(member.root, file) for file in own.sources.files]
        sources.stripes += [Stripes(tuple(at + files for at in one.files), one.offsets) for one in own.sources.stripes]
        return dataclasses.replace(
            own,
            sources=sources,
            tensors={key: replace(one, pieces=shifted(one.pieces, files, stripes)) for key, one in own.tensors.items()},
            side_files=[addressed(member.root, file) for file in own.files_near().values()],
            # These would still point into the member's own sources.
            native=None,
            module={},
            shards={},
            replicas=[],
        )

    def adopted(self, index: int, tensor: Tensor) -> Tensor:
        """Return a tensor that points into the sources of `members[index]` as one that points into those of all."""
        return replace(tensor, pieces=shifted(tensor.pieces, *self._shifts[index - 1])) if index else tensor

    def _refuse_same_address(self, member: Member) -> None:
        """The address of a folder in an archive does not say which archive it is in."""
        for other in self.members[1 : len(self._shifts) + 1]:
            urls = other.source.url, member.source.url
            if other.root.url() == member.root.url() and len({url.partition("::")[2] for url in urls}) > 1:
                raise UsageError(f"{urls[0]} and {urls[1]} are read from different archives. Unpack one of them.")

    def layouts(self, layout: Layout) -> list[tuple[Member, Layout]]:
        """For each source after the first, the layout as it looks from that source, which its account needs."""
        seen = []
        for member, (files, stripes) in zip(self.members[1:], self._shifts, strict=True):
            read = paths_in(member.root, (file.path for file in layout.sources.files))
            tensors = [replace(one, pieces=shifted(one.pieces, -files, -stripes)) for one in layout.tensors]
            sources = Sources([SourceFile(path, 0, "") for path in read])
            seen.append((member, replace(layout, sources=sources, tensors=tensors)))
        return seen


@dataclasses.dataclass
class Combined:
    """One model made of a job's sources. It is read through `Joined.root`, and is exported as any checkpoint is."""

    model: Checkpoint
    notes: list[str] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)
    #: For a model with an account of its own: what each tensor is made of, as a source's index and a name in it.
    origins: Mapping[str, Sequence[tuple[int, str]]] = dataclasses.field(default_factory=dict)
    #: What the export holds, where the sources had to be filtered and renamed before they were combined.
    export: Exported | None = None

    def pass_on_reasons(self, joined: Joined) -> None:
        """Record in the sources' accounts why the export left out or trimmed tensors of the model."""
        account = self.model.account
        for name, origins in self.origins.items():
            for index, old in origins:
                if name in account.dropped:
                    joined.models[index].account.drop([old], account.dropped[name])
                if name in account.trimmed:
                    joined.models[index].account.trim([old], account.trimmed[name])


def addressed(root: Store, file: SourceFile) -> SourceFile:
    """Return a file of another source's root under the path that a plan has for it."""
    return replace(file, path=root.url(file.path))
