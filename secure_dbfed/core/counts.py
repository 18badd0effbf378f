"""The first release of a private run: how many rows or people each site trains on.

The plan's sampling rate depends on these counts, so they stand outside its accountant. Their ε and
δ are added to the accountant's, by basic composition.
"""

import math
from collections.abc import Sequence

import numpy as np

from secure_dbfed.core import guard


def noisy_counts(sites: np.ndarray, count: int, epsilon: float) -> np.ndarray:
    """Of so many sites. `sites` has one entry for each unit, so a unit moves one count by 1."""
    return laplace(np.bincount(sites, minlength=count), epsilon)


def common_names(
    names: Sequence[str], sites: np.ndarray, epsilon: float, delta: float
) -> dict[str, int]:
    """Noisy counts by names that are not known in advance (Korolova et al., 2009).

    A name that only one unit has passes the threshold with a probability below `delta`.
    """
    exact = np.bincount(sites, minlength=len(names))
    present = sorted(np.flatnonzero(exact).tolist(), key=names.__getitem__)
    noisy, least = laplace(exact[present], epsilon), 1 + math.log(1 / delta) / epsilon
    return {names[place]: int(n) for place, n in zip(present, noisy, strict=True) if n >= least}


def laplace(counts: np.ndarray, epsilon: float) -> np.ndarray:
    """Whole-number Laplace noise, which has no low bits through which anything could leak."""
    up, down = guard.secure_generator().geometric(-math.expm1(-epsilon), (2, *counts.shape))
    return np.asarray(counts + up - down)
