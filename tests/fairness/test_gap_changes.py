import numpy as np
import pytest

from secure_dbfed.fairness.gap_changes import PairedCounts, sure_changes, widening_notices


def traded(rows):
    """The reference finds 60% of the positives in both groups, and the decisions 80% in one."""
    shares = np.zeros((2, 2, 2, 2))
    shares[0, 0, 0, 0], shares[0, 1] = 0.8, [[0.04, 0], [0.04, 0.12]]
    shares[1, 0, 0, 0], shares[1, 1] = 0.5, [[0.2, 0], [0, 0.3]]
    return shares * rows


def test_one_gap_narrows_and_another_widens():
    changes = sure_changes(PairedCounts(traded(10**6)), 1)
    expected = {"demographic-parity": -0.04, "equal-opportunity": 0.2, "equalized-odds": 0.2}
    assert changes == pytest.approx(expected, abs=0.01)
    assert all(abs(changes[name]) < abs(expected[name]) for name in expected)
    (notice,) = widening_notices(changes, "Against that")
    assert "narrowed the gap in demographic parity by at least 0.03, but widened" in notice.text
    assert not list(widening_notices({"demographic-parity": -0.04}, "Against that"))


@pytest.mark.parametrize(
    ("rows", "deviation", "effect"), [(100, 0, 1), (5000, 100, 1), (5000, 0, 20)]
)
def test_few_rows_noise_or_few_people_leave_it_in_doubt(rows, deviation, effect):
    assert "equal-opportunity" in sure_changes(PairedCounts(traded(5000), 5), 1)
    assert "equal-opportunity" not in sure_changes(PairedCounts(traded(rows), deviation), 1, effect)


@pytest.mark.parametrize(("groups", "classes", "deviation"), [(2, 2, 0), (6, 2, 4), (3, 4, 0)])
def test_decisions_that_differ_by_chance_raise_few_alarms(groups, classes, deviation):
    generator, alarms = np.random.default_rng(0), 0
    shares = np.broadcast_to(1 + 5 * np.eye(classes), (groups, classes, classes, classes))
    for _ in range(20):
        counts = generator.poisson(shares * 100 / classes)
        counts = counts + generator.normal(0, deviation, shares.shape)
        alarms += bool(sure_changes(PairedCounts(counts, deviation), 1))
    assert alarms <= 1


def test_one_group_has_no_gap():
    assert not sure_changes(PairedCounts(traded(10**4)[:1]), 1)
