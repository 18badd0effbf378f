"""A site's verdict on its own rows, held against the sum of all other sites.

Sites differ honestly, so a fault must be both gross and beyond noise and chance.
"""

from collections.abc import Iterator
from enum import IntEnum
from statistics import NormalDist

import numpy as np

from secure_dbfed.data.bins import ABOVE, BELOW, BINS, UNLISTED
from secure_dbfed.stages.checks.profile import Profile, Summary

_FALSE_ALARMS = 0.001  # of one check, over all sites
_FALSE_REVERSALS = 0.004  # which only inputs that say nothing of the outcome come near
# Beside a faulty site and an honest one, an honest site is half apart and has no trend in common.
_APART, _HONESTLY_APART = 0.8, 0.5
_LEAST_WEIGHT = 0.1  # below it, no other site has enough values to compare with
_OPPOSED = -0.25
_MOST_CORRELATED = 3  # how much columns that go together are taken to widen a sum's variance
_REPEATED = 0.2


class Fault(IntEnum):
    """Those that stop a run come first."""

    REVERSED = 1
    APART = 2
    OUTSIDE = 3
    REPEATS = 4
    EMPTY = 5


def faults_of(
    own: Profile, others: Summary, sites: int, *, has_declared_ranges: bool, is_skewed: bool
) -> Iterator[tuple[Fault, int]]:
    """With the place of the column. `is_skewed` says that the classes were dealt unevenly."""
    sure = NormalDist().inv_cdf(1 - _FALSE_ALARMS / sites)
    sure_of_one = NormalDist().inv_cdf(1 - _FALSE_ALARMS / sites / len(own.columns))
    top, second = np.sort(own.repeats)[:-3:-1]
    # Its one row would set all its columns apart, and be taken for another unit.
    repeats = top - 2 * second - 3 * sure * own.deviation > _REPEATED and own.rows >= 100
    if not repeats:
        opposed = NormalDist().inv_cdf(1 - _FALSE_REVERSALS / sites)
        if _is_reversed(own, others, opposed, is_skewed=is_skewed):
            yield Fault.REVERSED, 0
        outside = _outside(own, sure_of_one) & has_declared_ranges
        apart = _apart(own, others, sure_of_one) & ~outside
        yield from ((Fault.APART, place) for place in np.flatnonzero(apart).tolist())
        yield from ((Fault.OUTSIDE, place) for place in np.flatnonzero(outside).tolist())
    else:
        yield Fault.REPEATS, 0
    empty = (own.missing > 0.99 - 3 * own.deviation) & (own.missing > 0.5 + sure * own.deviation)
    empty &= ~own.is_clear
    yield from ((Fault.EMPTY, place) for place in np.flatnonzero(empty).tolist())


def _apart(own: Profile, others: Summary, sure: float) -> np.ndarray:
    """By the total variation distance. A column that is constant at most sites describes sites."""
    weight = others.weight[:-2].clip(1e-6)
    excess = own.shares - others.shares / weight[:, None]
    of_a_bin = (own.variance + others.variance[:-2] / weight**2) / BINS
    # Only the bins that stand out bring their noise, and so does the number of values.
    counted = excess > 2 * np.sqrt(of_a_bin)[:, None]
    distance = (excess * counted).sum(1)
    deviation = np.sqrt(of_a_bin * (counted.sum(1) + 3) + own.chance)
    is_apart = distance > np.maximum(_APART, _HONESTLY_APART + sure * deviation)
    describes_sites = own.is_constant & (others.constant > weight / 2)
    return np.asarray(is_apart & own.is_clear & (weight > _LEAST_WEIGHT) & ~describes_sites)


def _outside(own: Profile, sure: float) -> np.ndarray:
    """A schema may list only the commonest of many categories, so nearly all must be unlisted."""
    is_number = np.array([column.is_quantity for column in own.columns])
    beyond = np.where(is_number, own.shares[:, [BELOW, ABOVE]].sum(1), own.shares[:, UNLISTED])
    least = np.maximum(np.where(is_number, 0.5, 0.95), 0.3 + sure * np.sqrt(own.variance))
    return np.asarray((beyond > least) & own.is_clear & [not one.pooled for one in own.columns])


def _is_reversed(own: Profile, others: Summary, sure: float, *, is_skewed: bool) -> bool:
    if not (weight := others.weight[-1]):
        return False
    trends, (noise, error) = others.trends / weight, others.variance[-2:] / weight**2
    agreement = own.trends @ trends

    def spread(by: np.ndarray) -> float:
        parts = by * own.spreads
        return float(min(np.abs(parts).sum() ** 2, _MOST_CORRELATED * parts @ parts))

    variance = own.trend_noise * (trends**2 @ (own.spreads > 0)) + noise * own.trends @ own.trends
    deviation = np.sqrt(variance + own.trend_error * spread(trends) + error * spread(own.trends))
    if agreement < min(_OPPOSED, -sure * deviation):
        return True
    # A rare outcome has too few rows to show a trend, and there the mix itself is mirrored.
    is_unclear = agreement <= deviation * (1 - own.clarity)
    return not is_skewed and is_unclear and _is_mirrored(own, others, sure)


def _is_mirrored(own: Profile, others: Summary, sure: float) -> bool:
    if others.weight[-2] < 0.5:
        return False
    usual, deviation = others.positives[0] / others.weight[-2], own.positives_variance**0.5
    rare, mirrored = (usual, 1 - own.positives) if usual < 0.5 else (1 - usual, own.positives)
    is_alike = abs(mirrored - rare) <= rare / 2 + 3 * deviation
    return bool(rare < 0.2 and is_alike and mirrored + sure * deviation < 0.5)
