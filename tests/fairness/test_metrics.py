import numpy as np
import pytest
from fairlearn import metrics as fairlearn
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from secure_dbfed.fairness import metrics
from secure_dbfed.fairness.confusion import Margins, count_confusion

GAPS = {
    "demographic_parity_gap": fairlearn.demographic_parity_difference,
    "equal_opportunity_gap": fairlearn.equal_opportunity_difference,
    "equalized_odds_gap": fairlearn.equalized_odds_difference,
}
# [group][true][predicted]
TWO_GROUPS = [[[40, 10], [10, 40]], [[70, 10], [15, 5]]]

tables = st.tuples(st.integers(2, 4), st.integers(2, 4)).flatmap(
    lambda shape: arrays(np.int64, (*shape, shape[1]), elements=st.integers(1, 50))
)


def measure(counts, positive=1):
    values = metrics.fairness(Margins.of(np.array(counts)), positive)
    return {name: float(value) for name, value in values.items()}


def random_rows(seed, groups, classes):
    generator = np.random.default_rng(seed)
    group, label = generator.integers(groups, size=500), generator.integers(classes, size=500)
    right = generator.random(500) < generator.uniform(0.2, 0.9, groups)[group]
    return group, label, np.where(right, label, generator.integers(classes, size=500))


@pytest.mark.parametrize("seed", range(12))
def test_gaps_equal_fairlearns(seed):
    groups, positive = 2 + seed % 3, seed % 2
    group, label, predicted = random_rows(seed, groups, 2)
    ours = measure(count_confusion(group, label, predicted, (groups, 2)), positive)
    for name, theirs in GAPS.items():
        expected = theirs(label == positive, predicted == positive, sensitive_features=group)
        assert ours[name] == pytest.approx(expected), name


@pytest.mark.parametrize("seed", range(3))
def test_gaps_of_many_classes_are_fairlearns_for_the_worst_class(seed):
    group, label, predicted = random_rows(seed, 3, 4)
    ours = measure(count_confusion(group, label, predicted, (3, 4)))
    for name, theirs in GAPS.items():
        each = [theirs(label == c, predicted == c, sensitive_features=group) for c in range(4)]
        assert ours[name] == pytest.approx(max(each)), name


def test_two_classes_worked_on_paper():
    #           errors   recall of 0   recall of 1   predicted 0, 1
    # group A   20/100   40/50         40/50         50, 50
    # group B   25/100   70/80         5/20          85, 15
    # The sample variance of two numbers is half their squared difference.
    assert metrics.accuracy(Margins.of(np.array(TWO_GROUPS))) == pytest.approx(155 / 200)
    assert measure(TWO_GROUPS) == pytest.approx(
        {
            "skewed_error_ratio": 0.25 / 0.20,
            "equal_opportunity_variance": (0.075**2 / 2 + 0.55**2 / 2) / 2,
            "bias_amplification": (85 / 135 + 50 / 65) / 2 - 1 / 2,
            "demographic_parity_variance": 0.35**2 / 2,
            "demographic_parity_gap": 0.35,
            "demographic_parity_ratio": 15 / 50,
            "lowest_group_recall": 5 / 20,
            "equal_opportunity_gap": 0.55,
            "equalized_odds_gap": 0.55,  # the false-positive gap is only 0.2 - 0.125
        }
    )
    assert measure(TWO_GROUPS, positive=0)["equal_opportunity_gap"] == pytest.approx(0.075)


def test_three_classes_and_groups_worked_on_paper():
    counts = [
        [[8, 2, 0], [0, 10, 0], [0, 1, 9]],  # 3 errors; recalls .8 1 .9; predicted 8 13 9
        [[6, 2, 2], [0, 10, 0], [1, 0, 9]],  # 5 errors; recalls .6 1 .9; predicted 7 12 11
        [[4, 0, 6], [0, 10, 0], [0, 1, 9]],  # 7 errors; recalls .4 1 .9; predicted 4 11 15
    ]
    # Sample variances: of the recalls .04, 0 and 0; of the predicted counts 13/3, 1 and 28/3.
    assert measure(counts) == pytest.approx(
        {
            "skewed_error_ratio": 7 / 3,
            "equal_opportunity_variance": 0.04 / 3,
            "bias_amplification": (8 / 19 + 13 / 36 + 15 / 35) / 3 - 1 / 3,
            "demographic_parity_variance": (13 / 3 + 1 + 28 / 3) / 3 / 30**2,
            "demographic_parity_gap": (15 - 9) / 30,
            "demographic_parity_ratio": 4 / 8,
            "lowest_group_recall": 1,
            "equal_opportunity_gap": 0.4,
            "equalized_odds_gap": 0.4,  # the worst false-positive gap is 6/20, for class 2
        }
    )


def test_perfect_predictions_of_celeba_already_score_as_biased():
    # The test split: not smiling and smiling, for Male = -1 and Male = 1.
    values = measure([np.diag([5354, 6893]), np.diag([4621, 3094])])
    assert values["bias_amplification"] == pytest.approx(0.11347, abs=5e-6)
    assert values["demographic_parity_variance"] == pytest.approx(0.013089, abs=5e-7)
    assert values["equal_opportunity_variance"] == 0


def test_an_empty_cell_is_left_out_and_not_read_as_a_rate_of_zero():
    no_positives = [[9, 1], [0, 0]]
    assert measure([*TWO_GROUPS, no_positives])["equal_opportunity_gap"] == pytest.approx(0.55)
    alone = measure([TWO_GROUPS[0], no_positives])
    assert np.isnan([alone["equal_opportunity_gap"], alone["equalized_odds_gap"]]).all()
    assert alone["demographic_parity_gap"] == pytest.approx(0.4)


def test_one_group_has_no_fairness_rather_than_a_perfect_one():
    assert np.isnan(list(measure(TWO_GROUPS[:1]).values())).all()


@given(tables)
def test_the_order_of_groups_an_empty_group_and_the_scale_change_nothing(counts):
    expected = pytest.approx(measure(counts))
    assert measure(counts[::-1]) == expected
    assert measure([*counts, 0 * counts[0]]) == expected
    assert measure(7 * counts) == expected


@given(tables)
def test_groups_that_are_treated_alike_score_the_best_values(counts):
    values = measure([counts[0]] * 3)
    assert values.pop("skewed_error_ratio") == pytest.approx(1)
    assert values.pop("demographic_parity_ratio") == pytest.approx(1)
    del values["lowest_group_recall"]
    assert values == pytest.approx(dict.fromkeys(values, 0))


def test_counts_add_up_across_sites():
    rows = np.array(random_rows(0, 3, 4))
    parts = [count_confusion(*part, (3, 4)) for part in np.array_split(rows, 3, axis=1)]
    np.testing.assert_array_equal(sum(parts), count_confusion(*rows, (3, 4)))
