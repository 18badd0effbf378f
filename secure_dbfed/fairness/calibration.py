"""From a network's probabilities to calibrated ones, and to a cut-off, out of summed counts.

Each class is calibrated against the rest, on the scale of log-odds. A first histogram shows where
the rows' scores lie. The second counts labels in a few bins of equal size, as many as its noise
allows. The curve that is fitted to them stays near the network's own answer where they say little.
"""

from dataclasses import dataclass

import numpy as np

from secure_dbfed.fairness.criteria import Aim
from secure_dbfed.storage import Document

# DP-SGD can push all scores of a rare outcome far beyond the usual, and still keep their order.
USUAL_LOG_ODDS, LARGEST_LOG_ODDS = 40.0, 600.0

_POINTS = 400  # evenly spaced quantiles of the scores, which stand for the rows
_MOST_BINS, _FEWEST_BINS = 24, 3
_MOST_SEGMENTS = 6
_LEAST_SLOPE = 0.05  # so that the order of the rows, and with it the AUC, never changes
# How far a curve usually is from the network's own answer: in level, in slope, and in the change
# of slope from one segment to the next. Now and then it is very far, so the priors are Cauchy's.
_SHIFT, _TILT, _BEND = 0.15, 0.15, 0.1


class Curve(Document):
    """One class's calibrated log-odds, as a rising piecewise linear function of the network's."""

    label: int
    knots: tuple[float, ...]
    values: tuple[float, ...]

    def probabilities(self, log_odds: np.ndarray) -> np.ndarray:
        return _sigmoid(np.interp(log_odds, self.knots, self.values))

    def inverse(self, calibrated: np.ndarray | float) -> np.ndarray:
        """The network's own log-odds, from calibrated ones."""
        return np.asarray(np.interp(calibrated, self.values, self.knots))


class Calibration(Document):
    curves: tuple[Curve, ...]  # one for each class; with two classes, or very many, the positive's
    quantiles: tuple[float, ...]  # of the positive label's calibrated score on the training rows

    def apply(self, probabilities: np.ndarray, *, scaled: bool = True) -> np.ndarray:
        """Unless `scaled` to add up to one, each class follows its own log-odds alone."""
        each = [c.probabilities(log_odds_of(probabilities, c.label)) for c in self.curves]
        if len(each) > 1:
            return np.asarray(np.stack(each, 1) / (np.sum(each, 0)[:, None] if scaled else 1))
        label, others = self.curves[0].label, probabilities + 1e-300
        others[:, label] = 0
        calibrated = others / others.sum(1, keepdims=True) * (1 - each[0])[:, None]
        calibrated[:, label] = each[0]
        return np.asarray(calibrated)


class CutOff(Document):
    """Rows from this score up get the positive label."""

    log_odds: float  # the network's own
    score: float  # the same, calibrated
    share: float  # of the training rows that it selects, as estimated
    recall: float


def own_log_odds(calibration: Calibration | None, label: int, score: float) -> float:
    """The network's, at which the label has this calibrated score."""
    log_odds = np.log(score / (1 - score))
    for curve in calibration.curves if calibration else ():
        if curve.label == label:
            return float(curve.inverse(log_odds))
    return float(log_odds)


def even_odds(calibration: Calibration | None, label: int, classes: int) -> float:
    """Those of an even share. The likeliest class reaches them, and of two only that one does."""
    return round(own_log_odds(calibration, label, 1 / classes), 6)


def log_odds_of(probabilities: np.ndarray, label: int) -> np.ndarray:
    others = np.delete(probabilities, label, 1).sum(1)
    log_odds = np.log(probabilities[:, label] + 1e-300) - np.log(others + 1e-300)
    return np.asarray(log_odds.clip(-LARGEST_LOG_ODDS, LARGEST_LOG_ODDS))


