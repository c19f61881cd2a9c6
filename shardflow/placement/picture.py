"""The traffic between GPUs in rank order and as placed, as two heat maps in one SVG file."""

import html
import itertools
from collections.abc import Iterator

import numpy as np

from shardflow.placement.cluster.model import Cluster
from shardflow.placement.solver.problem import Floats, Indices, Problem
from shardflow.text import format_size

_CELLS, _LABELS, _LABEL_LENGTH = 64, 24, 16
_SIDE, _LEFT, _TOP, _PANEL = 384, 124, 116, 530
#: From light to dark. Each shade has three times the bytes of the one before.
_INSIDE = ("#deebf7", "#b3d3ea", "#7fb5db", "#4a94c7", "#226bb0", "#0a3f82")
_BETWEEN = ("#fee8d0", "#fdcb9b", "#fda660", "#f27a2b", "#d14e06", "#8f2d04")


def draw(cluster: Cluster, problem: Problem, placement: Indices) -> bytes:
    hosts = np.array([device.host for device in cluster.devices])
    identity = np.arange(problem.ranks)
    cells, unit = _cells(hosts, np.isin(hosts, hosts[np.concatenate([identity, placement])]))
    panels = {"Rank order": identity, "As placed": placement}
    sums = {title: _sums(problem, cells, hosts, where) for title, where in panels.items()}
    most = max(float(max(inside.max(), between.max())) for inside, between in sums.values()) or 1
    width, height = 2 * _PANEL + 20, _TOP + _SIDE + 100
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="12" fill="#222" role="img">',
        '<title>Traffic before and after placement</title><rect width="100%" height="100%" fill="#fff"/>',
        _text(20, 30, f"Traffic of {problem.ranks:,} ranks, before and after placement", 'font-size="18"'),
        _text(20, 50, f"Rows send to columns, {unit}. The score is bytes over bandwidth. It is not a step time."),
    ]
    for index, (title, where) in enumerate(panels.items()):
        inside, between = sums[title]
        share = between.sum() / (inside.sum() + between.sum() or 1)
        parts += [
            f'<g transform="translate({_LEFT + index * _PANEL} {_TOP})">',
            _text(0, -28, f"{title}: score {problem.cost(where):.4g} s", 'font-size="15" font-weight="bold"'),
            _text(0, -10, f"{format_size(between.sum())} between hosts, {share:.0%} of all traffic"),
            *_squares(inside, between, most),
            *_host_marks(cluster, hosts, cells),
            "</g>",
        ]
    return "\n".join([*parts, *_legend(most), "</svg>\n"]).encode()


def _cells(hosts: Indices, shown: np.ndarray[tuple[int, ...], np.dtype[np.bool_]]) -> tuple[Indices, str]:
    """Each device's row, or -1 on a host that neither placement uses, and what a row stands for."""
    cells, unit = np.cumsum(shown) - 1, "one GPU each"
    if cells.max() >= _CELLS:
        used = np.unique(hosts[shown])
        together = -(-len(used) // _CELLS)
        cells = np.searchsorted(used, hosts) // together
        unit = "one host each" if together == 1 else f"{together} hosts each"
    return np.where(shown, cells, -1), unit


def _sums(problem: Problem, cells: Indices, hosts: Indices, placement: Indices) -> tuple[Floats, Floats]:
    """Each cell's bytes inside hosts, and between them."""
    sources, targets, sizes = problem.edges
    sources, targets, count = placement[sources], placement[targets], cells.max() + 1
    index = ((hosts[sources] != hosts[targets]) * count + cells[sources]) * count + cells[targets]
    inside, between = np.bincount(index, sizes, 2 * count * count).astype(float).reshape(2, count, count)
    return inside, between


def _squares(inside: Floats, between: Floats, most: float) -> Iterator[str]:
    step = _SIDE / len(inside)
    for row, column in np.argwhere(inside + between):
        size = inside[row, column] + between[row, column]
        shades = _BETWEEN if between[row, column] > inside[row, column] else _INSIDE
        shade = shades[-1 - int(np.clip(np.log(most / size) / np.log(3), 0, len(shades) - 1))]
        yield (
            f'<rect x="{column * step:.5g}" y="{row * step:.5g}" width="{step:.5g}" height="{step:.5g}" '
            f'fill="{shade}" shape-rendering="crispEdges"><title>{format_size(size)}</title></rect>'
        )


def _host_marks(cluster: Cluster, hosts: Indices, cells: Indices) -> Iterator[str]:
    count = cells.max() + 1
    first_hosts = [int(hosts[np.argmax(cells == cell)]) for cell in range(count)]
    step, start, last_label = _SIDE / count, 0.0, -np.inf
    for host, run in itertools.groupby(first_hosts):
        side = step * len(list(run))
        yield f'<path d="M{start:.5g} {start:.5g}h{side:.5g}v{side:.5g}h-{side:.5g}z" fill="none" stroke="#888"/>'
        if (middle := start + side / 2 + 4) - last_label >= _SIDE / _LABELS:
            name, last_label = cluster.hosts[host].name, middle
            name = name if len(name) <= _LABEL_LENGTH else f"{name[:8]}…{name[9 - _LABEL_LENGTH :]}"
            yield _text(-6, middle, name, 'text-anchor="end" font-size="11"')
        start += side
    yield f'<rect width="{_SIDE}" height="{_SIDE}" fill="none" stroke="#888"/>'


def _legend(most: float) -> Iterator[str]:
    for row, (name, shades) in enumerate((("Inside a host", _INSIDE), ("Between hosts", _BETWEEN))):
        top = _TOP + _SIDE + 24 + 20 * row
        yield _text(_LEFT - 6, top + 12, name, 'text-anchor="end"')
        for index, shade in enumerate(shades):
            yield f'<rect x="{_LEFT + 64 * index}" y="{top}" width="64" height="16" fill="{shade}"/>'
    for index in range(len(_INSIDE)):
        limit = format_size(most / 3 ** (len(_INSIDE) - 1 - index))
        yield _text(_LEFT + 64 * (index + 1), _TOP + _SIDE + 76, limit, 'text-anchor="middle" font-size="11"')


def _text(x: float, y: float, content: str, style: str = "") -> str:
    return f'<text x="{x:.5g}" y="{y:.5g}" {style}>{html.escape(content)}</text>'
