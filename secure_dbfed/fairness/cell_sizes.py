"""How few people the cells of a report may hold, where a person has several rows."""

import numpy as np

from secure_dbfed.fairness.sections import (
    CellSizes,
)
from secure_dbfed.parts import SMALLEST_SHOWN


def cell_sizes(
    people: np.ndarray,
    groups: np.ndarray,
    labels: np.ndarray,
    predicted: np.ndarray,
    *,
    group_count: int,
    positive: int,
) -> CellSizes:
    """The report's `cell_sizes`, by which pages hide small cells.

    Each person weighs 1 in all, so cells that weigh ten together hold at least ten people.
    """
    _, person, sizes = np.unique(people, return_inverse=True, return_counts=True)
    true, selected = labels == positive, predicted == positive
    # True and false positives, false negatives, and the others right and wrong.
    cells = np.select([true & selected, selected, true, labels == predicted], range(4), 4)
    weights = np.bincount(5 * groups + cells, 1 / sizes[person], 5 * group_count)
    most_of_nine = int(np.sort(sizes)[1 - SMALLEST_SHOWN :].sum())
    return CellSizes(
        people=weights.reshape(-1, 5).tolist(),
        rows_of_ten_people=max(most_of_nine + 1, SMALLEST_SHOWN),
    )
