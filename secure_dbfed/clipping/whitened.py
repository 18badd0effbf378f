"""The engine for an additive model. It clips each row's gradient after a fixed linear map."""

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from torch import Tensor, nn

from secure_dbfed.clipping.contract import RowLosses, by_owner, clip_factors
from secure_dbfed.clipping.dense import DenseClipper, Factors, logit_gradients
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
        matrix = sparse.csr_array(whitening, dtype=float, copy=True)
        self._whitening = matrix.toarray() if 8 * matrix.nnz > matrix.shape[0] ** 2 else matrix
        # The squares of separate blocks add. Within a block, the triangle inequality bounds them.
        blocks = connected_components(matrix, directed=False)[1]
        lengths = np.sqrt(matrix.power(2).sum(0))
        used = np.flatnonzero(lengths)
        blocks = np.unique(blocks[used], return_inverse=True)[1]
        shape = len(lengths), blocks.max(initial=0) + 1
        by_block = sparse.csr_array((lengths[used], (used, blocks)), shape)
        self._lengths, self._of_bias = by_block[:-1], torch.from_numpy(by_block[[-1]].toarray())
        self._on_device: Tensor | None = None

    def _as_sent(self, sums: list[Tensor]) -> list[Tensor]:
        gradient = torch.cat([sums[0], sums[1][..., None]], -1).cpu()
        sent = (self._whitening @ gradient.flatten(0, -2).numpy().T).T.reshape(gradient.shape)
        found = torch.from_numpy(sent).to(self._weight)
        return [found[..., :-1], found[..., -1]]

    def _clipped(
        self,
        inputs: Tensor | SparseRows,
        losses: RowLosses,
        clip_norm: float,
        owners: Tensor | None,
    ) -> Factors:
        weight, bias = self._weight.detach(), self._bias.detach()
        errors = logit_gradients(losses, self._forward([(weight, bias)], inputs)[1]).double()
        squares = self._squared_lengths(inputs)
        shortened = clip_factors(squares, clip_norm)
        norms = by_owner(squares * shortened.square() * errors.square().sum(1), owners)
        errors = errors * (shortened * clip_factors(norms, clip_norm))[:, None]
        if isinstance(inputs, SparseRows):
            inputs = inputs._replace(values=inputs.values.double().nan_to_num(0, 0, 0))
        else:
            inputs = inputs.flatten(1).double().nan_to_num(0, 0, 0)
        return [(errors.nan_to_num(0, 0, 0), inputs)]

    def _squared_lengths(self, inputs: Tensor | SparseRows) -> Tensor:
        if isinstance(inputs, SparseRows):
            rows = inputs._replace(values=inputs.values.abs()).matrix()
            by_block = torch.from_numpy((rows @ self._lengths).toarray()).add_(self._of_bias)
        else:
            if self._on_device is None:
                lengths = torch.cat([torch.from_numpy(self._lengths.toarray()), self._of_bias])
                self._on_device = lengths.to(inputs.device)
            by_block = inputs.flatten(1).double().abs() @ self._on_device[:-1] + self._on_device[-1]
        return by_block.square().sum(1)
