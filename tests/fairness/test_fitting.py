from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax

from secure_dbfed.core.queries import Histogram, Sample
from secure_dbfed.fairness import metrics
from secure_dbfed.fairness.assessment import Vocabulary
from secure_dbfed.fairness.confusion import Margins, count_confusion
from secure_dbfed.fairness.criteria import CRITERIA, Target, metric_of
from secure_dbfed.fairness.findings import describe_fit
from secure_dbfed.fairness.fitting import CHECKS
from secure_dbfed.fairness.offsets import OffsetFitter
from secure_dbfed.fairness.rules import Scores
from secure_dbfed.fairness.threshold_problem import ThresholdProblem
from secure_dbfed.fairness.thresholds import ThresholdFitter
from secure_dbfed.migrations.runs import FIT
from secure_dbfed.store.arrays import prefixed, under

PARITY = Target("demographic-parity", 0.05)


class Population:
    """Calibrated scores, in which each group leans towards one class."""

    def __init__(self, classes, shares, *, known=False, positive=1, rows=12_000, lean=1):
        generator, count = np.random.default_rng(0), len(shares)
        self.groups = generator.choice(count, rows, p=shares)
        leaning = lean * np.eye(classes)[self.groups % classes]
        chances = softmax(1.5 * generator.normal(size=(rows, classes)) + leaning, 1)
        self.labels = (chances.cumsum(1) < generator.random((rows, 1))).sum(1)
        hints = 2 * (generator.normal(size=(rows, count)) + 2 * np.eye(count)[self.groups])
        self.scores = Scores(chances, softmax(hints, 1), self.groups if known else None)
        self.names = Vocabulary(list(map(str, range(classes))), "abcd"[:count], positive)

    def fit(self, target, deviation=0.0, **settings):
        return self.fitter(target, deviation, **settings).fit(target)

    def shares(self, rule=None):
        predicted = rule.decide(self.scores) if rule else self.scores.classes.argmax(1)
        return np.bincount(predicted, minlength=len(self.names.classes)) / len(predicted)

    def fitter(self, target, deviation=0.0, seed=1, **settings):
        generator, rows = np.random.default_rng(seed), (self.labels, self.groups)
        kind = ThresholdFitter if len(self.names.classes) == 2 else OffsetFitter
        fitter = kind(self.names, self.scores.known is not None, {})
        counts = self.count(fitter.histogram_axes(len(self.labels), deviation))
        variances = deviation**2, 16 * deviation**2
        fitter.start(generator.normal(counts, deviation), *variances, rows=len(rows[0]), **settings)
        for check in range(CHECKS):
            counts = self.count(fitter.outcome_axes(target), fitter.propose(target, check).decide)
            fitter.learn(target, check, generator.normal(counts, 4 * deviation))
        return fitter

    def count(self, axes, decide=None):
        predictor = SimpleNamespace(scores=lambda *_: self.scores, decide=decide)
        model = SimpleNamespace(names=self.names, predictor=lambda: predictor)
        sample = Sample(self, None, lambda: self.labels)
        return Histogram("fit", axes).total(sample, model)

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

    problem = ThresholdProblem(gains, shares, np.full((2, 4), 1 / 8), (0, 1), np.full(2, np.nan))
    gain, reached = outcome(problem.best_thresholds(gap, price=1e4))
    others = map(outcome, product(np.linspace(0, 1, 5), repeat=2))
    assert reached <= gap + 1e-4
    assert gain >= max(other for other, apart in others if apart <= gap) - 0.02


def with_outliers(classes, count, **options):
    """Two like groups, and a third whose rows all look like the first group's positives."""
    people = Population(classes, [0.5, 0.5, 0], lean=0, **options)
    people.groups[:count], people.labels[:count] = 2, 1
    people.scores.classes[:count] = softmax(4 * np.eye(classes)[1])
    people.scores.groups[:count] = [0.9, 0.05, 0.05]
    return people


