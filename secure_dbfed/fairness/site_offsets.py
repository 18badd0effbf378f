"""A site's own calibration: an offset to the log-odds of the federation's, for its base rates."""

from collections.abc import Sequence

import numpy as np

from secure_dbfed.fairness.calibration import LARGEST_LOG_ODDS, Calibration, Curve, log_odds_of

# How far a site is expected to be from the federation. It keeps the offset of a site with few
# rows small, and that of a site with one class finite.
_SPREAD = 1.0


def no_change(classes: int, positive: int) -> Calibration:
    """Curves that leave the network's probabilities as they are, for a run without any."""
    ends = -LARGEST_LOG_ODDS, LARGEST_LOG_ODDS
    labels = range(classes) if classes > 2 else [positive]
    curves = tuple(Curve(label=label, knots=ends, values=ends) for label in labels)
    return Calibration(curves=curves, quantiles=())


def shifted(shared: Calibration, offsets: Sequence[float]) -> Calibration:
    curves = tuple(
        curve.model_copy(update={"values": tuple(value + offset for value in curve.values)})
        for curve, offset in zip(shared.curves, offsets, strict=True)
    )
    return Calibration(curves=curves, quantiles=())


def fit_offsets(shared: Calibration, probabilities: np.ndarray, labels: np.ndarray) -> list[float]:
    """The likeliest offset for each curve. `probabilities` are the network's own."""
    from scipy.optimize import minimize  # slow to import
    from scipy.special import expit, log_expit, log_softmax

    curves = shared.curves
    each = [np.interp(log_odds_of(probabilities, c.label), c.knots, c.values) for c in curves]
    log_odds, truth = np.stack(each, 1), labels[:, None] == [c.label for c in curves]

    def loss(offsets: np.ndarray) -> tuple[float, np.ndarray]:
        moved = log_odds + offsets
        if len(curves) == 1:
            fit, slope = log_expit(np.where(truth, moved, -moved)), expit(moved) - truth
        else:  # the curves' values are scaled to add up to one
            logs = log_softmax(log_expit(moved), 1)
            fit, slope = logs[truth], (np.exp(logs) - truth) * expit(-moved)
        return offsets @ offsets / (2 * _SPREAD**2) - fit.sum(), slope.sum(0) + offsets / _SPREAD**2

    found = minimize(loss, np.zeros(len(curves)), jac=True, method="L-BFGS-B").x
    return [round(float(offset), 6) for offset in found]
