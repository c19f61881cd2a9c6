"""Decides which rank each trace file belongs to, and drops files that repeat another one.

The rank comes from the file's content, or else from its path. Files with neither are numbered in the order of their
names, with a warning. Several files of one rank are consecutive windows of its run.
"""

import itertools
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from shardflow.profiling.analysis.calls import MAX_RANKS
from shardflow.profiling.analysis.window import Window
from shardflow.text import natural_key, some

_RANK_IN_NAME = [
    re.compile(rf"(?<![a-z])(?<!local[-_])(?<!node[-_])(?<![dtpe]p[-_]){word}[-_. =]?(\d{{1,7}})(?!\d)", re.IGNORECASE)
    for word in ("(?:global)?rank", "(?:worker(?:log)?|trainer)")
]
# What changes from one window of a process to the next: Paddle's time, torch's time stamp, and a step number.
_WINDOW_IN_NAME = re.compile(r"_time_[\d_-]+|[._-]\d{10,}|(?<![a-z])(step|iter(ation)?|window|cycle)[-_]?\d+", re.I)
_EXTENSIONS = re.compile(r"(\.(gz|json|sqlite|pb|pt|trace|paddle_trace))+$", re.IGNORECASE)


def by_rank(windows: Sequence[Window], warnings: list[str]) -> dict[int, list[Window]]:
    """Each rank's distinct windows, in the order of time."""
    found: dict[int, list[Window]] = defaultdict(list)
    unnamed: dict[str, list[Window]] = defaultdict(list)
    _number_devices(windows, warnings)
    for window in windows:
        rank = window.rank if window.rank is not None else rank_in_name(window.path)
        (unnamed[_worker(window.path)] if rank is None else found[rank]).append(window)
    workers = _joined_by_process(unnamed)
    numbers = [re.findall(r"\d+", name)[-1:] for name in workers]
    given = [int(number[0]) for number in numbers if number and len(number[0]) < 8]
    is_pid = any(number == [files[0].process] for number, files in zip(numbers, workers.values(), strict=True))
    limit = 8 * len(windows) + 8
    are_ranks = len({*given} - {*found}) == len(workers) and max(given, default=0) < limit and not is_pid
    if are_ranks and len(workers) + len(found) > 1:
        ranks: Iterable[int] = given
    else:
        ranks = (rank for rank in itertools.count() if rank not in found)
    chosen = dict(zip(workers, ranks, strict=False))
    if chosen and len(chosen) + len(found) > 1:
        examples = some((f"{workers[name][0].path} as rank {rank}" for name, rank in chosen.items()), 3)
        warnings.append(f"Some traces state no rank, in the file or as rank-N in the name. Took {examples}.")
    found |= {rank: workers[name] for name, rank in chosen.items()}
    return {rank: _distinct(rank, found[rank], warnings) for rank in sorted(found)}


def _number_devices(windows: Sequence[Window], warnings: list[str]) -> None:
    """Give ranks to the GPUs of files that hold several. Nsight writes one file for a host, and records no rank."""
    counts = Counter(window.path for window in windows)
    shared = [window for window in windows if counts[window.path] > 1]
    for rank, window in enumerate(shared):
        window.rank = rank
    if len(files := list(dict.fromkeys(window.path for window in shared))) > 1:
        warnings.append(f"Nsight records no ranks, so the GPUs are numbered in the order of {some(files, 3)}.")


def rank_in_name(path: str) -> int | None:
    """The rank that `rank-3` or `worker3` states, in the file's name or else in the nearest folder's."""
    for pattern, part in itertools.product(_RANK_IN_NAME, reversed(path.split("/"))):
        # A default name holds the host and the process id, and one host called worker-0 runs several ranks.
        is_default = re.search(r"pid_?\d+|_\d+\.\d{10,}\.pt\.", part) and pattern is not _RANK_IN_NAME[0]
        if is_default and not re.match(r"(?i)(worker|trainer)[-_]?\d+(\.\d{10,}|_step_?\d)", part):
            return None
        if (match := pattern.search(part)) and int(match[1]) < MAX_RANKS:
            return int(match[1])
    return None


def _worker(path: str) -> str:
    folder, name = posixpath.split(path)
    return _WINDOW_IN_NAME.sub("", posixpath.join(folder, _EXTENSIONS.sub("", name)))


def _joined_by_process(workers: dict[str, list[Window]]) -> dict[str, list[Window]]:
    """Join the files of one process. Names do not show it, and nor does a process id, which containers repeat."""
    joined: dict[str, list[Window]] = {}
    names: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name in sorted(workers, key=natural_key):
        mine = workers[name]
        alike = names[mine[0].host, mine[0].process]
        same = next((other for other in alike[-8:] if _one_process(joined[other], mine)), None)
        if same is None:
            alike.append(name)
        joined.setdefault(name if same is None else same, []).extend(mine)
    return joined


def _one_process(these: list[Window], those: list[Window]) -> bool:
    """Whether each pair of files is either the same trace in two encodings, or two different times."""

    def fit(one: Window, other: Window) -> bool:
        if not _overlap(one, other):
            return not (one.has_steps and {*one.numbers} & {*other.numbers})
        same_name = _worker(posixpath.basename(one.path)) == _worker(posixpath.basename(other.path))
        encoded_alike = _EXTENSIONS.findall(one.path) == _EXTENSIONS.findall(other.path)
        return same_name and not encoded_alike and _same_figures(one, other)

    return all(fit(one, other) for one in these for other in those)


def _overlap(one: Window, other: Window) -> bool:
    shared = min(one.end_ns, other.end_ns) - max(one.start_ns, other.start_ns)
    shorter = min(one.end_ns - one.start_ns, other.end_ns - other.start_ns)
    other_steps = one.has_steps and other.has_steps and not {*one.numbers} & {*other.numbers}
    return 2 * shared >= shorter and not other_steps


def _same_figures(one: Window, other: Window) -> bool:
    return one.numbers == other.numbers and bool((abs(one.figures - other.figures) <= one.figures // 1000 + 2).all())


def _distinct(rank: int, windows: list[Window], warnings: list[str]) -> list[Window]:
    kept: list[Window] = []
    # Of two copies, prefer the complete one, and then the .pb, whose times are exact integers.
    for window in sorted(windows, key=lambda one: (not one.is_whole, not one.path.endswith(".pb"), -one.events)):
        twin = next((other for other in kept if _overlap(window, other)), None)
        if twin is None:
            kept.append(window)
        elif window.is_whole and not _same_figures(window, twin):
            warnings.append(
                f"{window.path} was left out: it covers the same steps of rank {rank} as {twin.path}, and differs."
            )
    kept.sort(key=lambda window: (window.start_ns, window.numbers[0]))
    if len({window.process for window in kept if window.process}) > 1:
        warnings.append(
            f"The files of rank {rank} come from different processes ({some((one.path for one in kept), 3)}), and "
            "were taken as consecutive windows. If they are different runs, name the folder of one."
        )
    return kept