def first_edges(rows: int, deviation: float, reach: float = USUAL_LOG_ODDS) -> np.ndarray:
    """Between the bins of the first histogram. They widen outwards, where DP-SGD puts scores."""
    usual = int(np.clip(rows / max(4 * deviation, 1), 16, 96))
    further = np.arcsinh(reach / 2) / np.arcsinh(USUAL_LOG_ODDS / 2)
    return _grid(round(usual * further), reach)[1:-1]


def typical_scores(
    counts: np.ndarray, deviation: float, reach: float = USUAL_LOG_ODDS
) -> np.ndarray:
    """Evenly spaced quantiles of the log-odds."""
    around = np.convolve(counts, np.ones(3), "same")
    real = (counts > 3 * deviation) | ((around > 3 * np.sqrt(3) * deviation) & (counts > 0))
    if not real.any():  # all is lost in the noise, and the fit will then change little
        return np.linspace(-4, 4, _POINTS).round(6)
    real = np.convolve(real, np.ones(3), "same") > 0  # a thin tail hides in the noise beside them
    # Among so many bins, noise alone fills one now and then. Far out it would bias every score.
    if reach > USUAL_LOG_ODDS and (sure := around > 5 * np.sqrt(3) * deviation).any():
        islands = np.cumsum(~real)
        real &= np.isin(islands, islands[sure & real])
    # The least trace in every bin makes the distribution function strictly rising.
    shares = np.cumsum([0, *(real * counts).clip(1e-9)])
    wanted = (np.arange(_POINTS) + 0.5) / _POINTS * shares[-1]
    return np.asarray(np.interp(wanted, shares, _grid(len(counts), reach)).round(6))


def second_edges(typical: np.ndarray, rows: int, deviation: float) -> np.ndarray:
    bins = int(np.clip(rows / max(40 * deviation, 50), _FEWEST_BINS, _MOST_BINS))
    return np.asarray(np.quantile(typical, np.arange(1, bins) / bins).round(6))


