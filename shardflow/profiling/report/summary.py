"""A report in a few lines, for the terminal and for Prefect's artifact."""

import textwrap

from shardflow.profiling.formatting import duration
from shardflow.profiling.model import Figures, RankReport, Report
from shardflow.text import as_markdown

#: A table's heading for each time in `Figures`.
TIMES = {
    "step_ns": "Step",
    "computation_ns": "Computation",
    "communication_ns": "Communication",
    "overlap_ns": "Overlap",
    "others_ns": "Others",
    "waiting_ns": "Waiting",
    "idle_ns": "Idle",
}
_RANKS_SHOWN = 16
_WIDTH = 100


def per_step(total: Figures, steps: int) -> list[float]:
    return [getattr(total, name) / steps for name in TIMES]


def blamed_ranks(report: Report) -> list[int]:
    """The ranks that a cause names or that are stragglers, worst first. A slow link is no rank's fault."""
    named = [rank for cause in report.causes if cause.cause != "link" for rank in cause.ranks]
    return list(dict.fromkeys(named + [one.rank for one in report.stragglers]))


def _shown(report: Report) -> tuple[list[RankReport], str]:
    """The blamed ranks and the first ones, and a caption that says so."""
    order = {rank: index for index, rank in enumerate(blamed_ranks(report)[: _RANKS_SHOWN // 2])}
    chosen = sorted(report.ranks, key=lambda rank: order.get(rank.rank, len(order)))[:_RANKS_SHOWN]
    part = f", for {len(chosen)} of {len(report.ranks):,} ranks" if len(chosen) < len(report.ranks) else ""
    return sorted(chosen, key=lambda rank: rank.rank), f"Mean per step ({report.definitions} definitions){part}"


def _rows(ranks: list[RankReport]) -> list[list[str]]:
    rows = [
        [str(one.rank), f"{len(one.steps):,}", *map(duration, per_step(one.total, len(one.steps)))] for one in ranks
    ]
    return [["Rank", "Steps", *TIMES.values()], *rows]


def plain_text(report: Report) -> str:
    lines = []
    for finding in report.findings:
        lines.append(f"{'!' if finding.level == 'problem' else '-'} {finding.title}.")
        for text in (finding.text, finding.remedy and f"What to try: {finding.remedy}"):
            lines += textwrap.wrap(text, _WIDTH, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False)
    ranks, caption = _shown(report)
    rows = _rows(ranks)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)) for row in rows]
    return "\n".join([*lines, "", f"{caption}:", *(f"  {row}" for row in table), ""])


def markdown(report: Report, summary: str) -> str:
    lines = [as_markdown(summary), ""]
    lines += [f"- **{as_markdown(one.title)}.** {as_markdown(f'{one.text} {one.remedy}')}" for one in report.findings]
    if report.ranks:
        ranks, caption = _shown(report)
        header, *rows = _rows(ranks)
        lines += ["", f"{caption}:", "", *(f"| {' | '.join(row)} |" for row in (header, ["--:"] * len(header), *rows))]
    if cautions := [*(file.message for file in report.unreadable), *report.warnings]:
        lines += ["", "**Warnings**", "", *(f"- {as_markdown(text)}" for text in cautions[:_RANKS_SHOWN])]
    return "\n".join(lines)
