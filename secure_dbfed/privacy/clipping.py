"""The sum of per-row gradients, each clipped to a norm: the quantity that DP-SGD noises."""

import copy
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache
from typing import Protocol

import torch
from torch import Tensor, nn

RowLosses = Callable[[Tensor], Tensor]  # logits [B, outputs] to one loss for each row, [B]
Clean = Callable[[Tensor], Tensor]

_ROUNDING = 1e-6  # of a norm in float32
_LONGEST_RUN = 2048  # of squares that are added one by one
_PRODUCTS = {"cuda": torch.backends.cuda.matmul, "cpu": torch.backends.mkldnn.matmul}  # type: ignore[attr-defined]


class Clipper(Protocol):
    name: str

    def clipped_sum(
        self, inputs: Tensor, losses: RowLosses, clip_norm: float, owners: Tensor | None = None
    ) -> list[Tensor]:
        """One tensor for each trainable parameter, in order. The batch is never empty.

        Rows with the same number in `owners`, which is below their count, share one clip norm.
        """


def trainable(network: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in network.parameters() if parameter.requires_grad]


def row_squares(rows: Tensor, plus: float = 0.0) -> Tensor:
    """Each row's squared norm, never understated by underflow or by a long sum.

    A square too small for float32 still counts, since it may be multiplied by a huge one.
    """
    length = rows.shape[1]
    if length > _LONGEST_RUN:  # `vector_norm` keeps a running total, which swallows small terms
        whole = length - length % _LONGEST_RUN
        runs = torch.linalg.vector_norm(rows[:, :whole].unflatten(1, (-1, _LONGEST_RUN)), dim=2)
        rest = row_squares(rows[:, whole:], plus + whole * torch.finfo(rows.dtype).tiny)
        return rest.add_(runs.square_().sum(1))
    norms = torch.linalg.vector_norm(rows, dim=1)
    return torch.addcmul(_least_sum(length, plus, rows.dtype, rows.device), norms, norms)


@lru_cache(maxsize=1024)
def _least_sum(length: int, plus: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """As a tensor, so that adding it takes no operation of its own."""
    return torch.full((), plus + length * torch.finfo(dtype).tiny, dtype=dtype, device=device)


def by_owner(squared_norms: Tensor, owners: Tensor | None) -> Tensor:
    """For each row, the squared sum of its owner's norms, which bounds the sum of their rows."""
    if owners is None:
        return squared_norms
    norms = squared_norms.double().sqrt()  # so that adding them rounds nothing away
    sums = torch.zeros_like(norms).index_add_(0, owners, norms)
    return sums.index_select(0, owners).square_().to(squared_norms.dtype)


def clip_factors(squared_norms: Tensor, clip_norm: float) -> Tensor:
    """A row whose gradient is not finite counts for nothing.

    To stop, or to pass the NaN on, would show everyone that the row was there.
    """
    factors = squared_norms.rsqrt().mul_(clip_norm * (1 - _ROUNDING))
    return factors.clamp_(max=1.0).nan_to_num_(nan=0.0)


def cleaner(squared_norms: Tensor) -> Clean:
    """What puts zero in place of NaN and infinity, since a clip factor of zero cancels neither.

    Finite norms come only from finite values, which need nothing. To ask would stall a GPU.
    """
    if squared_norms.is_cpu and math.isfinite(squared_norms.sum()):
        return lambda values: values
    return lambda values: values.nan_to_num(nan=0.0, posinf=0.0, neginf=0.0)


def full_precision(device: torch.device) -> AbstractContextManager[None]:
    """Undo TF32, bfloat16 products and autocast, whose rounding could carry a row over the norm."""
    precision = _PRODUCTS[device.type].fp32_precision
    if precision in ("none", "ieee") and not torch.is_autocast_enabled(device.type):
        return nullcontext()
    return _forcing_float32(device)


@contextmanager
def _forcing_float32(device: torch.device) -> Iterator[None]:
    """PyTorch has an older switch and newer ones, and raises where they disagree."""
    backends = _PRODUCTS.values()
    newer = [backend.fp32_precision for backend in backends]
    for backend in backends:
        backend.fp32_precision = "ieee"  # with which the older switch can always be read
    older = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        torch.set_float32_matmul_precision(older)
        for backend, precision in zip(backends, newer, strict=True):
            backend.fp32_precision = precision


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

    def clipped_sum(
        self, inputs: Tensor, losses: RowLosses, clip_norm: float, owners: Tensor | None = None
    ) -> list[Tensor]:
        with full_precision(inputs.device):
            return self._clipped_sum(inputs, losses, clip_norm, owners)

    def _clipped_sum(
        self, inputs: Tensor, losses: RowLosses, clip_norm: float, owners: Tensor | None = None
    ) -> list[Tensor]:
        for twin, original in zip(self._twin.modules(), self._network.modules(), strict=True):
            twin.training = original.training
        self._hooked.zero_grad(set_to_none=True)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Full backward hook is firing")
            losses(self._hooked(inputs)).sum().backward()
        rows = [self._row_gradients(parameter, len(inputs)) for parameter in self._parameters]
        self._hooked.zero_grad(set_to_none=True)
        squared_norms = torch.stack([row_squares(row) for row in rows]).sum(0)
        factors = clip_factors(by_owner(squared_norms, owners), clip_norm)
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
