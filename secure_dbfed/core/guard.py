"""The Gaussian mechanism behind `PrivateRows`, which is its only caller in a run."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from torch import Tensor

from secure_dbfed.clipping.randomness import seed_torch_secretly
from secure_dbfed.core.ledger import Ledger
from secure_dbfed.core.noise import GaussianNoise, poisson_sample, secure_generator
from secure_dbfed.core.release import DP_SGD, Release, spare
from secure_dbfed.core.sharing import ALONE, STEPS_IN_A_NORM, Cohort, own_part
from secure_dbfed.core.units import People
from secure_dbfed.errors import BudgetError

__all__ = ["ClippedGradients", "PrivacyGuard", "secure_generator"]

# From row numbers and a clip norm to the flat sum of those rows' clipped gradients.
# The rows of one person must share that norm.
ClippedGradients = Callable[[np.ndarray, float], Tensor]


class PrivacyGuard:
    """Samples and noises by the ledger's plan, and charges the ledger first."""

    def __init__(
        self, ledger: Ledger, cohort: Cohort = ALONE, generator: np.random.Generator | None = None
    ) -> None:
        self.ledger, self.plan, self._cohort = ledger, ledger.plan, cohort
        self._generator = generator or secure_generator()  # only tests pass one
        self._noise = GaussianNoise(self._generator)
        self._prepaid: set[int] = set()  # never saved, so a crash forfeits these rounds

    @staticmethod
    def prepay_all(guards: "Sequence[PrivacyGuard]", rounds: Sequence[int]) -> None:
        """None may train until every charge is durable."""
        guards = [guard for guard in guards if not guard._prepaid.issuperset(rounds)]
        with Ledger.together(guard.ledger for guard in guards):
            for guard in guards:
                guard.ledger.charge_training(*rounds)
        for guard in guards:
            guard._prepaid.update(rounds)

    def histogram(
        self, what: str, index: int, counts: np.ndarray, norm: float = 1.0, *, once: bool = False
    ) -> np.ndarray:
        """Noise counts to which one row or person adds at most `norm`.

        With `once`, the answer is never given again for a sum with other sites.
        """
        if self.plan.colluding_sites:  # a part of the noise is too thin to be rounded
            return self.clipped_sum(what, index, counts, norm)
        deviation = self.deviation(what) * norm

        def noised() -> np.ndarray:
            # Whole numbers have no low bits through which floating-point noise could leak.
            noisy = counts + self._generator.normal(0.0, deviation, counts.shape)
            return np.asarray(np.rint(noisy), np.int64)

        return self._charged(what, index, noised, once).reshape(counts.shape)

    def clipped_sum(
        self, what: str, index: int, total: np.ndarray, norm: float, *, once: bool = False
    ) -> np.ndarray:
        """Noise a sum that one row moves by at most `norm`."""
        deviation = self.deviation(what) * norm
        # A power of two, so that the products below are exact and their sum shows no more.
        step = 2.0 ** math.floor(math.log2(norm)) / STEPS_IN_A_NORM

        def noised() -> np.ndarray:
            # Rounded after the noise is added, which hides its low bits and costs no privacy.
            noisy = total + self._generator.normal(0.0, deviation, total.shape)
            return np.asarray(np.rint(noisy / step), np.int64)

        steps = self._charged(what, index, noised, once).reshape(total.shape)
        return np.asarray(steps * step)

    def deviation(self, what: str) -> float:
        """Of this site's noise in a side release."""
        return own_part(self.side_release(what), self._cohort.sites)

    @property
    def step_deviation(self) -> float:
        return own_part(self.plan.release(DP_SGD), self._cohort.sites) * self.plan.clip_norm

    def side_release(self, what: str, *, closing: bool = False) -> Release:
        """Training's noise counts on sampling, and is too little for one."""
        if what == DP_SGD:
            raise BudgetError(f"The budget of {what!r} is for training alone, so nothing was sent.")
        return self.plan.release(spare(what) if closing and self._cohort.uses_spare else what)

    def gradients(
        self, round_: int, units: int | People, clipped: ClippedGradients | Tensor
    ) -> Iterator[Tensor]:
        """One round of noisy mean gradients. Empty samples and unused weights are noised too.

        `units` are what is sampled: so many rows, or people. A tensor is the clipped sum of what
        `sample_ahead` gave.
        """
        if round_ not in self._prepaid:
            self.ledger.charge_training(round_)
        self._prepaid.discard(round_)
        if isinstance(clipped, Tensor):
            totals = iter([clipped])
        else:
            # Known dropout masks would let one row shift the masks, and gradients, of all others.
            seed_torch_secretly(self._generator)
            totals = (clipped(sample, self.plan.clip_norm) for sample in self._rows(units))
        expected = self.plan.release(DP_SGD).sample_rate * self.plan.rows
        for total in totals:
            self._add_noise(total, self.step_deviation)
            yield total.div_(expected)  # the real size is secret

    def sample_ahead(self, round_: int, units: int | People) -> np.ndarray:
        """For a round of one step. A sample whose sum is never released costs nothing."""
        if round_ not in self._prepaid:
            raise BudgetError(f"Round {round_} has not been paid for, so nothing was trained.")
        (sample,) = self._rows(units)
        return sample

    def _rows(self, units: int | People) -> Iterator[np.ndarray]:
        rate = self.plan.release(DP_SGD).sample_rate
        if not isinstance(units, People):
            return iter(self._samples(units, rate))
        samples = self._samples(len(units), rate)
        return (units.some_rows_each(self._generator, sample) for sample in samples)

    def _charged(
        self, what: str, index: int, noised: Callable[[], np.ndarray], once: bool
    ) -> np.ndarray:
        absent = self._cohort.absent if once or self.plan.colluding_sites else None
        return self.ledger.charge_histogram(what, index, noised, absent)

    def _samples(self, units: int, rate: float) -> Iterator[np.ndarray]:
        """An epoch's worth at a time, which is quicker than drawing between the steps."""
        steps, at_once = self.plan.steps_per_round, math.ceil(1 / rate)
        for done in range(0, steps, at_once):
            count = min(at_once, steps - done)
            yield from [poisson_sample(self._generator, units, rate) for _ in range(count)]

    def _add_noise(self, total: Tensor, deviation: float) -> None:
        self._noise.add_to(total, deviation)
