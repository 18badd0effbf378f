import numpy as np
import pytest

from secure_dbfed.fairness.groups import (
    default_min_group_size,
    small_groups,
    small_groups_by_test_rows,
)


@pytest.mark.parametrize(("rows", "groups", "size"), [(30_000, 2, 100), (700, 2, 70), (5, 4, 1)])
def test_the_default_shrinks_with_the_data(rows, groups, size):
    assert default_min_group_size(rows, groups) == size


def test_a_least_size_of_zero_keeps_a_group_that_noise_made_negative():
    sizes = np.array([-8.0, 49.9999, 400])
    assert [small_groups(sizes, "abc", least) for least in (0, 50)] == [[], ["a"]]


def test_test_rows_are_scaled_to_the_training_rows():
    counts = np.array([465, 30, 5])[:, None, None] * np.eye(2)
    assert small_groups_by_test_rows(counts, "abc", 4000, None) == ["c"]
    assert small_groups_by_test_rows(counts, "abc", 4000, 300) == ["b", "c"]
