"""Calibration: two closing sums that end in a curve, and a first guess at any cut-off."""

from collections.abc import Callable, Sequence

import numpy as np

from secure_dbfed.core.answers import Answer, Total
from secure_dbfed.core.plan import SideRelease
from secure_dbfed.core.queries import Histogram
from secure_dbfed.fairness import calibration
from secure_dbfed.fairness.calibration import Calibration, Population
from secure_dbfed.fairness.confusion import Axis
from secure_dbfed.fairness.criteria import Aim
from secure_dbfed.federation.stage import Exchange, SiteView, Stage, State
from secure_dbfed.models.spec import ModelSpec

SCORES, LABELS = "calibration-scores", "calibration-labels"

_MOST_CURVES = 20
_QUANTILES = 48


class Calibrating(Stage[Calibration]):
    positive: Population  # the positive label's scores, once the curve is fitted

    def __init__(self, classes: int, aim: Aim | None, *, by_person: bool, reach: float) -> None:
        """Log-odds beyond `reach` all get one score."""
        self._aim, self._reach = aim, reach
        # An error matters more with a cut-off, and a person's several rows multiply the noise.
        share, curves = 0.2 if by_person else 0.08 if aim else 0.04, _curves(classes)
        to_locate = 0.15 if by_person else 0.25
        self.side_releases = (
            SideRelease(SCORES, curves, share * to_locate),
            SideRelease(LABELS, curves, share * (1 - to_locate)),
        )
        self._typical: dict[int, np.ndarray] = {}  # scores, by class
        self._edges: dict[int, np.ndarray] = {}

    def closing(self) -> Sequence[Exchange]:
        return (
            Exchange(SCORES, self._count_scores, self._locate),
            Exchange(LABELS, self._count_labels, self._fit),
        )

    def _count_scores(self, site: SiteView) -> dict[str, Answer]:
        deviation = np.sqrt(site.planned_variance(SCORES))
        edges = calibration.first_edges(site.state.counted_rows, deviation, self._reach)
        return _for_each_label(site, SCORES, lambda label: [("log-odds", label, edges)])

    def _locate(self, state: State, total: Total) -> None:
        deviation = np.sqrt(round(total.variance or 0, 6))
        for label, counts in total.values.items():
            self._typical[int(label)] = calibration.typical_scores(counts, deviation, self._reach)

    def _count_labels(self, site: SiteView) -> dict[str, Answer]:
        rows, deviation = site.state.counted_rows, np.sqrt(site.planned_variance(LABELS))
        if site.state.people.most > 1:  # fewer bins keep the noise out of the overall rate
            deviation *= 3
        for label, typical in self._typical.items():
            self._edges[label] = calibration.second_edges(typical, rows, deviation)
        return _for_each_label(
            site, LABELS, lambda label: [("log-odds", label, self._edges[label]), ("label", label)]
        )

    def _fit(self, state: State, total: Total) -> None:
        spec, variance = state.spec, round(total.variance or 0, 6)
        # Noise in a curve moves the decision at one half. A cut-off does not rest on that point.
        freedom = 4.0 if self._aim else 1.0
        found: dict[int, Population] = {}
        for label in _labels(spec):
            typical, edges = self._typical[label], self._edges[label]
            counts = total.values[str(label)]
            found[label] = calibration.fit_curve(
                label, typical, edges, counts, variance, freedom, self._reach
            )
        self.positive = positive = found[spec.positive]
        cut_off = positive.cut_off(self._aim) if self._aim else None
        curves = tuple(one.curve for one in found.values())
        self.result = Calibration(curves=curves, quantiles=positive.quantiles(_QUANTILES))
        state.spec = spec.model_copy(update={"calibration": self.result, "cut_off": cut_off})


def _curves(classes: int) -> int:
    return classes if 2 < classes <= _MOST_CURVES else 1


def _labels(spec: ModelSpec) -> Sequence[int]:
    return range(len(spec.classes)) if _curves(len(spec.classes)) > 1 else [spec.positive]


def _for_each_label(
    site: SiteView, name: str, axes: Callable[[int], Sequence[Axis]]
) -> dict[str, Answer]:
    labels = _labels(site.state.spec)
    return {str(label): site.ask(Histogram(name, axes(label), index=label)) for label in labels}
