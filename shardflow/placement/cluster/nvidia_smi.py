"""The matrix that `nvidia-smi topo -m` prints."""

import re
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

#: In GB/s one way: one NVLink since Volta, and PCIe 4 x16, less the more bridges lie between.
DEFAULT_LINKS = {"NV": 25.0, "PIX": 24.0, "PXB": 22.0, "PHB": 20.0, "NODE": 18.0, "SYS": 14.0}
# The header is underlined, also in a pipe. Copying from a terminal often loses the escape character.
_STYLE = re.compile(r"\x1b?\[[0-9;]*m")
_ROW = re.compile(r"\s*GPU([0-9]{1,4})\s+(?!GPU[0-9]|CPU|NIC|mlx|:)(.*)")
_CELL = re.compile(r"NV([1-9][0-9]?)|[A-Z]+")


def parse_topology(text: str, links: Mapping[str, float]) -> NDArray[np.float64]:
    """The bandwidth between a host's GPUs. Network cards, affinities and the legend are skipped."""
    lines = _STYLE.sub("", text).splitlines()
    rows = [(int(match[1]), match[2].split()) for line in lines if (match := _ROW.fullmatch(line))]
    if not rows:
        raise ValueError("it has no row such as `GPU0 X NV12`. Give the output of `nvidia-smi topo -m`")
    if [number for number, _ in rows] != list(range(len(rows))):
        found = ", ".join(f"GPU{number}" for number, _ in rows[:20])
        raise ValueError(f"its rows are {found}. Give one whole matrix, from GPU0 on")
    named = {int(number) for line in lines if not _ROW.fullmatch(line) for number in re.findall(r"GPU(\d+)\s", line)}
    if max(named, default=0) >= len(rows):
        raise ValueError(f"its header has GPU{max(named)}, but its rows end at GPU{len(rows) - 1}. It was cut short")
    bandwidth = np.full((len(rows), len(rows)), np.inf)
    for source, cells in rows:
        if len(cells) < len(rows) or cells[source] != "X":
            raise ValueError(f"the row GPU{source} must have {len(rows)} links, with X for itself")
        for target, cell in enumerate(cells[: len(rows)]):
            match = _CELL.fullmatch(cell)
            kind = "NV" if match and match[1] else {"SOC": "SYS"}.get(cell, cell)  # SOC is the name in old drivers.
            if match and kind in links and cell != "NV":
                bandwidth[source, target] = links[kind] * int(match[1] or 1)
            elif target != source:
                raise ValueError(f"GPU{source} to GPU{target} is {cell!r}, which is not a known kind of link")
    return bandwidth
