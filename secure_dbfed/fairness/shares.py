"""How much of each class a rule may predict. Selecting nobody would close any gap."""

import numpy as np

_LEEWAY = 0.1  # of a share, or of the rest if that is smaller
_LEAST = 0.25  # of a class's true share


def share_limits(
    own: np.ndarray, better: np.ndarray, actual: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and the highest share of the rows that a rule may give to each class.

    They lie around the model's `own` shares. Noise and unequal sites can shift all its scores, so
    they also reach the shares that would serve it `better`. No class gets far below its `actual`
    share, even if the model ignores it.
    """
    low, high = np.sort([own, better], 0).clip(0, 1)
    low = low - _LEEWAY * np.minimum(low, 1 - low)
    high = high + _LEEWAY * np.minimum(high, 1 - high)
    actual = actual.clip(0, 1)
    least, most = _LEAST * actual, 1 - _LEAST * (1 - actual)
    return low.clip(least, most), high.clip(least, most)
