"""A model's accuracy, scores and fairness, as a report states them."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field, InstanceOf

from secure_dbfed.fairness.criteria import Target
from secure_dbfed.notices import Notice
from secure_dbfed.parts import Count, Figure, Hidden, Interval, Part, Shared

Metrics = dict[str, Figure]  # by the names that `metrics.fairness` gives them


class CurveStep(Part):
    score: Shared[float]
    positives: Shared[int | float]
    others: Shared[int | float]


class Scores(Part):
    auc: Shared[Figure] = None
    average_precision: Shared[Figure] = None
    brier: Shared[Figure] = None
    calibration_error: Shared[Figure] = None
    mean_score: float | None = None
    intervals: Shared[dict[str, list[float] | None] | None] = None
    curve: Shared[Sequence[CurveStep]] = ()
    calibrated: Shared[bool | None] = None

    def interval(self, name: str) -> list[float] | None:
        return (self.intervals or {}).get(name)


class ClassRates(Part):
    base_rate: Figure
    selection_rate: Shared[Figure]
    true_positive_rate: Figure
    false_positive_rate: Figure
    precision: Figure = None


class GroupAccuracy(Part):
    name: Shared[str]
    accuracy: Shared[Figure]


class Group(GroupAccuracy):
    rows: Shared[Count | None]
    accuracy_interval: Shared[Interval]
    base_rate: Shared[Figure]
    selection_rate: Shared[Figure]
    true_positive_rate: Shared[Figure]
    false_positive_rate: Shared[Figure]
    precision: Shared[Figure] = None
    precision_interval: Interval = None
    intervals: Shared[dict[str, list[float] | None] | None] = None  # of noised rates
    by_class: Shared[dict[str, ClassRates]]
    scores: Shared[Scores | None] = None


class Measured(Part):
    """The target of an adaptation may have no labels, and needs no groups."""

    accuracy: Shared[Figure]
    fairness: Shared[Metrics | None]

    def metric(self, name: str) -> Figure:
        if name == "accuracy":
            return self.accuracy
        return None if self.fairness is None else self.fairness.get(name)


class Summary(Measured):
    groups: Shared[Sequence[GroupAccuracy]]


# Why a model decides without its rule.
NotApplied = Literal[
    "already-met", "chance", "no-gain", "too-costly", "share", "not-measured", "not-counted"
]


class RuleFit(Part):
    """What the training rows say of a fairness rule."""

    aimed_gap: float
    training_gap: float | None
    missed: bool | None = None
    not_applied: Shared[NotApplied | None] = None
    groups_left_out: list[str]
    min_group_size: int | None = None
    select_share: Shared[float | None] = None
    min_recall: Shared[float | None] = None
    share_selected: float | None = None
    share_without_rule: float | None = None


class FairTarget(Part):
    criterion: Shared[str]
    metric: Shared[str]
    max_gap: Shared[float | None]  # one of these three is the target
    min_ratio: Shared[float | None] = None
    min_group_recall: Shared[float | None] = None
    applied: Shared[bool] = True  # else the model decides as it would without a rule
    verdict: Shared[Literal["met", "inconclusive", "missed"]]
    gap: Shared[Figure]  # the value of the metric
    interval: Shared[list[float] | InstanceOf[Hidden]]
    perfectly_fair: Shared[Figure] = None
    rows_to_settle: Shared[int | None] = None  # if the rates stayed as they are
    rows_if_fair: Shared[int | None] = None  # for a perfectly fair rule to be shown to meet it
    one_class: Shared[str | None]
    empty_cells: Shared[list[str] | InstanceOf[Hidden]]
    unmeasured_groups: Shared[Sequence[str]] = ()
    widest: dict[str, Any] | None  # with a field named `class`
    before: Shared[Summary]
    after: Shared[Summary]
    accuracy_paid: Shared[Figure]
    accuracy_paid_noise: Shared[float | None] = None
    worsened: Shared[list[str]]
    known_group: Shared[bool] = False
    fit: Shared[RuleFit | None] = None

    @property
    def target(self) -> Target:
        return Target.stated(self.criterion, self)


class Estimated(Measured):
    """With what is known of the uncertainty."""

    intervals: Shared[dict[str, Interval] | None]
    spread: Shared[Metrics | None] = None  # over the sites' own models, in place of intervals
    fair_target: Shared[FairTarget | None] = None
    unmeasured_groups: Shared[dict[str, list[str]] | None] = None  # that each gap leaves out
    groups_in_no_gap: Shared[
        Sequence[str]
    ] = ()  # a gap may leave out only some rates of the others
    withholds: Shared[bool] = False  # the figures are noised, and withheld where mostly noise

    def interval(self, name: str) -> Interval:
        return (self.intervals or {}).get(name)


class CellSizes(Part):
    people: list[list[float]] | None = None
    rows_of_ten_people: int


class Assessment(Estimated):
    majority_class_accuracy: Shared[Figure] = None
    one_class: Shared[str | None] = None
    fairness_among_large_groups: Shared[Metrics | None] = None
    small_groups: Shared[Sequence[str]] = ()
    # These three are of exact counts. A page shows the bounds in place of a gap that it hides.
    fairness_among_all_groups: Metrics | None = None
    gaps_at_least: dict[str, float] | None = None
    gaps_at_most: dict[str, float] | None = None
    true_labels: Shared[Metrics | None]
    perfectly_fair: Shared[Metrics | None] = None  # what equal rates show, by chance alone
    groups: Shared[list[Group]]
    without_group: Shared[Group | None] = None  # those rows count overall, and in no gap
    scores: Shared[Scores | None] = None
    test_rows_needed: Shared[int | None] = None  # in a group, to know its rates within a tenth
    cell_sizes: CellSizes | None = None  # where a person may have several test rows

    @property
    def auc(self) -> Figure:
        return self.scores.auc if self.scores else None

    def parts_of_rows(self) -> list[Group]:
        """The groups, and then any rows without one."""
        return [*self.groups, *filter(None, [self.without_group])]


class Selection(Part):
    """How much of the rows gets the positive label, and how much of the positive ones."""

    share: Shared[Figure]
    recall: Shared[Figure]
    share_interval: Shared[Interval] = None
    recall_interval: Shared[Interval] = None

    def interval(self, name: str) -> Interval:
        return self.share_interval if name == "share" else self.recall_interval


class CutOff(Selection):
    """Of the rows that it was placed on. Without intervals its figures were only foreseen."""

    score: Shared[float]
    select_share: Shared[float | None] = None
    min_recall: Shared[float | None] = None


class Proxy(Part):
    """An input that alone tells a group from the others."""

    column: Shared[str]
    group: Shared[str]
    balanced_accuracy: Shared[float]


class OwnModel(Estimated):
    name: str


class Findings(Assessment):
    """All that a report takes from the rows that a model is judged on."""

    cut_off: Shared[CutOff | None] = None
    selection: Shared[Selection | None] = (
        None  # of the test rows, if a share or recall was aimed at
    )
    clients: Sequence[OwnModel] = ()  # in a local run
    notices: list[Notice] = Field([], exclude=True)  # a report sorts them in with its others
