"""Which tensor of one checkpoint stands for which of another."""

from collections.abc import Iterator

from shardflow.checking.opening import Opened
from shardflow.checkpoint.model import Checkpoint, Role, Tensor

#: The most precise copy of a tensor of the model, and a copy beside that. The other roles are the optimizer's states.
WEIGHT, WORKING = "weight", "working weight"


class Matcher:
    def __init__(self, sides: tuple[Opened, Opened]) -> None:
        self._sides, self._held = sides, [_held(side.model) for side in sides]
        self._ties: dict[str, set[str]] = {}
        for tie in (tie for side in sides for tie in side.model.aliases.items()):
            names = {*tie, *(name for end in tie for name in self._ties.get(end, ()))}
            self._ties |= dict.fromkeys(names, names)

    def find(self, side: int, role: str, name: str) -> Tensor | None:
        """Under any of the names that either side ties together."""
        held = self._held[side].get(role, {})
        own = self._sides[side].model.aliases.get(name, name)
        return held.get(own) or next((held[other] for other in sorted(self._ties.get(name, ())) if other in held), None)

    def matches(self, role: str) -> Iterator[tuple[str, Tensor | None, Tensor | None]]:
        """Each name with both sides' tensors. A second name counts only where it gives another pair.

        They are in the order of one side's bytes. Which side that is does not depend on the order of the sides.
        """
        order = sorted((0, 1), key=lambda at: (self._sides[at].is_result, self._sides[at].url))
        names = [name for at in order for name in self._held[at].get(role, ())]
        if role == WEIGHT:
            names += [alias for at in order for alias in self._sides[at].model.aliases]
        seen = set()
        for name in dict.fromkeys(names):
            first, second = self.find(0, role, name), self.find(1, role, name)
            if (first or second) and (stored := (first and first.name, second and second.name)) not in seen:
                seen.add(stored)
                yield name, first, second

    def shapes(self, *tensors: Tensor) -> list[tuple[int, ...]]:
        """Both sides' shapes without the vocabulary padding that either side knows of."""
        known = [side.model.unpadded_rows.get(one.name) for side, one in zip(self._sides, tensors, strict=True)]
        return [
            (min(rows, tensor.shape[0]), *tensor.shape[1:]) if rows and tensor.shape else tensor.shape
            for tensor, rows in zip(tensors, (known[0] or known[1], known[1] or known[0]), strict=True)
        ]


def _held(checkpoint: Checkpoint) -> dict[str, dict[str, Tensor]]:
    """Tensors by what they stand for and by name. `weight` is the most precise copy."""
    best = checkpoint.state_dict()
    copies = {tensor.name: tensor for tensor in checkpoint.with_role(Role.WEIGHT) if best[tensor.name] != tensor}
    held = {WEIGHT: best, WORKING: copies}
    for tensor in checkpoint.with_role(Role.STATE):
        held.setdefault(tensor.state, {})[tensor.name] = tensor
    return held
