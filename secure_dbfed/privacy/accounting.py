"""From releases to ε, and from ε to noise, with Opacus' accountants."""

import math
import warnings
from collections.abc import Callable, Iterable
from functools import lru_cache

from opacus.accountants import PRVAccountant, RDPAccountant
from scipy.optimize import brentq
from scipy.stats import norm

from secure_dbfed.errors import InputError
from secure_dbfed.privacy.release import Release

History = tuple[tuple[float, float, int], ...]

# Calibration stops once ε is this share of the request, and never above the request.
LEAST_SHARE_SPENT = 0.985


def epsilon_of(releases: Iterable[Release], delta: float, *, budget: float = 1.0) -> float:
    """An upper bound on the ε of all `releases` together.

    The accountant adds its own error to the bound, so a small `budget` asks for a finer grid.
    """
    return _prv_epsilon(_history(releases), delta, min(0.01, budget / 20))


def calibrate(
    releases_at: Callable[[float], Iterable[Release]], epsilon: float, delta: float, start: float
) -> float:
    """The noise multiplier at which `releases_at` spends almost all of `epsilon`."""
    noise, slope, last = start, -1.5, None
    too_little, too_much = 0.0, math.inf
    aim = epsilon * (1 + LEAST_SHARE_SPENT) / 2
    for _ in range(60):
        noise = float(f"{noise:.5g}")
        # PRV's grid grows with ε, so a wild guess is judged by the cheap and looser RDP.
        spent = _rdp_epsilon(_history(releases_at(noise)), delta)
        if spent < 2 * epsilon + 1:
            spent = epsilon_of(releases_at(noise), delta, budget=epsilon)
        if LEAST_SHARE_SPENT * epsilon <= spent <= epsilon:
            return noise
        too_little, too_much = (noise, too_much) if spent > epsilon else (too_little, noise)
        spent = max(spent, epsilon / 100)
        if last is not None and last[0] != noise:  # ε is close to a power of the noise
            slope = min(-0.3, math.log(spent / last[1]) / math.log(noise / last[0]))
        last = noise, spent
        noise *= min(4.0, max(0.5, (aim / spent) ** (1 / slope)))
        if not too_little < noise < too_much:
            noise = math.sqrt(too_little * too_much)
    raise InputError(
        f"No noise level could be found for ε={epsilon:g} and δ={delta:g}. "
        "Raise --dp-epsilon, or lower --dp-delta if it is large."
    )


def single_release_noise(epsilon: float, delta: float) -> float:
    """The noise at which one Gaussian release spends the whole budget (Balle and Wang, 2018).

    It only guides how a budget is shared out. No reported ε rests on it.
    """

    def excess(mu: float) -> float:
        tail = math.exp(epsilon + norm.logcdf(-epsilon / mu - mu / 2))
        return float(norm.cdf(-epsilon / mu + mu / 2) - tail - delta)

    return 1 / float(brentq(excess, 1e-9, 1e3))


def _history(releases: Iterable[Release]) -> History:
    return tuple((r.noise_multiplier, r.sample_rate, r.count) for r in releases if r.count)


def _rdp_epsilon(history: History, delta: float) -> float:
    accountant = RDPAccountant()
    accountant.history = list(history)
    with warnings.catch_warnings(action="ignore"):  # about its choice of orders
        return float(accountant.get_epsilon(delta, alphas=[1.5, 2, 3, 4, 6, 8, 16, 32, 64]))


@lru_cache(maxsize=4096)
def _prv_epsilon(history: History, delta: float, error: float) -> float:
    if not history:  # Opacus raises on an empty history
        return 0.0
    accountant = PRVAccountant()
    accountant.history = list(history)
    try:
        with warnings.catch_warnings(action="ignore"):  # log(0) at a sample rate of 1
            epsilon = float(accountant.get_epsilon(delta, eps_error=error))
        if not math.isfinite(epsilon):
            raise ValueError("the result is not finite")
    except (ValueError, RuntimeError) as fault:
        raise InputError(
            f"The privacy accountant cannot bound ε at δ={delta:g} ({fault}). "
            "Use a --dp-delta between 1e-10 and 1e-3, or fewer --rounds."
        ) from fault
    return max(epsilon, 0.0)
