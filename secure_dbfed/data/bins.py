"""A coarse bin for each cell of a table, by which sites are compared.

A row's bins follow from that row and the schema alone. Unlike its inputs, they tell a value beyond
the range from one at its bound.
"""

from collections.abc import Sequence

import numpy as np

from secure_dbfed.data.hashing import mixed
from secure_dbfed.data.schema import Column

BINS = 16  # of every column
MISSING, UNLISTED, BELOW, ABOVE = 0, 1, 1, BINS - 1

# Finer towards the lower bound, where the values in a larger unit crowd together.
_EDGES = np.array([0, *2.0 ** np.array([-10, -8, -6, -5, -4]), *np.arange(1, 8) / 8, 1.5])


def bins_of(
    columns: Sequence[Column], cells: Sequence[np.ndarray], labels: np.ndarray, groups: np.ndarray
) -> np.ndarray:
    """`cells` are those of `ColumnInputs`. In a last column, equal rows share a bin."""
    bins = np.empty((len(labels), len(columns) + 1), np.uint8)
    keys = mixed(labels, groups)
    for place, (column, own) in enumerate(zip(columns, cells, strict=True)):
        if column.is_quantity:
            bins[:, place] = np.where(np.isnan(own), MISSING, BELOW + np.digitize(own, _EDGES))
        else:
            bins[:, place] = np.where(own <= UNLISTED, own, 2 + (own - 2) % (BINS - 2))
        keys = mixed(keys, np.nan_to_num(own.astype(float), nan=-2).view(np.uint64))
    bins[:, -1] = keys % BINS
    return bins


def bins_in_use(column: Column) -> np.ndarray:
    """Marks those that a value can fall in."""
    last = ABOVE if column.is_quantity else UNLISTED + len(column.categories or ())
    return (np.arange(BINS) > MISSING) & (np.arange(BINS) <= last)
