"""More than two classes: offsets for each group and class, by dual ascent on the checks.

A histogram over all the class scores would have more cells than there are rows. So the histogram
is only [group, label], and each target needs checks of its own.
"""

from collections.abc import Sequence

import numpy as np

from secure_dbfed.fairness.confusion import Axis, Margins, parts_and_bases
from secure_dbfed.fairness.criteria import SELECTION, Target
from secure_dbfed.fairness.fitting import CHECKS, Fit, Fitter
from secure_dbfed.fairness.rules import OffsetRule
from secure_dbfed.fairness.shares import share_limits

_FIRST_STEP, _SMALLEST_STEP, _LARGEST_STEP = 1.0, 0.02, 4.0
_FIRST_LEVEL_STEP = 0.1  # a larger one overshoots where all scores lie close together
_GROW, _SHRINK = 1.3, 0.75
_LARGEST_OFFSET = 10.0
_AVERAGED = CHECKS // 2  # the last proposals, whose mean is the rule
_TRUSTED_NOISE = 0.15  # a rate that one check measures worse than this moves its offset less


class OffsetFitter(Fitter):
    def histogram_axes(self, rows: int, deviation: float) -> Sequence[Axis]:
        return "group", "label"

    def outcome_axes(self, target: Target) -> Sequence[Axis]:
        # Parity needs no labels, and fewer cells hold less noise.
        return super().outcome_axes(target)[: 2 if target.rates == [SELECTION] else 3]

    def propose(self, target: Target, check: int) -> OffsetRule:
        return self._rule(target, self._ascend(target, check)[0][-1])

    def learn(self, target: Target, check: int, counts: np.ndarray) -> None:
        self.state[f"check {target} {check}"] = np.atleast_3d(counts)

    def can_fit(self, target: Target) -> bool:
        return f"check {target} {CHECKS - 1}" in self.state

    def fit(self, target: Target) -> Fit:
        offsets, rates = self._ascend(target, CHECKS)
        bases = self.bases(target, self.state["histogram"])
        shares = [self._shares(target, check) for check in range(CHECKS)]
        return Fit(
            self._rule(target, np.mean(offsets[-_AVERAGED:], 0)),
            self.aim(target, bases),
            np.mean(rates[-_AVERAGED:], 0),
            self.errors(bases),
            np.mean(shares[-_AVERAGED:], 0).clip(0, 1),
            shares[0].clip(0, 1),
        )

    def group_sizes(self) -> np.ndarray:
        """From the histogram alone, so that the same groups steer in every check."""
        return np.asarray(self.state["histogram"].sum(1))

    @property
    def min_group_size(self) -> int:
        return 0 if self._is_without_limits else super().min_group_size

    @property
    def _is_without_limits(self) -> bool:
        """Its checks measured trials that had no limits on groups or shares. A refit must too."""
        return "without_limits" in self.state

    def _rule(self, target: Target, offsets: np.ndarray) -> OffsetRule:
        return OffsetRule(**target._asdict(), offsets=offsets.round(6).tolist())

    def _shares(self, target: Target, check: int) -> np.ndarray:
        """Each class's share of a trial's predictions. The first trial is the model itself."""
        predicted = self.state[f"check {target} {check}"].sum((0, 2))
        return np.asarray((predicted + (self.rows - predicted.sum()) / len(predicted)) / self.rows)

    def _share_limits(self, target: Target) -> tuple[np.ndarray, np.ndarray]:
        own, actual = self._shares(target, 0), self.state["histogram"].sum(0) / self.rows
        if (wanted := self.select_share) is None:
            return share_limits(own, actual, actual)
        # The other classes divide the rest, and keep their floors in proportion.
        positive = self.names.positive
        rest = min(1, (1 - wanted) / max(1 - max(own[positive], actual[positive]), 1e-9))
        low, high = rest * share_limits(own, actual, actual)[0], np.ones(len(own))
        low[positive] = high[positive] = wanted
        return low, high

    def _ascend(self, target: Target, checks: int) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """The offsets before each of the first checks and after them, and the rates measured.

        An offset is the sum of a tilt, which closes the gap, and its class's level, which is the
        same in every group and holds the class's share within its limits.
        """
        actual = self.state["histogram"]
        bases = self.bases(target, actual)
        weights, aim = np.nan_to_num(bases), self.aim(target, bases)
        trust = weights**2 / (weights**2 + self.state["variances"][1] / _TRUSTED_NOISE**2 + 1e-9)
        tilts = _Climb(np.zeros(bases.shape), weights, _FIRST_STEP)
        levels = _Climb(np.zeros((1, 1, bases.shape[-1])), np.ones(1), _FIRST_LEVEL_STEP)
        offsets, measured = [tilts.values], []
        for check in range(checks):
            counts = self.state[f"check {target} {check}"]
            parts = parts_and_bases(Margins(actual, counts.sum(-1), counts[..., -1]))[0]
            measured.append(parts[target.rates] / bases)
            rates = np.nan_to_num(measured[-1]).clip(-1, 2)
            tilts.move_to(_moved(tilts.values, rates, weights, tilts.step * trust, aim))
            if not self._is_without_limits:
                shares, (low, high) = self._shares(target, check), self._share_limits(target)
                # A level grows while its share is beyond a limit, and returns to 0 within them.
                up, down = (levels.values + levels.step * (end - shares) for end in (low, high))
                levels.move_to(up.clip(0, _LARGEST_OFFSET) + down.clip(-_LARGEST_OFFSET, 0))
            offsets.append(tilts.values + levels.values)
        return offsets, measured


class _Climb:
    """A class's step grows while its values keep their direction, and shrinks when they swing."""

    def __init__(self, values: np.ndarray, weights: np.ndarray, step: float) -> None:
        self.values, self.step = values, np.full((1, 1, values.shape[-1]), step)
        self._weights, self._last_move = weights, np.zeros(values.shape)

    def move_to(self, values: np.ndarray) -> None:
        move = values - self.values
        onward = (self._weights * move * self._last_move).sum((0, 1), keepdims=True)
        step = self.step * np.select([onward > 0, onward < 0], [_GROW, _SHRINK], 1)
        self.values, self._last_move = values, move
        self.step = step.clip(_SMALLEST_STEP, _LARGEST_STEP)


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
