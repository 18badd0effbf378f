"""All that an attacker is given, and what it says of the gradient once the optimiser is undone."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from secure_dbfed.clipping.contract import named_trainable
from secure_dbfed.errors import InputError, SecureDbfedError
from secure_dbfed.models.objective import Objective
from secure_dbfed.models.spec import Weights

_ADAM_EPSILON = 1e-8  # PyTorch's default, which training keeps
_FLOAT32_STEP = 2.0**-23


class CannotAttackError(SecureDbfedError):
    """The attack does not apply. That says nothing about whether the update is safe."""


@dataclass(frozen=True, kw_only=True)
class Observation:
    """One update and the public settings behind it. The optimiser started with no state."""

    network: nn.Module  # attacks work on a copy, on the same device
    objective: Objective
    start: Weights
    change: Weights
    rows: int
    rates: tuple[float, ...]  # the learning rate of each step
    optimizer: Literal["adam", "sgd"]
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        if self.rows < 1 or not self.rates or min(self.rates) <= 0:
            raise InputError(
                "An update needs at least one row, and a positive learning rate for each step."
            )
        if self.optimizer not in ("adam", "sgd"):
            raise InputError(f"The optimiser {self.optimizer!r} is not known. Use adam or sgd.")
        if not self.trained:
            raise InputError("The model has no parameter that requires a gradient. Unfreeze one.")
        for name, parameter in self.trained.items():
            for what, arrays in ("start weights", self.start), ("update", self.change):
                if name not in arrays or arrays[name].shape != parameter.shape:
                    raise InputError(
                        f"The {what} must hold {name!r} with the shape {tuple(parameter.shape)}. "
                        "Pass one array for each trainable parameter of this model."
                    )

    @property
    def trained(self) -> dict[str, nn.Parameter]:
        return named_trainable(self.network)


@dataclass(frozen=True)
class Evidence:
    """Flat over the trained parameters, in their order."""

    weights: Tensor  # where the gradient is taken to have been computed
    gradient: Tensor  # the best single estimate
    untouched: Tensor  # True where weight decay alone explains the change
    bounds: tuple[Tensor, Tensor] | None = None  # on each entry, after one Adam step
    signs_only: bool = False  # `gradient` is a mean of signs, after several Adam steps


def read_evidence(seen: Observation) -> Evidence:
    start, change = _flat(seen, seen.start), _flat(seen, seen.change)
    if not (start.isfinite().all() and change.isfinite().all()):
        raise CannotAttackError("the weights or the update hold values that are not finite")
    rounding = _FLOAT32_STEP * (start.abs() + change.abs()) / 2
    if seen.optimizer == "sgd":
        evidence = _from_sgd(seen, start, change, rounding)
    elif len(seen.rates) == 1:
        evidence = _from_one_adam_step(seen, start, change, rounding)
    else:
        evidence = _from_adam_steps(seen, start, change)
    if not change.any() or evidence.untouched.all():
        raise CannotAttackError("the update holds no gradient that can be told from zero")
    return evidence


def by_parameter(seen: Observation, flat: Tensor) -> dict[str, Tensor]:
    shapes = {name: parameter.shape for name, parameter in seen.trained.items()}
    parts = flat.split([shape.numel() for shape in shapes.values()])
    return {name: part.view(shapes[name]) for name, part in zip(shapes, parts, strict=True)}


def _flat(seen: Observation, arrays: Weights) -> Tensor:
    return torch.from_numpy(np.concatenate([arrays[n].ravel() for n in seen.trained], dtype=float))


def _from_sgd(seen: Observation, start: Tensor, change: Tensor, rounding: Tensor) -> Evidence:
    """Several steps are close to one long step along the gradient at their midpoint.

    This is the surrogate model of Zhu, Yao and Blaschko (2023).
    """
    steps, length = len(seen.rates), sum(seen.rates)
    weights = start if steps == 1 else start + change / 2
    learnt = change - _idle_change(seen, start)
    return Evidence(weights, -learnt / length, learnt.abs() <= 2 * steps * rounding)


def _from_one_adam_step(
    seen: Observation, start: Tensor, change: Tensor, rounding: Tensor
) -> Evidence:
    """A first step is rate * g / (|g| + 1e-8). How far it falls short of the rate gives |g|.

    Rounding blurs that for large gradients, of which only a sign and a least size remain.
    """
    step = -change / seen.rates[0]
    blur = rounding / seen.rates[0] + 2 * _FLOAT32_STEP
    # The longest step should be the rate itself. Its miss shows how the message was rounded.
    overshoot, shortfall = (step.abs() - blur).max() - 1, 1 - (step.abs() + blur).max()
    blur = blur + 2 * torch.maximum(overshoot, shortfall).clamp(0, 0.01)

    def gradient_of(step: Tensor) -> Tensor:
        return _ADAM_EPSILON * step / (1 - step.abs()).clamp(min=1e-20) - seen.weight_decay * start

    lower, upper = gradient_of(step - blur), gradient_of(step + blur)
    untouched = (lower <= 0) & (upper >= 0)
    estimate = gradient_of(step.clamp(blur - 1, 1 - blur)).clamp(lower, upper)
    return Evidence(start, estimate.masked_fill(untouched, 0), untouched, bounds=(lower, upper))


def _from_adam_steps(seen: Observation, start: Tensor, change: Tensor) -> Evidence:
    """Momentum carries the first gradient through all steps, so it is sought at the start."""
    untouched = (change - _idle_change(seen, start)).abs() <= 1e-3 * seen.rates[0]
    signs = (-change / sum(seen.rates)).masked_fill(untouched, 0)
    return Evidence(start, signs, untouched, signs_only=True)


def _idle_change(seen: Observation, start: Tensor) -> Tensor:
    """What the optimiser would have done had every gradient been zero."""
    if not seen.weight_decay:
        return torch.zeros_like(start)
    weights = start.clone()
    weights.grad = torch.zeros_like(start)
    kind = torch.optim.Adam if seen.optimizer == "adam" else torch.optim.SGD
    optimizer = kind([weights], weight_decay=seen.weight_decay)
    for rate in seen.rates:
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
    return weights - start
