"""How well any membership attack's scores tell members from non-members."""

from dataclasses import replace

import numpy as np
from scipy import stats

from secure_dbfed.attacks.verdicts import Evidence
from secure_dbfed.core.units import People
from secure_dbfed.data.examples import Examples

MEASURE = "AUC"
FALSE_POSITIVE_RATE = 0.01
_SHUFFLES, _MANY = 20, 300


def one_row_each(rows: Examples, generator: np.random.Generator) -> Examples:
    """A test would take a person's rows for separate evidence, so each person keeps one."""
    if rows.people is None:
        return rows
    return replace(rows.select(People(rows.people).one_row_each(generator)), people=None)


def score_membership(
    scores: np.ndarray, members: np.ndarray, generator: np.random.Generator
) -> Evidence:
    """The p-value covers the whole ranking and its top, where a few rows may stand out alone."""
    ranks, inside, outside = stats.rankdata(scores), int(members.sum()), int((~members).sum())

    def auc(chosen: np.ndarray) -> float:
        return float((ranks[chosen].mean() - (inside + 1) / 2) / outside)

    whole = _rank_test(ranks, members)
    top = scores > np.quantile(scores, 1 - FALSE_POSITIVE_RATE)
    tail = stats.hypergeom.sf((top & members).sum() - 1, len(scores), inside, top.sum())
    # A new non-member passes the k-th highest of n others with a chance of k / (n + 1).
    threshold = np.sort(scores[~members])[-max(1, int(FALSE_POSITIVE_RATE * (outside + 1)))]
    return Evidence(
        auc(members),
        float(np.mean([auc(generator.permutation(members)) for _ in range(_SHUFFLES)])),
        min(1.0, 2 * float(np.nanmin([whole, tail]))),
        {
            "true_positive_rate": float((scores[members] > threshold).mean()),
            "false_positive_rate": max(FALSE_POSITIVE_RATE, 1 / (outside + 1)),
            "members": inside,
            "non_members": outside,
        },
    )


def _rank_test(ranks: np.ndarray, members: np.ndarray) -> float:
    """Most rows are fitted well in any case, and their scores are noise in the middle of the
    ranking. So with enough rows for the normal approximation, its ends count most.
    """
    fewest = int(min(members.sum(), (~members).sum()))
    if fewest < _MANY:
        return float(
            stats.mannwhitneyu(ranks[members], ranks[~members], alternative="greater").pvalue
        )
    weights = (2 * (ranks - 0.5) / len(ranks) - 1) ** 5
    variance = weights.var(ddof=1) * (1 / fewest + 1 / (len(ranks) - fewest))
    difference = weights[members].mean() - weights[~members].mean()
    return float(stats.norm.sf(difference / np.sqrt(variance))) if variance else 1.0
