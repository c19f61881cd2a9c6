"""Robust statistics that tell a slow rank from noise. Arrays have a row for each rank and a column for each step."""

import warnings
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from shardflow.profiling.analysis.intervals import Mask
from shardflow.profiling.analysis.straggler_statistics import median_of_others
from shardflow.profiling.analysis.waiting import Floats

#: With fewer steps, nothing shows how much a rank varies by chance.
FEWEST_STEPS = 3
# The accepted chance that noise alone makes some row steadily slow, however many rows there are.
_BY_CHANCE = 0.001
# Timing noise has a long tail, so one step must lie much farther out than a normal distribution would ask.
_DEVIATIONS_OF_A_STALL = 8
_MAD_TO_DEVIATION = 1.4826


class Bars(NamedTuple):
    """The least excess that is worth naming: in most steps, and in a single one."""

    steady: float
    stall: float


class Outliers(NamedTuple):
    #: How much longer each row takes than the median of the others.
    excess: Floats
    #: The steps in which a row is slow, for the rows that are slow in most steps.
    steady: Mask
    #: The slow steps of the other rows.
    stalls: Mask


def rows_of(cells: Mask) -> Mask:
    return np.asarray(cells.any(axis=1))


def steps_of(cells: Mask) -> Mask:
    return np.asarray(cells.any(axis=0))


def median(values: Floats, axis: int | None = None) -> Any:
    """The median of the values that are not NaN, or NaN if there are none."""
    if not np.isnan(values).any() and values.size:
        return np.median(values, axis=axis)
    with warnings.catch_warnings(action="ignore"):
        return np.nanmedian(values, axis=axis)


def lower_median(values: Floats) -> Floats:
    """The median of each column. Of two middle values it is the lower, so that half are not taken for all."""
    known = (~np.isnan(values)).sum(axis=0)
    middle: Floats = np.take_along_axis(np.sort(values, axis=0), np.maximum(known - 1, 0)[None] // 2, axis=0)[0]
    return middle


def excess_over_peers(times: Floats) -> Floats:
    if len(times) < 2:
        return np.full_like(times, np.nan)
    alone = (~np.isnan(times)).sum(axis=0) < 2
    return np.where(alone, np.nan, times - median_of_others(np.where(alone, 0, times)))


def deviation(times: Floats) -> float:
    """By how much a row's excess varies by chance. Stalls in a minority of cells do not change the estimate."""
    excess = excess_over_peers(times)
    steps = int((~np.isnan(excess)).any(axis=0).sum())
    if steps < FEWEST_STEPS:
        return _MAD_TO_DEVIATION * float(np.nan_to_num(median(np.abs(excess)))) if len(times) > 3 else 0
    # The first is too large if one of two rows often stalls, and the second if steps differ on all rows alike.
    against_peers, over_time = (median(np.abs(one - median(one, axis=1)[:, None])) for one in (excess, times))
    # The median of a few steps lies closer to them than the true value does.
    return _MAD_TO_DEVIATION * float(min(against_peers, np.sqrt(2) * over_time)) * (1 + 2 / steps)


def find_outliers(times: Floats, bars: Bars, noise: float | None = None) -> Outliers:
    excess, noise = excess_over_peers(times), deviation(times) if noise is None else noise
    typical, steps = median(excess, axis=1), (~np.isnan(excess)).sum(axis=1)
    # A median's standard error is 1.25 times a mean's. With few values the bar rises, roughly as Student's t does.
    errors = NormalDist().inv_cdf(1 - _BY_CHANCE / len(times)) * (1 + 4 / max(steps.sum() - steps.max(), 1))
    bar = np.maximum(bars.steady, errors * 1.25 * noise / np.sqrt(np.maximum(steps, 1)))
    slow = excess >= typical[:, None] / 3
    is_steady = (steps >= FEWEST_STEPS) & (typical >= bar) & (3 * slow.sum(axis=1) > 2 * steps)
    stalls = (excess >= max(bars.stall, _DEVIATIONS_OF_A_STALL * noise)) & ~is_steady[:, None]
    if stalls.any():  # Once stalls are certain, smaller ones of the same order are taken to be of their kind.
        alike = excess >= max(median(excess[stalls]) / 3, bars.stall / 2, _DEVIATIONS_OF_A_STALL * noise / 2)
        alike = (alike | stalls) & ~is_steady[:, None]
        stalls = alike if by_turns(excess, alike) else alike & rows_of(stalls)[:, None]
    return Outliers(excess, slow & is_steady[:, None], stalls)


def stalled_steps(typical: Floats, least: float) -> Mask:
    """The steps that stand far above the usual one. `typical` has one value for each step."""
    excess = typical - median(typical)
    found: Mask = excess >= max(least, _DEVIATIONS_OF_A_STALL * _MAD_TO_DEVIATION * median(np.abs(excess)))
    return found


def by_turns(excess: Floats, stalls: Mask) -> bool:
    """Whether the stalls move from row to row, so that no row is more to blame than the rest."""
    steps, rows = steps_of(stalls), rows_of(stalls)
    if len({column.tobytes() for column in stalls.T[steps]}) < min(3, len(stalls)) or steps.sum() < 3:
        return False
    lost = np.where(stalls, excess, 0)
    # A few rows of many, each of which stalls again and again, are to blame.
    repeat = 2 * rows.sum() <= len(rows) and np.median(stalls.sum(axis=1)[rows]) >= 3
    return not repeat and lost.sum(axis=1).max() <= (0.75 if len(rows) == 2 else 0.6) * lost.max(axis=0).sum()
