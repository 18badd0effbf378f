import pytest
from hypothesis import given
from hypothesis import strategies as st

from secure_dbfed.fairness.criteria import Target
from secure_dbfed.sweeps.report.choice import recommendations
from secure_dbfed.sweeps.report.summary import pareto_front, summarise
from tests.sweeps.sweeps import made_up_run as run

PARITY = "demographic-parity"


def chosen(runs, goal=0.02):
    target = goal and Target(PARITY, goal)
    return [(one.run, one.within_goal) for one in recommendations(runs, PARITY, target)]


@given(st.lists(st.tuples(*[st.integers(0, 3)] * 3), min_size=1, max_size=12))
def test_the_front_covers_every_point_and_none_of_it_covers_another(points):
    front = {point for point, on in zip(points, pareto_front(points), strict=True) if on}
    for point in points:
        covering = {f for f in front if all(a <= b for a, b in zip(f, point, strict=True))}
        assert covering == {point} if point in front else covering


def test_privacy_counts_on_the_front_and_one_class_is_never_on_it():
    runs = [
        run("open", test=(0.9, 0.1)),
        run("private", epsilon=1, test=(0.8, 0.1)),
        run("beaten", epsilon=8, test=(0.79, 0.1)),
        run("constant", epsilon=1, max_gap=0.01, test=(0.7, 0.0), one_class="no"),
        run("collapsed", epsilon=0.5, test=(0.7, 0.0), one_class="no"),
        run("unmeasured", method="fedavg", test=(0.95, None)),
    ]
    front = [row.runs for row in summarise(runs, [PARITY]) if row.pareto]
    assert front == [["private"], ["open"]]


def test_a_groups_loss_is_paired_by_seed_within_its_method():
    runs = [
        run("a", seed=0, groups=(0.9, 0.7, None)),
        run("b", seed=1, groups=(0.8, 0.7, None)),
        run("c", seed=1, epsilon=1, groups=(0.7, 0.4, None)),
        run("d", seed=0, epsilon=1, groups=(0.8, 0.6, None)),
        run("its twin failed", seed=2, epsilon=1, groups=(0.0, 0.0, None)),
        run("no twin", method="fedavg", epsilon=1, groups=(0.5, 0.5, None)),
    ]
    private, alone, exact = (
        [tuple(group.accuracy_lost_to_dp.content().values()) for group in row.groups]
        for row in summarise(runs, [PARITY])
    )
    assert private == [pytest.approx((0.1, 0)), pytest.approx((0.2, 0.02**0.5)), (None, None)]
    assert alone == exact == [(None, None)] * 3


def test_each_epsilon_gets_its_most_accurate_run_within_the_goal():
    runs = [
        run("unfair", max_gap=0.02, validation=(0.9, 0.2)),
        run("fair", method="fedavg", max_gap=0.02, validation=(0.85, 0.02)),
        run("fairer", method="fairfed", max_gap=0.02, validation=(0.8, 0.0)),
        run("nearest", epsilon=1, max_gap=0.02, validation=(0.7, 0.030)),
        run("as near", method="fedavg", epsilon=1, max_gap=0.02, validation=(0.75, 0.032)),
        run("far", method="fairfed", epsilon=1, max_gap=0.02, validation=(0.8, 0.1)),
    ]
    assert chosen(runs) == [("as near", False), ("fair", True)]
    assert chosen(runs, None) == [("far", None), ("unfair", None)]


def test_a_run_without_the_rule_is_not_called_fair_by_the_luck_of_few_rows():
    lucky = run("lucky", validation=(0.9, 0.0))
    assert chosen([lucky, run("fitted", max_gap=0.02, validation=(0.8, 0.03))]) == [
        ("fitted", False)
    ]
    assert chosen([lucky]) == [("lucky", False)]


def test_one_lucky_seed_does_not_choose_the_setting():
    runs = [
        run("lucky", seed=0, validation=(0.9, 0.0)),
        run("unlucky", seed=1, validation=(0.6, 0.0)),
        run("steady", method="fedavg", seed=0, validation=(0.80, 0.0)),
        run("steadier", method="fedavg", seed=1, validation=(0.81, 0.0)),
    ]
    assert chosen(runs, None) == [("steadier", None)]


def test_a_trivial_model_or_an_unseen_group_is_not_passed_as_fair():
    constant = run("constant", max_gap=0.02, validation=(0.7, 0.0), trivial=True)
    assert chosen([constant]) == []
    assert chosen([constant, run("useful", validation=(0.8, 0.1))]) == [("useful", False)]
    blind = run("blind", max_gap=0.02, validation=(0.8, 0.0), absent=["a"])
    assert chosen([blind]) == [("blind", False)]


@given(st.lists(st.tuples(st.floats(0, 1), st.floats(0, 1)), min_size=3, max_size=3))
def test_test_rows_cannot_change_the_recommendation(figures):
    validation = {"dbfed": (0.8, 0.01), "fedavg": (0.82, 0.015), "fairfed": (0.9, 0.1)}
    runs = [
        run(method, method=method, max_gap=0.02, validation=own, test=test)
        for (method, own), test in zip(validation.items(), figures, strict=True)
    ]
    assert chosen(runs) == [("fedavg", True)]


def test_a_withheld_gap_is_never_within_the_goal_and_loses_to_a_known_one():
    withheld = run("withheld", max_gap=0.02, validation=(0.9, None))
    assert chosen([withheld]) == [("withheld", False)]
    known = run("known", method="fedavg", max_gap=0.02, validation=(0.8, 0.1))
    assert chosen([withheld, known]) == [("known", False)]
    assert chosen([run("unknown", validation=(None, None))]) == []