def without_hints(classes, **options):
    """Groups far apart, which the network cannot tell from each other."""
    people = Population(classes, [0.5, 0.5], lean=3, **options)
    hints = np.random.default_rng(2).normal(size=people.scores.groups.shape)
    people.scores = replace(
        people.scores, groups=softmax(hints + people.groups[:, None] * [0, 0.3], 1)
    )
    return people


def findings(fitter, target=PARITY):
    section, warnings = describe_fit(fitter, target, np.zeros(len(fitter.names.groups)))
    return section, " ".join(map(str, warnings))


@pytest.mark.parametrize("deviation", [0, 2])
@pytest.mark.parametrize("classes", [2, 3])
def test_a_small_group_does_not_steer_unless_the_user_asks(classes, deviation):
    people = with_outliers(classes, 60)
    fitter = people.fitter(PARITY, deviation)
    predicted = fitter.fit(PARITY).rule.decide(people.scores)
    assert np.mean(predicted == people.scores.classes.argmax(1)) > 0.95
    section, warnings = findings(fitter)
    assert fitter.small_groups() == section.groups_left_out == ["c"] and not section.missed
    assert "'c' have too few training rows to steer the fairness rule: under 100" in warnings
    assert findings(people.fitter(PARITY, deviation, min_group_size=30))[0].groups_left_out == []


@pytest.mark.parametrize("classes", [2, 3])
def test_a_group_of_just_the_least_size_is_large(classes):
    people = with_outliers(classes, 60, rows=1000)
    small = [people.fitter(PARITY, min_group_size=size).small_groups() for size in (60, 61)]
    assert small == [[], ["c"]]


def test_the_checks_tell_a_small_group_where_the_histogram_is_too_noisy():
    people = with_outliers(2, 20)
    sizes = [people.fitter(PARITY, 8, seed).group_sizes()[2] for seed in range(5)]
    assert sizes == pytest.approx([20] * 5, abs=30)


@pytest.mark.parametrize("classes", [2, 3])
def test_a_small_group_is_not_used_to_balance_the_others(classes):
    people = Population(classes, [0.45, 0.45, 0.1], known=True)
    rule = people.fit(PARITY, 5, min_group_size=2000).rule
    kept = rule.decide(people.scores) == people.scores.classes.argmax(1)
    assert kept[people.groups == 2].mean() > (0.999 if classes == 2 else 0.9)


@pytest.mark.parametrize("positive", [0, 1])
def test_a_gap_is_not_bought_by_selecting_nobody_or_everybody(positive):
    people = Population(2, [0.5, 0.5], lean=3, positive=positive)
    people.scores = replace(people.scores, groups=np.tile([0.6, 0.4], (len(people.labels), 1)))
    fitter = people.fitter(PARITY, 5)
    assert people.shares(fitter.fit(PARITY).rule) == pytest.approx(people.shares(), abs=0.08)
    section, warnings = findings(fitter)
    assert section.missed and section.training_gap > 0.05
    assert warnings.startswith("The fairness target is missed")
    assert "--known-group" in warnings and "--dp-epsilon" in warnings


@pytest.mark.parametrize("criterion", CRITERIA)
def test_no_class_of_several_is_given_up_for_a_gap(criterion):
    people = without_hints(3)
    rule = people.fit(Target(criterion, 0.02)).rule
    assert (people.shares(rule) > 0.6 * people.shares()).all()


@pytest.mark.parametrize("classes", [2, 3])
def test_a_model_that_ignores_a_class_gets_a_rule_that_does_not(classes):
    people = Population(classes, [0.4, 0.6])
    shifted = softmax(np.log(people.scores.classes) / 3 - 2.5 * np.eye(classes)[1], 1)
    people.scores = replace(people.scores, classes=shifted)
    assert people.shares()[1] < 0.01
    assert people.shares(people.fit(PARITY).rule)[1] > np.mean(people.labels == 1) / 4


