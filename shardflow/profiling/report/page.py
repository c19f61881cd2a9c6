"""Renders report.html. Only its two charts need JavaScript."""

import base64
import functools
import hashlib
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from shardflow.profiling import formatting
from shardflow.profiling.analysis.ranks import step_keys
from shardflow.profiling.model import Report
from shardflow.profiling.report.summary import TIMES, blamed_ranks, per_step
from shardflow.profiling.report.worst_step import Picture
from shardflow.text import counted, format_size
from shardflow.version import VERSION

_HERE = Path(__file__).parent
_KERNELS_SHOWN = 50
_COLLECTIVES_SHOWN = 1000


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters.update(
        duration=formatting.duration,
        signed=formatting.signed,
        percent=formatting.percent,
        ranges=formatting.ranges,
        short_name=formatting.short_name,
        counted=counted,
        size=format_size,
    )
    return environment.from_string((_HERE / "page.jinja").read_text("utf-8"))


def page(report: Report, picture: Picture) -> str:
    style, script = ((_HERE / name).read_text("utf-8") for name in ("page.css", "page.js"))
    return _template().render(
        report=report,
        version=VERSION,
        times=TIMES,
        per_step=per_step,
        picture=picture,
        stragglers=set(blamed_ranks(report)),
        has_clocks=any(rank.clock_offset_ns for rank in report.ranks),
        has_memory=any(rank.memory and rank.memory.on_device for rank in report.ranks),
        has_rates=any(rank.matrix_products for rank in report.ranks),
        on_device=any(rank.has_device_events for rank in report.ranks),
        kernels=report.kernels[:_KERNELS_SHOWN],
        collectives=report.collectives[:_COLLECTIVES_SHOWN],
        chart=_chart_data(report),
        style=Markup(style),
        script=Markup(script),
        policy=f"default-src 'none'; img-src data:; style-src {_hash(style)}; script-src {_hash(script)}",
    )


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _chart_data(report: Report) -> dict[str, Any]:
    """Each rank has a row for each of its steps: the step's position among the run's, and then its times."""
    keys = [step_keys(step.step for step in rank.steps) for rank in report.ranks]
    columns = {key: column for column, key in enumerate(sorted({key for mine in keys for key in mine}))}
    typical = {rank.rank for rank in report.typical_ranks}
    return {
        "steps": [str(number) for _, number in columns],
        "times": [name.removesuffix("_ns") for name in TIMES],
        "stragglers": blamed_ranks(report),
        "ranks": [
            {
                "rank": rank.rank,
                "typical": rank.rank in typical,
                "rows": [
                    [columns[key], *(getattr(step, name) for name in TIMES)]
                    for key, step in zip(mine, rank.steps, strict=True)
                ],
            }
            for rank, mine in zip(report.ranks, keys, strict=True)
        ],
    }
