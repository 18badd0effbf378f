"""Noise on test counts must widen the intervals, or a target would be met by luck."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from secure_dbfed.fairness.assessment import Vocabulary, assess
from secure_dbfed.fairness.criteria import Target
from secure_dbfed.fairness.noised import margins_of
from secure_dbfed.fairness.verdict import judge
from secure_dbfed.storage import to_json

NAMES = Vocabulary(["no", "yes"], ["women", "men"], 1)
# Accuracy is 0.8. 'yes' is predicted for 0.3 of the women and 0.4 of the men.
SHARES = np.array([[[0.6, 0.1], [0.1, 0.2]], [[0.5, 0.1], [0.1, 0.3]]]) / 2


def noised_tables(rows, deviation, count):
    generator = np.random.default_rng(0)
    exact = generator.multinomial(rows, SHARES.ravel(), count).reshape(-1, 2, 2, 2)
    return exact + np.rint(generator.normal(0, deviation, exact.shape)).astype(int)


@pytest.mark.parametrize(("rows", "deviation"), [(4000, 60), (400, 25), (4000, 3)])
def test_a_target_just_under_the_true_gap_is_hardly_ever_met(rows, deviation):
    target = Target("demographic-parity", 0.099)
    sections = [judge(target, t, t, NAMES, deviation) for t in noised_tables(rows, deviation, 300)]
    assert np.mean([section["verdict"] == "met" for section in sections]) <= 0.025
    assert np.mean([s["interval"][0] <= 0.1 <= s["interval"][1] for s in sections]) >= 0.94


def test_without_the_widening_it_would_be():
    target = Target("demographic-parity", 0.099)
    sections = [judge(target, table, table, NAMES) for table in noised_tables(4000, 60, 300)]
    assert np.mean([section["verdict"] == "met" for section in sections]) > 0.08


def test_the_reports_intervals_cover_the_truth():
    reports = [assess(table, NAMES, 60) for table in noised_tables(4000, 60, 60)]
    for name, truth in (("accuracy", 0.8), ("demographic_parity_gap", 0.1)):
        ends = np.array([report["intervals"][name] for report in reports])
        assert np.mean((ends[:, 0] <= truth) & (truth <= ends[:, 1])) >= 0.88


def test_noise_in_many_empty_cells_is_not_counted_as_rows():
    exact = np.tile(200 * np.eye(9, dtype=int), (4, 1, 1))
    noise = np.rint(np.random.default_rng(0).normal(0, 8, exact.shape)).astype(int)
    assert margins_of(exact + noise).rows.sum() == pytest.approx(exact.sum(), rel=0.05)


@given(st.lists(st.integers(-30, 30), min_size=8, max_size=8))
def test_any_noised_table_gives_a_report_with_possible_rates_and_a_warning(cells):
    table = np.reshape(cells, (2, 2, 2))
    report = assess(table, NAMES, 15)
    to_json(report)
    rates = [value for group in report["groups"] for value in group["by_class"]["yes"].values()]
    assert all(rate is None or 0 <= rate <= 1 for rate in [report["accuracy"], *rates])
    assert "The noise in the test counts is large" in report["warnings"][-1]
    assert judge(Target("demographic-parity", 0.5), table, table, NAMES, 15)["verdict"] != "met"
