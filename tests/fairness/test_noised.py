"""Noise on test counts must widen the intervals, or a target would be met by luck."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from secure_dbfed.fairness import metrics
from secure_dbfed.fairness.assessment import Vocabulary
from secure_dbfed.fairness.criteria import Target
from secure_dbfed.fairness.noised import Totals, noised_margins
from secure_dbfed.fairness.scoring import ScoreCounts
from secure_dbfed.fairness.verdict import judge
from secure_dbfed.fairness.withholding import NoisedTable, assess_noised, judge_noised
from secure_dbfed.notices import Code
from secure_dbfed.report.fairness import target_verdict
from secure_dbfed.storage import to_json

NAMES = Vocabulary(["no", "yes"], ["women", "men"], 1)
# Accuracy is 0.8. 'yes' is predicted for 0.3 of the women and 0.4 of the men.
SHARES = np.array([[[0.6, 0.1], [0.1, 0.2]], [[0.5, 0.1], [0.1, 0.3]]]) / 2


def noised(counts, deviation, groups=NAMES.groups):
    names = Vocabulary(NAMES.classes, groups, 1)
    return NoisedTable(counts, deviation, Totals.summed(counts, deviation), names)


def noised_tables(rows, deviation, count):
    generator = np.random.default_rng(0)
    exact = generator.multinomial(rows, SHARES.ravel(), count).reshape(-1, 2, 2, 2)
    return exact + np.rint(generator.normal(0, deviation, exact.shape)).astype(int)


@pytest.mark.parametrize(("rows", "deviation"), [(4000, 60), (400, 25), (4000, 3)])
@pytest.mark.slow
def test_a_target_just_under_the_true_gap_is_hardly_ever_met(rows, deviation):
    tables = [noised(one, deviation) for one in noised_tables(rows, deviation, 100)]
    target = Target("demographic-parity", 0.099)
    sections = [judge_noised(target, t, t) for t in tables]
    assert np.mean([section.verdict == "met" for section in sections]) <= 0.025
    assert np.mean([s.interval[0] <= 0.1 <= s.interval[1] for s in sections]) >= 0.93


def test_without_the_widening_it_would_be():
    target = Target("demographic-parity", 0.099)
    sections = [judge(target, table, table, NAMES) for table in noised_tables(4000, 60, 300)]
    assert np.mean([section.verdict == "met" for section in sections]) > 0.08


def test_the_reports_intervals_cover_the_truth():
    reports = [assess_noised(noised(table, 60)) for table in noised_tables(4000, 60, 60)]
    for name, truth in (("accuracy", 0.8), ("demographic_parity_gap", 0.1)):
        ends = np.array([report.intervals[name] for report in reports])
        assert np.mean((ends[:, 0] <= truth) & (truth <= ends[:, 1])) >= 0.88


def test_nearly_empty_cells_do_not_bias_the_rates():
    generator = np.random.default_rng(0)
    nine = np.tile(1100 * np.eye(9, dtype=int), (2, 1, 1)) + 1
    noise = np.rint(generator.normal(0, 10, (200, *nine.shape))).astype(int)
    found = [metrics.accuracy(noised_margins(nine + one)) for one in noise]
    assert np.mean(found) == pytest.approx(metrics.accuracy(noised_margins(nine)), abs=0.002)
    one_sided = np.array([[[1125, 125], [0, 1250]], [[1250, 0], [125, 1125]]])
    noise = np.rint(generator.normal(0, 50, (500, 2, 2, 2))).astype(int)
    rates = np.mean([noised_margins(one_sided + one).selection_rates[:, 1] for one in noise], 0)
    assert rates == pytest.approx([0.55, 0.45], abs=0.003)


def test_noise_in_many_empty_cells_is_not_counted_as_rows():
    exact = np.tile(200 * np.eye(9, dtype=int), (4, 1, 1))
    noise = np.rint(np.random.default_rng(0).normal(0, 8, exact.shape)).astype(int)
    assert noised_margins(exact + noise).rows.sum() == pytest.approx(exact.sum(), rel=0.05)


@settings(deadline=None)
@given(st.lists(st.integers(-30, 30), min_size=8, max_size=8))
def test_any_noised_table_gives_a_report_with_possible_rates_and_a_warning(cells):
    table = np.reshape(cells, (2, 2, 2))
    report = assess_noised(noised(table, 15))
    to_json(report.content())
    rates = [value for group in report.groups for value in group.by_class["yes"].content().values()]
    assert all(rate is None or 0 <= rate <= 1 for rate in [report.accuracy, *rates])
    assert Code.NOISY_TEST_COUNTS in [notice.code for notice in report.notices]
    assert (
        judge_noised(Target("demographic-parity", 0.5), *[noised(table, 15)] * 2).verdict != "met"
    )


def test_noise_is_not_reported_as_the_rules_effect():
    generator, exact = np.random.default_rng(0), (SHARES * 1000).astype(int)
    pairs = exact + np.rint(generator.normal(0, 8, (40, 2, 2, 2, 2))).astype(int)

    def judged(before, after):
        return judge_noised(Target("demographic-parity", 0.05), noised(before, 8), noised(after, 8))

    sections = [judged(*pair) for pair in pairs]
    notes = [target_verdict(section).detail for section in sections]
    assert np.mean([bool(section.worsened) for section in sections]) <= 0.05
    assert np.mean(["hides what the rule did" in note for note in notes]) >= 0.95
    real = judged(exact * 99, exact[..., ::-1] * 99)
    assert "cost 60.0 points of accuracy, give or take" in target_verdict(real).detail


@pytest.mark.parametrize(
    ("third", "verdict"), [("(other)", "inconclusive"), ("others", "inconclusive")]
)
def test_a_group_of_mere_noise_sets_no_gap_and_is_named(third, verdict):
    counts = np.concatenate([(SHARES * 40_000).astype(int), [[[-3, 9], [0, 8]]]])
    table = noised(counts, 5, [*NAMES.groups, third])
    report, target = (
        assess_noised(table),
        judge_noised(Target("demographic-parity", 0.2), table, table),
    )
    assert report.fairness["demographic_parity_gap"] == pytest.approx(0.1)
    assert report.groups[2].rows is report.groups[2].selection_rate is None
    assert report.unmeasured_groups["demographic_parity_gap"] == [third]
    assert bool(report.notices) == (third != "(other)")
    assert target.verdict == verdict and repr(third) in target_verdict(target).headline


def test_other_values_rule_out_a_met_target_once_rows_of_them_are_seen():
    counts = np.concatenate([(SHARES * 40_000).astype(int), [[[12, 12], [10, 10]]]])
    table = noised(counts, 5, [*NAMES.groups, "(other)"])
    assert judge_noised(Target("demographic-parity", 0.2), table, table).verdict == "inconclusive"


def test_an_auc_that_noise_has_pushed_past_one_is_not_a_sure_one():
    counts = np.array([[[400, -45], [300, -20], [100, 150]]])
    assert ScoreCounts(np.array([0.02, 0.1, 0.4]), counts, 12).overall().auc is None


@pytest.mark.slow
def test_figures_of_1500_rows_at_three_sites_are_close_and_covered(monkeypatch):
    monkeypatch.syspath_prepend("benchmarks")
    from test_noise import GAPS, Case, measure

    found = measure(Case(), 100)
    assert found["auc"][1] <= 0.02
    assert min(found[name][2] for name in ("auc", "accuracy", *GAPS)) >= 90
