"""The picture of one step across ranks, on which the worst cause is marked."""

from dataclasses import dataclass

import numpy as np

from shardflow.profiling.analysis.activities import Activity
from shardflow.profiling.analysis.segments import Segments, coarsened
from shardflow.profiling.formatting import duration
from shardflow.profiling.model import Cause, Report
from shardflow.profiling.report.timeline import Track, activity_name

_ROWS, _BLAMED_ROWS, _BARS_IN_A_ROW = 16, 8, 80


@dataclass
class Bar:
    """`left` and `width` are percentages of the picture."""

    left: float
    width: float
    activity: str
    tip: str
    #: The words on a bar that shows the cause. They are empty where it is too narrow, and None on other bars.
    mark: str | None


@dataclass
class Row:
    rank: int
    host: str
    is_blamed: bool
    bars: list[Bar]


@dataclass
class Picture:
    step: int
    cause: Cause | None
    rows: list[Row]
    ticks: list[tuple[float, str]]
    #: The class and the name of each activity in the picture.
    legend: list[tuple[str, str]]


def worst_step(report: Report, tracks: list[Track]) -> Picture:
    """The longest step of those that the worst cause names, or of all."""
    cause = report.causes[0] if report.causes else None
    tracks = [track for track in tracks if track.rank.is_whole] or tracks
    lengths: dict[tuple[int, int], list[int]] = {}
    for track in tracks:
        keys = zip(track.rank.columns.tolist(), track.rank.numbers, strict=True)
        for key, length in zip(keys, (track.steps.end - track.steps.start).tolist(), strict=True):
            if cause is None or (key[1] in cause.steps and (not cause.ranks or track.rank.rank in cause.ranks)):
                lengths.setdefault(key, []).append(length)
    column, number = max(lengths, key=lambda key: np.median(lengths[key]))
    spans = {
        track.rank.rank: track.steps.only(track.rank.columns == column)
        for track in tracks
        if column in track.rank.columns
    }
    tracks = [track for track in tracks if track.rank.rank in spans]
    # Ranks whose clock is unknown may be far apart, so each then starts at the left.
    aligned = all(rank.clock_offset_ns is not None for rank in report.ranks if rank.rank in spans)
    first = min(int(span.start[0]) for span in spans.values())
    starts = {rank: first if aligned else int(span.start[0]) for rank, span in spans.items()}
    width = max(*(int(span.end[0]) - starts[rank] for rank, span in spans.items()), 1)
    seen = {track.rank.rank: _between(track, starts[track.rank.rank], width) for track in tracks}

    marked = None
    if cause:
        marked = Activity.COMMUNICATION if cause.cause == "link" else Activity[cause.evidence.activity.upper()]
    blamed = _blamed(cause, marked, seen)
    rows = [
        Row(rank, track.rank.host, rank in blamed, _bars(seen[rank], width, marked if rank in blamed else None))
        for track in _shown(tracks, blamed)
        for rank in [track.rank.rank]
    ]
    present = {bar.activity for row in rows for bar in row.bars if bar.width >= 0.1}
    legend = [(one.name.lower(), activity_name(one)) for one in Activity if one.name.lower() in present]
    return Picture(number, cause, rows, _ticks(width), legend)


def _between(track: Track, start: int, width: int) -> Segments:
    moved = track.activities.shifted(-start)
    inside = moved.only((moved.end > 0) & (moved.start < width))
    return Segments(inside.start.clip(0), inside.end.clip(max=width), inside.label)


def _blamed(cause: Cause | None, marked: Activity | None, seen: dict[int, Segments]) -> list[int]:
    if cause is None:
        return []
    if cause.evidence.pattern == "by_turns":
        return [max(seen, key=lambda rank: seen[rank].only(seen[rank].label == marked).spans.length)]
    return [rank for rank in cause.ranks or seen if rank in seen]


def _shown(tracks: list[Track], blamed: list[int]) -> list[Track]:
    """Some of the blamed ranks, and others that are spread evenly over the job."""

    def spread(ranks: list[int], most: int) -> list[int]:
        return [ranks[index] for index in np.linspace(0, len(ranks) - 1, min(most, len(ranks))).round().astype(int)]

    others = sorted({track.rank.rank for track in tracks} - set(blamed))
    chosen = spread(blamed, max(_BLAMED_ROWS, _ROWS - len(others)))
    chosen += spread(others, _ROWS - len(chosen))
    return [track for track in tracks if track.rank.rank in chosen]


def _bars(segments: Segments, width: int, marked: Activity | None) -> list[Bar]:
    bars = []
    segments = coarsened(segments, _BARS_IN_A_ROW)
    longest = (segments.end - segments.start)[segments.label == marked].max(initial=0)
    for start, end, label in zip(*(column.tolist() for column in segments), strict=True):
        tip, share = f"{activity_name(label)}: {duration(end - start)}", 100 * (end - start) / width
        mark = tip * (share > 0.75 * len(tip)) if label == marked and 4 * (end - start) >= longest else None
        bars.append(Bar(round(100 * start / width, 3), round(share, 3), Activity(label).name.lower(), tip, mark))
    return bars


def _ticks(width: int) -> list[tuple[float, str]]:
    power = 10 ** len(str(width // 8)) // 10
    every = next(factor * power for factor in (1, 2, 5, 10) if factor * power * 8 >= width)
    return [(round(100 * ns / width, 3), duration(ns)) for ns in range(0, max(width * 19 // 20, 1), every)]
