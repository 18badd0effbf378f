"""The further fields of an adaptation's report.json, and how a page hides their small cells."""

from collections.abc import Sequence

import numpy as np

from secure_dbfed.fairness.sections import Findings, Metrics
from secure_dbfed.parts import Count, Figure, Hidden, Interval, Part, Shared, shown
from secure_dbfed.report.disclosure import is_small, split_shown
from secure_dbfed.report.shareable import (
    hidden_share,
    hide_like,
    hide_own_sections,
    hide_scores,
    people,
    shares_shown,
)
from secure_dbfed.store.report import DataReport, Report, SiteRows


class Sent(Part):
    feature_rows: Shared[int]  # only the first release sent any
    feature_bytes: int
    updates: Shared[int]
    update_bytes: Shared[int]


class DomainRows(SiteRows):
    role: Shared[str]
    held_out_rows: int | None
    sent: Shared[Sent]


class AdaptData(DataReport):
    clients: Shared[Sequence[DomainRows]]
    held_out_only: Shared[bool] = False
    evaluated: Shared[bool] = False

    def names(self, role: str) -> list[str]:
        return [domain.name for domain in self.clients if domain.role == role]


class Selected(Part):
    name: Shared[str]
    rows: Shared[Count | None]
    selection_rate: Shared[Figure]


class Parity(Part):
    demographic_parity_gap: Shared[Figure]
    interval: Shared[Interval]
    groups: Shared[list[Selected]]


class OnTarget(Findings):
    balanced_accuracy: Shared[Figure] = None
    smallest_cell: int | None = None
    parity: Shared[Parity | None] = None


class BothModels(Part):
    name: Shared[str] = ""
    rows: Shared[int | None]
    accuracy: Shared[Figure] = None
    accuracy_interval: Shared[Interval] = None
    source_only_accuracy: Shared[Figure] = None
    source_only_accuracy_interval: Shared[Interval] = None
    gain: Shared[Figure] = None
    gain_interval: Shared[list[float] | None] = None

    @classmethod
    def of_none(cls, rows: int | None) -> "BothModels":
        """With each figure stated as null."""
        return cls(rows=rows, **dict.fromkeys(cls.model_fields.keys() - {"name", "rows"}))


class Comparison(Part):
    target: Shared[BothModels]
    target_held_out: Shared[BothModels]
    source_held_out: Shared[BothModels]
    by_target: Shared[list[BothModels]]
    agreement: float | None


class ClassMix(Part):
    source: Shared[Metrics]
    target_estimate: Shared[Metrics]


class Probe(Part):
    accuracy: Shared[float]
    interval: Shared[list[float]]
    chance: Shared[float]
    rows: Shared[int]
    by_probe: dict[str, float]


class Reconstruction(Part):
    mean_squared_error: Shared[float]
    variance_explained: Shared[float | None]


class InputRecovery(Reconstruction):
    name: Shared[str]
    rows: Shared[int]
    mean_row_squared_error: float
    identified: Shared[float]
    identified_by_chance: Shared[float]


class AdaptReport(Report, OnTarget):
    data: Shared[AdaptData]
    source_only: Shared[OnTarget | None] = None
    adapted: Shared[OnTarget | None] = None  # where the source-only model is served
    source_only_rounds: Shared[int | None] = None
    comparison: Shared[Comparison | None] = None
    class_mix: Shared[ClassMix | None] = None
    signs_of_harm: Shared[list[str] | None] = None
    recommended: Shared[str | None] = None
    chosen_by_labels: Shared[bool] = False
    probes: Shared[dict[str, Probe] | None] = None
    reconstruction: Shared[Reconstruction | None] = None
    input_recovery: Shared[Sequence[InputRecovery]] = ()

    @property
    def models(self) -> tuple[OnTarget, OnTarget] | None:
        """The adapted one and the source-only one, if it has both."""
        if self.adapted:
            return self.adapted, self
        return (self, self.source_only) if self.source_only else None


@hide_own_sections.register
def _of_adaptation(report: AdaptReport) -> None:
    if report.adapted:  # the report itself has the figures of the source-only model
        report.source_only = None
    if other := report.adapted or report.source_only:
        other.intervals = (other.intervals or {}) | dict.fromkeys(hide_like(other, report))
        # The page takes its accuracy from the comparison, and shows none of its groups.
        other.accuracy = other.majority_class_accuracy = other.intervals["accuracy"] = None
        other.groups, other.true_labels, other.fairness_among_large_groups = [], None, None
    for one in filter(None, (report, other)):
        if is_small(people(report, one.smallest_cell)):
            one.balanced_accuracy = Hidden()
        if isinstance(report.auc, Hidden):
            hide_scores(one)
        if one.parity:
            _hide_parity(one.parity)
    if report.class_mix and not report.privacy:  # then the shares are exact
        mix = report.class_mix.source
        rows = sum(one.rows for one in report.data.clients if one.role == "source")
        visible = split_shown(np.array([[round((shown(own) or 0) * rows)] for own in mix.values()]))
        mix.update({name: Hidden() for name, ok in zip(mix, visible, strict=True) if not ok})
    if both := report.comparison:
        for cases in (
            [both.target],
            [both.target_held_out],
            [both.source_held_out],
            both.by_target,
        ):
            if cases:
                _hide_accuracies(cases)


def _hide_parity(parity: Parity) -> None:
    rows = [shown(group.rows) or 0 for group in parity.groups]
    sized = split_shown(np.array(rows)[:, None])
    visible = shares_shown([group.selection_rate for group in parity.groups], rows, list(sized))
    for group, size, rate in zip(parity.groups, sized, visible, strict=True):
        if group.rows and not rate:
            group.selection_rate, group.rows = Hidden(), group.rows if size else Hidden()
            parity.demographic_parity_gap, parity.interval = Hidden(), None


def _hide_accuracies(cases: list[BothModels]) -> None:
    for name in ("accuracy", "source_only_accuracy"):
        values, rows = [getattr(one, name) for one in cases], [one.rows or 0 for one in cases]
        visible = shares_shown(values, rows, [True] * len(cases))
        for one, value, is_visible in zip(cases, values, visible, strict=True):
            kept = hidden_share(value, one.rows or 0) if len(cases) == 1 else Hidden()
            if not is_visible and isinstance(kept, Hidden):
                setattr(one, name, kept)
                setattr(one, f"{name}_interval", None)
                one.gain = Hidden()
