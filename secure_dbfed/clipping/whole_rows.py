"""Clipping that holds each row's whole gradient: slower than book-keeping, but for any layer."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from secure_dbfed.clipping.contract import (
    RowLosses,
    by_owner,
    clip_factors,
    row_squares,
    trainable,
)
from secure_dbfed.clipping.copies import NetworkCopy
from secure_dbfed.clipping.precision import full_precision
from secure_dbfed.clipping.sorting import OrderCheck


class _WholeRows:
    checks_order = False

    def __init__(self, network: nn.Module) -> None:
        self._copy, self._parameters = NetworkCopy(network, apart=True), trainable(network)
        self.values_per_row = sum(parameter.numel() for parameter in self._parameters)

    def clipped_sum(
        self, inputs: Tensor, losses: RowLosses, clip_norm: float, owners: Tensor | None = None
    ) -> list[Tensor]:
        with full_precision(inputs.device):
            check = self.checks_order and OrderCheck(
                lambda scaled: self._norms(inputs, scaled)[0], losses, inputs
            )
            squared_norms, rows = self._norms(inputs, losses)
            if check:
                check.require(squared_norms)
            factors = clip_factors(by_owner(squared_norms, owners), clip_norm)
            return [
                (factors @ row.contiguous().nan_to_num_(0.0, 0.0, 0.0)).view(parameter.shape)
                for row, parameter in zip(rows, self._parameters, strict=True)
            ]

    def _norms(self, inputs: Tensor, losses: RowLosses) -> tuple[Tensor, list[Tensor]]:
        rows = [part.reshape(len(inputs), -1) for part in self._row_gradients(inputs, losses)]
        return torch.stack([row_squares(row) for row in rows]).sum(0), rows

    def _row_gradients(self, inputs: Tensor, losses: RowLosses) -> Sequence[Tensor]:
        raise NotImplementedError


class OpacusClipper(_WholeRows):
    """Opacus' own per-row gradients, from hooks on each layer."""

    name = "opacus"

    def __init__(self, network: nn.Module) -> None:
        from opacus.grad_sample import GradSampleModule  # slow, and only private runs need it

        super().__init__(network)
        self._hooked = GradSampleModule(self._copy.network, loss_reduction="sum", strict=False)
        self._padding = {table.weight: table.padding_idx for table in _padded_tables(network)}

    def _row_gradients(self, inputs: Tensor, losses: RowLosses) -> Sequence[Tensor]:
        self._copy.ready()
        self._hooked.zero_grad(set_to_none=True)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Full backward hook is firing")
                losses(self._hooked(inputs)).sum().backward()
            return [self._left_on(parameter, len(inputs)) for parameter in self._parameters]
        finally:
            self._hooked.zero_grad(set_to_none=True)

    def _left_on(self, parameter: nn.Parameter, rows: int) -> Tensor:
        gradients: Tensor | None = getattr(parameter, "grad_sample", None)
        if gradients is None:  # the forward pass did not use it
            return parameter.new_zeros(rows, parameter.numel())
        if len(gradients) != rows:
            raise ValueError("a layer does not keep one row for each input on its first axis")
        if parameter in self._padding:  # Opacus gives the padding a gradient, and autograd none
            gradients[:, self._padding[parameter]].zero_()
        return gradients


class VmapClipper(_WholeRows):
    """Each row goes through the network as a batch of its own, so no layer needs a rule."""

    name = "vmap"

    def __init__(self, network: nn.Module) -> None:
        super().__init__(network)
        for table in _padded_tables(self._copy.network):  # vmap heeds it in the first row only
            if isinstance(table, nn.Embedding):
                table.register_forward_hook(_detach_padding, prepend=True)

    def _row_gradients(self, inputs: Tensor, losses: RowLosses) -> Sequence[Tensor]:
        network, rows = self._copy.ready(), len(inputs)
        names = {parameter: name for name, parameter in network.named_parameters()}
        # Each row gets its own view of the weights, so one backward pass keeps their parts apart.
        weights = {
            names[one]: one.detach().expand(rows, *one.shape).requires_grad_()
            for one in self._parameters
        }

        def logits(own: dict[str, Tensor], row: Tensor) -> Tensor:
            batch: Tensor = torch.func.functional_call(network, own, row[None])
            return batch[0]

        with warnings.catch_warnings(), sdpa_kernel(SDPBackend.MATH):
            warnings.filterwarnings("ignore", "There is a performance drop")
            loss = losses(torch.vmap(logits, randomness="different")(weights, inputs)).sum()
            return torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)


def _padded_tables(network: nn.Module) -> list[Any]:
    tables = (one for one in network.modules() if isinstance(one, nn.Embedding | nn.EmbeddingBag))
    return [table for table in tables if table.padding_idx is not None]


def _detach_padding(table: Any, arguments: tuple[Tensor, ...], vectors: Tensor) -> Tensor:
    return vectors.where((arguments[0] != table.padding_idx)[..., None], vectors.detach())
