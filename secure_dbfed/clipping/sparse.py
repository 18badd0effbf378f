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

    def outer_sum(self, gradients: Tensor) -> Tensor:
        """What `gradients.T @ rows` would be."""
        return torch.from_numpy(self.matrix().T @ gradients.numpy()).t()

    def matrix(self) -> Any:
        from scipy.sparse import csr_array  # slow to import

        rows, entries = self.slots.shape
        starts = np.arange(0, rows * entries + 1, entries)
        stored = self.values.numpy().ravel(), self.slots.numpy().ravel(), starts
        return csr_array(stored, (rows, self.width))
