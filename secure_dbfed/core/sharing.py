"""Noise that the sites share: each adds only a part, and the honest sites' sum has all of it."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from secure_dbfed.aggregation.fixed_point import Packed, Stepped
from secure_dbfed.core.plan import PrivacyPlan
from secure_dbfed.core.release import DP_SGD, Release
from secure_dbfed.errors import InputError

STEPS_IN_A_NORM = 2**16  # at least, of the grid on which side releases are sent

# Sites round before they add. Far below a site's noise, that is as good as rounding the sum.
LEAST_NOISE_IN_STEPS = 64

_FLOAT32_STEP = 2.0**-23
_LAPLACE_SCALES = 30  # exceeded with a probability of 1e-13
_DEVIATIONS = 12  # exceeded with a probability of 1e-32


@dataclass(frozen=True)
class Cohort:
    """Who is in the sums of one attempt at a run."""

    sites: int = 1  # that the masks vouch for. Without masks, a site adds all of the noise
    absent: tuple[str, ...] = ()
    uses_spare: bool = False  # the closing sums are being made again, with other sites


ALONE = Cohort()


def own_part(release: Release, sites: int) -> float:
    """The noise multiplier of one of `sites` sites in a sum."""
    if release.colluding_sites is None:
        return release.noise_multiplier
    return release.noise_multiplier / math.sqrt(max(1, sites - release.colluding_sites))


def alone(releases: Iterable[Release], sites: int) -> list[Release]:
    """What the releases amount to if a site's own upload is read."""
    return [
        release.model_copy(
            update={"noise_multiplier": own_part(release, sites), "colluding_sites": None}
        )
        for release in releases
    ]


def gradient_bound(plan: PrivacyPlan, site_rows: Iterable[int]) -> float:
    """What no value of any site's noisy mean gradient exceeds, whatever the rows.

    Values cannot be cut to a tighter one, as they are under own noise: that would happen before
    most of the noise is added.
    """
    rows, step = list(site_rows), plan.release(DP_SGD)
    expected = step.sample_rate * min(rows)
    return 1.001 * plan.clip_norm * _largest_sum(plan, min(rows), len(rows)) / expected


def _largest_sum(plan: PrivacyPlan, rows: int, sites: int) -> float:
    """In clip norms, of a site's noisy gradients."""
    if plan.extra_epsilon:  # the count is noisy, and the site may have more rows
        rows += math.ceil(_LAPLACE_SCALES / plan.extra_epsilon)
    step = plan.release(DP_SGD)
    expected = step.sample_rate * rows
    # By Bernstein's inequality, a larger sample is as rare as noise beyond that many deviations.
    sample = min(rows, expected + _DEVIATIONS * math.sqrt(expected) + _DEVIATIONS**2 / 3)
    return sample + _DEVIATIONS * own_part(step, sites)


def gradient_noise(plan: PrivacyPlan, site_rows: Iterable[int]) -> float:
    """The deviation in each site's upload, which has been multiplied by the site's share."""
    rows, step = list(site_rows), plan.release(DP_SGD)
    return plan.clip_norm * own_part(step, len(rows)) / (step.sample_rate * sum(rows))


def side_noise_in_steps(plan: PrivacyPlan, sites: int) -> float:
    sides = (own_part(release, sites) for release in plan.releases if release.what != DP_SGD)
    return min(sides, default=math.inf) * STEPS_IN_A_NORM


def require_noise_above_rounding(plan: PrivacyPlan, site_rows: Collection[int]) -> None:
    """With fewer sites each adds more noise, so what holds for all of them holds for the rest."""
    step, sites = plan.release(DP_SGD), len(site_rows)
    training = own_part(step, sites) / (_largest_sum(plan, max(site_rows), sites) * _FLOAT32_STEP)
    if min(training, side_noise_in_steps(plan, sites)) < LEAST_NOISE_IN_STEPS:
        raise InputError(
            "With --noise shared, a site's part of the noise would be so small here that rounding "
            "could undo it. Lower --dp-epsilon, or use --noise own."
        )


def colluders_assumed(releases: Iterable[Release]) -> int | None:
    """The most colluding sites against which all of these hold. None if there is no limit."""
    return min((r.colluding_sites for r in releases if r.colluding_sites), default=None)


def update_encoding(plan: PrivacyPlan, site_rows: Collection[int]) -> Packed | Stepped:
    """All sites round to one step. An exact sum of floats would show its parts in its low bits."""
    packed = Packed(gradient_bound(plan, site_rows))
    coarsest = gradient_noise(plan, site_rows) / LEAST_NOISE_IN_STEPS
    return packed if packed.step <= coarsest else Stepped(coarsest)


def noise_in_steps(plan: PrivacyPlan, site_rows: Collection[int]) -> float:
    """The least ratio of a site's shared noise to the step to which the site rounds."""
    step = update_encoding(plan, site_rows).step
    training = gradient_noise(plan, site_rows) / step
    return min(training, side_noise_in_steps(plan, len(site_rows)))
