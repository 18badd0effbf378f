"""Rows that are mostly zeros, as a table's are, and a first layer's two products with them."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional


class SparseRows(NamedTuple):
    """On the CPU. No slot comes twice in a row, so a row's norm is that of its `values`."""

    slots: Tensor  # [rows, entries]
    values: Tensor
    width: int

    def linear(self, weight: Tensor, bias: Tensor) -> Tensor:
        columns = torch.from_numpy(np.ascontiguousarray(weight.numpy().T))
        products = functional.embedding_bag(
            self.slots, columns, per_sample_weights=self.values, mode="sum"
        )
        return products.add_(bias)

    def matrix(self) -> Any:
        from scipy.sparse import csr_array  # slow to import

        rows, entries = self.slots.shape
        starts = np.arange(0, rows * entries + 1, entries)
        stored = self.values.numpy().ravel(), self.slots.numpy().ravel(), starts
        return csr_array(stored, (rows, self.width))


def outer_sum(gradients: Tensor, rows: Tensor | SparseRows) -> Tensor:
    """`gradients.T @ rows`"""
    if isinstance(rows, SparseRows):
        return torch.from_numpy(rows.matrix().T @ gradients.numpy()).t()
    return torch.mm(gradients.t(), rows)


def outer_sums(gradients: Tensor, rows: Tensor | SparseRows, sizes: list[int]) -> Tensor:
    """One for each run of so many rows. No row has a part in another run's sum."""
    if not isinstance(rows, SparseRows):
        return torch.stack([*map(outer_sum, gradients.split(sizes), rows.split(sizes))])
    runs = torch.from_numpy(np.repeat(np.arange(len(sizes)), sizes))[:, None]
    apart = SparseRows(rows.slots + runs * rows.width, rows.values, len(sizes) * rows.width)
    return torch.unflatten(outer_sum(gradients, apart), 1, (len(sizes), -1)).transpose(0, 1)
