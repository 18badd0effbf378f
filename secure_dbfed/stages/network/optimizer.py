"""Adam and SGD: for a site's own steps, and for the step that all sites take together.

A site's own steps go straight to PyTorch's fused kernels. `torch.optim`'s classes load its
compiler, which takes over a second, and their wrappers take a tenth of a small network's step.
"""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from secure_dbfed.stages.network.schedule import ADAM_BETAS, ADAM_EPSILON, Schedule

FILLED, MOMENTS = "adam.filled", ("adam.mean.", "adam.square.")
Values = dict[str, Any]  # arrays, or a GPU's tensors


class Optimizer:
    def __init__(
        self,
        kind: Literal["adam", "sgd"],
        parameters: Sequence[Tensor],
        weight_decay: float,
        spent: "Optimizer | None" = None,
    ) -> None:
        """It starts afresh, in the memory of a `spent` one for like weights, which is quicker."""
        self._kind, self._weight_decay = kind, weight_decay
        self._slots: list[tuple[Tensor, ...]] = [(p,) for p in parameters]
        if spent and spent._kind == kind:
            pairs = zip(parameters, spent._slots, strict=True)
            self._slots = [(p, *(one.zero_() for one in state)) for p, (_, *state) in pairs]
        elif kind == "adam":
            self._slots = [
                (p, torch.zeros_like(p), torch.zeros_like(p), torch.zeros((), device=p.device))
                for (p,) in self._slots
            ]

    def step(self, gradients: Sequence[Tensor | None], lr: float) -> None:
        """A parameter without a gradient is left alone, as in `torch.optim`."""
        # Detached anew each time: on a GPU, an LSTM's `flatten_parameters` moves its weights.
        used = [
            (laid_out_like(weight, gradient), weight.detach(), *state)
            for gradient, (weight, *state) in zip(gradients, self._slots, strict=True)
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
            eps=ADAM_EPSILON,
            amsgrad=False,
            maximize=False,
        )


def shared_step(
    schedule: Schedule, descent: Values, weights: Values, moments: Values, round_: int
) -> Values:
    """The change for a summed negative gradient. Adam's `moments` last from round to round.

    These few operations round alike on every processor, so all sites keep the very same model.
    """
    rate, (first, second) = schedule.rate(round_, 0), schedule.summed_betas
    slopes = {n: values - schedule.weight_decay * weights[n] for n, values in descent.items()}
    if schedule.optimizer == "sgd":
        return {name: rate * slope for name, slope in slopes.items()}
    # How much of a full average the moments hold. A forfeited round adds nothing to it.
    filled = moments.setdefault(FILLED, np.zeros(2))
    filled += (1 - np.array([first, second])) * (1 - filled)
    change = {}
    for name, slope in slopes.items():
        if MOMENTS[0] + name not in moments:
            moments.update({kind + name: np.zeros_like(slope) for kind in MOMENTS})
        mean, square = (moments[kind + name] for kind in MOMENTS)
        mean += (1 - first) * (slope - mean)
        square += (1 - second) * (slope * slope - square)
        root = _root_of_ratio(square, float(filled[1])) + ADAM_EPSILON
        change[name] = rate / float(filled[0]) * mean / root
    return change


def _root_of_ratio(values: Any, divisor: float) -> Any:
    if isinstance(values, Tensor):  # CUDA would multiply by a plain number's rounded reciprocal
        return torch.sqrt(values / values.new_full((), divisor))
    return np.sqrt(values / divisor)


def laid_out_like(weight: Tensor, gradient: Tensor) -> Tensor:
    """The fused kernels pair values by their place in memory."""
    if gradient.stride() == weight.stride():
        return gradient
    return torch.empty_like(weight).copy_(gradient)
