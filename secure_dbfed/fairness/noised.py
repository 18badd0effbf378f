"""Rates and intervals from confusion counts with Gaussian noise in every cell.

`deviation` is that of one cell's noise. `effect` is the design effect of people with several rows:
so many of the rows say as much as one independent row.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from secure_dbfed.fairness.bootstrap import CONFIDENCE, RESAMPLES, proportion_interval, resample
from secure_dbfed.fairness.confusion import Margins, ratio

MOST_REACH = 0.2  # a rate whose interval reaches further to either side is withheld
USEFUL_REACH = 0.1


class Totals(NamedTuple):
    """Of all groups together."""

    counts: np.ndarray  # [true class, whether it was predicted]
    deviation: float
    effect: float = 1.0

    @classmethod
    def summed(cls, counts: np.ndarray, deviation: float, effect: float = 1.0) -> "Totals":
        """For want of counts of their own. The deviation is that of the noisiest cell."""
        table, (groups, classes, _) = counts.sum(0), counts.shape
        right = table.diagonal()
        noise = deviation * np.sqrt(groups * (classes - 1))
        return cls(np.stack([table.sum(1) - right, right], 1), float(noise), effect)

    @property
    def rows(self) -> int | None:
        return count_or_none(self.counts.sum(), self.deviation * np.sqrt(self.counts.size))

    def accuracy(self) -> "Rates":
        scale = np.sqrt(len(self.counts) / 2)
        return Rates.of(
            self.counts[:, 1].sum(), self.counts.sum(), self.deviation * scale, 2, self.effect
        )

    def class_shares(self) -> "Rates":
        return shares_of(self.counts.sum(1), self.deviation * np.sqrt(2), self.effect)


class Rates(NamedTuple):
    """With their intervals. All three are NaN where a rate is withheld."""

    values: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def of(
        cls,
        hits: np.ndarray,
        rows: np.ndarray,
        deviation: float | np.ndarray,
        classes: int,
        effect: float = 1.0,
    ) -> "Rates":
        values = ratio(hits, rows).clip(0, 1)
        low, high = rate_interval(hits / effect, rows / effect, deviation / effect, classes)
        says_something = np.maximum(values - low, high - values) <= MOST_REACH
        return cls(*(np.where(says_something, one, np.nan) for one in (values, low, high)))


def shares_of(counts: np.ndarray, deviation: float, effect: float = 1.0) -> Rates:
    """Each count's share of them all."""
    return Rates.of(counts, counts.sum(), deviation / np.sqrt(len(counts)), len(counts), effect)


def count_or_none(count: float, deviation: float) -> int | None:
    """None for a count that may be mostly noise, as that of no rows is."""
    return int(count) if count >= 4 * deviation else None


def rate_deviations(deviation: float, classes: int) -> np.ndarray:
    """For each of `Margins.rates`, since a rate among one class sums fewer cells."""
    return np.asarray(deviation * np.sqrt([1, 1 / classes, 1 - 1 / classes])[:, None, None])


@dataclass(frozen=True)
class NoisedMargins(Margins):
    """Only a finished rate is clipped. Clipping counts would turn noise into rows and errors."""

    def rate(self, part: np.ndarray, whole: np.ndarray) -> np.ndarray:
        return np.asarray(ratio(part, whole).clip(0, 1))


def noised_margins(counts: np.ndarray, withheld: np.ndarray | None = None) -> NoisedMargins:
    plain = Margins.of(counts)
    margins = NoisedMargins(plain.actual, plain.predicted, plain.correct)
    return margins if withheld is None else replace(margins, withheld=list(withheld))


def resample_with_noise(
    counts: np.ndarray, deviation: float, withheld: np.ndarray, effect: float = 1.0
) -> NoisedMargins:
    """Each resample differs from the counts by a draw of rows and by a draw of noise."""
    table = counts.clip(0)
    drawn, centre = resample(table, effect), Margins.of(counts - table)
    generator = np.random.default_rng(1)
    noise = [Margins.of(generator.normal(0, deviation, counts.shape)) for _ in range(RESAMPLES)]

    def moved(name: str) -> np.ndarray:
        draws = np.stack([getattr(one, name).copy() for one in noise])
        return np.asarray(getattr(drawn, name) + getattr(centre, name) + draws)

    return NoisedMargins(moved("actual"), moved("predicted"), moved("correct"), list(withheld))


def rate_interval(
    hits: np.ndarray,
    rows: np.ndarray,
    deviation: float | np.ndarray = 0.0,
    classes: int = 2,
    confidence: float = CONFIDENCE,
) -> tuple[np.ndarray, np.ndarray]:
    """The exact interval for hits / rows, widened by the noise in both."""
    rows = rows.clip(0)
    hits = hits.clip(0, rows)
    low, high = proportion_interval(hits, rows, confidence)
    if not np.any(deviation):
        return low, high
    reach = deviation * deviations(confidence)
    rate = np.nan_to_num(ratio(hits, rows), nan=0.5)
    # Of any rate, at most `classes` cells are hits, and the rest of a group's cells are misses.
    spread = reach * np.sqrt(classes * ((1 - rate) ** 2 + (classes - 1) * rate**2))
    noise = np.nan_to_num(ratio(spread, rows - reach * classes), nan=1.0)
    down, up = np.hypot(rate - low, noise), np.hypot(high - rate, noise)
    return (rate - down).clip(0, 1), (rate + up).clip(0, 1)


def rows_needed(deviation: float, classes: int, effect: float = 1.0) -> int:
    """For a rate among them to be known to within `USEFUL_REACH`, to two digits."""
    rows = np.geomspace(100, 1e9, 400)
    low, high = rate_interval(rows / effect / 2, rows / effect, deviation / effect, classes)
    return int(float(f"{rows[(high - low <= 2 * USEFUL_REACH).argmax()]:.2g}"))


def deviations(confidence: float = CONFIDENCE) -> float:
    from scipy.special import ndtri  # slow to import

    return -float(ndtri((1 - confidence) / 2))
