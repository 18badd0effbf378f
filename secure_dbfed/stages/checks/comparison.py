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
_OPPOSED, _REVERSED = -0.25, -0.5  # agreements: that stops a run, and the most of a reversal
_MOST_CORRELATED = 3  # how much columns that go together are taken to widen a sum's variance
_REPEATED = 0.2
_MARGIN = 2.0  # deviations by which a fault must clear its bar, to count as one that would show


class Fault(IntEnum):
    """Those that stop a run come first."""

    REVERSED = 1
    APART = 2
    OUTSIDE = 3
    REPEATS = 4
    EMPTY = 5
    # No faults, but a site's word that noise and chance would have hidden one.
    HIDDEN_OUTCOME = 6
    HIDDEN_VALUES = 7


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
        if of_outcome := _of_outcome(own, others, opposed, is_skewed=is_skewed):
            yield of_outcome, 0
        outside = _outside(own, sure_of_one) & has_declared_ranges
        apart, hidden = _apart(own, others, sure_of_one)
        yield from ((Fault.APART, place) for place in np.flatnonzero(apart & ~outside).tolist())
        yield from ((Fault.OUTSIDE, place) for place in np.flatnonzero(outside).tolist())
        if hidden.mean() >= 0.5:  # a column that few rows fill is hidden at any site
            yield Fault.HIDDEN_VALUES, 0
    else:
        yield from ((one, 0) for one in (Fault.REPEATS, Fault.HIDDEN_OUTCOME, Fault.HIDDEN_VALUES))
    empty = (own.missing > 0.99 - 3 * own.deviation) & (own.missing > 0.5 + sure * own.deviation)
    empty &= ~own.is_clear
    yield from ((Fault.EMPTY, place) for place in np.flatnonzero(empty).tolist())


def _apart(own: Profile, others: Summary, sure: float) -> tuple[np.ndarray, np.ndarray]:
    """By column: whether it is apart, and whether even no overlap at all might not have shown.

    The measure is total variation. A column that is constant at most sites describes sites.
    """
    weight = others.weight[:-2].clip(1e-6)
    excess = own.shares - others.shares / weight[:, None]
    of_a_bin = (own.variance + others.variance[:-2] / weight**2) / BINS
    # Only the bins that stand out bring their noise, and so does the number of values.
    counted = excess > 2 * np.sqrt(of_a_bin)[:, None]
    distance = (excess * counted).sum(1)
    deviation = np.sqrt(of_a_bin * (counted.sum(1) + 3) + own.chance)
    is_apart = distance > np.maximum(_APART, _HONESTLY_APART + sure * deviation)
    describes_sites = own.is_constant & (others.constant > weight / 2)
    is_compared = own.is_clear & (weight > _LEAST_WEIGHT)
    # Values in another unit crowd into one bin.
    if_apart = np.sqrt(of_a_bin * 4 + own.chance)
    would_show = is_compared & (_HONESTLY_APART + (sure + _MARGIN) * if_apart < 1)
    return is_apart & is_compared & ~describes_sites, ~would_show


def _outside(own: Profile, sure: float) -> np.ndarray:
    """A schema may list only the commonest of many categories, so nearly all must be unlisted."""
    is_number = np.array([column.is_quantity for column in own.columns])
    beyond = np.where(is_number, own.shares[:, [BELOW, ABOVE]].sum(1), own.shares[:, UNLISTED])
    least = np.maximum(np.where(is_number, 0.5, 0.95), 0.3 + sure * np.sqrt(own.variance))
    return np.asarray((beyond > least) & own.is_clear & [not one.pooled for one in own.columns])


def _of_outcome(own: Profile, others: Summary, sure: float, *, is_skewed: bool) -> Fault | None:
    by_mix = Fault.HIDDEN_OUTCOME if is_skewed else _of_mix(own, others, sure)
    if not (weight := others.weight[-1]):
        return by_mix
    trends, (noise, error) = others.trends / weight, others.variance[-2:] / weight**2
    agreement = own.trends @ trends

    def spread(by: np.ndarray) -> float:
        parts = by * own.spreads
        return float(min(np.abs(parts).sum() ** 2, _MOST_CORRELATED * parts @ parts))

    variance = own.trend_noise * (trends**2 @ (own.spreads > 0)) + noise * own.trends @ own.trends
    deviation = np.sqrt(variance + own.trend_error * spread(trends) + error * spread(own.trends))
    if agreement < min(_OPPOSED, -sure * deviation):
        return Fault.REVERSED
    # A rare outcome has too few rows to show a trend, and there the mix itself is mirrored.
    is_unclear = agreement <= deviation * (1 - own.clarity)
    if by_mix == Fault.REVERSED and is_unclear:
        return by_mix
    is_cleared = by_mix is None or agreement > max(-_OPPOSED, _REVERSED + sure * deviation)
    return None if is_cleared else Fault.HIDDEN_OUTCOME


def _of_mix(own: Profile, others: Summary, sure: float) -> Fault | None:
    """None if the class that is rare at the others is surely the rarer one here too."""
    if others.weight[-2] < 0.5:
        return Fault.HIDDEN_OUTCOME
    usual, deviation = others.positives[0] / others.weight[-2], own.positives_variance**0.5
    rare, mirrored = (usual, 1 - own.positives) if usual < 0.5 else (1 - usual, own.positives)
    is_alike = abs(mirrored - rare) <= rare / 2 + 3 * deviation
    if rare < 0.2 and is_alike and mirrored + sure * deviation < 0.5:
        return Fault.REVERSED
    return None if rare < 0.2 and mirrored - sure * deviation > 0.5 else Fault.HIDDEN_OUTCOME
