"""What `verify` returns."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from shardflow.errors import CheckpointError
from shardflow.text import counted, natural_key, some


@dataclass(frozen=True)
class Difference:
    """`name` is a tensor's or a file's. The numbers are given where values differ.

    `largest` is None where a number stands against NaN or Inf.
    """

    name: str
    message: str
    role: str | None = None
    elements: int | None = None
    first: tuple[int, ...] | None = None
    largest: float | None = None


@dataclass(frozen=True)
class NotCompared:
    """A stored tensor, value or file that `verify` did not compare. `tensor` says whether it may hold a tensor."""

    name: str
    reason: str
    tensor: bool


@dataclass(frozen=True)
class Verification:
    """With no `destination`, `source` was compared with its manifests.

    `equal` says that nothing that was compared differs, and `complete` that `not_compared` holds no tensor.
    """

    source: str
    destination: str | None
    equal: bool
    tensors: int
    files: int
    size: int
    differences: tuple[Difference, ...]
    notes: tuple[str, ...]
    seconds: float
    flow_run: str | None = None
    complete: bool = True
    not_compared: tuple[NotCompared, ...] = ()


@dataclass
class Tally:
    """What a verification has found so far."""

    started: float = field(default_factory=time.monotonic)
    differences: list[Difference] = field(default_factory=list)
    not_compared: list[NotCompared] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def differ(self, name: str, role: str, how: str) -> None:
        self.differences.append(Difference(name, f"{name} ({role}) {how}.", role))

    def skip(self, names: Iterable[str], reason: str, *, tensor: bool) -> None:
        """`reason` completes the sentence "Not compared, because ..."."""
        self.not_compared += [NotCompared(name, reason, tensor) for name in names]

    def conclude(
        self, source: str, destination: str | None, *, tensors: int = 0, files: int = 0, size: int
    ) -> Verification:
        """Raises CheckpointError, with the result as its `report`, if there are differences."""
        found = tuple(sorted(self.differences, key=lambda one: (natural_key(one.name), one.role or "")))
        skipped = sorted(set(self.not_compared), key=lambda one: (not one.tensor, natural_key(one.name), one.reason))
        result = Verification(
            source=source,
            destination=destination,
            equal=not found,
            tensors=tensors,
            files=files,
            size=size,
            differences=found,
            notes=(*self.notes, *_sentences(skipped)),
            seconds=round(time.monotonic() - self.started, 3),
            complete=not any(one.tensor for one in skipped),
            not_compared=tuple(skipped),
        )
        if found:
            heading = f"{source} differs from {destination or 'its manifest'} ({counted(len(found), 'difference')}):"
            raise CheckpointError.listing(heading, [item.message for item in found], result)
        return result


def _sentences(skipped: Iterable[NotCompared]) -> list[str]:
    """One sentence for each reason. Names that begin alike are counted, so that a long list hides no other name."""
    by_reason: dict[str, dict[str, list[str]]] = {}
    for one in skipped:
        first_key = one.name.replace("/", ".").partition(".")[0]
        by_reason.setdefault(one.reason, {}).setdefault(first_key, []).append(one.name)
    sentences = []
    for reason, groups in by_reason.items():
        shown = (", ".join(names) if len(names) < 3 else f"{len(names):,} under {key}" for key, names in groups.items())
        sentences.append(f"Not compared, because {reason}: {some(shown, 20)}.")
    return sentences
