"""Intervals from resampling the evaluated rows, which their counts alone allow."""

import numpy as np
from scipy.stats import beta

from secure_dbfed.fairness.confusion import Margins

RESAMPLES = 1000
CONFIDENCE = 0.95


def resample(counts: np.ndarray) -> Margins:
    """A multinomial draw over the cells is a draw of rows with replacement."""
    groups, classes, _ = counts.shape
    group, true, predicted = np.nonzero(counts)
    filled = counts[group, true, predicted]
    generator = np.random.default_rng(0)  # the same counts always get the same intervals
    draws = generator.multinomial(filled.sum(), filled / filled.sum(), RESAMPLES)

    def margin(cell_class: np.ndarray, weights: np.ndarray) -> np.ndarray:
        cells = group * classes + cell_class
        sums = [np.bincount(cells, draw, groups * classes) for draw in weights]
        return np.reshape(sums, (RESAMPLES, groups, classes))

    return Margins(
        margin(true, draws), margin(predicted, draws), margin(true, draws * (true == predicted))
    )


def percentile_interval(resampled: np.ndarray) -> tuple[float, float] | None:
    """None when the metric is undefined in so many resamples that the rest would mislead."""
    defined = resampled[np.isfinite(resampled)]
    if len(defined) < CONFIDENCE * len(resampled):
        return None
    low, high = np.quantile(defined, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    return float(low), float(high)


def proportion_interval(
    hits: np.ndarray, rows: np.ndarray, confidence: float = CONFIDENCE
) -> tuple[np.ndarray, np.ndarray]:
    """Clopper and Pearson's exact interval: a bootstrap calls six right out of six certain."""
    tail = (1 - confidence) / 2
    low = np.where(hits > 0, beta.ppf(tail, hits, rows - hits + 1), 0.0)
    high = np.where(hits < rows, beta.ppf(1 - tail, hits + 1, rows - hits), 1.0)
    return low, high
