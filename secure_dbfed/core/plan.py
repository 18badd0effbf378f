"""One frozen plan binds a client's sampling, clipping, noise and side releases to one ε."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from pydantic import Field

from secure_dbfed.core.release import DP_SGD, SCHEMA, Release
from secure_dbfed.errors import BudgetError, InputError
from secure_dbfed.storage import Document


@dataclass(frozen=True)
class SideRelease:
    """A query that a run answers `count` times, and the share of the budget that all those take.

    Shares are of 1/σ², which is what adds up over Gaussian releases. Training gets the rest.
    """

    what: str
    count: int
    share: float
    has_own_noise: bool = False  # also under shared noise, so that a site may read its answer


class PrivacyPlan(Document):
    epsilon: float = Field(gt=0)
    delta: float = Field(gt=0, lt=1)
    rows: int = Field(gt=0)  # or people, where they are the unit; a noisy count
    clip_norm: float = Field(gt=0)
    steps_per_round: int = Field(gt=0)
    releases: tuple[Release, ...]
    # The part of `epsilon` and `delta` that was spent before the plan, outside the accountant.
    extra_epsilon: float = Field(0.0, ge=0)
    extra_delta: float = Field(0.0, ge=0)

    def epsilon_of(self, releases: Iterable[Release]) -> float:
        """The ε at the plan's δ, once these of its releases have been made."""
        from secure_dbfed.core.accounting import epsilon_of

        delta, budget = self.delta - self.extra_delta, self.epsilon - self.extra_epsilon
        # A part of the plan costs no more than the whole, whatever the accountant's grid says.
        own = min(epsilon_of(one, delta, budget=budget) for one in (self.releases, releases))
        return own + self.extra_epsilon

    @property
    def colluding_sites(self) -> int | None:
        """None unless the noise is shared."""
        return self.releases[0].colluding_sites

    @property
    def rounds(self) -> int:
        """The plan of test or validation rows has none."""
        return sum(one.count for one in self.releases if one.what == DP_SGD) // self.steps_per_round

    def release(self, what: str) -> Release:
        for release in self.releases:
            if release.what == what:
                return release
        raise BudgetError(f"The privacy plan has no budget for {what!r}, so nothing was sent.")


def default_delta(rows: int) -> float:
    return min(1e-5, 0.1 / rows)


def steps_per_epoch(rows: int, batch_size: int) -> int:
    return math.ceil(rows / batch_size)


def make_plans(
    client_rows: Sequence[int],
    *,
    epsilon: float,
    delta: float,
    clip_norm: float,
    sample_rate: Callable[[int], float],
    steps: Callable[[int], int],
    rounds: int,
    side_releases: Sequence[SideRelease] = (),
    colluding_sites: int | None = None,
    extra_epsilon: float = 0.0,
    extra_delta: float = 0.0,
    schema_noise: float | None = None,
) -> list[PrivacyPlan]:
    """Calibrate once for each client, over all rounds and all side releases together.

    `sample_rate` and the `steps` of a round follow from a client's number of rows.
    `schema_noise` is that of a draft which has been made. All else shares the rest of the budget.
    """
    # The accountant is slow to import, and reading a stored plan needs none of it.
    from secure_dbfed.core.accounting import calibrate, centred, epsilon_of, single_release_noise

    stated = {"epsilon": epsilon, "delta": delta}
    epsilon, delta = epsilon - extra_epsilon, delta - extra_delta
    if min(epsilon, delta) <= 0:
        raise InputError("Counting the rows leaves no budget. Raise --dp-delta or --dp-epsilon.")
    whole, drafted = single_release_noise(epsilon, delta), []
    if schema_noise:
        drafted = [Release(what=SCHEMA, noise_multiplier=schema_noise, sample_rate=1.0, count=1)]
        whole /= math.sqrt(1 - (whole / schema_noise) ** 2)
    sides = tuple(
        Release(
            what=side.what,
            noise_multiplier=float(f"{whole * math.sqrt(side.count / side.share):.4g}"),
            sample_rate=1.0,
            count=side.count,
            colluding_sites=None if side.has_own_noise else colluding_sites,
        )
        for side in side_releases
    )
    plans: dict[int, PrivacyPlan] = {}
    calibrated: dict[tuple[float, int], tuple[Release, ...]] = {}
    correction = 1.05
    for rows in sorted(set(client_rows)):
        rate, count = sample_rate(rows), steps(rows) * rounds

        def releases_at(noise: float, q: float = rate, n: int = count) -> tuple[Release, ...]:
            training = Release(
                what=DP_SGD,
                noise_multiplier=noise,
                sample_rate=q,
                count=n,
                colluding_sites=colluding_sites,
            )
            return training, *drafted, *sides

        if (rate, count) not in calibrated:
            # The central-limit estimate, corrected by how far off it was for the last client.
            estimate = math.log1p(1 / ((whole * rate) ** 2 * count)) ** -0.5
            noise = calibrate(releases_at, epsilon, delta, start=estimate * correction)
            spent = epsilon_of(releases_at(noise), delta, budget=epsilon)
            correction = centred(noise, spent, epsilon) / estimate
            calibrated[rate, count] = releases_at(noise)
        plans[rows] = PrivacyPlan(
            **stated,
            extra_epsilon=extra_epsilon,
            extra_delta=extra_delta,
            rows=rows,
            clip_norm=clip_norm,
            steps_per_round=steps(rows),
            releases=calibrated[rate, count],
        )
    return [plans[rows] for rows in client_rows]


def held_out_plan(
    training: PrivacyPlan,
    sides: Sequence[SideRelease],
    rows: int,
    colluding_sites: int | None,
    made: Sequence[Release] = (),
) -> PrivacyPlan:
    """Nobody is both trained on and held out, so `sides` share the whole of the same budget.

    A job that trains nothing has such a plan too, less any releases that it has `made` already.
    """
    from secure_dbfed.core.accounting import calibrate, single_release_noise

    whole = sum(side.share for side in sides)

    def releases_at(noise: float) -> tuple[Release, ...]:
        return tuple(
            Release(
                what=side.what,
                noise_multiplier=float(f"{noise * math.sqrt(side.count * whole / side.share):.5g}"),
                sample_rate=1.0,
                count=side.count,
                colluding_sites=colluding_sites,
            )
            for side in sides
        ) + tuple(made)

    budget = training.epsilon - training.extra_epsilon, training.delta - training.extra_delta
    noise = calibrate(releases_at, *budget, start=1.01 * single_release_noise(*budget))
    return training.model_copy(update={"rows": max(rows, 1), "releases": releases_at(noise)})
