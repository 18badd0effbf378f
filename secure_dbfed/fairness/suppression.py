"""Which cells of a table of people may be shown, when its row and column totals are known."""

import numpy as np

from secure_dbfed.parts import SMALLEST_SHOWN


def hidden_rows(sizes: np.ndarray) -> np.ndarray:
    """The small rows, and enough others that the total does not give them away."""
    return _widened(sizes < SMALLEST_SHOWN, sizes[:, None]) if _any_small(sizes) else sizes == 0


def hidden_cells(counts: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The small cells, all cells of the marked `rows`, and enough others to cover for them.

    The hidden cells form a rectangle, in which no cell follows from the totals by subtraction.
    """
    used = np.outer(counts.any(1), counts.any(0))
    small = used & ((counts < SMALLEST_SHOWN) | rows[:, None])
    rows, columns = small.any(1), small.any(0)
    while small.any():
        before = rows.sum() + columns.sum()
        columns = _widened(columns, counts[rows].T)
        rows = _widened(rows, counts[:, columns])
        if rows.sum() + columns.sum() == before:
            break
    return np.asarray(~used | np.outer(rows, columns))


def _any_small(sizes: np.ndarray) -> bool:
    return bool(((sizes > 0) & (sizes < SMALLEST_SHOWN)).any())


def _widened(marked: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Mark further rows, smallest first, until the marked part of each column is large enough."""
    marked = marked.copy()
    for row in np.argsort(counts.sum(1), kind="stable"):
        marked[row] |= (counts[row] > 0) @ (counts[marked].sum(0) < SMALLEST_SHOWN)
    return marked
