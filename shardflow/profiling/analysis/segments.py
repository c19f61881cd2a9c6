"""A stretch of time cut into labelled pieces that do not overlap, and a coarser form of it for pictures."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardflow.profiling.analysis.intervals import Ints, Mask, Spans, holding


class Segments(NamedTuple):
    start: Ints
    end: Ints
    label: Ints

    @property
    def spans(self) -> Spans:
        return Spans(self.start, self.end)

    def only(self, chosen: Ints | Mask) -> "Segments":
        return Segments(self.start[chosen], self.end[chosen], self.label[chosen])

    def shifted(self, by: int) -> "Segments":
        return Segments(self.start + by, self.end + by, self.label)


def concatenated(parts: Sequence[Segments]) -> Segments:
    return Segments(*map(np.concatenate, zip(*parts, strict=True)))


def cut(within: Spans, by: Sequence[Spans]) -> Spans:
    """Cut sorted intervals wherever one of them, or one in `by`, starts or ends."""
    edges = np.sort(np.concatenate([side for spans in (within, *by) for side in spans]), kind="stable")
    pieces = Spans(edges[:-1], edges[1:])
    return pieces.only((pieces.end > pieces.start) & (holding(within, pieces.start) >= 0))


def painted(within: Spans, layers: Sequence[tuple[int, Spans]], otherwise: int) -> Segments:
    """Give each moment the label of the first layer that covers it. Each layer is a union."""
    layers = [(label, spans) for label, spans in layers if len(spans.start)]
    pieces = cut(within, [spans for _, spans in layers])
    labels = np.full(len(pieces.start), otherwise, np.int64)
    for label, spans in reversed(layers):
        labels[holding(spans, pieces.start) >= 0] = label
    return Segments(*pieces, labels)


def merged(segments: Segments, apart: Mask | bool = False) -> Segments:
    """Join neighbours that have one label, except where `apart` is true of the boundary between them."""
    start, end, label = segments
    if not len(start):
        return segments
    differs = (label[1:] != label[:-1]) | (start[1:] != end[:-1]) | apart
    first = np.append(True, differs)
    return Segments(start[first], end[np.append(differs, True)], label[first])


def coarsened(segments: Segments, most: int) -> Segments:
    """At most `most` segments. Long ones stay exact, and a run of short ones takes the label that fills most of it."""
    segments = merged(segments)
    resolution = max(segments.spans.length // max(most, 1), 1)
    while len(segments.start) > most:
        start, end, label = segments
        is_long, cell = end - start >= resolution, (start - start[0]) // resolution
        differs = is_long[1:] | is_long[:-1] | (cell[1:] != cell[:-1])
        run, labels = np.append(0, np.cumsum(differs)), int(label.max()) + 1
        times = np.bincount(run * labels + label, end - start, (int(run[-1]) + 1) * labels).reshape(-1, labels)
        segments = merged(Segments(start[np.append(True, differs)], end[np.append(differs, True)], times.argmax(1)))
        resolution *= 2
    return segments
