"""The ε of a person who has rows at two sites. Across machines nobody can count them at one."""

import math
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import combinations_with_replacement

import numpy as np
from scipy.special import logsumexp, ndtr

from secure_dbfed.core.accountants import prv
from secure_dbfed.core.accounting import Accountant, rdp_epsilon
from secure_dbfed.core.composition import LARGEST_FOR_PRV, compose
from secure_dbfed.core.release import Release


def at_two_sites(parts: Iterable[Sequence[Release]], delta: float) -> float:
    """`parts` are the releases of each site's training rows, test rows and so on."""
    distinct = list(dict.fromkeys(map(tuple, parts)))
    # Plans are calibrated to one ε, and differ only once they are composed.
    costliest = sorted(distinct, key=lambda own: compose(own * 2, delta).epsilon)[-3:]
    pairs = combinations_with_replacement(costliest, 2)
    apart = (compose([*first, *second], delta).epsilon for first, second in pairs)
    shared = (own for own in distinct if any(release.colluding_sites for release in own))
    return max([*apart, *(_in_the_same_sums(own, delta) for own in shared)])


@cache
def _in_the_same_sums(releases: tuple[Release, ...], delta: float) -> float:
    """Under shared noise both sites' rows go into one sum, in which their sensitivities add."""
    counts = [one.count for one in releases]
    # A loose bound, which also sizes the grid: both count whenever either is sampled.
    doubled = [(r.noise_multiplier / 2, 1 - (1 - r.sample_rate) ** 2, r.count) for r in releases]
    if (loose := rdp_epsilon(tuple(doubled), delta)) > LARGEST_FOR_PRV:
        return loose
    accountant, error = Accountant(), max(0.01, loose / 500)
    accountant.history = doubled
    domain = accountant.domain_for(counts, error, delta / 1000)
    ends = domain.t_min, domain.t_max
    each = (prv.TruncatedPrivacyRandomVariable(_Pair(one), *ends) for one in releases)
    composed = prv.compose_heterogeneous([prv.discretize(one, domain) for one in each], counts)
    return min(loose, float(composed.compute_epsilon(delta, delta / 1000, error)[2]))


class _Pair:
    """The privacy loss of a Gaussian release in which none, one or both of two rows are sampled."""

    def __init__(self, release: Release) -> None:
        rate, noise = release.sample_rate, release.noise_multiplier
        self._chances = np.array([(1 - rate) ** 2, 2 * rate * (1 - rate), rate**2])
        self._means = np.arange(3) / noise
        self._outcomes = np.linspace(-12, 12 + self._means[-1], 20_001)
        exponents = np.outer(self._outcomes, self._means) - self._means**2 / 2
        self._losses = logsumexp(exponents, axis=1, b=self._chances)

    def cdf(self, loss: np.ndarray) -> np.ndarray:
        outcome = np.interp(loss, self._losses, self._outcomes, left=-math.inf, right=math.inf)
        return np.asarray(ndtr(np.subtract.outer(outcome, self._means)) @ self._chances)
