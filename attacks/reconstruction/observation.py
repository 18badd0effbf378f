"""All that an attacker is given."""

from dataclasses import dataclass
from typing import Literal

from torch import nn

from secure_dbfed.clipping.contract import named_trainable
from secure_dbfed.errors import InputError, SecureDbfedError
from secure_dbfed.models.objective import Objective
from secure_dbfed.models.spec import Weights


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
