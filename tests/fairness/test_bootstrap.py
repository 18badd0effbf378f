from collections import Counter

import numpy as np
import pytest
from scipy.stats import binomtest

from secure_dbfed.fairness import bootstrap, metrics
from secure_dbfed.fairness.confusion import Margins

COUNTS = np.array([[[400, 100], [100, 400]], [[700, 100], [150, 50]]])


def intervals(counts):
    return bootstrap.fairness_intervals(Margins.of(counts), bootstrap.resample(counts), 1)


def test_a_clear_gap_gets_the_textbook_interval():
    error = 1.96 * np.sqrt(0.5 * 0.5 / 1000 + 0.15 * 0.85 / 1000)
    expected = pytest.approx((0.35 - error, 0.35 + error), abs=0.005)
    assert intervals(COUNTS)["demographic_parity_gap"] == expected


def test_a_hundred_times_the_rows_give_a_tenth_of_the_width():
    for name, ends in intervals(100 * COUNTS).items():
        assert np.ptp(ends) / np.ptp(intervals(COUNTS)[name]) == pytest.approx(0.1, abs=0.02), name


def test_the_same_counts_get_the_same_intervals():
    assert intervals(COUNTS) == intervals(COUNTS.copy())


@pytest.mark.parametrize(
    "population",
    [COUNTS, COUNTS[[0, 0]], COUNTS[[0] * 6]],
    ids=["unfair", "fair", "fair with six groups"],
)
def test_intervals_cover_the_populations_value(population):
    """Plain percentiles never cover the fair populations, whose gaps are exactly 0."""
    truth = metrics.fairness(Margins.of(population), 1)
    shares, generator = population.ravel() / population.sum(), np.random.default_rng(0)
    covered = Counter()
    for sample in generator.multinomial(400 * len(population), shares, 60):
        for name, (low, high) in intervals(sample.reshape(population.shape)).items():
            covered[name] += bool(low - 1e-12 <= truth[name] <= high)
    assert covered.keys() == truth.keys() - {"demographic_parity_ratio", "lowest_group_recall"}
    assert min(covered.values()) >= 52, covered


@pytest.mark.parametrize("seed", range(20))
def test_an_interval_holds_the_observed_value_even_with_sparse_counts(seed):
    generator = np.random.default_rng(seed)
    groups, classes = generator.integers(2, 6, 2)
    counts = generator.poisson(generator.uniform(0.3, 8), (groups, classes, classes))
    values = metrics.fairness(Margins.of(counts), 1)
    found = {name: ends for name, ends in intervals(counts).items() if ends}
    assert found
    for name, (low, high) in found.items():
        assert low <= values[name] <= high, name


def test_a_metric_that_resampling_often_leaves_undefined_gets_no_interval():
    one_positive = np.array([[[40, 10], [10, 40]], [[70, 10], [0, 1]]])
    assert intervals(one_positive)["equal_opportunity_gap"] is None


@pytest.mark.parametrize(("hits", "rows"), [(6, 6), (0, 6), (3, 10), (930, 1000)])
def test_a_groups_accuracy_has_the_exact_binomial_interval(hits, rows):
    ends = bootstrap.proportion_interval(np.array(hits), np.array(rows))
    assert tuple(map(float, ends)) == pytest.approx(binomtest(hits, rows).proportion_ci())
