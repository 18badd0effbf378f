"""The additive model's sums: two that open it, and then a method's summed steps."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import sparse

from secure_dbfed.core.answers import Answer, Total
from secure_dbfed.core.outer_sums import OuterSum
from secure_dbfed.core.plan import SideRelease
from secure_dbfed.core.queries import Histogram
from secure_dbfed.core.release import DP_SGD
from secure_dbfed.federation.stage import Contribution, Exchange, SiteView, Stage, State
from secure_dbfed.models.curves import BIAS, WEIGHT
from secure_dbfed.stages.additive.constraints import made_monotone, on_grid
from secure_dbfed.stages.additive.steps import (
    CORRELATIONS,
    HISTOGRAM,
    KNOWN,
    MIX,
    NOISE,
    correlations_of,
    geometry_of,
)
from secure_dbfed.stages.additive.trainer import AdditiveTrainer
from secure_dbfed.stages.network.stage import Training

_CLASSES, _GROUPS = "class-counts", "group-head-counts"
_MOST_CORRELATED = 200  # columns
_LONG_ROW = 1.5  # the square of its trends, over the usual one
_COPIES = 8  # of the weights: the step keeps three in double precision, and the histogram


class CountingColumns(Stage[None]):
    """How the rows spread over each column, and how the columns go together."""

    def __init__(self, classes: int, *, has_group_head: bool) -> None:
        mixes = [*[_CLASSES] * (classes > 2), *[_GROUPS] * has_group_head]
        self.side_releases = (
            SideRelease(HISTOGRAM, 1, share=0.07),
            SideRelease(CORRELATIONS, 1, share=0.02),
            *(SideRelease(name, 1, share=0.005) for name in mixes),
        )
        self._variances: dict[str, float] = {}

    def opening(self) -> Sequence[Exchange]:
        return (
            Exchange(HISTOGRAM, self._count, self._keep_counts),
            Exchange(CORRELATIONS, self._multiply, self._keep_correlations),
        )

    def _count(self, site: SiteView) -> dict[str, Answer]:
        spec, declared = site.state.spec, [side.what for side in self.side_releases]
        self._variances = {name: site.planned_variance(name) for name in (*declared, DP_SGD)}
        points = np.concatenate([curve.points for curve in spec.curves])
        entries = np.ones(len(points)), (points, np.arange(len(points)))
        chosen = sparse.csr_array(entries, (spec.input_shape[0], len(points)))
        outcomes = np.eye(2)[(np.arange(len(spec.classes)) == spec.positive).astype(int)]
        # One line more than there are groups, for rows that have none.
        by_cell = np.broadcast_to(outcomes, (len(spec.groups) + 1, *outcomes.shape))
        answers = {
            HISTOGRAM: site.ask(
                OuterSum(HISTOGRAM, chosen, len(spec.curves) ** 0.5, by_cell=by_cell)
            )
        }
        mixes = Histogram(_CLASSES, ["label"]), Histogram(_GROUPS, ["group"])
        return answers | {one.name: site.ask(one) for one in mixes if one.name in declared}

    def _keep_counts(self, state: State, total: Total) -> None:
        spec, rows = state.spec, max(1, sum(state.site_rows.values()))
        noise = {name: _rounded(variance**0.5) for name, variance in self._variances.items()}
        counts = np.zeros((spec.input_shape[0], 2))
        counts[np.concatenate([curve.points for curve in spec.curves])] = total.values[HISTOGRAM]
        count_noise = _rounded(noise[HISTOGRAM] * len(spec.curves) ** 0.5)
        state.sums[HISTOGRAM] = counts = counts.round(2)
        state.sums[NOISE] = np.array([rows, count_noise, noise[DP_SGD]], float)
        # A column with few points counts the outcomes with less noise.
        weights = np.array([1 / len(curve.points) for curve in spec.curves])
        outcomes = np.average([counts[curve.points].sum(0) for curve in spec.curves], 0, weights)
        mixes = [_mix(outcomes[:: 1 if spec.positive else -1], count_noise / weights.sum() ** 0.5)]
        if _CLASSES in noise:
            mixes = [_mix(total.values[_CLASSES], noise[_CLASSES])]
        if _GROUPS in noise:
            mixes.append(_mix(total.values[_GROUPS], noise[_GROUPS]))
            known = total.values[_GROUPS].sum() + noise[_GROUPS] * len(spec.groups) ** 0.5
            state.sums[KNOWN] = np.clip([known / rows], 0.01, 1)
        state.sums[MIX] = np.concatenate(mixes)
        if not state.weights[WEIGHT].any():  # as against those of an earlier run
            state.weights[BIAS] = on_grid(np.log(state.sums[MIX])).astype(np.float32)
        self._geometry = geometry_of(spec, state.sums)
        each = zip(spec.curves, self._geometry.shares, strict=True)
        curves = (c.model_copy(update={"shares": tuple(s.round(6).tolist())}) for c, s in each)
        state.spec = spec.model_copy(update={"curves": tuple(curves)})

    def _multiply(self, site: SiteView) -> Contribution:
        if (columns := len(site.state.spec.curves)) > _MOST_CORRELATED:
            return np.zeros(1)
        # Without noise, nothing is gained by cutting a row short.
        longest = _LONG_ROW if self._variances[CORRELATIONS] else 64 * _LONG_ROW
        return site.ask(OuterSum(CORRELATIONS, self._geometry.input_trends, longest * columns))

    def _keep_correlations(self, state: State, total: Total) -> None:
        if total.values.ndim == 2:
            rows, noise = self._geometry.rows, _rounded((total.variance or 0) ** 0.5)
            state.sums[CORRELATIONS] = correlations_of(total.values / rows, noise / rows)


class AdditiveTraining(Training):
    _trainer: AdditiveTrainer

    def init(self, state: State) -> None:
        super().init(state)
        self.copies_of_weights = _COPIES

    def exchanges(self, round_: int) -> Sequence[Exchange]:
        def told(exchange: Exchange) -> Exchange:
            def contribute(site: SiteView) -> Contribution:
                self._trainer.tell(site.state.spec, site.state.sums)
                return exchange.contribute(site)

            return replace(exchange, contribute=contribute)

        return [told(one) for one in super().exchanges(round_)]

    def after_rounds(self, state: State) -> None:
        """The last step finishes the weights, unless it was forfeited or never came."""
        self._trainer.tell(state.spec, state.sums)
        state.weights = last = self._trainer.finished(state.weights, state.sums)
        super().after_rounds(state)
        if state.weights is not last:
            state.weights = made_monotone(state.spec, state.weights, self._trainer.steps)


def _mix(counts: np.ndarray, deviation: float) -> np.ndarray:
    padded = counts.clip(0) + 1 + deviation
    return np.asarray(padded / padded.sum())


def _rounded(value: float) -> float:
    """The last bits of an encrypted sum, or of a site's accountant, must not reach the model."""
    return float(f"{value:.4g}")
