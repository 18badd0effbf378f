"""Adam and SGD for one round, through PyTorch's fused kernels.

`torch.optim`'s classes load its compiler, which takes over a second, and their wrappers
take a tenth of a small network's step.
"""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

ADAM_BETAS = (0.9, 0.999)


class Optimizer:
    def __init__(
        self, kind: Literal["adam", "sgd"], parameters: Sequence[Tensor], weight_decay: float
    ) -> None:
        self._kind, self._weight_decay = kind, weight_decay
        # Detached views share the weights' memory, so updating them needs no `no_grad`.
        self._slots: list[tuple[Tensor, ...]] = [(p.detach(),) for p in parameters]
        if kind == "adam":
            self._slots = [
                (p, torch.zeros_like(p), torch.zeros_like(p), torch.zeros((), device=p.device))
                for (p,) in self._slots
            ]

    def step(self, gradients: Sequence[Tensor | None], lr: float) -> None:
        """A parameter without a gradient is left alone, as in `torch.optim`."""
        used = [
            (_laid_out_like(slot[0], gradient), *slot)
            for gradient, slot in zip(gradients, self._slots, strict=True)
            if gradient is not None
        ]
        present, weights, *state = map(list, zip(*used, strict=True))
        if self._kind == "sgd":
            sgd(
                weights,
                present,
                [None] * len(weights),
                fused=True,
                lr=lr,
                weight_decay=self._weight_decay,
                momentum=0.0,
                dampening=0.0,
                nesterov=False,
                maximize=False,
            )
            return
        means, squares, steps = state
        adam(
            weights,
            present,
            means,
            squares,
            [],
            steps,
            fused=True,
            lr=lr,
            weight_decay=self._weight_decay,
            beta1=ADAM_BETAS[0],
            beta2=ADAM_BETAS[1],
            eps=1e-8,
            amsgrad=False,
            maximize=False,
        )


def _laid_out_like(weight: Tensor, gradient: Tensor) -> Tensor:
    """The fused kernels pair values by their place in memory."""
    if gradient.stride() == weight.stride():
        return gradient
    return torch.empty_like(weight).copy_(gradient)
