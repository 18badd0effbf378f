from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax

from secure_dbfed.fairness import metrics
from secure_dbfed.fairness.assessment import Vocabulary
from secure_dbfed.fairness.confusion import Margins, count_confusion
from secure_dbfed.fairness.criteria import CRITERIA, Target, metric_of
from secure_dbfed.fairness.fitting import CHECKS
from secure_dbfed.fairness.offsets import OffsetFitter
from secure_dbfed.fairness.rules import Scores
from secure_dbfed.fairness.thresholds import ThresholdFitter, best_thresholds


class Population:
    """Calibrated scores, in which each group leans towards one class."""

    def __init__(self, classes, shares, *, known=False, positive=1, rows=12_000):
        generator, count = np.random.default_rng(0), len(shares)
        self.groups = generator.choice(count, rows, p=shares)
        leaning = np.eye(classes)[self.groups % classes]
        chances = softmax(1.5 * generator.normal(size=(rows, classes)) + leaning, 1)
        self.labels = (chances.cumsum(1) < generator.random((rows, 1))).sum(1)
        hints = 2 * (generator.normal(size=(rows, count)) + 2 * np.eye(count)[self.groups])
        self.scores = Scores(chances, softmax(hints, 1), self.groups if known else None)
        self.names = Vocabulary(list(map(str, range(classes))), "abcd"[:count], positive)

    def fit(self, target, deviation=0.0):
        generator, rows = np.random.default_rng(1), (self.labels, self.groups)
        kind = ThresholdFitter if len(self.names.classes) == 2 else OffsetFitter
        fitter = kind(self.names, self.scores.known is not None, {})
        counts = fitter.histogram(self.scores, *rows, len(self.labels), deviation)
        fitter.start(generator.normal(counts, deviation), deviation**2, 16 * deviation**2)
        for check in range(CHECKS):
            predicted = fitter.propose(target, check).decide(self.scores)
            counts = fitter.outcomes(target, predicted, *rows)
            fitter.learn(target, check, generator.normal(counts, 4 * deviation))
        return fitter.fit(target)

    def result(self, predicted, criterion):
        margins = Margins.of(count_confusion(self.groups, self.labels, predicted, self.names.shape))
        gap = metrics.fairness(margins, self.names.positive)[metric_of(criterion)]
        return metrics.accuracy(margins), gap


@pytest.mark.parametrize("criterion", CRITERIA)
@pytest.mark.parametrize(
    ("classes", "shares", "options", "deviation"),
    [
        (2, [0.4, 0.6], {}, 0),
        (2, [0.4, 0.6], {"positive": 0}, 5),
        (2, [0.3, 0.3, 0.4], {"known": True}, 5),
        (3, [0.3, 0.3, 0.4], {}, 0),
        (4, [0.4, 0.6], {"known": True}, 2),
    ],
)
def test_the_rule_closes_the_gap_at_a_small_price(criterion, classes, shares, options, deviation):
    people = Population(classes, shares, **options)
    accuracy, gap = people.result(people.scores.classes.argmax(1), criterion)
    fit = people.fit(Target(criterion, 0.05), deviation)
    fair_accuracy, fair_gap = people.result(fit.rule.decide(people.scores), criterion)
    assert fair_gap <= 0.05 < gap / 2
    assert fair_accuracy > accuracy - 0.06
    assert np.ptp(fit.rates, axis=1).max() == pytest.approx(fair_gap, abs=0.02)


@pytest.mark.parametrize("classes", [2, 3])
def test_a_target_that_already_holds_costs_nothing(classes):
    people = Population(classes, [0.4, 0.6])
    rule = people.fit(Target("demographic-parity", 0.9)).rule
    assert np.mean(rule.decide(people.scores) == people.scores.classes.argmax(1)) > 0.96


@pytest.mark.parametrize("classes", [2, 3])
def test_a_group_lost_in_the_noise_is_left_out_and_spoils_nothing(classes):
    people = Population(classes, [0.4, 0.5995, 0.0005])
    fit = people.fit(Target("demographic-parity", 0.05), deviation=10)
    assert np.isnan(fit.rates[:, 2]).all() and np.isfinite(fit.rates[:, :2]).all()
    chosen = fit.rule.decide(people.scores) == 1
    assert abs(chosen[people.groups == 0].mean() - chosen[people.groups == 1].mean()) <= 0.05


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("criterion", CRITERIA)
def test_counts_that_are_all_noise_still_give_a_rule(classes, criterion):
    people = Population(classes, [0.5, 0.5], rows=20)
    rule = people.fit(Target(criterion, 0.0), deviation=1000).rule
    assert set(rule.decide(people.scores)) <= set(range(classes))


@settings(max_examples=20, deadline=None)
@given(st.integers(0, 2**32), st.floats(0, 0.3))
def test_the_thresholds_keep_the_gap_and_beat_every_choice_of_whole_bins(seed, gap):
    generator = np.random.default_rng(seed)
    gains, shares = generator.normal(size=(2, 4)), generator.random((2, 2, 2, 4))
    shares /= shares.sum((-2, -1), keepdims=True)

    def outcome(thresholds):
        chosen = (np.arange(1, 5) - 4 * np.array(thresholds)[:, None]).clip(0, 1)
        return (gains * chosen).sum(), np.ptp((shares * chosen).sum((-2, -1)), axis=1).max()

    gain, reached = outcome(best_thresholds(gains, shares, gap))
    others = map(outcome, product(np.linspace(0, 1, 5), repeat=2))
    assert reached <= gap + 1e-4
    assert gain >= max(other for other, apart in others if apart <= gap) - 0.02
