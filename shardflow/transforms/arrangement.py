"""Says how a stored tensor holds a model's parts, and finds the way from one set of stored tensors to another."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from shardflow.checkpoint.model import Tensor
from shardflow.checkpoint.tiling import Shape
from shardflow.transforms.renaming import Origin
from shardflow.transforms.steps import Step

#: The steps that lead into a stored tensor, each with the index to take.
_Path = tuple[tuple[Step, int], ...]


@dataclass(frozen=True)
class Arrangement:
    """A tree. A leaf is one named part, and any other node is a step with the arrangements inside it."""

    shape: Shape
    part: str = ""
    step: Step | None = None
    inner: tuple["Arrangement", ...] = ()

    def __hash__(self) -> int:
        """The first leaf and the shape tell nodes apart well enough, and a whole tree is slow to hash."""
        return hash((self.shape, self.inner[0] if self.inner else self.part))

    @classmethod
    def of(cls, step: Step, inner: Sequence["Arrangement"]) -> "Arrangement":
        return cls(step.shape([one.shape for one in inner]), step=step, inner=tuple(inner))

    def walk(self, path: _Path = ()) -> Iterator[tuple["Arrangement", _Path]]:
        """This node and all below it, each with the way to it."""
        yield self, path
        if self.step:
            for index, one in enumerate(self.inner):
                yield from one.walk((*path, (self.step, index)))

    def parts(self) -> list[str]:
        return [node.part for node, _ in self.walk() if node.step is None]

    def problem(self) -> str | None:
        """Why one of the steps cannot be run."""
        problems = (node.step.problem([one.shape for one in node.inner]) for node, _ in self.walk() if node.step)
        return next(filter(None, problems), None)


def origins(sources: Sequence[tuple[str, Arrangement]], targets: Mapping[str, Arrangement]) -> dict[str, Origin]:
    """How to make each target from the sources, which must hold all of its parts.

    What both sides arrange alike is taken whole, and not split only to be joined again. The result is in the order
    of the sources' parts, which decides the order of an export's bytes.
    """
    places = {node: (name, path) for name, source in sources for node, path in source.walk()}
    order = {node: index for index, node in enumerate(places)}
    # A layer is taken out of its stack once, and not once for each expert.
    opened: dict[tuple[str, str, str, _Path], Tensor] = {}

    def taken(target: Arrangement) -> list[Arrangement]:
        if target in places or target.step is None:
            return [target]
        return [node for one in target.inner for node in taken(one)]

    def build(target: Arrangement, tensors: Mapping[str, Tensor]) -> Tensor:
        if target.step and target not in places:
            return target.step.join([build(one, tensors) for one in target.inner])
        name, path = places[target]
        return follow(tensors[name], path)

    def follow(stored: Tensor, path: _Path) -> Tensor:
        if not path:
            return stored
        (step, index), outer = path[-1], path[:-1]
        if (key := (stored.role, stored.name, stored.state, outer)) not in opened:
            opened[key] = follow(stored, outer)
        return step.take(opened[key], index)

    def origin(target: Arrangement) -> Origin:
        names = tuple(dict.fromkeys(places[node][0] for node in taken(target)))
        is_whole = target in places and not places[target][1]
        return Origin(names, None if is_whole else functools.partial(build, target))

    return {name: origin(targets[name]) for name in sorted(targets, key=lambda name: order[taken(targets[name])[0]])}
