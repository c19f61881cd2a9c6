"""The pairs of tensors that `verify` reads, and what the headers alone show to differ."""

import math
from collections import Counter
from dataclasses import dataclass

from shardflow.checking.matching import WEIGHT, WORKING, Matcher
from shardflow.checking.opening import Opened
from shardflow.checking.report import Tally
from shardflow.checkpoint.dtypes import CASTABLE, itemsize
from shardflow.checkpoint.model import Role, Tensor
from shardflow.text import counted


@dataclass
class Pair:
    """Two tensors that should be equal. `shape` leaves vocabulary padding out."""

    name: str
    role: str
    tensors: tuple[Tensor, Tensor]
    shape: tuple[int, ...]
    #: The sides that may be cast to the other's type. The tensors are equal if one of these casts makes them so.
    originals: tuple[int, ...] = (0,)
    #: Why the two may rightly differ. If they do, they are listed with this reason as not compared.
    excuse: str | None = None

    @property
    def count(self) -> int:
        return math.prod(self.shape)


class Pairing:
    """Pairs the tensors of the model and the optimizer. `add` takes any others."""

    def __init__(self, sides: tuple[Opened, Opened], tally: Tally) -> None:
        self.sides, self.tally = sides, tally
        self.pairs: list[Pair] = []
        self._matcher = Matcher(sides)
        self._match(WEIGHT)
        self._match_states()
        self._match_working_weights()
        for side in sides:
            tally.skip(side.model.differing, f"they differ by rank in {side.url}, and rank 0's stood in", tensor=True)

    def add(self, name: str, role: str, first: Tensor, second: Tensor, excuse: str | None = None) -> None:
        tensors = first, second
        shapes = self._matcher.shapes(first, second)
        if shapes[0] != shapes[1]:
            how = f"has the shape {list(shapes[0])} against {list(shapes[1])}"
        elif first.dtype != second.dtype and not {first.dtype, second.dtype} <= CASTABLE:
            how = f"has the type {first.dtype} against {second.dtype}"
        else:
            self.pairs.append(Pair(name, role, tensors, shapes[0], self._originals(tensors), excuse))
            return
        if excuse:
            self.tally.skip([name], excuse, tensor=True)
        else:
            self.tally.differ(name, role, how)

    def note_casts(self) -> None:
        casts = Counter(
            (pair.tensors[at].dtype, pair.tensors[1 - at].dtype)
            for pair in self.pairs
            for at in pair.originals[:1]
            if pair.tensors[0].dtype != pair.tensors[1].dtype and not pair.excuse
        )
        for (old, new), count in sorted(casts.items()):
            self.tally.notes.append(f"{counted(count, 'tensor')} in {old} had to be cast to {new} for the comparison.")

    def _originals(self, tensors: tuple[Tensor, Tensor]) -> tuple[int, ...]:
        """Which side is cast to the other's type. Its place among the arguments plays no part."""
        if tensors[0].dtype == tensors[1].dtype:
            return (0,)
        narrow, wide = sorted((0, 1), key=lambda at: (itemsize(tensors[at].dtype), tensors[at].dtype))
        for at, (side, other) in enumerate((self.sides, self.sides[::-1])):
            if side.exported_dtype and side.exported_dtype(tensors[at]) != tensors[1 - at].dtype:
                return (narrow,)  # The export was not to round it, so the values must be the same.
            if (other.is_result and other.is_export) or (other.is_plain_files and not side.is_plain_files):
                return (at,)
        return (wide,) if itemsize(tensors[narrow].dtype) < itemsize(tensors[wide].dtype) else (narrow, wide)

    def _match(self, role: str, lacking: str | None = None) -> None:
        """A tensor that only one side has is a difference, unless `lacking` says why the other may lack it."""
        for name, first, second in self._matcher.matches(role):
            if first and second:
                self.add(name, role, first, second)
            elif lacking:
                self.tally.skip([f"{role}/{name}"], lacking, tensor=True)
            else:
                self.tally.differ(name, role, f"is only in {self.sides[0 if first else 1].url}")

    def _match_states(self) -> None:
        urls = sorted(side.url for side in self.sides if side.model.optimizer_problem)
        lacking = f"the optimizer in {urls[0]} cannot be read" if urls else None
        has = [bool(side.model.with_role(Role.STATE) or side.model.scalars) for side in self.sides]
        if has[0] != has[1] and not lacking:
            lacking = f"{self.sides[has.index(False)].url} holds no optimizer"
        for state in sorted({tensor.state for side in self.sides for tensor in side.model.with_role(Role.STATE)}):
            self._match(state, lacking)

    def _match_working_weights(self) -> None:
        """Where only one side keeps a copy beside its master, the copy should be a cast of the other's master."""
        for name, first, second in self._matcher.matches(WORKING):
            own, other = self.sides if first else self.sides[::-1]
            master = self._matcher.find(1 if first else 0, WEIGHT, name)
            only = f"only {own.url} keeps working weights beside its masters"
            if first and second:
                self.add(name, WORKING, first, second)
            elif master and not other.is_plain_files:
                excuse = f"{only}, and these are no casts of the masters"
                self.add(f"{Role.WEIGHT}/{name}", WORKING, first or master, second or master, excuse)
            else:
                self.tally.skip([f"{Role.WEIGHT}/{name}"], only, tensor=True)
