"""The DBFed paper's metrics (Eq. 7 to 11), the three usual gaps, and the floors' metrics.

Every function also works on a stack of tables, and gives NaN where a metric is undefined.
"""

import warnings
from contextlib import AbstractContextManager

import numpy as np

from secure_dbfed.fairness.confusion import Margins, ratio
from secure_dbfed.fairness.criteria import KINDS, Target


def accuracy(margins: Margins) -> np.ndarray:
    return margins.rate(margins.correct.sum((-2, -1)), margins.rows.sum(-1))


def fairness(margins: Margins, positive: int) -> dict[str, np.ndarray]:
    """With two classes the gaps are those of `positive`; with more, of the worst class."""
    groups = (margins.rows > 0).sum(-1)
    with allowing_empty_cells():
        values = {
            # The paper prints min/max, but its tables hold max/min.
            "skewed_error_ratio": largest_over_smallest(1 - margins.group_accuracy),
            "bias_amplification": np.nanmean(margins.group_shares.max(-2), -1) - 1 / groups,
            **disparities(*margins.rates, positive),
        }
    for target in (one for one in KINDS if one.is_floor):
        rates = np.stack([margins.rates[rate] for rate in target.rates], -3)
        judged = target.judged(rates.shape[-1], positive)
        values[target.metric] = of_target(target, rates[..., judged])
    return {name: np.where(groups > 1, value, np.nan) for name, value in values.items()}


def disparities(
    selection: np.ndarray, true_positive: np.ndarray, false_positive: np.ndarray, positive: int
) -> dict[str, np.ndarray]:
    """The metrics that say how far rates[..., group, class] differ between groups."""
    judged = [positive] if selection.shape[-1] == 2 else slice(None)

    def worst_gap(rates: np.ndarray) -> np.ndarray:
        return _worst_gap(rates[..., judged])

    def mean_variance(rates: np.ndarray) -> np.ndarray:
        return np.asarray(np.nanmean(np.nanvar(rates, -2, ddof=1), -1))

    with allowing_empty_cells():
        opportunity_gap = worst_gap(true_positive)
        return {
            "equal_opportunity_variance": mean_variance(true_positive),
            "demographic_parity_variance": mean_variance(selection),
            "demographic_parity_gap": worst_gap(selection),
            "equal_opportunity_gap": opportunity_gap,
            "equalized_odds_gap": np.maximum(opportunity_gap, worst_gap(false_positive)),
        }


def of_target(target: Target, rates: np.ndarray) -> np.ndarray:
    """Its metric, from rates[..., rate, group, class] of its own rates and classes."""
    with allowing_empty_cells():
        if target.setting == "min_group_recall":
            return np.asarray(np.nanmin(rates, (-3, -2, -1)))
        if target.setting == "min_ratio":
            ratios = ratio(np.nanmin(rates, -2).clip(0), np.nanmax(rates, -2))
            return np.asarray(np.nanmin(_if_compared(ratios, rates), (-2, -1)))
        return np.asarray(np.nanmax(_worst_gap(rates), -1))


def _worst_gap(rates: np.ndarray) -> np.ndarray:
    gaps = np.nanmax(rates, -2) - np.nanmin(rates, -2)
    return np.asarray(np.nanmax(_if_compared(gaps, rates), -1))


def largest_over_smallest(by_group: np.ndarray) -> np.ndarray:
    return ratio(np.nanmax(by_group, -1), np.nanmin(by_group, -1))


def allowing_empty_cells() -> AbstractContextManager[object]:
    """NumPy warns of a slice that is all NaN, which here only means an undefined metric."""
    return warnings.catch_warnings(action="ignore", category=RuntimeWarning)


def _if_compared(gaps: np.ndarray, rates: np.ndarray) -> np.ndarray:
    """One group compared with itself has a gap of 0, which would read as perfectly fair."""
    return np.where(np.isfinite(rates).sum(-2) > 1, gaps, np.nan)
