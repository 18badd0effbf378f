"""Margins and intervals from confusion counts with Gaussian noise in every cell.

`deviation` is that of one cell's noise. With 0, each function gives the plain result.
"""

from typing import NamedTuple

import numpy as np

from secure_dbfed.fairness.bootstrap import CONFIDENCE, RESAMPLES, proportion_interval, resample
from secure_dbfed.fairness.confusion import Margins, ratio


class Totals(NamedTuple):
    """Of all groups together."""

    counts: np.ndarray  # [true class, whether it was predicted]
    deviation: float


class _NoisedMargins(Margins):
    """Only a finished rate is clipped. Clipping counts would turn noise into rows and errors."""

    def rate(self, part: np.ndarray, whole: np.ndarray) -> np.ndarray:
        return np.asarray(ratio(part, whole).clip(0, 1))


def margins_of(counts: np.ndarray) -> Margins:
    # Where noise has swallowed every row, a flat table stands for knowing nothing.
    return _NoisedMargins.of(counts if counts.sum() > 0 else np.ones_like(counts))


def resample_with_noise(counts: np.ndarray, deviation: float) -> Margins:
    """Each resample differs from the counts by a draw of rows and by a draw of noise."""
    if not deviation:
        return resample(counts)
    table = counts.clip(0) if (counts > 0).any() else np.ones_like(counts)
    drawn, centre = resample(table), Margins.of(counts - table)
    generator = np.random.default_rng(1)
    noise = [Margins.of(generator.normal(0, deviation, counts.shape)) for _ in range(RESAMPLES)]

    def moved(name: str) -> np.ndarray:
        draws = np.stack([getattr(one, name).copy() for one in noise])
        return np.asarray(getattr(drawn, name) + getattr(centre, name) + draws)

    return _NoisedMargins(moved("actual"), moved("predicted"), moved("correct"))


def rate_interval(
    hits: np.ndarray,
    rows: np.ndarray,
    deviation: float,
    classes: int,
    confidence: float = CONFIDENCE,
) -> tuple[np.ndarray, np.ndarray]:
    """The exact interval for hits / rows, widened by the noise in both."""
    rows = rows.clip(0)
    hits = hits.clip(0, rows)
    low, high = proportion_interval(hits, rows, confidence)
    if not deviation:
        return low, high
    reach = deviation * _deviations(confidence)
    rate = np.nan_to_num(ratio(hits, rows), nan=0.5)
    # Of any rate, at most `classes` cells are hits, and the rest of a group's cells are misses.
    spread = reach * np.sqrt(classes * ((1 - rate) ** 2 + (classes - 1) * rate**2))
    noise = np.nan_to_num(ratio(spread, rows - reach * classes), nan=1.0)
    down, up = np.hypot(rate - low, noise), np.hypot(high - rate, noise)
    return (rate - down).clip(0, 1), (rate + up).clip(0, 1)


def noise_in_change(margins: Margins, deviation: float, metric: str) -> float:
    """How far noise alone may put the accuracy or a gap apart in two tables of the same rows."""
    groups, classes = margins.actual.shape
    spread = deviation * np.sqrt(2 * classes * (classes - 1)) * _deviations(CONFIDENCE)
    if metric == "accuracy":
        return float(spread * np.sqrt(groups) / margins.rows.sum())
    bases = margins.rows if metric == "demographic_parity_gap" else margins.actual
    return float(spread * np.sqrt(2) / max(bases.min(), 1))


def may_be_empty(margins: Margins, deviation: float) -> np.ndarray:
    """The cells [group, class] whose rows cannot be told from noise."""
    return np.asarray(margins.actual <= 2 * deviation * np.sqrt(margins.actual.shape[-1]))


def _deviations(confidence: float) -> float:
    from scipy.special import ndtri  # slow to import

    return -float(ndtri((1 - confidence) / 2))
