"""One frozen plan binds a client's sampling, clipping, noise and side releases to one ε."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pydantic import Field

from secure_dbfed.core.release import DP_SGD, Release
from secure_dbfed.errors import BudgetError
from secure_dbfed.storage import Document


@dataclass(frozen=True)
class SideRelease:
    """A query that a run answers `count` times, and the share of the budget that all those take.

    Shares are of 1/σ², which is what adds up over Gaussian releases. Training gets the rest.
    """

    what: str
    count: int
    share: float


class PrivacyPlan(Document):
    epsilon: float = Field(gt=0)
    delta: float = Field(gt=0, lt=1)
    rows: int = Field(gt=0)  # or people, where they are the unit
    clip_norm: float = Field(gt=0)
    steps_per_round: int = Field(gt=0)
    releases: tuple[Release, ...]

    @property
    def colluding_sites(self) -> int | None:
        """None unless the noise is shared."""
        return self.releases[0].colluding_sites

    @property
    def rounds(self) -> int:
        return self.release(DP_SGD).count // self.steps_per_round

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
) -> list[PrivacyPlan]:
    """Calibrate once for each client, over all rounds and all side releases together.

    `sample_rate` and the `steps` of a round follow from a client's number of rows.
    """
    # Opacus takes seconds to import, and reading a stored plan needs none of it.
    from secure_dbfed.core.accounting import calibrate, centred, epsilon_of, single_release_noise

    whole = single_release_noise(epsilon, delta)
    sides = tuple(
        Release(
            what=side.what,
            noise_multiplier=float(f"{whole * math.sqrt(side.count / side.share):.4g}"),
            sample_rate=1.0,
            count=side.count,
            colluding_sites=colluding_sites,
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
            return training, *sides

        if (rate, count) not in calibrated:
            # The central-limit estimate, corrected by how far off it was for the last client.
            estimate = math.log1p(1 / ((whole * rate) ** 2 * count)) ** -0.5
            noise = calibrate(releases_at, epsilon, delta, start=estimate * correction)
            spent = epsilon_of(releases_at(noise), delta, budget=epsilon)
            correction = centred(noise, spent, epsilon) / estimate
            calibrated[rate, count] = releases_at(noise)
        plans[rows] = PrivacyPlan(
            epsilon=epsilon,
            delta=delta,
            rows=rows,
            clip_norm=clip_norm,
            steps_per_round=steps(rows),
            releases=calibrated[rate, count],
        )
    return [plans[rows] for rows in client_rows]
