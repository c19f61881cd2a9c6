"""Gives names to an optimizer's positions, by fitting the shapes of their states to the model's parameters."""

from collections.abc import Hashable, Sequence

#: More partial fits than this leave the answer open.
_MAX_PARTIAL_FITS = 5000
_Path = tuple["_Path | None", int, int]


class NoSingleFit(Exception):
    """The positions fit the parameters in no way, or in several."""


def fit(groups: Sequence[Sequence[Hashable]], sizes: Sequence[Hashable]) -> list[list[int]]:
    """Return for each position of each group the index into `sizes` that it stands for.

    A group lists the size of each position's state, or None where any size fits. It holds parameters in the model's
    order, and may leave some out. For example, `fit([[4, 4], [2]], [4, 2, 9, 4])` is `[[0, 3], [1]]`.
    """
    total = sum(map(len, groups))
    # By how many positions of each group are filled: in how many ways, up to two, and one of those ways.
    partial: dict[tuple[int, ...], tuple[int, _Path | None]] = {(0,) * len(groups): (1, None)}
    for index, size in enumerate(sizes):
        following: dict[tuple[int, ...], tuple[int, _Path | None]] = {}
        for filled, (ways, path) in partial.items():
            steps = [(filled, path)] if total - sum(filled) < len(sizes) - index else []
            for number, (group, at) in enumerate(zip(groups, filled, strict=True)):
                if at < len(group) and group[at] in (None, size):
                    steps.append(((*filled[:number], at + 1, *filled[number + 1 :]), (path, number, index)))
            for key, longer in steps:
                following[key] = min(following.get(key, (0,))[0] + ways, 2), longer
        partial = following
        if len(partial) > _MAX_PARTIAL_FITS:
            raise NoSingleFit("their shapes do not settle which parameters they belong to")
    ways, path = partial.get(tuple(map(len, groups)), (0, None))
    if ways != 1:
        raise NoSingleFit(f"their shapes fit the model's parameters in {'more than one' if ways else 'no'} way")
    found: list[list[int]] = [[] for _ in groups]
    while path:
        path, number, index = path
        found[number].append(index)
    return [indices[::-1] for indices in found]
