"""From releases to ε, and from ε to noise, with Opacus' accountants."""

import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache

from scipy.fft import next_fast_len
from scipy.optimize import brentq
from scipy.special import log_ndtr, ndtr

from secure_dbfed.core.accountants import PRVAccountant, RDPAccountant, prv
from secure_dbfed.core.release import Release
from secure_dbfed.errors import InputError

History = tuple[tuple[float, float, int], ...]

# Calibration stops once ε is this share of the request, and never above the request.
LEAST_SHARE_SPENT = 0.985
_SHARE_AIMED_AT = (1 + LEAST_SHARE_SPENT) / 2
_USUAL_SLOPE = -1.5  # ε is close to this power of the noise

# The accountant works in float64, and each release that it composes blurs δ by about 1e-16.
# Left alone, that understates ε once δ is as small, so ten times the blur is set aside.
_ROUNDING_PER_RELEASE = 1e-15

# Orders near 1 matter where ε or δ is large.
_RDP_ORDERS = [1.05, 1.1, 1.2, 1.35, 1.5, 2, 3, 4, 6, 8, 16, 32, 64]
# Opacus sums a long series for each fractional order, and a few terms for each of these.
_WHOLE_ORDERS = [2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 24, 32, 48, 63]
_LARGEST_FOR_WHOLE_ORDERS = 60


def epsilon_of(releases: Iterable[Release], delta: float, *, budget: float = 1.0) -> float:
    """An upper bound on the ε of all `releases` together, at a precision that suits `budget`."""
    return prv_epsilon(history_of(releases), delta, accountant_error(budget))


def accountant_error(budget: float) -> float:
    """The accountant adds its own error to the bound, so a small budget asks for a finer grid."""
    return min(0.01, budget / 20)


def calibrate(
    releases_at: Callable[[float], Iterable[Release]], epsilon: float, delta: float, start: float
) -> float:
    """The noise multiplier at which `releases_at` spends almost all of `epsilon`."""
    noise, slope, last = start, _USUAL_SLOPE, None
    too_little, too_much = 0.0, math.inf
    aim, wild = epsilon * _SHARE_AIMED_AT, 3 * epsilon + 20
    for _ in range(60):
        noise = float(f"{noise:.5g}")
        if noise in (too_little, too_much):  # no level is left between the two
            break
        # PRV's grid grows with ε, so a wild guess is judged by the cheap and looser RDP.
        # A guess near a level that proved ample is not wild, however loose RDP is there.
        history = history_of(releases_at(noise))
        if (spent := _rdp_at(_WHOLE_ORDERS, history, delta)) >= wild:
            spent = rdp_epsilon(history, delta)
        if spent < wild or noise > 0.8 * too_much:
            spent = epsilon_of(releases_at(noise), delta, budget=epsilon)
        if LEAST_SHARE_SPENT * epsilon <= spent <= epsilon:
            return noise
        too_little, too_much = (noise, too_much) if spent > epsilon else (too_little, noise)
        spent = max(spent, epsilon / 100)
        if last is not None:
            slope = min(-0.3, math.log(spent / last[1]) / math.log(noise / last[0]))
        last = noise, spent
        noise *= min(4.0, max(0.5, (aim / spent) ** (1 / slope)))
        if not too_little < noise < too_much:
            noise = math.sqrt(too_little * too_much)
    raise InputError(
        f"No noise level could be found for ε={epsilon:g} and δ={delta:g}. "
        "Use a --dp-delta near 1e-5, or else a slightly different --dp-epsilon."
    )


def centred(noise: float, spent: float, epsilon: float) -> float:
    """Near a level that `calibrate` accepted, the one that it would have liked best."""
    return noise * math.pow(_SHARE_AIMED_AT * epsilon / spent, 1 / _USUAL_SLOPE)


def single_release_noise(epsilon: float, delta: float) -> float:
    """The noise at which one Gaussian release spends the whole budget (Balle and Wang, 2018).

    It only guides how a budget is shared out. No reported ε rests on it.
    """

    def excess(mu: float) -> float:
        tail = math.exp(epsilon + log_ndtr(-epsilon / mu - mu / 2))
        return float(ndtr(-epsilon / mu + mu / 2) - tail - delta)

    return 1 / float(brentq(excess, 1e-9, 1e3))


def history_of(releases: Iterable[Release]) -> History:
    return tuple((r.noise_multiplier, r.sample_rate, r.count) for r in releases if r.count)