@dataclass(frozen=True)
class Population:
    """The training rows as the counts show them: typical scores, each standing for some rows."""

    log_odds: np.ndarray
    rows: np.ndarray
    curve: Curve

    def quantiles(self, count: int) -> tuple[float, ...]:
        below = (np.cumsum(self.rows) - self.rows / 2) / self.rows.sum()
        log_odds = np.interp(np.arange(1, count) / count, below, self.log_odds)
        return tuple(float(f"{p:.6g}") for p in self.curve.probabilities(log_odds))

    def from_the_top(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Falling log-odds, and the share and the recall of a cut-off at each."""
        scores, rows = self.log_odds[::-1], self.rows[::-1]
        positives = rows * self.curve.probabilities(scores)
        shares, recalls = ((np.cumsum(one) - one / 2) / one.sum() for one in (rows, positives))
        return scores, shares, recalls

    def score(self, log_odds: float) -> float:
        return float(f"{self.curve.probabilities(np.array(log_odds)):.6g}")

    def cut_off(self, aim: Aim) -> CutOff:
        """Where smooth scores would reach the aim. Nothing has been counted there."""
        scores, shares, recalls = self.from_the_top()
        share = aim.value
        if aim.figure == "recall":
            share = float(np.interp(aim.value, [0, *recalls, 1], [0, *shares, 1]))
        log_odds = float(np.interp(share, shares, scores))
        return CutOff(
            log_odds=round(log_odds, 6),
            score=self.score(log_odds),
            share=round(share, 6),
            recall=round(float(np.interp(share, [0, *shares, 1], [0, *recalls, 1])), 6),
        )


def fit_curve(
    label: int,
    typical: np.ndarray,
    edges: np.ndarray,
    counts: np.ndarray,
    variance: float,
    freedom: float = 1.0,
    reach: float = LARGEST_LOG_ODDS,
) -> Population:
    """`counts[bin, whether of this label]` have noise of that `variance` in each cell.

    More `freedom` follows them further from the network's own answer.
    """
    from scipy.optimize import least_squares  # slow to import

    places, sizes = np.digitize(typical, edges), counts.sum(1)
    members = np.eye(len(counts))[places].T
    members /= members.sum(1, keepdims=True).clip(1)
    segments = min(_MOST_SEGMENTS, len(counts) // 3) or 1
    inner = np.quantile(typical, np.arange(1, segments) / segments)
    knots = np.array([-reach, *inner, reach])
    middle = np.median(typical)

    def design(log_odds: np.ndarray) -> np.ndarray:
        """The curve is `middle + design @ parameters`: a shift, and a slope for each segment."""
        spans = knots[:-1], knots[1:]
        slopes = log_odds[:, None].clip(*spans) - middle.clip(*spans)
        return np.column_stack([np.ones(len(log_odds)), slopes])

    basis, each = design(typical), np.eye(segments + 1)
    priors = np.c_[each[0] / _SHIFT, each[1:].mean(0) / _TILT, np.diff(each[:, 1:]) / _BEND]
    unchanged = 1 - each[0]

    def rates(parameters: np.ndarray) -> np.ndarray:
        return np.asarray(members @ _sigmoid(middle + basis @ parameters))

    def weights(expected: np.ndarray) -> np.ndarray:
        sampling = sizes.clip(0) * expected * (1 - expected)
        spread = np.sqrt(sampling + variance * (expected**2 + (1 - expected) ** 2) + 1)
        return np.asarray(members.any(1) / spread)

    def misfit(parameters: np.ndarray, weights: np.ndarray) -> np.ndarray:
        surprise = (counts[:, 1] - sizes * rates(parameters)) * weights
        far = (parameters - unchanged) @ priors / freedom
        return np.concatenate([surprise, np.sign(far) * np.sqrt(2 * np.log1p(far**2))])

    def jacobian(parameters: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Finite differences would take most of the fit's time."""
        scores = _sigmoid(middle + basis @ parameters)
        surprise = -(sizes * weights)[:, None] * (members * scores * (1 - scores)) @ basis
        far = np.abs((parameters - unchanged) @ priors / freedom).clip(1e-9)
        steepness = 2 * far / (1 + far**2) / np.sqrt(2 * np.log1p(far**2))
        return np.concatenate([surprise, (priors * steepness).T / freedom])

    # A model without noise may have learnt its rows by heart, and must not grow surer on them,
    # unless its scores have hardly moved apart.
    steepest = max(3.0 if variance else 1.0, 1.5 / max(float(typical.std()), 0.01))
    bounds = [-np.inf, *[_LEAST_SLOPE] * segments], [np.inf, *[steepest] * segments]
    overall = float(np.clip(counts[:, 1].sum() / max(sizes.sum(), 1), 0.01, 0.99))
    # A score far out on the sigmoid has no slope to follow, so one start is at the overall rate.
    level = np.log(overall / (1 - overall)) - middle
    starts = [np.array([0, *[0.99] * segments]), np.array([level, *[0.5] * segments])]
    expected = np.full(len(counts), overall)
    for _ in range(3):  # each pass weighs the bins by the rates of the last
        given = (weights(expected),)
        fits = [least_squares(misfit, one, jacobian, bounds, args=given) for one in starts]
        starts, found = [fit.x for fit in fits], min(fits, key=lambda fit: fit.cost).x
        expected = rates(found)
    values = middle + design(knots) @ found
    curve = Curve(label=label, knots=knots.round(6).tolist(), values=values.round(5).tolist())
    return Population(typical, sizes.clip(1) @ members, curve)


def _grid(bins: int, reach: float) -> np.ndarray:
    end = np.arcsinh(reach / 2)
    return np.asarray((2 * np.sinh(np.linspace(-end, end, bins + 1))).round(6))


def _sigmoid(log_odds: np.ndarray) -> np.ndarray:
    return np.asarray(np.exp(-np.logaddexp(0, -log_odds)))
