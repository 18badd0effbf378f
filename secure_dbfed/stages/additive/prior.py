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
_FARTHEST = 6.0  # deviations from the mean, towards which a curve levels off


def shares_of(counts: np.ndarray, rows: float) -> np.ndarray:
    """The nearest histogram of `rows` rows. Merely cutting at zero would inflate empty points."""
    top = np.sort(counts)[::-1]
    levels = (top.cumsum() - rows) / np.arange(1, len(top) + 1)
    return np.asarray(np.maximum(counts - levels[top > levels][-1], 0) / rows)


def _positions(shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of a number's knots, in deviations of its rows: by their values, and by their ranks."""
    shares = (shares + 0.002 / len(shares)) / (shares.sum() + 0.002)

    def standardised(values: np.ndarray) -> np.ndarray:
        values = values - shares @ values
        return np.asarray(values / np.sqrt(shares @ values**2))

    by_value = standardised(np.arange(len(shares), dtype=float))
    return _FARTHEST * np.tanh(by_value / _FARTHEST), standardised(shares.cumsum() - shares / 2)


def _bends(at: np.ndarray) -> np.ndarray:
    """Matérn's covariance of smoothness 3/2."""
    apart = np.abs(at[:, None] - at) / _REACH
    return np.asarray(_BEND**2 * (1 + apart) * np.exp(-apart))


def surprises(curve: Curve, shares: np.ndarray) -> np.ndarray:
    """The covariance of shapes that a band allows for, although a fit would not follow them.

    Where the rows thin out a fitted curve levels off, and the truth may well go on or turn.
    """
    covariance = np.zeros((len(shares), len(shares)))
    if curve.knots:
        at = _positions(shares[1:])[0]
        covariance[1:, 1:] = _bends(at) + (_SLOPE * at[:, None] * at / 2) ** 2
    return covariance


def recurrence(counts: np.ndarray, deviation: float) -> float:
    """From 0 to 1: whether the rows beside the commonest amount crowd at a few exact ones."""
    mode = int(counts.argmax())
    counts = np.delete(counts, range(max(0, mode - 1), min(mode + 2, len(counts))))
    bell = np.exp(-(np.linspace(-4, 4, 33) ** 2) / 2)  # SciPy's Gaussian filter is slow to import
    smooth = np.convolve(np.pad(counts, 16, "symmetric"), bell / bell.sum(), "valid")
    rows, rough = max(counts.sum(), 1), counts - smooth
    variance = deviation**2 + rows / len(counts)
    excess, error = (
        rough @ rough - 0.9 * len(counts) * variance,
        variance * (2 * len(counts)) ** 0.5,
    )
    expected = (0.1 * rows) ** 2
    # Where noise hides the answer, it lies in between.
    return float(np.clip((excess * expected + 0.4 * error**2) / (expected**2 + error**2), 0, 1))


def root_of(curve: Curve, shares: np.ndarray, columns: int, recurs: float) -> np.ndarray:
    """A root of the covariance of the curve's points, centred so that the mean row has no effect.

    A number has a slope and a smooth bend. With more columns, each is expected to matter less.
    """
    covariance = np.eye(len(shares)) * _CATEGORY**2
    if curve.knots:
        both = np.stack(_positions(shares[1:]))  # ranks tame a long tail
        smooth = _SLOPE**2 * both.T @ both / 2 + _bends(both.mean(0))
        own = _LEVEL if curve.kind == "levels" else _KNOT
        # Where most rows share one amount, each other amount tends to have a meaning of its own.
        if curve.kind == "amounts" and shares[1:].max() > _MOSTLY * shares[1:].sum():
            along, own = np.linspace(0, _STRETCHES, curve.knots), _KNOT + _AMOUNT * recurs**0.5
            smooth += _AMOUNT**2 * np.exp(-np.abs(along[:, None] - along))
        covariance[1:, 1:] = smooth + own**2 * np.eye(curve.knots)
    root = np.linalg.cholesky(covariance * min(2, _USUAL_COLUMNS / columns) ** 0.5)
    return np.asarray(root - shares @ root)
