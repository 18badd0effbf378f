import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy.linalg import null_space

from secure_dbfed.fairness.suppression import hidden_cells, hidden_rows

TABLES = arrays(
    np.int64,
    array_shapes(min_dims=2, max_dims=2, min_side=2, max_side=5),
    elements=st.sampled_from([0, 1, 4, 9, 10, 12, 15, 30, 50, 200]),
    fill=st.nothing(),
)


@given(TABLES)
@settings(max_examples=200)
def test_no_small_cell_is_shown_or_follows_from_the_totals(counts):
    counts = counts[counts.any(1)][:, counts.any(0)]
    if min(counts.shape) < 2:
        return
    hidden = hidden_cells(counts, hidden_rows(counts.sum(1)))
    assert (counts[~hidden] >= 10).all()
    for table, mask in (counts, hidden), (counts.T, hidden.T):
        for row, covered in zip(table, mask, strict=True):
            assert not covered.any() or covered.all() or row[covered].sum() >= 10
    if hidden.any():  # each hidden cell can change while all totals stay
        rows, columns = np.nonzero(hidden)
        totals = np.hstack([np.eye(len(counts))[rows], np.eye(counts.shape[1])[columns]]).T
        assert (np.abs(null_space(totals)).sum(1) > 1e-9).all()


def test_no_more_is_hidden_than_covers_the_small_cell():
    counts = np.array([[3, 20, 90], [30, 40, 90], [50, 60, 90], [0, 0, 0]])
    hidden = hidden_cells(counts, hidden_rows(counts.sum(1)))
    assert hidden.astype(int).tolist() == [[1, 1, 0], [1, 1, 0], [0, 0, 0], [1, 1, 1]]
    assert hidden_rows(np.array([50, 4, 20, 0])).tolist() == [False, True, True, True]
    assert hidden_rows(np.array([50, 10, 0])).tolist() == [False, False, True]
