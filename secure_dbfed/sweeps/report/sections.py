"""The fields of a sweep's report.json. Only a field that is declared `Shared` reaches its page."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from pydantic import Field

from secure_dbfed.fairness.criteria import BOUNDS, Target, metric_of
from secure_dbfed.fairness.groups import is_catch_all
from secure_dbfed.fairness.sections import Measured
from secure_dbfed.parts import Count, Figure, Interval, Part, Shared
from secure_dbfed.registry import title_of
from secure_dbfed.store.report import DataReport, Guarantee, Noticed, RunReport, TrainingReport

_SHORT = {
    "demographic-parity": "parity",
    "equal-opportunity": "opportunity",
    "equalized-odds": "odds",
    "min-ratio": "ratio",
    "min-group-recall": "group recall",
}


class Setting(NamedTuple):
    method: str
    dp_epsilon: float | None  # as requested
    fair: str | None
    max_gap: float | None
    variant: str = ""  # the values of any other options that the sweep varies
    min_ratio: float | None = None
    min_group_recall: float | None = None

    @property
    def target(self) -> Target | None:
        return Target.stated(self.fair, self) if self.fair else None

    @property
    def budget(self) -> str:
        return "no DP" if self.dp_epsilon is None else f"ε = {self.dp_epsilon:g}"

    @property
    def rule(self) -> str:
        return f"{_SHORT[aim.name]} target {aim.bound:g}" if (aim := self.target) else "no rule"

    @property
    def model(self) -> str:
        parts = title_of(self.method), self.variant, self.fair and self.rule
        return ", ".join(filter(None, parts))


class Validation(Measured):
    trivial: bool
    groups_without_rows: list[str]


class Leakage(Part):
    auc: float | None = None


class SweptRun(RunReport):
    name: Shared[str]
    variant: Shared[str] = ""
    dropped: Shared[Sequence[str]] = ()  # beyond the columns that all runs leave out
    training: Shared[TrainingReport]
    validation: Validation | None
    leakage: Leakage | None = None

    @property
    def setting(self) -> Setting:
        epsilon = self.privacy.requested_epsilon if self.privacy else None
        rule = self.fair_target
        bounds: dict[str, Any] = rule.target.bounds if rule else {"max_gap": None}
        return Setting(
            self.method, epsilon, rule.criterion if rule else None, variant=self.variant, **bounds
        )

    def metric(self, name: str) -> Figure:
        return self.auc if name == "auc" else super().metric(name)

    def interval(self, name: str) -> Interval:
        return (
            self.scores.interval(name) if name == "auc" and self.scores else super().interval(name)
        )

    def left_out_of(self, metric: str) -> list[str]:
        """The groups that its gap does not compare, but for a catch-all that shows no rows."""
        empty = {one.name for one in self.groups if is_catch_all(one.name) and not one.rows}
        named = (self.unmeasured_groups or {}).get(metric, ())
        return [name for name in named if name not in empty]


class OfSetting(Part):
    method: Shared[str]
    dp_epsilon: Shared[float | None]
    fair: Shared[str | None]
    max_gap: Shared[float | None]
    variant: Shared[str] = ""
    min_ratio: Shared[float | None] = None
    min_group_recall: Shared[float | None] = None

    @property
    def setting(self) -> Setting:
        return Setting(*(getattr(self, name) for name in Setting._fields))


class Spread(Part):
    """Over the seeds."""

    mean: Shared[Figure] = None
    deviation: Shared[float | None] = None


class GroupSpreads(Part):
    name: Shared[str]
    rows: Shared[Count | None]
    accuracy: Shared[Spread]
    auc: Shared[Spread] = Spread()
    accuracy_lost_to_dp: Shared[Spread]


class SettingResult(OfSetting):
    runs: Shared[list[str]]
    accuracy: Shared[Spread]
    demographic_parity_gap: Shared[Spread]
    equal_opportunity_gap: Shared[Spread]
    equalized_odds_gap: Shared[Spread]
    auc: Shared[Spread] = Spread()
    verdicts: Shared[list[str]]
    one_class: Shared[bool]
    groups: Shared[list[GroupSpreads]]
    # For each gap that is shown, the groups that any seed leaves out of it.
    unmeasured_groups: Shared[dict[str, list[str]]] = Field(default_factory=dict)
    validation_withheld: Shared[bool] = False
    pareto: Shared[bool] = False
    leakage: Shared[Spread] = Spread()

    def spread(self, metric: str) -> Spread:
        found: Spread = getattr(self, metric)
        return found


class Difference(Part):
    mean: Shared[Figure]
    interval: Shared[list[float] | None]


class Differences(OfSetting):
    seeds: Shared[int]
    accuracy: Shared[Difference]
    demographic_parity_gap: Shared[Difference]
    equal_opportunity_gap: Shared[Difference]
    equalized_odds_gap: Shared[Difference]


class Comparison(Differences):
    baseline: Shared[str]


class Alternative(Differences):
    """A setting that drops inputs, less the same one with them."""

    dropped: Shared[list[str]]
    auc: Shared[Difference]


class Recommendation(OfSetting):
    run: Shared[str]
    validation_accuracy: float
    validation_gap: Shared[Figure]
    within_goal: Shared[bool | None]


class Goal(Part):
    criterion: Shared[str]
    max_gap: Shared[float | None]
    min_ratio: Shared[float | None] = None
    min_group_recall: Shared[float | None] = None

    @property
    def target(self) -> Target | None:
        is_set = any(getattr(self, name) is not None for name in BOUNDS)
        return Target.stated(self.criterion, self) if is_set else None

    @property
    def metric(self) -> str:
        return Target.stated(self.criterion, self).metric


class Failure(Part):
    name: str
    error: str  # it may quote a cell


class SweepData(DataReport):
    validation_rows: Shared[int]


class SweepPrivacy(Guarantee):
    trainings: Shared[int]
    extra_epsilon: Shared[float] = 0.0  # of the counts, added by basic composition
    extra_delta: Shared[float] = 0.0


class SweepReport(Noticed):
    kind: str
    data: Shared[SweepData | None]  # None if no run has finished
    seeds: Shared[list[int]]
    redraw: Shared[bool] = False
    criteria: Shared[list[str]]
    privacy: Shared[SweepPrivacy | None]
    no_guarantee: Shared[str | None]
    goal: Shared[Goal]
    recommendations: Shared[list[Recommendation]]
    settings: Shared[list[SettingResult]]
    comparisons: Shared[Sequence[Comparison]] = ()
    alternatives: Shared[Sequence[Alternative]] = ()
    failures: list[Failure]
    runs: Shared[list[SweptRun]]

    @property
    def gaps(self) -> list[str]:
        """The metrics of its criteria."""
        return list(map(metric_of, self.criteria))

    @property
    def is_audited(self) -> bool:
        return any(row.leakage.mean is not None for row in self.settings)

    def run(self, name: str) -> SweptRun:
        return next(run for run in self.runs if run.name == name)
