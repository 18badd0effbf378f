"""Whether the inputs of other rows differ from those of training, beyond noise and chance."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

import numpy as np

from secure_dbfed.fairness.proxies import sure_distance
from secure_dbfed.parts import SMALLEST_SHOWN, Part, Shared

LEAST_DRIFT = 0.1  # of the rows, that would have to move to another bin
_FALSE_ALARMS = 0.01  # the chance that any column which has not changed gets a shift
_FEWEST_ROWS, _FEWEST_DEVIATIONS = 30, 5
_FOUND = 0.84  # deviations by which a shift must pass the test to be found four times in five

Change = Literal["higher", "lower", "more missing", "fewer missing", "other values"]


class Counts(Part):
    """Of one column's bins. The first is for a missing value."""

    counts: list[float]
    variances: list[float]  # of the noise in each


class Profile(Part):
    """How some rows spread over each input."""

    columns: dict[str, Counts]
    of_people: bool = False  # each person weighs as much as one row
    effect: float = 1.0  # otherwise, the design effect of people with several rows

    @classmethod
    def of(
        cls, places: Mapping[str, slice], counts: np.ndarray, variances: np.ndarray | float
    ) -> "Profile":
        """Rounded, so that the last bits of an encrypted sum do not reach a report."""
        counts = counts.ravel().round(1) + 0.0
        noise = np.broadcast_to(variances, counts.shape).round(1)
        each = {
            name: Counts(counts=counts[own].tolist(), variances=noise[own].tolist())
            for name, own in places.items()
        }
        return cls(columns=each)

    def suits(self, other: "Profile") -> bool:
        """People with many rows differ from the others, so both must weigh them alike."""
        return not (self.of_people or other.of_people) or self.effect == other.effect == 1

    def weighing(self, most: int, effect: float, is_noised: bool) -> "Profile":
        """For people with up to `most` rows. Under DP each of them weighs 1 in a sum."""
        if most == 1:
            return self
        return self.model_copy(update={"of_people": True} if is_noised else {"effect": effect})


class ColumnDrift(Part):
    column: Shared[str]
    shift: Shared[float]  # 0 unless it stands out of noise and chance
    drifted: Shared[bool]
    change: Shared[Change | None]
    detectable: Shared[float]  # about the least shift between two bins that would be found


class _Shares(NamedTuple):
    rows: float
    shares: np.ndarray
    noise: np.ndarray  # the variance in each share
    doubt: float  # and that in the number of rows, over its square


def drift_between(
    trained: Profile, tested: Profile, ordered: Mapping[str, bool], comparisons: int = 1
) -> list[ColumnDrift] | None:
    """The largest shift first, or None if either has too few rows to tell.

    `ordered` says of each input whether its bins run from low values to high ones.
    """
    from scipy.special import ndtri  # slow to import

    first, second = _shares(trained), _shares(tested)
    if first is None or second is None or not trained.suits(tested):
        return None
    level, found = _FALSE_ALARMS / 2 / len(ordered) / comparisons, []
    for column, is_ordered in ordered.items():
        one, other = first[column], second[column]
        both = (one, trained.effect), (other, tested.effect)
        pooled = (one.shares * one.rows + other.shares * other.rows) / (one.rows + other.rows)
        pooled = pooled.clip(1 / min(one.rows, other.rows), 1)
        spread = sum(e * pooled / own.rows + own.noise + own.doubt * pooled**2 for own, e in both)
        apart, error = other.shares - one.shares, np.sqrt(spread)
        shift = round(min(sure_distance(apart, error, level), 1), 2)
        shift *= shift * min(one.rows, other.rows) >= SMALLEST_SHOWN
        least = (_FOUND - ndtri(level / 2 / len(apart))) * np.sqrt(np.mean(spread))
        drifted = shift >= LEAST_DRIFT
        found.append(
            ColumnDrift(
                column=column,
                shift=shift,
                drifted=drifted,
                change=_change(apart, error, is_ordered=is_ordered) if drifted else None,
                detectable=round(min(float(least), 1), 2),
            )
        )
    return sorted(found, key=lambda one: -one.shift)


def _shares(profile: Profile) -> dict[str, _Shares] | None:
    """Every column counts each row once, and one with less noise does so more exactly."""
    each = {name: np.array([one.counts, one.variances]) for name, one in profile.columns.items()}
    sizes, variances = np.transpose([own.sum(1) for own in each.values()])
    precisions = 1 / np.maximum(variances, 1e-9)
    rows, doubt = float(np.average(sizes, weights=precisions)), 1 / precisions.sum()
    if not rows >= max(_FEWEST_ROWS * profile.effect, _FEWEST_DEVIATIONS * doubt**0.5):
        return None
    return {
        name: _Shares(rows, counts / rows, noise / rows**2, doubt / rows**2)
        for name, (counts, noise) in each.items()
    }


def _change(apart: np.ndarray, error: np.ndarray, *, is_ordered: bool) -> Change:
    clear = apart * (np.abs(apart) > 2 * error)
    if abs(clear[0]) > np.abs(clear).sum() / 3:
        return "more missing" if clear[0] > 0 else "fewer missing"
    # How many more rows lie below each bin's upper end. A wider spread moves that both ways.
    below = clear[1:] - clear[1:].sum() * np.abs(clear[1:]) / (np.abs(clear[1:]).sum() or 1)
    below = below.cumsum()
    if is_ordered and abs(below.sum()) > 0.8 * np.abs(below).sum():
        return "lower" if below.sum() > 0 else "higher"
    return "other values"
