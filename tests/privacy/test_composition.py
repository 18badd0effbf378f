import math

import pytest
from scipy.optimize import brentq
from scipy.stats import norm

from secure_dbfed.core.composition import compose
from secure_dbfed.core.release import Release
from secure_dbfed.core.two_sites import at_two_sites
from tests.privacy.kit import gaussian_epsilon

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


@pytest.mark.parametrize("colluders", [None, 1])
def test_a_person_at_two_sites_has_the_exact_epsilon_of_two_gaussian_releases(colluders):
    own = [Release(what="n", noise_multiplier=4, sample_rate=1, count=3, colluding_sites=colluders)]
    exact = gaussian_epsilon(2, 3, DELTA) if colluders else gaussian_epsilon(4, 6, DELTA)
    assert exact <= at_two_sites([own, own], DELTA) <= exact + 0.05


def test_under_shared_noise_two_sampled_rows_cost_what_dp_accounting_finds():
    """Its mixture of Gaussians gives 16.983, where one row has 7.176."""
    step = Release(
        what="dp-sgd", noise_multiplier=1.85, sample_rate=0.25, count=100, colluding_sites=1
    )
    assert 16.98 <= at_two_sites([[step]], 1e-5) <= 17.2