def rdp_epsilon(history: History, delta: float) -> float:
    return _rdp_at(_RDP_ORDERS, history, delta)


def _rdp_at(orders: Sequence[float], history: History, delta: float) -> float:
    accountant = RDPAccountant()
    accountant.history = list(history)
    with warnings.catch_warnings(action="ignore"):  # about its choice of orders
        return float(accountant.get_epsilon(delta, alphas=orders))


class _Truncated(prv.TruncatedPrivacyRandomVariable):  # type: ignore[misc]
    def mean(self) -> float:
        """Without sampling the loss is Gaussian, which spares a slow numerical integral."""
        if self._prv.sample_rate < 1:
            return float(super().mean())
        deviation = 1 / self._prv.noise_multiplier
        centre = deviation**2 / 2
        ends = ((end - centre) / deviation for end in (self.t_min, self.t_max))
        low, high = (math.exp(-(end**2) / 2) / math.sqrt(2 * math.pi) for end in ends)
        return float(centre + deviation * (low - high) / self._remaining_mass)


class Accountant(PRVAccountant):  # type: ignore[misc]
    """Opacus' accountant on a grid that is as fine as its own, and a little wider.

    It sizes the grid by RDP at 151 orders, which takes most of its time. A few of those orders
    can only give a larger bound, and the size is then rounded up to one that suits the FFT.
    """

    def domain_for(self, counts: list[int], eps_error: float, delta_error: float) -> prv.Domain:
        prvs = [prv.PoissonSubsampledGaussianPRV(rate, noise) for noise, rate, _ in self.history]
        return self._get_domain(prvs, counts, eps_error, delta_error)

    def _get_dprv(self, eps_error: float, delta_error: float) -> prv.DiscretePRV:
        counts = [count for _, _, count in self.history]
        domain = self.domain_for(counts, eps_error, delta_error)
        prvs = (prv.PoissonSubsampledGaussianPRV(rate, noise) for noise, rate, _ in self.history)
        each = (_Truncated(one, domain.t_min, domain.t_max) for one in prvs)
        return prv.compose_heterogeneous([prv.discretize(one, domain) for one in each], counts)

    def _get_domain(
        self,
        prvs: list[prv.PoissonSubsampledGaussianPRV],
        num_self_compositions: list[int],
        eps_error: float,
        delta_error: float,
    ) -> prv.Domain:
        history, releases = tuple(self.history), sum(num_self_compositions)
        singles = (((noise, rate, 1),) for noise, rate, _ in history)
        reach = 3 + max(  # remark 5.6 of Gopi et al. (2021), as Opacus reads it
            eps_error,
            _rdp_at(_WHOLE_ORDERS, history, delta_error / 4),
            *(_rdp_at(_WHOLE_ORDERS, one, delta_error / (8 * releases)) for one in singles),
        )
        if reach > _LARGEST_FOR_WHOLE_ORDERS:
            return super()._get_domain(prvs, num_self_compositions, eps_error, delta_error)
        mesh = eps_error / math.sqrt(releases * math.log(12 / delta_error) / 2)
        half = next_fast_len(math.ceil(reach / mesh) + 1, real=True)
        return prv.Domain(-(half - 1) * mesh, half * mesh, 2 * half)


@lru_cache(maxsize=4096)
def prv_epsilon(history: History, delta: float, error: float) -> float:
    if not history:  # Opacus raises on an empty history
        return 0.0
    blur = _ROUNDING_PER_RELEASE * sum(count for _, _, count in history)
    if delta < 2 * blur:
        raise InputError(
            f"δ={delta:g} is too small for the privacy accountant, whose rounding would understate "
            f"ε. Use a --dp-delta of at least {10.0 ** math.ceil(math.log10(2 * blur)):g}."
        )
    accountant = Accountant()
    accountant.history = list(history)
    try:
        with warnings.catch_warnings(action="ignore"):  # log(0) at a sample rate of 1
            epsilon = float(accountant.get_epsilon(delta - blur, eps_error=error))
        if not math.isfinite(epsilon):
            raise ValueError("the result is not finite")
    except (ValueError, RuntimeError) as fault:
        raise InputError(
            f"The privacy accountant cannot bound ε at δ={delta:g} ({fault}). "
            "Use a --dp-delta between 1e-10 and 1e-3, or fewer --rounds."
        ) from fault
    return max(epsilon, 0.0)
