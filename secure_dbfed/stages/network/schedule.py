"""How much a site trains in a round, and at which rate."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from secure_dbfed.core.plan import steps_per_epoch

ADAM_BETAS = (0.9, 0.999)
ADAM_EPSILON = 1e-8

_CHECKPOINTS_OF_SUMMED_STEPS = 30


def rounds_per_block(rounds: int) -> int:
    """Summed steps are too quick to flush every ledger for each, so they are paid in blocks."""
    return math.ceil(rounds / _CHECKPOINTS_OF_SUMMED_STEPS)


@dataclass(frozen=True)
class Schedule:
    """Local epochs, several local steps, or with `local_steps=1` one summed step a round."""

    rounds: int
    local_epochs: int | None
    batch_size: int
    lr: float
    lr_schedule: Literal["linear", "constant"] = "linear"
    optimizer: Literal["adam", "sgd"] = "adam"
    weight_decay: float = 0.0
    seed: int = 0
    local_steps: int | None = None
    augment: tuple[str, ...] | None = None
    # In a summed step all sites sample at one rate, so that their sum is a pooled batch.
    common_rate: float | None = None
    largest_gradient: float | None = None  # what a summed step's values are cut to, for encryption
    summed_betas: tuple[float, float] = ADAM_BETAS  # of the step that all sites take together

    @property
    def is_summed(self) -> bool:
        return self.local_steps == 1

    @property
    def rounds_per_checkpoint(self) -> int:
        return rounds_per_block(self.rounds) if self.is_summed else 1

    def steps(self, rows: int) -> int:
        return self.local_steps or (self.local_epochs or 1) * steps_per_epoch(rows, self.batch_size)

    def sample_rate(self, rows: int) -> float:
        """Three digits let clients of almost one size share the accountant's cached answers."""
        return float(f"{min(1.0, self.common_rate or self.batch_size / rows):.3g}")

    def largest_change(self, rows: int) -> float | None:
        """A bound on each value of a site's update, whatever the data. SGD has no such bound.

        By Cauchy–Schwarz, Adam's mean gradient over the root of its mean square is bounded at
        every step. Rounding to the nearest float can at most double a step.
        """
        if self.is_summed:
            return self.largest_gradient
        if self.optimizer != "adam":
            return None
        (first, second), step = ADAM_BETAS, np.arange(1, self.steps(rows) + 1)
        spread = np.cumsum((first**2 / second) ** (step - 1)) * (1 - second**step) / (1 - second)
        return 2 * self.lr * float(np.sum((1 - first) / (1 - first**step) * np.sqrt(spread)))

    def rate(self, round_: int, share_done: float) -> float:
        if self.lr_schedule == "constant":
            return self.lr
        return self.lr * (1 - (round_ - 1 + share_done) / self.rounds)
