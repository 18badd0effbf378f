"""A query for the first and second moments of a table's inputs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from secure_dbfed.core.queries import Model, Sample, for_each_cell, positive_norm
from secure_dbfed.data.bins import BINS
from secure_dbfed.data.examples import Inputs

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_ROWS_AT_ONCE = 8192
_UNDERFLOW = 1e-150  # more than a length can lose in squares that are too small for a float


@dataclass(frozen=True)
class OuterSum:
    """The sum over training rows of the outer product of `inputs @ left` and a second vector.

    That vector is the first again, or else the line of `by_cell[group, label]` for the row, with
    a last group for rows without one. Each row's product is cut to the length `norm`. `name` and
    `index` are as for a `Histogram`. With `of_bins`, a row's one-hot bins replace its inputs.
    """

    name: str
    left: Any  # a matrix, sparse or dense
    norm: float
    _: KW_ONLY
    by_cell: np.ndarray | None = None
    index: int | None = None
    of_bins: bool = False

    @property
    def sensitivity(self) -> float:
        """A row's product depends on that row alone, and is cut to this length."""
        return positive_norm(self.name, self.norm)

    def total(self, sample: Sample, model: Model) -> np.ndarray:
        from scipy.sparse import csr_array  # slow to import

        # A plain copy, since multiplying by an object of the caller's would show it the rows.
        left, rows = csr_array(self.left, dtype=float, copy=True), sample.rows
        if (by_cell := self.by_cell) is not None:
            groups, classes = model.names.shape
            by_cell = for_each_cell("lines", by_cell, (groups + 1, classes, np.shape(by_cell)[-1]))
        norm, width = self.sensitivity, left.shape[1]
        total = np.zeros((width, width if by_cell is None else by_cell.shape[-1]))
        for batch, inputs in _one_hot(rows.bins) if self.of_bins else _batches(rows.inputs):
            first = inputs @ left
            if by_cell is None:
                second = first.toarray()
            else:
                second = by_cell[rows.groups[batch], rows.labels[batch]]
            lengths = np.sqrt(first.power(2).sum(1)) + _UNDERFLOW
            lengths *= np.linalg.norm(second, axis=1) + _UNDERFLOW
            weights = 1 if sample.weights is None else sample.weights[batch]
            # A row that is not finite counts for nothing.
            kept = np.flatnonzero(np.isfinite(lengths))
            factors = weights * norm / np.maximum(lengths, norm)
            total += first[kept].T @ (second[kept] * factors[kept, None])
        return total


def _batches(inputs: Inputs) -> Iterator[tuple[slice, csr_array]]:
    import torch
    from scipy.sparse import csr_array

    from secure_dbfed.clipping.sparse import SparseRows
    from secure_dbfed.data.encoding import TableInputs

    for start in range(0, len(inputs), _ROWS_AT_ONCE):
        batch = slice(start, min(start + _ROWS_AT_ONCE, len(inputs)))
        if isinstance(inputs, TableInputs):
            slots, values = inputs.slots[batch].cpu().long(), inputs.values[batch].cpu().double()
            yield batch, SparseRows(slots, values, inputs.width).matrix()
        else:
            taken = inputs.take(torch.arange(batch.start, batch.stop)).flatten(1)
            yield batch, csr_array(taken.cpu().numpy(), dtype=float)


def _one_hot(bins: np.ndarray | None) -> Iterator[tuple[slice, csr_array]]:
    from scipy.sparse import csr_array

    assert bins is not None
    columns = bins.shape[1]
    for start in range(0, len(bins), _ROWS_AT_ONCE):
        slots = bins[batch := slice(start, start + _ROWS_AT_ONCE)] + BINS * np.arange(columns)
        stored = np.ones(slots.size), slots.ravel(), np.arange(len(slots) + 1) * columns
        yield batch, csr_array(stored, (len(slots), BINS * columns))
