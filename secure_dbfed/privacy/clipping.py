"""The sum of per-row gradients, each clipped to a norm: the quantity that DP-SGD noises."""

import copy
import warnings
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor, nn

RowLosses = Callable[[Tensor], Tensor]  # logits [B, outputs] to one loss for each row, [B]


class Clipper(Protocol):
    name: str

    def clipped_sum(self, inputs: Tensor, losses: RowLosses, clip_norm: float) -> list[Tensor]:
        """One tensor for each trainable parameter, in order. The batch is never empty."""


def trainable(network: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in network.parameters() if parameter.requires_grad]


def clip_factors(squared_norms: Tensor, clip_norm: float) -> Tensor:
    """A row whose gradient is not finite counts for nothing.

    To stop, or to pass the NaN on, would show everyone that the row was there.
    """
    factors = (clip_norm / (squared_norms.sqrt() + 1e-6)).clamp(max=1.0)
    return factors.nan_to_num(nan=0.0)


def finite(values: Tensor) -> Tensor:
    """Zero in place of NaN and infinity, since a clip factor of zero does not cancel them."""
    return values.nan_to_num(nan=0.0, posinf=0.0, neginf=0.0)


class OpacusClipper:
    """Opacus' own per-row gradients: the reference, and the path for any layer."""

    name = "opacus"

    def __init__(self, network: nn.Module) -> None:
        from opacus.grad_sample import GradSampleModule  # slow, and only private runs need it

        # Opacus' hooks go on a twin with the same tensors, so the network itself stays plain.
        shared = {id(tensor): tensor for tensor in (*network.parameters(), *network.buffers())}
        self._network = network
        self._twin = copy.deepcopy(network, shared)
        self._hooked = GradSampleModule(self._twin, loss_reduction="sum", strict=False)
        self._parameters = trainable(network)

    def clipped_sum(self, inputs: Tensor, losses: RowLosses, clip_norm: float) -> list[Tensor]:
        for twin, original in zip(self._twin.modules(), self._network.modules(), strict=True):
            twin.training = original.training
        self._hooked.zero_grad(set_to_none=True)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Full backward hook is firing")
            losses(self._hooked(inputs)).sum().backward()
        rows = [self._row_gradients(parameter, len(inputs)) for parameter in self._parameters]
        self._hooked.zero_grad(set_to_none=True)
        norms = torch.stack([torch.linalg.vector_norm(row, dim=1) for row in rows])
        factors = clip_factors(norms.square().sum(0), clip_norm)
        return [
            (factors @ row.nan_to_num_(0.0, 0.0, 0.0)).view(parameter.shape)
            for row, parameter in zip(rows, self._parameters, strict=True)
        ]

    @staticmethod
    def _row_gradients(parameter: nn.Parameter, rows: int) -> Tensor:
        gradients: Tensor | None = getattr(parameter, "grad_sample", None)
        if gradients is None:  # the forward pass did not use it
            return parameter.new_zeros(rows, parameter.numel())
        if len(gradients) != rows:
            raise ValueError("a layer does not keep one row for each input on its first axis")
        return gradients.reshape(rows, -1)
