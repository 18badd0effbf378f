"""The only ways in which a private client's training rows may reach a message."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from secure_dbfed.errors import BudgetError
from secure_dbfed.privacy.ledger import Ledger
from secure_dbfed.privacy.noise import poisson_sample, secure_generator
from secure_dbfed.privacy.release import DP_SGD

# From row numbers and a clip norm to the flat sum of those rows' clipped gradients.
ClippedSum = Callable[[np.ndarray, float], Tensor]

_NOISE_AT_ONCE = 2**20  # keeps the float64 copy of a large model small


class PrivacyGuard:
    """Samples and noises by the ledger's plan, and charges the ledger first."""

    def __init__(self, ledger: Ledger, generator: np.random.Generator | None = None) -> None:
        self.ledger = ledger
        self.plan = ledger.plan
        self._generator = generator or secure_generator()  # only tests pass one

    def histogram(self, what: str, round_: int, counts: np.ndarray) -> np.ndarray:
        """Noise counts of which one row changes one cell by 1."""
        deviation = self.deviation(what)

        def noised() -> np.ndarray:
            # Whole numbers have no low bits through which floating-point noise could leak.
            noise = np.rint(self._generator.normal(0.0, deviation, counts.shape))
            return counts + noise.astype(np.int64)  # type: ignore[no-any-return]

        return self.ledger.charge_histogram(what, round_, noised).reshape(counts.shape)

    def deviation(self, what: str) -> float:
        return self.plan.release(what).noise_multiplier

    def gradients(self, round_: int, rows: int, clipped_sum: ClippedSum) -> Iterator[Tensor]:
        """One round of noisy mean gradients. Empty samples and unused weights are noised too."""
        if rows != self.plan.rows:
            raise BudgetError(
                f"The privacy plan of {self.ledger.client} is for {self.plan.rows} rows, "
                f"not {rows}. Changed data needs a new run."
            )
        self.ledger.charge_training(round_)
        step = self.plan.release(DP_SGD)
        # Known dropout masks would let one row shift the masks, and gradients, of all others.
        torch.manual_seed(int(self._generator.integers(2**63)))
        for _ in range(self.plan.steps_per_round):
            sample = poisson_sample(self._generator, rows, step.sample_rate)
            total = clipped_sum(sample, self.plan.clip_norm)
            self._add_noise(total, step.noise_multiplier * self.plan.clip_norm)
            yield total.div_(step.sample_rate * rows)  # the expected size; the real one is secret

    def _add_noise(self, total: Tensor, deviation: float) -> None:
        """Add in float64, then round.

        Float32 noise ends near 8 deviations, and its gaps would show in the low bits of the sum.
        """
        for part in total.split(_NOISE_AT_ONCE):
            noise = torch.from_numpy(self._generator.standard_normal(len(part)))
            if part.is_cuda:  # from page-locked memory, so that the host does not wait for the copy
                noise = noise.pin_memory().to(part.device, non_blocking=True)
            part.copy_(noise.mul_(deviation).add_(part))
