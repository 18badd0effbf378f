import pytest
from hypothesis import given
from hypothesis import strategies as st

from secure_dbfed.reporting.sweep.choice import recommendations
from secure_dbfed.reporting.sweep.summary import pareto_front, summarise
from tests.sweep.sweeps import made_up_run as run

PARITY = "demographic-parity"


def chosen(runs, goal=0.02):
    return [(one["run"], one["within_goal"]) for one in recommendations(runs, PARITY, goal)]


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
        run("unmeasured", method="fedavg", test=(0.95, None)),
    ]
    front = [row["runs"] for row in summarise(runs, [PARITY]) if row["pareto"]]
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
        [tuple(group["accuracy_lost_to_dp"].values()) for group in row["groups"]]
        for row in summarise(runs, [PARITY])
    )
    assert private == [pytest.approx((0.1, 0)), pytest.approx((0.2, 0.02**0.5)), (None, None)]
    assert alone == exact == [(None, None)] * 3


def test_each_epsilon_gets_its_most_accurate_run_within_the_goal():
    runs = [
        run("unfair", validation=(0.9, 0.2)),
        run("fair", max_gap=0.02, validation=(0.85, 0.02)),
        run("fairer", max_gap=0.01, validation=(0.8, 0.0)),
        run("private", epsilon=1, validation=(0.7, 0.3)),
    ]
    assert chosen(runs) == [("private", False), ("fair", True)]
    assert chosen(runs, None) == [("private", None), ("unfair", None)]


def test_one_lucky_seed_does_not_choose_the_setting():
    runs = [
        run("lucky", seed=0, validation=(0.9, 0.0)),
        run("unlucky", seed=1, validation=(0.6, 0.0)),
        run("steady", method="fedavg", seed=0, validation=(0.80, 0.0)),
        run("steadier", method="fedavg", seed=1, validation=(0.81, 0.0)),
    ]
    assert chosen(runs) == [("steadier", True)]


def test_a_trivial_model_or_an_unseen_group_is_not_passed_as_fair():
    constant = run("constant", max_gap=0.01, validation=(0.7, 0.0), trivial=True)
    assert chosen([constant]) == []
    assert chosen([constant, run("useful", validation=(0.8, 0.1))]) == [("useful", False)]
    assert chosen([run("blind", validation=(0.8, 0.0), absent=["a"])]) == [("blind", False)]


@given(st.lists(st.tuples(st.floats(0, 1), st.floats(0, 1)), min_size=3, max_size=3))
def test_test_rows_cannot_change_the_recommendation(figures):
    validation = {0.01: (0.8, 0.01), 0.02: (0.82, 0.015), 0.1: (0.9, 0.1)}
    runs = [
        run(str(gap), max_gap=gap, validation=own, test=test)
        for (gap, own), test in zip(validation.items(), figures, strict=True)
    ]
    assert chosen(runs) == [("0.02", True)]
