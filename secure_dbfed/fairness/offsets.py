"""More than two classes: offsets for each group and class, by dual ascent on the checks.

A histogram over all the class scores would have more cells than there are rows. So the histogram
is only [group, label], and each target needs checks of its own.
"""

import numpy as np

from secure_dbfed.fairness.confusion import Margins, count_cells
from secure_dbfed.fairness.criteria import SELECTION, Target
from secure_dbfed.fairness.fitting import CHECKS, Fit, Fitter, parts_and_bases
from secure_dbfed.fairness.rules import OffsetRule, Scores

_FIRST_STEP, _SMALLEST_STEP, _LARGEST_STEP = 1.0, 0.02, 4.0
_GROW, _SHRINK = 1.3, 0.75
_LARGEST_OFFSET = 10.0
_AVERAGED = CHECKS // 2  # the last proposals, whose mean is the rule
_TRUSTED_NOISE = 0.15  # a rate that one check measures worse than this moves its offset less


class OffsetFitter(Fitter):
    def histogram(
        self, scores: Scores, labels: np.ndarray, groups: np.ndarray, rows: int, deviation: float
    ) -> np.ndarray:
        return count_cells(self.names.shape, groups, labels)

    def outcomes(
        self, target: Target, predicted: np.ndarray, labels: np.ndarray, groups: np.ndarray
    ) -> np.ndarray:
        counts = super().outcomes(target, predicted, labels, groups)
        # Parity needs no labels, and fewer cells hold less noise.
        return counts.sum(-1, keepdims=True) if target.rates == [SELECTION] else counts

    def propose(self, target: Target, check: int) -> OffsetRule:
        return self._rule(target, self._ascend(target, check)[0][-1])

    def learn(self, target: Target, check: int, counts: np.ndarray) -> None:
        self.state[f"check {target} {check}"] = counts

    def can_fit(self, target: Target) -> bool:
        return f"check {target} {CHECKS - 1}" in self.state

    def fit(self, target: Target) -> Fit:
        offsets, rates = self._ascend(target, CHECKS)
        bases = self.bases(target, self.state["histogram"])
        return Fit(
            self._rule(target, np.mean(offsets[-_AVERAGED:], 0)),
            self.aim(target, bases),
            np.mean(rates[-_AVERAGED:], 0),
            self.errors(bases),
        )

    def _rule(self, target: Target, offsets: np.ndarray) -> OffsetRule:
        return OffsetRule(**target._asdict(), offsets=offsets.round(6).tolist())

    def _ascend(self, target: Target, checks: int) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """The offsets before each of the first checks and after them, and the rates measured."""
        actual = self.state["histogram"]
        bases = self.bases(target, actual)
        weights, aim = np.nan_to_num(bases), self.aim(target, bases)
        trust = weights**2 / (weights**2 + self.state["variances"][1] / _TRUSTED_NOISE**2 + 1e-9)
        offsets, measured = [np.zeros(bases.shape)], []
        step, last_move = np.full((1, 1, bases.shape[-1]), _FIRST_STEP), np.zeros(bases.shape)
        for check in range(checks):
            counts = self.state[f"check {target} {check}"]
            parts = parts_and_bases(Margins(actual, counts.sum(-1), counts[..., -1]))[0]
            measured.append(parts[target.rates] / bases)
            rates = np.nan_to_num(measured[-1]).clip(-1, 2)
            offsets.append(_moved(offsets[-1], rates, weights, step * trust, aim))
            # A class's step grows while it keeps its direction, and shrinks when it swings.
            move = offsets[-1] - offsets[-2]
            onward = (weights * move * last_move).sum((0, 1), keepdims=True)
            step = step * np.select([onward > 0, onward < 0], [_GROW, _SHRINK], 1)
            step, last_move = step.clip(_SMALLEST_STEP, _LARGEST_STEP), move
        return offsets, measured


def _moved(
    offsets: np.ndarray, rates: np.ndarray, weights: np.ndarray, step: np.ndarray, gap: float
) -> np.ndarray:
    """Push the rates that lie outside a band of width `gap` towards it, and release the others.

    At the optimum a class's offsets cancel over the rows. That places the band, by bisection.
    """
    low = np.full(rates[:, :1].shape, -2.0)
    high = low + 5
    for _ in range(24):
        middle = (low + high) / 2
        pushed = offsets + step * (middle - rates)
        moved = np.sign(pushed) * (np.abs(pushed) - step * gap / 2).clip(0, _LARGEST_OFFSET)
        above = (weights * moved).sum(1, keepdims=True) > 0
        low, high = np.where(above, low, middle), np.where(above, middle, high)
    return np.asarray(moved)
