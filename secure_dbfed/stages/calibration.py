"""Calibration on top of any method: two closing sums that end in a curve, and any cut-off."""

from collections.abc import Callable, Sequence

import numpy as np

from secure_dbfed.core.plan import SideRelease
from secure_dbfed.core.queries import Answer, Histogram, Total
from secure_dbfed.fairness import calibration
from secure_dbfed.fairness.calibration import Calibration, Population
from secure_dbfed.fairness.confusion import Axis
from secure_dbfed.federation.stage import Exchange, SiteView, State
from secure_dbfed.methods.method import Method
from secure_dbfed.methods.wrapping import Wrapper
from secure_dbfed.models.spec import ModelSpec

SCORES, LABELS = "calibration-scores", "calibration-labels"

_MOST_CURVES = 20
_QUANTILES = 48


class WithCalibration(Wrapper):
    def __init__(self, base: Method, classes: int) -> None:
        # A cut-off is read off the same counts, and an error in it matters more.
        wants_cut_off = base.config.select_share or base.config.min_recall
        share, curves = 0.08 if wants_cut_off else 0.04, _curves(classes)
        releases = SideRelease(SCORES, curves, share / 4), SideRelease(LABELS, curves, share * 0.75)
        super().__init__(base, releases)

    def own_closing(self) -> Sequence[Exchange]:
        return Exchange(SCORES, _count_scores, _locate), Exchange(LABELS, _count_labels, self._fit)

    def _fit(self, state: State, total: Total) -> None:
        spec, config, variance = state.spec, self.config, round(total.variance or 0, 6)
        # Noise in a curve moves the decision at one half. A cut-off does not rest on that point.
        wants_cut_off = config.select_share or config.min_recall
        freedom = 4.0 if wants_cut_off else 1.0
        found: dict[int, Population] = {}
        for label in _labels(spec):
            typical, edges = (state.fitting.pop(f"{part} {label}") for part in (SCORES, LABELS))
            counts = total.values[str(label)]
            found[label] = calibration.fit_curve(label, typical, edges, counts, variance, freedom)
        positive, cut_off = found[spec.positive], None
        if wants_cut_off:
            cut_off = positive.cut_off(share=config.select_share, recall=config.min_recall)
        curves = tuple(one.curve for one in found.values())
        fitted = Calibration(curves=curves, quantiles=positive.quantiles(_QUANTILES))
        state.spec = spec.model_copy(update={"calibration": fitted, "cut_off": cut_off})


def _curves(classes: int) -> int:
    return classes if 2 < classes <= _MOST_CURVES else 1


def _labels(spec: ModelSpec) -> Sequence[int]:
    return range(len(spec.classes)) if _curves(len(spec.classes)) > 1 else [spec.positive]


def _for_each_label(
    site: SiteView, name: str, axes: Callable[[int], Sequence[Axis]]
) -> dict[str, Answer]:
    labels = _labels(site.state.spec)
    return {str(label): site.ask(Histogram(name, axes(label), index=label)) for label in labels}


def _count_scores(site: SiteView) -> dict[str, Answer]:
    rows = sum(site.state.site_rows.values())
    edges = calibration.first_edges(rows, np.sqrt(site.planned_variance(SCORES)))
    return _for_each_label(site, SCORES, lambda label: [("log-odds", label, edges)])


def _locate(state: State, total: Total) -> None:
    deviation = np.sqrt(round(total.variance or 0, 6))
    for label, counts in total.values.items():
        state.fitting[f"{SCORES} {label}"] = calibration.typical_scores(counts, deviation)


def _count_labels(site: SiteView) -> dict[str, Answer]:
    fitting, rows = site.state.fitting, sum(site.state.site_rows.values())
    deviation = np.sqrt(site.planned_variance(LABELS))

    def axes(label: int) -> Sequence[Axis]:
        edges = calibration.second_edges(fitting[f"{SCORES} {label}"], rows, deviation)
        fitting[f"{LABELS} {label}"] = edges
        return [("log-odds", label, edges), ("label", label)]

    return _for_each_label(site, LABELS, axes)
