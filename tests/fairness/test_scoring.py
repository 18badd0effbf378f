import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, brier_score_loss, roc_auc_score

from secure_dbfed.fairness.scoring import Bins, ScoreCounts
from secure_dbfed.parts import SMALLEST_SHOWN

METRICS = ("auc", "average_precision", "brier", "calibration_error")


def sample(rows, seed, level=-1.0, digits=12, bias=0.0):
    generator = np.random.default_rng(seed)
    log_odds = generator.normal(level, 1.3, rows)
    outcomes = generator.logistic(size=rows) < log_odds
    scores = (1 / (1 + np.exp(-log_odds - bias))).round(digits)
    return scores, outcomes, generator.integers(2, size=rows)


def reference(scores, outcomes):
    tenths = np.digitize(scores, np.arange(1, 10) / 10)
    return {
        "auc": roc_auc_score(outcomes, scores),
        "average_precision": average_precision_score(outcomes, scores),
        "brier": brier_score_loss(outcomes, scores),
        "calibration_error": np.abs(np.bincount(tenths, outcomes - scores)).sum() / len(scores),
    }


def values(section):
    return {name: getattr(section, name) for name in METRICS}


@given(st.integers(150, 600), st.integers(0, 99), st.sampled_from([1, 2, 12]))
def test_exact_figures_are_scikit_learns_with_any_ties(rows, seed, digits):
    scores, outcomes, groups = sample(rows, seed, digits=digits)
    counts = ScoreCounts.exact(scores, outcomes, groups, 2)
    assert values(counts.overall()) == pytest.approx(reference(scores, outcomes))
    own = groups == 1
    assert values(counts.by_group()[1]) == pytest.approx(reference(scores[own], outcomes[own]))


@pytest.mark.parametrize(("rows", "level"), [(800, -2.5), (3000, 0), (20_000, -5)])
@pytest.mark.parametrize("seed", range(3))
def test_binned_sums_come_within_three_thousandths(rows, level, seed):
    rows, bins = sample(rows, seed, level), Bins.fine()
    halves = [bins.count(*(part[side::2] for part in rows), 2) for side in range(2)]
    found = values(ScoreCounts(bins.scores, sum(halves)).overall())
    assert found == pytest.approx(reference(*rows[:2]), abs=0.003)


def test_binned_sums_keep_close_scores_apart():
    scores, outcomes = np.linspace(0.4, 0.6, 60), np.arange(60) % 2 == 1
    bins = Bins.fine()
    found = ScoreCounts(bins.scores, bins.count(scores, outcomes, np.zeros(60, int), 1)).overall()
    assert values(found) == pytest.approx(reference(scores, outcomes), abs=0.003)


@pytest.mark.parametrize("noise", [0, 6])
@pytest.mark.parametrize("bias", [0, 0.7])
def test_intervals_cover_the_truth(noise, bias):
    everyone = sample(400_000, 0, bias=bias)
    bins = Bins.coarse(np.quantile(everyone[0], np.arange(1, 48) / 48), 1000, noise or 1)
    truth = values(ScoreCounts(bins.scores, bins.count(*everyone, 2)).overall())
    generator, covered = np.random.default_rng(0), []
    for seed in range(1, 101):
        counts = bins.count(*sample(2000, seed, bias=bias), 2)
        counts += generator.normal(0, noise, counts.shape).round().astype(int)
        ends = ScoreCounts(bins.scores, counts, noise).overall().intervals
        covered.append([ends[name][0] <= truth[name] <= ends[name][1] for name in METRICS])
    assert (np.mean(covered, 0) >= 0.88).all(), np.mean(covered, 0)


@given(st.integers(1, 900), st.integers(0, 99))
def test_no_step_of_a_curve_is_small(rows, seed):
    scores, outcomes, groups = sample(rows, seed)
    curve = ScoreCounts.exact(scores, outcomes, groups, 2).overall().curve
    assert all(min(step.positives, step.others) >= SMALLEST_SHOWN for step in curve)
    assert curve or rows < 300
    assert sum(step.positives for step in curve) in (0, outcomes.sum())


def test_a_group_without_rows_or_without_positives_has_no_auc():
    counts = ScoreCounts.exact(np.array([0.2, 0.3]), np.zeros(2, bool), np.zeros(2, int), 2)
    negatives, nobody = counts.by_group()
    assert negatives.auc is None and negatives.brier == pytest.approx(0.065)
    assert set(values(nobody).values()) == {None} == set(nobody.intervals.values())
