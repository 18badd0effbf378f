import math

import pytest
from scipy.optimize import brentq
from scipy.stats import norm

from secure_dbfed.core.composition import compose
from secure_dbfed.core.release import Release

DELTA = 1e-5


def exact_epsilon(noises):
    """Gaussian releases of all rows compose to one, whose ε is known in closed form."""
    mu = math.sqrt(sum(noise**-2 for noise in noises))

    def excess(epsilon):
        tail = math.exp(epsilon + norm.logcdf(-epsilon / mu - mu / 2))
        return norm.cdf(-epsilon / mu + mu / 2) - tail - DELTA

    return brentq(excess, 0, 1e5)


@pytest.mark.parametrize("noises", [[20, 20], [1, 4, 4, 4], [0.4] * 10, [0.1] * 30])
def test_it_bounds_the_exact_epsilon_closely_however_large(noises):
    releases = [Release(what="sum", noise_multiplier=n, sample_rate=1, count=1) for n in noises]
    composed = compose(releases, DELTA)
    assert exact_epsilon(noises) <= composed.epsilon <= 1.05 * exact_epsilon(noises)
    assert sum(release.count for release in composed.releases) == len(noises)


def test_nothing_released_costs_nothing():
    assert compose([], DELTA).epsilon == 0
