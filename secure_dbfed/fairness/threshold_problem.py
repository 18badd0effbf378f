"""The mixed-integer linear programme that places a threshold in each band."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from secure_dbfed.errors import SecureDbfedError
from secure_dbfed.fairness.solver import solve

PRICE = 2.0  # the most accuracy that a rule pays to narrow the gap, point for point
_SHARE_PRICE = 10.0
_MOST_NODES = 200  # a limit on time would make the rule depend on the machine


def chosen_parts(thresholds: np.ndarray, bins: int) -> np.ndarray:
    """[band, bin]: the part of each bin that lies above its band's threshold."""
    return np.asarray((np.arange(1, bins + 1) - bins * thresholds[:, None]).clip(0, 1))


class Candidate(NamedTuple):
    """Thresholds, and what they do to the training rows."""

    thresholds: np.ndarray
    gain: float  # in accuracy, over selecting nobody
    share: float
    rates: np.ndarray  # [rate, group]

    def merit(self, gap: float, low: float, high: float) -> float:
        """What the programme maximises. A measured share may lie beyond its limits, at a price."""
        gaps = np.fmax.reduce(self.rates, 1) - np.fmin.reduce(self.rates, 1)
        beyond = max(low - self.share, self.share - high, 0)
        return self.gain - PRICE * float(np.nansum((gaps - gap).clip(0))) - _SHARE_PRICE * beyond


@dataclass(frozen=True)
class ThresholdProblem:
    """What choosing a bin adds to each figure, and the limits that always hold."""

    gains: np.ndarray  # [band, bin], to the accuracy
    rates: np.ndarray  # [rate, group, band, bin]; NaN for a rate that is left out
    sizes: (
        np.ndarray
    )  # [band, bin], to the share selected: of all rows, or for a recall of positives
    share: tuple[float, float]  # the least and the most to select
    fixed: np.ndarray  # [band]: a threshold that may not move, or NaN

    def foresee(self, thresholds: np.ndarray) -> Candidate:
        chosen = chosen_parts(thresholds, self.gains.shape[1])
        gain, share = (float((part * chosen).sum()) for part in (self.gains, self.sizes))
        return Candidate(thresholds, gain, share, (self.rates * chosen).sum((-2, -1)))

    def best_thresholds(self, gap: float, price: float = PRICE) -> np.ndarray:
        """The most accurate thresholds that keep each rate's groups within `gap` of each other.

        The gap may widen, at `price` in accuracy for each unit, so there is always a solution.

        The variables are the part chosen of each bin, a switch between each two bins, the lowest
        group's rates, and the widening. A bin can be entered only if the one above is full.
        Without those switches the optimum mixes distant thresholds, which takes a coin toss for
        each row.
        """
        from scipy import sparse
        from scipy.optimize import Bounds, LinearConstraint

        (bands, bins), cells, floors = self.gains.shape, self.gains.size, len(self.rates)
        switches = bands * (bins - 1)
        widths = [cells, switches, floors, floors]
        lower, upper = (
            sparse.kron(sparse.eye(bands), sparse.eye(bins - 1, bins, k=k)) for k in range(2)
        )
        order = sparse.bmat([[-lower, sparse.eye(switches)], [upper, -sparse.eye(switches)]])
        order.resize(2 * switches, sum(widths))
        rate, group = np.nonzero(np.isfinite(self.rates).all((-2, -1)))
        spans, own = self.rates[rate, group].reshape(len(rate), cells), np.eye(floors)[rate]
        above_floor = np.hstack([spans, np.zeros((len(rate), switches)), -own])
        selected = np.pad(self.sizes.ravel(), (0, sum(widths[1:])))
        constraints = [
            LinearConstraint(order, 0, np.inf),
            LinearConstraint(np.hstack([above_floor, 0 * own]), 0, np.inf),
            LinearConstraint(np.hstack([above_floor, -own]), -np.inf, gap),
            LinearConstraint(selected, *self.share),
        ]
        held = chosen_parts(self.fixed, bins).ravel()
        bounds = Bounds(
            np.concatenate([np.nan_to_num(held, nan=0), np.repeat([0, -np.inf, 0], widths[1:])]),
            np.concatenate([np.nan_to_num(held, nan=1), np.repeat([1, 1, np.inf], widths[1:])]),
        )
        cost = np.concatenate([-self.gains.ravel(), np.repeat([0, 0, price], widths[1:])])
        # The mixture is a last resort, if the search finds nothing.
        for integrality in (np.repeat([0, 1, 0, 0], widths), None):
            solution = solve(
                cost,
                constraints=constraints,
                integrality=integrality,
                bounds=bounds,
                options={"node_limit": _MOST_NODES, "mip_rel_gap": 1e-3},
            )
            if solution is not None:
                chosen = solution[:cells].reshape(bands, bins)
                return np.asarray((1 - chosen.mean(1)).round(6).clip(0, 1))
        raise SecureDbfedError("The solver found no decision rule. Please report this.")
