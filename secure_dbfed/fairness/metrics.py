"""The DBFed paper's metrics (Eq. 7 to 11) and the three usual gaps.

Every function also works on a stack of tables, and gives NaN where a metric is undefined.
"""

import warnings

import numpy as np

from secure_dbfed.fairness.confusion import Margins, ratio


def accuracy(margins: Margins) -> np.ndarray:
    return ratio(margins.correct.sum((-2, -1)), margins.rows.sum(-1))


def fairness(margins: Margins, positive: int) -> dict[str, np.ndarray]:
    """With two classes the gaps are those of `positive`; with more, of the worst class."""
    judged = [positive] if margins.actual.shape[-1] == 2 else slice(None)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # all-NaN slices

        def worst_gap(rates: np.ndarray) -> np.ndarray:
            gaps = np.nanmax(rates, -2) - np.nanmin(rates, -2)
            return np.asarray(np.nanmax(_if_compared(gaps, rates)[..., judged], -1))

        def mean_variance(rates: np.ndarray) -> np.ndarray:
            return np.asarray(np.nanmean(np.nanvar(rates, -2, ddof=1), -1))

        errors = 1 - margins.group_accuracy
        groups = (margins.rows > 0).sum(-1)
        top_share = ratio(margins.predicted.max(-2), margins.predicted.sum(-2))
        opportunity_gap = worst_gap(margins.true_positive_rates)
        values = {
            # The paper prints min/max, but its tables hold max/min.
            "skewed_error_ratio": ratio(np.nanmax(errors, -1), np.nanmin(errors, -1)),
            "equal_opportunity_variance": mean_variance(margins.true_positive_rates),
            "bias_amplification": np.nanmean(top_share, -1) - 1 / groups,
            "demographic_parity_variance": mean_variance(margins.selection_rates),
            "demographic_parity_gap": worst_gap(margins.selection_rates),
            "equal_opportunity_gap": opportunity_gap,
            "equalized_odds_gap": np.maximum(
                opportunity_gap, worst_gap(margins.false_positive_rates)
            ),
        }
    return {name: np.where(groups > 1, value, np.nan) for name, value in values.items()}


def _if_compared(gaps: np.ndarray, rates: np.ndarray) -> np.ndarray:
    """One group compared with itself has a gap of 0, which would read as perfectly fair."""
    return np.where(np.isfinite(rates).sum(-2) > 1, gaps, np.nan)
