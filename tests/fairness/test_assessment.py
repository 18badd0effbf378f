import json

import numpy as np
import pytest

from secure_dbfed.fairness.assessment import Vocabulary, assess, average
from secure_dbfed.notices import Code

SOUND = [[40, 10], [10, 40]]


def assessed(*groups, **options):
    names = Vocabulary(["no", "yes"], list("ABC")[: len(groups)], 1)
    return assess(np.array(groups), names, **options)


def codes_of(*groups):
    return [notice.code for notice in assessed(*groups).notices]


def test_groups_and_true_labels():
    result = assessed(SOUND, [[140, 20], [30, 10]])
    expected = {
        "name": "B",
        "rows": 200,
        "accuracy": 0.75,
        "base_rate": 0.2,
        "selection_rate": 0.15,
        "true_positive_rate": 0.25,
        "false_positive_rate": 0.125,
    }
    assert {key: getattr(result.groups[1], key) for key in expected} == pytest.approx(expected)
    assert result.majority_class_accuracy == pytest.approx(210 / 300)
    assert result.true_labels["demographic_parity_gap"] == pytest.approx(0.5 - 0.2)
    assert result.true_labels["equalized_odds_gap"] == 0
    assert result.notices == []


def test_a_collapsed_model_looks_fair_and_is_called_out():
    result = assessed([[70, 0], [30, 0]], [[60, 0], [40, 0]])
    assert result.fairness["demographic_parity_gap"] == 0
    (notice,) = result.notices
    assert notice.code == Code.COLLAPSED and "'no'" in notice.text
    assert "0.650" in notice.details and "0.650" not in notice.text


def test_a_good_model_of_a_rare_class_is_not_called_collapsed():
    rare = [[4940, 10], [10, 40]]
    assert codes_of(rare, rare) == []


def test_a_model_no_better_than_the_majority_class_is_called_out():
    guessing = [[30, 30], [20, 20]]
    assert Code.NO_BETTER_THAN_GUESSING in codes_of(guessing, guessing)


@pytest.mark.parametrize(
    ("third", "code", "named"),
    [
        ([[0, 10], [1, 9]], Code.TINY_GROUPS, "'C'"),
        ([[0, 0], [0, 0]], Code.EMPTY_GROUPS, "'C'"),
        ([[45, 5], [0, 0]], Code.EMPTY_CELLS, "'C / yes'"),
        ([[45, 5], [2, 3]], Code.THIN_CELLS, "'C / yes'"),
        ([[50, 0], [0, 50]], Code.GROUPS_WITHOUT_ERRORS, "'C'"),
    ],
)
def test_a_weak_spot_is_named(third, code, named):
    result = assessed(SOUND, SOUND, third)
    (warning,) = [str(notice) for notice in result.notices if notice.code == code]
    assert warning.endswith(f": {named}.")
    assert json.loads(json.dumps(result.content(), allow_nan=False)) == result.content()


def test_one_group_gives_nulls_and_says_why():
    result = assessed(SOUND)
    assert set(result.fairness.values()) == {None}
    assert result.notices[0].code == Code.ONE_GROUP


def test_models_are_averaged_and_opposite_biases_do_not_cancel():
    poor = [[40, 10], [30, 20]]
    mean = average(
        {"a": assessed(SOUND, poor), "b": assessed(poor, SOUND), "c": assessed(SOUND, SOUND)}
    )
    assert mean.accuracy == pytest.approx((0.7 + 0.7 + 0.8) / 3)
    assert mean.fairness["equal_opportunity_gap"] == pytest.approx((0.4 + 0.4 + 0) / 3)
    assert mean.spread["accuracy"] == pytest.approx(np.std([0.7, 0.7, 0.8], ddof=1))
    assert mean.intervals is None


def test_the_minority_class_for_nearly_everyone_is_a_collapse_and_comes_first():
    flooded = [[5, 71], [0, 24]]
    result = assessed(flooded, flooded, [[0, 3], [0, 1]], collapse_cause="The sites differ.")
    first, *rest = map(str, result.notices)
    assert result.one_class == "yes"
    assert first.startswith("The model has collapsed: it predicts 'yes' for 95.1%")
    assert first.endswith("0.760. The sites differ.") and rest


def test_a_sound_model_gets_no_cause():
    common = [[50, 50], [10, 890]]  # 94% are rightly given the common class
    result = assessed(common, common, [[2, 1], [0, 9]], collapse_cause="The sites differ.")
    assert result.one_class is None and "differ" not in str(result.notices)


def test_only_the_figures_for_large_groups_leave_out_the_small_ones():
    groups = SOUND, [[45, 5], [15, 35]], [[0, 10], [0, 30]]
    result = assessed(*groups, small_groups=["C"])
    assert result.fairness == assessed(*groups).fairness_among_large_groups
    assert result.fairness_among_large_groups == assessed(*groups[:2]).fairness
    assert result.fairness["demographic_parity_gap"] == pytest.approx(0.6)
    assert result.small_groups == ["C"]


@pytest.mark.parametrize("small", ["A", "AB"])
def test_fewer_than_two_large_groups_give_nulls(small):
    result = assessed(SOUND, SOUND, small_groups=list(small))
    assert set(result.fairness_among_large_groups.values()) == {None}
