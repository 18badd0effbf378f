"""The sum of per-row gradients, each clipped to a norm: the quantity that DP-SGD noises."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Protocol

import torch
from torch import Tensor, nn

RowLosses = Callable[[Tensor], Tensor]  # logits [B, outputs] to one loss for each row, [B]
Clean = Callable[[Tensor], Tensor]

_ROUNDING = 1e-6  # of a norm in float32
_LONGEST_RUN = 2048  # of squares that are added one by one


class UnsupportedNetworkError(Exception):
    """The network needs a more general engine. The message says why."""


@dataclass(frozen=True)
class LossesWithGradients:
    """`RowLosses` that can also give each row's gradient by its logits, without autograd."""

    losses: RowLosses
    gradients: Callable[[Tensor], Tensor]

    def __call__(self, logits: Tensor) -> Tensor:
        return self.losses(logits)


class Clipper(Protocol):
    name: str
    values_per_row: int  # about how many it holds at once, which bounds a micro-batch

    def clipped_sum(
        self, inputs: Tensor, losses: RowLosses, clip_norm: float, owners: Tensor | None = None
    ) -> list[Tensor]:
        """One tensor for each trainable parameter, in order. The batch is never empty.

        Rows with the same number in `owners`, which is below their count, share one clip norm.
        """


def named_trainable(network: nn.Module) -> dict[str, nn.Parameter]:
    return {name: p for name, p in network.named_parameters() if p.requires_grad}


def trainable(network: nn.Module) -> list[nn.Parameter]:
    return list(named_trainable(network).values())


def described(name: str, layer: nn.Module) -> str:
    return f"{f'the layer {name!r}' if name else 'the network itself'} ({type(layer).__name__})"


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

    Nothing needs cleaning when all norms are finite. A GPU always cleans, since the test would
    synchronise.
    """
    if squared_norms.is_cpu and math.isfinite(squared_norms.sum()):
        return lambda values: values
    return lambda values: values.nan_to_num(nan=0.0, posinf=0.0, neginf=0.0)
