"""All ranks on one clock: each one's steps, activities, collectives and longest ranges, in bounded size.

The file is in Chrome's trace format, and holds no single kernels. To fit `MOST_EVENTS`, a run of short activities is
drawn as the one that fills most of it, and the shortest collectives are left out.
"""

import gzip
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardflow.profiling.analysis.activities import Activity
from shardflow.profiling.analysis.intervals import Spans, holding, union
from shardflow.profiling.analysis.ranks import Rank, Run
from shardflow.profiling.analysis.segments import Segments, coarsened, concatenated, cut
from shardflow.profiling.model import FORMAT_VERSION, Report

#: The most events in the file, for any number of ranks up to a few thousand.
MOST_EVENTS = 200_000
_TRACKS = ("Causes", "Steps", "Activity", "Collectives", "Host ranges")
_LANES = 16


@dataclass
class Track:
    """One rank, with times on the first rank's clock."""

    rank: Rank
    offset_ns: int
    steps: Spans
    activities: Segments


def tracks_of(run: Run, waited: dict[int, Spans], offsets: dict[int, int]) -> list[Track]:
    tracks = []
    for rank in run.ranks:
        offset, waits = offsets.get(rank.rank, 0), union(waited[rank.rank])
        mine = concatenated([window.activities.segments.shifted(window.origin_ns) for window in rank.windows])
        mine = mine.only(np.argsort(mine.start, kind="stable"))
        pieces = cut(mine.spans, [waits])
        label = mine.label[holding(mine.spans, pieces.start)]
        label[(label == Activity.COMMUNICATION) & (holding(waits, pieces.start) >= 0)] = Activity.WAITING
        steps = Spans(*(side - offset for side in rank.steps))
        tracks.append(Track(rank, offset, steps, Segments(*pieces, label).shifted(-offset)))
    return tracks


def activity_name(activity: int) -> str:
    return Activity(activity).name.replace("_", " ").capitalize()


def chrome_trace(report: Report, tracks: list[Track]) -> bytes:
    """Gzipped JSON in Chrome's trace event format, with a process for each rank."""
    origin = min(int(track.steps.start.min()) for track in tracks)
    budget = max(MOST_EVENTS // len(tracks), 50)
    lines = [line for track in tracks for line in _events(report, track, origin, budget)]
    about = {"format_version": FORMAT_VERSION, "source": report.source, "origin_ns": str(origin)}
    text = f'{{"displayTimeUnit":"ms","otherData":{json.dumps(about)},"traceEvents":[\n' + ",\n".join(lines) + "\n]}\n"
    return gzip.compress(text.encode(), 4, mtime=0)


def _events(report: Report, track: Track, origin: int, budget: int) -> Iterator[str]:
    rank, calls = track.rank, track.rank.collectives

    def metadata(name: str, thread: int, /, **arguments: Any) -> str:
        return json.dumps({"ph": "M", "name": name, "pid": rank.rank + 1, "tid": thread, "args": arguments})

    def drawn(title: str, events: Segments, names: list[str], most: int) -> Iterator[str]:
        """The longest events. Those of one thread must nest, so events that overlap go to further threads."""
        events = events.only(events.start >= origin)
        events = events.only(np.argsort(events.start - events.end, kind="stable")[:most])
        events = events.only(np.lexsort((-events.end, events.start))).shifted(-origin)
        quoted = [json.dumps(name) for name in names]
        lanes: list[list[int]] = []
        first = (rank.rank + 1) * 100 + _TRACKS.index(title) * _LANES
        for start, end, label in zip(*(column.tolist() for column in events), strict=True):
            lane = _lane(lanes, start, end, may_nest=title == "Host ranges")
            if lane is not None:
                yield (
                    f'{{"ph":"X","cat":"{title}","name":{quoted[label]},"pid":{rank.rank + 1},"tid":{first + lane},'
                    f'"ts":{start // 1000}.{start % 1000:03},"dur":{(end - start) // 1000}.{(end - start) % 1000:03}}}'
                )
        for lane in range(len(lanes)):
            yield metadata("thread_name", first + lane, name=title)

    yield metadata("process_name", 0, name=f"rank {rank.rank}" + f" on {rank.host}" * bool(rank.host))
    yield metadata("process_sort_index", 0, sort_index=rank.rank)
    marks = [
        (step, index)
        for index, cause in enumerate(report.causes)
        if rank.rank in cause.ranks
        for step in np.flatnonzero(np.isin(rank.numbers, cause.steps)).tolist()
    ]
    step, cause = np.array(marks, np.int64).reshape(-1, 2).T
    yield from drawn("Causes", Segments(*track.steps.only(step), cause), [c.title for c in report.causes], budget // 20)
    names = [f"ProfilerStep#{number}" for number in rank.numbers]
    yield from drawn("Steps", Segments(*track.steps, np.arange(len(names))), names, budget // 5)
    activities = coarsened(track.activities, budget * 2 // 5)
    yield from drawn("Activity", activities, list(map(activity_name, Activity)), budget)
    timed = Segments(*calls.spans, calls.call).only(calls.timed).shifted(-track.offset_ns)
    names = [call.name[:120] if call.kind == "other" else call.kind for call in calls.calls]
    yield from drawn("Collectives", timed, names, budget // 5)
    parts, names = [], []
    for window in rank.windows:
        ranges = window.activities.ranges.shifted(window.origin_ns - track.offset_ns)
        parts.append(ranges._replace(label=ranges.label + len(names)))
        names += window.activities.range_names
    yield from drawn("Host ranges", concatenated(parts), names, budget // 10)


def _lane(lanes: list[list[int]], start: int, end: int, may_nest: bool) -> int | None:
    """The first lane that has room. Each is a stack of the ends of its open events."""
    for index, lane in enumerate(lanes):
        while lane and lane[-1] <= start:
            lane.pop()
        if not lane or (may_nest and end <= lane[-1]):
            lane.append(end)
            return index
    if len(lanes) == _LANES:
        return None
    lanes.append([end])
    return len(lanes) - 1
