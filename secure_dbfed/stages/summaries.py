"""A cohort table's figures, from noised sums. An interval is for the noise, and not for sampling.

A figure is withheld if its interval would say next to nothing.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from secure_dbfed.store.description import Estimate, Level

ROUNDING = 1e-6  # the most that adding up people's weights can be off by

_Z = 2.0  # a little over 95%
_CLEAR = 4.0  # deviations, by which a count must stand out before anything is divided by it
_WIDEST_SHARE, _WIDEST_OF_RANGE = 0.5, 0.5

Count = tuple[float, float]  # and the variance of its noise


class Noisy(NamedTuple):
    values: np.ndarray  # by cohort first
    variance: np.ndarray  # of each value of a cohort

    def at(self, cohort: int, cell: int) -> Count:
        return float(self.values[cohort, cell]), float(self.variance[cohort])


class Bins(NamedTuple):
    edges: np.ndarray
    counts: Noisy  # the missing cells, and then those below, between and above the edges

    def balance(self, cohort: int) -> np.ndarray:
        """At each edge, how many more lie below it than do not."""
        counts = self.counts.values[cohort, 1:]
        return np.asarray(2 * counts.cumsum()[:-1] - counts.sum())


class Scale(NamedTuple):
    """By which a number's moments are bounded."""

    centre: float
    reach: float
    falls_short: bool  # of values that show through the noise
    unseen: float  # rows that a long tail may have beyond the reach; negative for a lower tail


def size(count: float, variance: float) -> Estimate | None:
    return _count(count, variance) if not variance or _is_clear(count, variance) else None


def level(value: str | None, count: Count, whole: Count) -> Level:
    if not _is_clear(*whole):
        return Level(value=value, count=None, share=None)
    share = min(max(count[0] / whole[0], 0), 1)
    error = _Z * math.sqrt(count[1] + share**2 * whole[1]) / whole[0]
    if 2 * error > _WIDEST_SHARE:
        return Level(value=value, count=None, share=None)
    ends = (max(share - error, 0), min(share + error, 1)) if count[1] else None
    return Level(value=value, count=_count(*count), share=_estimate(share, ends, 6))


def mean_and_sd(
    sums: tuple[np.ndarray, float], filled: Count, scale: Scale, span: float
) -> tuple[Estimate | None, Estimate | None]:
    """`sums` are of (cell - centre) / reach and of its square, with the variance of each."""
    (first, second), noise, (rows, doubt) = *sums, filled
    if scale.falls_short or not _is_clear(rows, doubt):
        return None, None
    shift, square, digits = first / rows, second / rows, _digits(span)
    mean, spread = scale.centre + scale.reach * shift, square - shift**2
    # The delta method. The two sums and the count have independent noise.
    error = _Z * scale.reach * math.sqrt(noise + shift**2 * doubt) / rows
    unsure = math.sqrt(noise * (1 + 4 * shift**2) + (spread - shift**2) ** 2 * doubt) / rows
    if 2 * error > _WIDEST_OF_RANGE * span:
        return None, None
    # The rows of an unseen tail counted as one reach away. The intervals allow for two.
    lost = scale.reach * scale.unseen / rows
    ends = mean - error + min(lost, 0), mean + error + max(lost, 0)
    found = _estimate(mean, ends if noise else None, digits)
    if rows < 2 - ROUNDING or (noise and spread < _CLEAR * unsure):
        return found, None
    sd, low, high = (
        scale.reach * math.sqrt(max(spread + change, 0) * rows / (rows - 1))
        for change in (0, -_Z * unsure, _Z * unsure + 3 * abs(scale.unseen) / rows)
    )
    return found, _estimate(sd, (low, high) if noise else None, digits)


def median_bounds(looks: Sequence[Bins], cohort: int) -> list[tuple[float, float]]:
    """Under noise one pair. Without it, a pair for each of the two values in the middle."""

    def bounds(look: Bins, side: int) -> tuple[float, float]:
        balance, edges = look.balance(cohort), np.array([-np.inf, *look.edges, np.inf])
        slack = _Z * math.sqrt(look.counts.variance[cohort] * (len(look.edges) + 1))
        # Edges are tested from outside until one is in doubt, so their errors do not add up.
        below = np.cumprod(balance < side * ROUNDING - slack).sum()
        above = np.cumprod(balance[::-1] > side * ROUNDING + slack).sum()
        return float(edges[below]), float(edges[-1 - above])

    found = []
    for side in (0,) if looks[0].counts.variance[cohort] else (-1, 1):
        lows, highs = zip(*(bounds(look, side) for look in looks), strict=True)
        found.append((min(max(lows), min(highs)), max(max(lows), min(highs))))
    return found


def median(looks: Sequence[Bins], cohort: int, span: float, *, integer: bool) -> Estimate | None:
    bounds, digits = median_bounds(looks, cohort), _digits(span)
    if not all(high - low <= _WIDEST_OF_RANGE * span for low, high in bounds):
        return None
    if len(bounds) > 1:
        return _estimate(float(np.mean(bounds)), None, digits)
    (low, high), last = bounds[0], looks[-1]
    middle = np.interp(0, np.maximum.accumulate(last.balance(cohort)), last.edges).clip(low, high)
    if integer and math.ceil(low) <= high:
        middle = np.clip(round(middle), math.ceil(low), math.floor(high))
    return _estimate(float(middle), (low, high), digits)


def _is_clear(count: float, variance: float) -> bool:
    return count > _CLEAR * math.sqrt(variance) + ROUNDING


def _count(count: float, variance: float) -> Estimate:
    """An exact count is no whole number where a person's rows differ."""
    if not variance:
        return _estimate(count, None, 2)
    error, count = _Z * math.sqrt(variance), max(count, 0)
    return _estimate(count, (max(count - error, 0), count + error), 0)


def _digits(span: float) -> int:
    return 6 - math.floor(math.log10(span))


def _estimate(value: float, ends: tuple[float, float] | None, digits: int) -> Estimate:
    """The ends are rounded outwards."""
    scale = 10.0**digits
    interval = ends and [math.floor(ends[0] * scale) / scale, math.ceil(ends[1] * scale) / scale]
    return Estimate(value=round(float(value), digits) + 0.0, interval=interval)
