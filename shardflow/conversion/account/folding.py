"""Keeps an account short: keys that differ only in their numbers, such as layers and ranks, make one entry."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from shardflow.checkpoint.account import AccountEntry, Fate
from shardflow.text import some

_NUMBER = re.compile(r"(?<![A-Za-z0-9])([0-9]{1,9})(?![A-Za-z0-9])")
#: Beyond this many entries with one fate and reason, the rest make a single entry.
_MAX_ENTRIES = 200
_MAX_RANGES = 8


class Line(NamedTuple):
    """What becomes of one key or file."""

    key: str
    fate: Fate
    reason: str = ""
    written_as: str | None = None
    #: What the summary calls it if it is dropped. It is empty for a copy of something that is written.
    topic: str = ""


def entries(lines: Iterable[Line]) -> list[AccountEntry]:
    """Return the entries, with what is left out first."""
    alike: dict[tuple[Fate, str], dict[tuple[str, str], list[Line]]] = defaultdict(lambda: defaultdict(list))
    for line in lines:
        alike[line.fate, line.reason][_form(line.key), _form(line.written_as or "")].append(line)
    result = []
    order = "dropped", "trimmed", "computed", "carried"
    for (fate, reason), forms in sorted(alike.items(), key=lambda item: order.index(item[0][0])):
        groups = list(forms.values())
        for group in groups[:_MAX_ENTRIES]:
            names = _fold([line.written_as for line in group if line.written_as]) if group[0].written_as else None
            result.append(AccountEntry(_fold([line.key for line in group]), len(group), fate, reason, names))
        if rest := [line.key for group in groups[_MAX_ENTRIES:] for line in group]:
            result.append(AccountEntry(_printable(some(rest, 3)), len(rest), fate, reason))
    return result


def folded(names: Iterable[str]) -> list[str]:
    """Return the names with their numbers as ranges, as in `layers.{0..31}.mlp`."""
    forms: dict[str, list[str]] = defaultdict(list)
    for name in dict.fromkeys(names):
        forms[_form(name)].append(name)
    return list(map(_fold, forms.values()))


def _form(name: str) -> str:
    return _NUMBER.sub("\0", name.replace("\0", "\1"))


def _fold(names: Sequence[str]) -> str:
    columns = zip(*map(_NUMBER.split, names), strict=True)
    return _printable("".join(_ranges(set(column)) for column in columns))


def _ranges(parts: set[str]) -> str:
    if len(parts) == 1:
        return parts.pop()
    steps = itertools.groupby(enumerate(sorted(parts, key=int)), lambda item: int(item[1]) - item[0])
    runs = [[number for _, number in run] for _, run in steps]
    ranges = [run[0] if len(run) == 1 else f"{run[0]}..{run[-1]}" for run in runs]
    if len(ranges) > _MAX_RANGES:
        ranges[_MAX_RANGES - 2 : -1] = ["..."]
    return f"{{{','.join(ranges)}}}"


def _printable(name: str) -> str:
    """A file's name can hold bytes that are not text, which JSON cannot."""
    return name.encode(errors="replace").decode()
