"""The engine for an additive model. It clips each row's gradient after a fixed linear map."""

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from torch import Tensor, nn

from secure_dbfed.clipping.contract import RowLosses, by_owner, clip_factors
from secure_dbfed.clipping.dense import DenseClipper, logit_gradients
from secure_dbfed.clipping.sparse import SparseRows


class WhitenedClipper(DenseClipper):
    """For one Linear layer. It answers with `whitening` times the gradient, bias last.

    The bound holds for any matrix, since the rows' lengths are worked out from it here.
    A row that is longer than the clip norm is shortened before its error is looked at, so that
    an error of at most 1 is never clipped, and the weights that fit best stay the same.
    """

    name = "whitened"

    def __init__(self, network: nn.Module) -> None:
        super().__init__(network)
        ((self._weight, self._bias),) = self._layers
        self.whiten_by(sparse.eye_array(self._weight.shape[1] + 1))

    def whiten_by(self, whitening: sparse.sparray) -> None:
        self._whitening = matrix = sparse.csr_array(whitening, dtype=float, copy=True)
        # The squares of separate blocks add. Within a block, the triangle inequality bounds them.
        blocks = connected_components(matrix, directed=False)[1]
        lengths = np.sqrt(matrix.power(2).sum(0))
        used = np.flatnonzero(lengths)
        blocks = np.unique(blocks[used], return_inverse=True)[1]
        shape = len(lengths), blocks.max(initial=0) + 1
        self._lengths = sparse.csr_array((lengths[used], (used, blocks)), shape)
        self._on_device: Tensor | None = None

    def clipped_sum(
        self,
        inputs: Tensor | SparseRows,
        losses: RowLosses,
        clip_norm: float,
        owners: Tensor | None = None,
    ) -> list[Tensor]:
        weight, bias = self._weight.detach(), self._bias.detach()
        errors = logit_gradients(losses, self._forward([(weight, bias)], inputs)[1]).double()
        squares = self._squared_lengths(inputs)
        shortened = clip_factors(squares, clip_norm)
        norms = by_owner(squares * shortened.square() * errors.square().sum(1), owners)
        errors = (errors * (shortened * clip_factors(norms, clip_norm))[:, None]).nan_to_num(
            0, 0, 0
        )
        if isinstance(inputs, SparseRows):
            values = inputs.values.double().nan_to_num(0, 0, 0)
            sums = inputs._replace(values=values).outer_sum(errors)
        else:
            sums = errors.T @ inputs.flatten(1).double().nan_to_num(0, 0, 0)
        gradient = torch.cat([sums, errors.sum(0)[:, None]], 1).cpu().numpy()
        found = torch.from_numpy((self._whitening @ gradient.T).T).to(weight)
        return [found[:, :-1], found[:, -1]]

    def _squared_lengths(self, inputs: Tensor | SparseRows) -> Tensor:
        lengths = self._lengths
        if isinstance(inputs, SparseRows):
            rows = inputs._replace(values=inputs.values.abs()).matrix()
            by_block = torch.from_numpy((rows @ lengths[:-1]).toarray() + lengths[[-1]].toarray())
        else:
            if self._on_device is None:
                self._on_device = torch.from_numpy(lengths.toarray()).to(inputs.device)
            by_block = inputs.flatten(1).double().abs() @ self._on_device[:-1] + self._on_device[-1]
        return by_block.square().sum(1)
