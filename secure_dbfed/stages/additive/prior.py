"""What a column's curve is expected to look like before any label is seen."""

import numpy as np

from secure_dbfed.models.curves import Curve

# Deviations in log-odds, for a table of a dozen columns.
_CATEGORY, _SLOPE, _BEND = 0.3, 0.3, 0.55
_LEVEL, _KNOT, _AMOUNT = 0.25, 0.03, 2.0  # what one point may have of its own
_REACH = 0.87  # of a bend, in deviations of the rows
_STRETCHES = 6.7  # of the range of amounts, that may each have an effect of their own
_USUAL_COLUMNS = 12
_MOSTLY = 0.8
_FARTHEST = 4.0  # deviations from the mean, beyond which a curve stays level


def shares_of(counts: np.ndarray, rows: float) -> np.ndarray:
    """The nearest histogram of `rows` rows. Merely cutting at zero would inflate empty points."""
    top = np.sort(counts)[::-1]
    levels = (top.cumsum() - rows) / np.arange(1, len(top) + 1)
    return np.asarray(np.maximum(counts - levels[top > levels][-1], 0) / rows)


def positions(shares: np.ndarray) -> np.ndarray:
    """Of a number's knots, in deviations of its rows. Half is by rank, which tames a long tail."""
    shares = (shares + 0.02 / len(shares)) / (shares.sum() + 0.02)

    def standardised(values: np.ndarray) -> np.ndarray:
        values = values - shares @ values
        return np.asarray(values / np.sqrt(shares @ values**2))

    by_value = standardised(np.arange(len(shares), dtype=float))
    by_rank = standardised(shares.cumsum() - shares / 2)
    return (_FARTHEST * np.tanh(by_value / _FARTHEST) + by_rank) / 2


def root_of(curve: Curve, shares: np.ndarray, columns: int) -> np.ndarray:
    """A root of the covariance of the curve's points, centred so that the mean row has no effect.

    A number has a slope and a smooth bend. With more columns, each is expected to matter less.
    """
    covariance = np.eye(len(shares)) * _CATEGORY**2
    if curve.knots:
        at = positions(shares[1:])
        apart = np.abs(at[:, None] - at) / _REACH
        smooth = _SLOPE**2 * np.outer(at, at) + _BEND**2 * (1 + apart) * np.exp(-apart)
        own = _LEVEL if curve.kind == "levels" else _KNOT
        # Where most rows share one amount, each other amount tends to have a meaning of its own.
        if curve.kind == "amounts" and shares[1:].max() > _MOSTLY * shares[1:].sum():
            along, own = np.linspace(0, _STRETCHES, curve.knots), _AMOUNT
            smooth += _AMOUNT**2 * np.exp(-np.abs(along[:, None] - along))
        covariance[1:, 1:] = smooth + own**2 * np.eye(curve.knots)
    root = np.linalg.cholesky(covariance * min(2, _USUAL_COLUMNS / columns) ** 0.5)
    return np.asarray(root - shares @ root)