@pytest.mark.parametrize("share", [0.1, 0.7])
@pytest.mark.parametrize(("classes", "positive"), [(2, 0), (2, 1), (3, 1)])
def test_the_users_share_replaces_the_models(classes, positive, share):
    people = Population(classes, [0.4, 0.6], positive=positive)
    fitter = people.fitter(PARITY, 2, select_share=share)
    again = type(fitter)(people.names, False, dict(fitter.state))
    rule = again.fit(PARITY).rule
    assert people.shares(rule)[positive] == pytest.approx(share, abs=0.02)
    assert people.result(rule.decide(people.scores), PARITY.criterion)[1] <= 0.05
    assert findings(again)[0].share_selected == pytest.approx(share, abs=0.02)


@pytest.mark.parametrize("classes", [2, 3])
def test_with_no_two_groups_to_compare_the_target_is_called_missed(classes):
    people = Population(classes, [0.4, 0.6])
    fitter = people.fitter(PARITY, min_group_size=10**6)
    assert people.shares(fitter.fit(PARITY).rule) == pytest.approx(people.shares(), abs=0.01)
    section, warnings = findings(fitter)
    assert section.missed and section.training_gap is None
    assert "closes no gap" in warnings and "a lower --min-group-size" in warnings


def as_first_stored(fitter):
    del fitter.state["rows"], fitter.state["min_group_size"]
    arrays = prefixed("sums", fitter.state) | {"test/labels": np.zeros(1)}
    fitter.state.update(under("sums", FIT[1]({"arrays": arrays})["arrays"]))


@pytest.mark.parametrize("classes", [2, 3])
def test_sums_without_the_newer_settings_still_refit(classes):
    people = Population(classes, [0.4, 0.6])
    fitter = people.fitter(PARITY)
    as_first_stored(fitter)
    assert people.result(fitter.fit(PARITY).rule.decide(people.scores), PARITY.criterion)[1] < 0.06


def test_checks_that_were_made_without_limits_are_replayed_without_them():
    fitter = without_hints(3).fitter(PARITY)
    as_first_stored(fitter)
    # With no level to hold a share, each class's offsets cancel over the rows.
    assert fitter.group_sizes() @ np.array(fitter.fit(PARITY).rule.offsets)[0] == pytest.approx(
        0, abs=1
    )


@pytest.mark.parametrize("spread", [6, 12])
def test_a_gap_that_crowded_scores_leave_open_is_not_reported_as_closed(spread):
    people = Population(2, [0.4, 0.6], lean=2)
    people.scores = replace(
        people.scores, classes=softmax(spread * np.log(people.scores.classes), 1)
    )
    fitter = people.fitter(PARITY)
    gap = people.result(fitter.fit(PARITY).rule.decide(people.scores), PARITY.criterion)[1]
    assert findings(fitter)[0].training_gap == pytest.approx(gap, abs=0.02)


@pytest.mark.parametrize(("deviation", "hidden"), [(2, False), (100, True)])
def test_a_share_that_the_noise_hides_is_called_that(deviation, hidden):
    fitter = Population(2, [0.4, 0.6], rows=1000).fitter(PARITY, deviation)
    assert ("The noise hides how many" in findings(fitter)[1]) == hidden


@settings(max_examples=8)
@given(
    st.sampled_from([2, 3]),
    st.sampled_from(CRITERIA[:2]),
    st.floats(0, 3),
    st.sampled_from([0.3, 1, 3]),
    st.integers(0, 5),
    st.integers(0, 2**32),
)
def test_any_rule_stays_near_the_models_shares(classes, criterion, lean, spread, deviation, seed):
    people = Population(classes, [0.3, 0.7], lean=lean, rows=5000)
    scaled = softmax(spread * np.log(people.scores.classes), 1)
    people.scores = replace(people.scores, classes=scaled)
    rule = people.fit(Target(criterion, 0.01), deviation, seed=seed).rule
    assert people.shares(rule) == pytest.approx(people.shares(), abs=0.12)
