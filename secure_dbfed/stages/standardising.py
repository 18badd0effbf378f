"""Two opening sums for frozen features: their centre, and then each one's spread.

Both are sums of rows of length 1, so under DP they are noised and charged like any other release.
Where the noise outweighs what they show, the features stay as they are.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from secure_dbfed.core.answers import Answer, Total
from secure_dbfed.core.plan import SideRelease
from secure_dbfed.core.queries import ClippedSum
from secure_dbfed.federation.stage import Exchange, SiteView, Stage, State
from secure_dbfed.methods.local import own_name, own_weights
from secure_dbfed.models.standardising import standardised

MEANS, SPREADS = "feature-means", "feature-spreads"

_CENTRE, _SCALE = "0.centre", "0.scale"  # as `feature_head` lays them out
_FLOOR = 0.1  # of the mean variance, so that a feature that hardly varies is not blown up


class Standardising(Stage[None]):
    """What it finds becomes part of the weights."""

    side_releases = SideRelease(MEANS, 1, share=0.03), SideRelease(SPREADS, 1, share=0.02)

    def __init__(self, *, trains_alone: bool) -> None:
        self._trains_alone = trains_alone

    def opening(self) -> Sequence[Exchange]:
        sums = _Sum(MEANS, lambda row: row, _CENTRE, _centre), _Sum(SPREADS, abs, _SCALE, _scale)
        if self._trains_alone:
            return [Exchange(one.name, one.keep) for one in sums]
        return [Exchange(one.name, one.ask, one.absorb) for one in sums]


@dataclass(frozen=True)
class _Sum:
    name: str
    of_row: Callable[[Tensor], Tensor]
    buffer: str
    estimate: Callable[[np.ndarray, float], np.ndarray]  # from a mean and its noise's variance

    def ask(self, site: SiteView) -> Answer:
        backbone, weights = site.state.spec.backbone, own_weights(site.state.weights, site.memory)
        assert backbone is not None
        centre, scale = torch.tensor(weights[_CENTRE]), torch.tensor(weights[_SCALE])

        def function(features: Tensor, *_: Tensor) -> Tensor:
            return self.of_row(standardised(features, backbone.parts, centre, scale))

        return site.ask(ClippedSum(self.name, function, norm=1.0))

    def absorb(self, state: State, total: Total) -> None:
        state.weights[self.buffer] = self._from(total, sum(state.site_rows.values()))

    def keep(self, site: SiteView) -> None:
        """A site that trains alone sends nothing, and goes by its own rows."""
        rows = site.state.site_rows[site.name]
        site.memory[own_name(self.buffer)] = self._from(self.ask(site), rows)

    def _from(self, total: Total | Answer, rows: int) -> np.ndarray:
        found = self.estimate(total.values / rows, (total.variance or 0) / rows**2)
        return np.asarray(found, np.float32)


def _centre(mean: np.ndarray, variance: float) -> np.ndarray:
    """Shrunk towards zero by the part of it that noise explains (James and Stein)."""
    # Unlike NumPy's sums, `fsum` gives the same bits at every site.
    seen, noise = math.fsum(mean * mean), variance * len(mean)
    return np.asarray(mean * (1 - noise / seen if seen > noise else 0.0))


def _scale(spread: np.ndarray, variance: float) -> np.ndarray:
    usual = math.fsum(spread) / len(spread)
    if usual <= 0:
        return np.full_like(spread, 1 / math.sqrt(1 + _FLOOR))
    relative = (1 + _centre(spread - usual, variance) / usual).clip(0)
    # A spread that is measured with much noise may be far larger than it seems.
    floor = _FLOOR + variance / usual**2
    return np.asarray(1 / np.sqrt(relative * relative + floor))
