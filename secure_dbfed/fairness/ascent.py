"""Dual ascent on a rule's shifts: each step moves them against what the last counts showed.

A shift is the sum of a tilt for each of the target's rates, which brings the groups together, and
of its class's level, which is the same in every group and holds the share selected.

A shift moves a group along its ROC curve, and equalised odds also needs the curves to meet. A bend
varies the threshold within a group, which lowers its curve as chance would, but repeatably.
"""

import numpy as np

from secure_dbfed.fairness.criteria import Target

_MOMENTUM = 0.5
_FIRST_GAIN, _LEAST_GAIN, _MOST_GAIN = 0.5, 0.005, 30.0
_GROW, _SHRINK = 1.4, 0.6
_LONGEST_STEP = 2.0  # in spreads of the scores
_LONGEST_FOR_A_FLOOR = 0.25  # likewise
_LARGEST_TILT = 4.0  # likewise, over the group's share. There a point of gap costs about two
_TRUSTED_NOISE = 0.3
_BEND_SPEED, _LONGEST_BEND, _LARGEST_BEND = 2.0, 0.5, 5.0
_USUAL_DOUBT = 0.3  # taken off a bent group's shift, which leaves less for the tilts to undo
_DROP = 0.08  # likewise off every group's, since selecting fewer brings false positives together


class Ascent:
    """Arrays are [rate, group, class]. A rate without weight keeps its first tilt."""

    def __init__(
        self, target: Target, weights: np.ndarray, spread: float, least: float = 0
    ) -> None:
        """`weights` are the rows behind each rate, and `spread` is that of their log-odds.

        For a floor on recall, every group starts with the `least` shift, and keeps it.
        """
        self._target, self._spread = target, spread
        # Tilts that pull against each other cancel only if their rates weigh the groups alike.
        weights = weights.sum(0) * (weights > 0)
        self._weights = weights / weights.sum(1, keepdims=True).clip(1e-9)
        self._tilts, self._levels = _Climb(weights.shape), _Climb((1, weights.shape[-1]))
        self._least = least / spread
        self._tilts.values += self._least
        self._bends = np.zeros(weights.shape[1:])
        self._leads: list[np.ndarray] = []

    @property
    def shifts(self) -> np.ndarray:
        """[group, class]"""
        shifts = self._tilts.values.sum(0) + self._levels.values - _USUAL_DOUBT * self._bends
        return np.asarray(self._spread * (shifts - _DROP * self._bends.max(0)))

    @property
    def bends(self) -> np.ndarray:
        """[group, class]"""
        return np.asarray(self._spread * self._bends)

    def tilt(self, rates: np.ndarray, noise: np.ndarray, aim: np.ndarray) -> None:
        """Push the rates that lie outside a band towards it, and release the others.

        `aim` takes the place of the target's bound. At the optimum a class's tilts cancel over
        the rows, which places the band. A floor on recall has its place already.
        """
        tilts, weights, setting = self._tilts, self._weights, self._target.setting
        slope = _slope((weights * rates).sum(1, keepdims=True)).mean(0)
        ahead, longest = tilts.ahead(), _LONGEST_STEP * tilts.gain
        if is_floor := setting == "min_group_recall":
            # It starts nearby, and under noise it would hardly come back from a recall near 1.
            slope = np.maximum(slope, _slope(np.array(self._target.bound)))
            longest = np.minimum(longest, _LONGEST_FOR_A_FLOOR)
        step = tilts.gain / slope / (1 + (noise / slope / _TRUSTED_NOISE) ** 2)

        def towards(end: np.ndarray) -> np.ndarray:
            return np.asarray(ahead + (step * (end - rates)).clip(-longest, longest))

        if is_floor:  # which is to be reached at any price
            tilts.move_to(np.where(weights > 0, towards(aim).clip(self._least), tilts.values))
            return
        most = _LARGEST_TILT / weights.clip(1e-9) * (weights > 0)
        below, above = np.full_like(rates[:, :1], -2), np.full_like(rates[:, :1], 3)
        for _ in range(30):
            top = (below + above) / 2
            low = top * aim if setting == "min_ratio" else top - aim
            found = towards(low).clip(0, most) + towards(top).clip(-most, 0)
            is_high = (weights * found).sum(1, keepdims=True) > 0
            below, above = np.where(is_high, below, top), np.where(is_high, top, above)
        tilts.move_to(found)

    def bend(self, rates: np.ndarray, errors: np.ndarray, aim: np.ndarray) -> None:
        """Bend the groups whose ROC curves lie too far above another's for any shift to help.

        The rates are true and false positives. A lead within their `errors` may be chance.
        """
        slopes = _slope((self._weights * rates).sum(1, keepdims=True))
        across = slopes[::-1] * [[[1]], [[-1]]] / slopes.sum(0)  # a shift cancels in this sum
        height, variance = (across * rates).sum(0), ((across * errors) ** 2).sum(0)
        allowed = np.maximum(aim, 2 * np.sqrt(variance[:, None] + variance))
        lead = height[:, None] - height - allowed  # NaN for a group that is left out
        lead = np.nan_to_num(np.fmax.reduce(lead, 1))
        self._leads.append(lead)
        step = (_BEND_SPEED * lead * (1 / slopes).sum(0)).clip(-_LONGEST_BEND, _LONGEST_BEND)
        self._bends = (self._bends + step).clip(0, _LARGEST_BEND)

    def bends_in_vain(self, room: float) -> bool:
        """Whether the best group keeps over half of its first lead, and more than `room`."""
        if not self._bends.any():
            return False
        first, last = (np.mean(some, 0).max() for some in (self._leads[:3], self._leads[-4:]))
        return bool(last > max(first / 2, room))

    def level(self, shares: np.ndarray, low: np.ndarray, high: np.ndarray) -> None:
        """A level grows while its share is beyond a limit, and returns to 0 within them."""
        levels = self._levels
        up, down = (
            levels.values
            + levels.gain * ((end - shares) / _slope(end)).clip(-_LONGEST_STEP, _LONGEST_STEP)
            for end in (low, high)
        )
        levels.move_to(up.clip(0) * (low > 0) + down.clip(None, 0) * (high < 1))


def _slope(rate: np.ndarray) -> np.ndarray:
    """How fast a rate follows a shift, if the log-odds had a logistic distribution."""
    return np.asarray((rate * (1 - rate)).clip(0.002))


class _Climb:
    """A value's gain grows while it keeps its direction, and shrinks when it swings."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.values, self._last_move = np.zeros(shape), np.zeros(shape)
        self.gain = np.full(shape, _FIRST_GAIN)

    def ahead(self) -> np.ndarray:
        return np.asarray(self.values + _MOMENTUM * self._last_move)

    def move_to(self, values: np.ndarray) -> None:
        move = (values - self.values).round(9)
        # Two rates can pull against each other for good, so it is their sum that counts.
        onward = move.sum(0) * self._last_move.sum(0)
        gain = self.gain * np.select([onward > 0, onward < 0], [_GROW, _SHRINK], 1)
        self.values, self._last_move = values, move
        self.gain = gain.clip(_LEAST_GAIN, _MOST_GAIN)
