"""Intervals from resampling the evaluated rows, which their counts alone allow."""

import numpy as np

from secure_dbfed.fairness import metrics
from secure_dbfed.fairness.confusion import Margins, ratio

RESAMPLES = 1000
CONFIDENCE = 0.95


def redrawn(counts: np.ndarray, times: int, effect: float = 1.0) -> np.ndarray:
    """A multinomial draw over flat counts is a draw of rows with replacement.

    With a design `effect`, so many rows are drawn together, as those of one person would be.
    """
    if not counts.any():  # as where no row has a group
        return np.zeros((times, len(counts)))
    generator = np.random.default_rng(0)  # the same counts always get the same intervals
    units = max(round(counts.sum() / effect), 1)
    draws = generator.multinomial(units, counts / counts.sum(), times)
    return np.asarray(draws * (counts.sum() / units))


def resample(counts: np.ndarray, effect: float = 1.0) -> Margins:
    groups, classes, _ = counts.shape
    group, true, predicted = np.nonzero(counts)
    draws = redrawn(counts[group, true, predicted], RESAMPLES, effect)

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


def fairness_intervals(
    observed: Margins, resampled: Margins, positive: int
) -> dict[str, tuple[float, float] | None]:
    """Intervals that can reach "no difference between the groups".

    Noise only ever inflates these metrics. That makes the upper percentile cautious, but the
    lower one would call every fair model unfair. So the lower end is the observed value less
    what noise alone produces, which the triangle inequality makes a bound.
    """
    values, noise = metrics.fairness(observed, positive), _noise(observed, resampled, positive)
    intervals: dict[str, tuple[float, float] | None] = dict.fromkeys(noise)
    draws = metrics.fairness(resampled, positive)
    for name in noise:
        value, ends = float(values[name]), percentile_interval(draws[name])
        if ends is None or not np.isfinite(value):
            continue
        chance = float(np.nanquantile(noise[name], CONFIDENCE))
        if name == "skewed_error_ratio":
            low = max(1.0, value / chance)
        elif name.endswith("_variance"):
            low = max(0.0, value**0.5 - chance**0.5) ** 2
        else:
            low = max(0.0, value - chance)
        intervals[name] = min(low, value), max(ends[1], value)
    return intervals


def _noise(observed: Margins, resampled: Margins, positive: int) -> dict[str, np.ndarray]:
    """Each metric, taken of how the resamples differ from what was observed."""
    selection, true_positive, false_positive = (
        drawn - seen for drawn, seen in zip(resampled.rates, observed.rates, strict=True)
    )
    errors = ratio(1 - resampled.group_accuracy, 1 - observed.group_accuracy)
    shares = np.abs(resampled.group_shares - observed.group_shares)
    with metrics.allowing_empty_cells():
        return {
            "skewed_error_ratio": metrics.largest_over_smallest(errors),
            "bias_amplification": np.nanmean(shares.max(-2), -1),
            **metrics.disparities(selection, true_positive, false_positive, positive),
        }


def proportion_interval(
    hits: np.ndarray, rows: np.ndarray, confidence: float = CONFIDENCE
) -> tuple[np.ndarray, np.ndarray]:
    """Clopper and Pearson's exact interval: a bootstrap calls six right out of six certain."""
    from scipy.special import betaincinv  # slow to import

    tail = (1 - confidence) / 2
    low = np.where(hits > 0, betaincinv(hits, rows - hits + 1, tail), 0.0)
    high = np.where(hits < rows, betaincinv(hits + 1, rows - hits, 1 - tail), 1.0)
    return low, high
