"""A gap covers the groups that can be measured, and the report names the others."""

from dataclasses import replace

import numpy as np
import pytest

from secure_dbfed.fairness.assessment import Vocabulary, assess
from secure_dbfed.fairness.criteria import Target
from secure_dbfed.fairness.person_bootstrap import resampled_margins
from secure_dbfed.fairness.verdict import judge
from secure_dbfed.notices import Code

PARITY, OPPORTUNITY = "demographic_parity_gap", "equal_opportunity_gap"
# True negatives, false positives, false negatives and true positives.
LARGE = [[8000, 700, 700, 600], [8000, 760, 640, 600]]


def table(*cells):
    names = Vocabulary(["no", "yes"], [f"g{n}" for n in range(len(cells))], 1)
    return np.reshape(cells, (-1, 2, 2)), names


def test_a_group_of_one_row_sets_no_figure_and_is_named():
    found, without = assess(*table(*LARGE, [0, 1, 0, 0])), assess(*table(*LARGE))
    assert found.fairness == without.fairness and found.fairness[PARITY] == pytest.approx(0.006)
    assert found.interval(PARITY)[1] < 0.02
    assert found.fairness_among_all_groups[PARITY] == pytest.approx(0.87)
    assert set(map(tuple, found.unmeasured_groups.values())) == {("g2",)}
    assert Code.UNMEASURED_GROUPS in [notice.code for notice in found.notices]


def test_a_group_with_few_positive_rows_is_left_out_of_that_rate_alone():
    found = assess(*table(*LARGE, [190, 8, 2, 0]))
    assert found.fairness[PARITY] == pytest.approx(0.136 - 0.04)
    assert found.fairness[OPPORTUNITY] < 0.03
    assert (found.unmeasured_groups[PARITY], found.unmeasured_groups[OPPORTUNITY]) == ([], ["g2"])


@pytest.mark.parametrize(("small", "gap"), [([14, 3, 1, 2], 0.006), ([0, 15, 0, 5], 0.87)])
def test_a_small_group_counts_if_it_surely_stands_apart(small, gap):
    assert assess(*table(*LARGE, small)).fairness[PARITY] == pytest.approx(gap)


def test_one_measured_group_has_no_gap():
    assert assess(*table(LARGE[0], [1, 1, 1, 1])).fairness[PARITY] is None


def test_one_persons_many_rows_are_not_a_measured_group():
    people = np.append(np.arange(400), [400] * 60)
    groups, predicted = np.minimum(people // 200, 2), (people % 2 == 0).astype(int)
    counts, names = table([100, 0, 0, 100], [100, 0, 0, 100], [0, 0, 0, 60])
    by_person = resampled_margins(people, groups, predicted, predicted, names.shape)
    assert assess(counts, names).fairness[PARITY] == 0.5
    assert assess(counts, names, by_person=by_person).fairness[PARITY] == 0


def test_an_unmeasured_group_neither_misses_nor_meets_a_target():
    def verdict(*cells):
        counts, names = table(*cells)
        names = replace(names, groups=["F", "M", "(other)"][: len(cells)])
        return judge(Target("demographic-parity", 0.05), counts, counts, names).verdict

    assert (verdict(*LARGE), verdict(*LARGE, [1, 2, 1, 2])) == ("met", "inconclusive")
    assert verdict(*LARGE, [0, 0, 0, 0]) == "inconclusive"
