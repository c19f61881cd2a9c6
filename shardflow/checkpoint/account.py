"""What readers, transforms and writers record about a checkpoint's stored keys.

Every stored key must be carried, computed or dropped for a stated reason, or the job is refused. Nobody records that a
key is carried: a conversion sees that from the bytes that its layout reads. So only the exceptions are recorded.

A reader lists what its containers hold, and explains what it does not put into the checkpoint::

    checkpoint.account.hold({key: leaf.value for key, leaf in leaves.items()})
    checkpoint.account.rename("layers.0.query.weight", "decoder.layers.linear_qkv.weight")
    checkpoint.account.drop(["rerun_state_machine."], "it describes the run that saved it")
    checkpoint.account.drop_file("critic/", "it is another model; convert it on its own")

A transform that uses `transforms.renaming.renamed` has its renames recorded for it. It explains the rest::

    source.account.drop(["layers.0.rotary.inv_freq"], "transformers computes it from the config")
    source.account.compute(["layers.0.query.weight"], "dequantized from FP8")

A writer explains what its format has no place for, and the rows that it cuts off::

    checkpoint.account.drop(["grad_scaler."], "Megatron keeps its own loss scale")
    checkpoint.account.trim(["embedding.weight"], "its vocabulary padding is removed")

A reason is a clause that can follow the keys and a colon. It is used only for what the layout does not hold in full.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

Fate = Literal["carried", "computed", "trimmed", "dropped"]
#: A reason that means no loss, so the summary of a job does not mention it.
REDUNDANT = "it is padding, or another rank's copy of what is written"


@dataclass(frozen=True)
class AccountEntry:
    """What a job does with `count` keys or files that differ only in their numbers, as `layers.{0..31}.bias` do.

    Carried values are written exactly, and computed ones are cast or go through arithmetic. Of a trimmed key a part is
    written, and of a dropped one nothing.
    """

    keys: str
    count: int
    fate: Fate
    reason: str = ""
    #: The new names of tensors that are renamed and not cut.
    written_as: str | None = None


@dataclass
class Account:
    """A name is a stored key, a key of `training.values`, or a tensor's name in the checkpoint that has this account.

    A tensor's name stands for its optimizer state too. A name that ends in a dot stands for all that begin with it.
    """

    #: By key, what the containers hold: a `Stored` tensor or an inert value. Ranks that share a key each add one.
    stored: dict[str, list[Any]] = field(default_factory=dict)
    #: The reasons, by name.
    dropped: dict[str, str] = field(default_factory=dict)
    #: The reasons that explain the loss of only a part, by name.
    trimmed: dict[str, str] = field(default_factory=dict)
    #: How inexact values are made, by name.
    computed: dict[str, str] = field(default_factory=dict)
    #: Why files or folders are left out, by their paths from the root. A folder's ends in a slash.
    dropped_files: dict[str, str] = field(default_factory=dict)
    #: The keys and files that a reader of the weights alone did not open, and whether each is the optimizer's.
    unopened: dict[str, bool] = field(default_factory=dict)
    #: The earlier names that each new name stands for.
    origins: dict[str, tuple[str, ...]] = field(default_factory=dict)

    def hold(self, values: Mapping[str, Any]) -> None:
        """List keys that a container holds."""
        for key, value in values.items():
            self.stored.setdefault(key, []).append(value)

    def rename(self, new: str, *old: str) -> None:
        """Record that a reader makes the tensor `new` from these stored keys."""
        self.origins[new] = (new, *self._earlier(old))

    def renamed(self, origins: Mapping[str, Iterable[str]]) -> "Account":
        """Return the account of a checkpoint with these new names. What is recorded in it is recorded here too."""
        return replace(self, origins={new: self._earlier(old) for new, old in origins.items()})

    def drop(self, names: Iterable[str], reason: str) -> None:
        """Explain why these are left out, wholly or in part. The first reason for a name stays."""
        for name in self._earlier(names):
            self.dropped.setdefault(name, reason)

    def trim(self, names: Iterable[str], reason: str) -> None:
        """Explain why a part of each is left out. The job is still refused if nothing of one is written."""
        self.trimmed.update(dict.fromkeys(self._earlier(names), reason))

    def compute(self, names: Iterable[str], how: str) -> None:
        """Say how the values that take the place of these are made, where that is not exact."""
        self.computed.update(dict.fromkeys(self._earlier(names), how))

    def drop_file(self, path: str, reason: str) -> None:
        self.dropped_files.setdefault(path, reason)

    def _earlier(self, names: Iterable[str]) -> tuple[str, ...]:
        return tuple(old for name in names for old in self.origins.get(name, (name,)))
