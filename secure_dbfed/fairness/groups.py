"""Which groups are too small to steer a model or a rule. They are still reported."""

from collections.abc import Sequence

import numpy as np

from secure_dbfed.parts import OTHER

# On fewer rows, a rate's standard error can exceed 0.05.
_ENOUGH_ROWS = 100
_PART_OF_AN_EQUAL_SHARE = 5


def default_min_group_size(rows: int, groups: int) -> int:
    """100 training rows, or a fifth of the average group if that is less. Both are public."""
    return max(1, min(_ENOUGH_ROWS, rows // (_PART_OF_AN_EQUAL_SHARE * groups)))


def small_groups(sizes: np.ndarray, groups: Sequence[str], min_group_size: int) -> list[str]:
    """`sizes` are the training rows over all sites. Under DP, pass released counts only."""
    rows = sizes.round().clip(0)
    return [name for name, size in zip(groups, rows, strict=True) if size < min_group_size]


def small_groups_by_test_rows(
    counts: np.ndarray, groups: Sequence[str], training_rows: int, min_group_size: int | None
) -> list[str]:
    """For a run that released no count of its groups, the test rows' counts stand in."""
    if min_group_size is None:
        min_group_size = default_min_group_size(training_rows, len(groups))
    sizes = counts.sum((1, 2)).clip(0)
    return small_groups(training_rows * sizes / max(sizes.sum(), 1), groups, min_group_size)


def is_catch_all(group: str) -> bool:
    """Under DP such a group exists whether or not any row needs it, and it is usually empty."""
    return OTHER in group.split(" & ")
