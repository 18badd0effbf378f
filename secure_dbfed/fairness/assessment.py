"""One model's accuracy and fairness on labelled rows, as it is reported."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np

from secure_dbfed.errors import listing
from secure_dbfed.fairness import metrics
from secure_dbfed.fairness.bootstrap import (
    percentile_interval,
    proportion_interval,
    resample,
)
from secure_dbfed.fairness.confusion import Margins
from secure_dbfed.fairness.criteria import CRITERIA, KINDS, LOWEST_RECALL, Target, metric_of
from secure_dbfed.fairness.evidence import Evidence
from secure_dbfed.fairness.measurable import FEWEST_RELIABLE_ROWS, Measurable
from secure_dbfed.fairness.person_bootstrap import as_independent
from secure_dbfed.fairness.sections import (
    CellSizes,
    ClassRates,
    Findings,
    Group,
    Metrics,
    OwnModel,
)
from secure_dbfed.notices import HOW_TO_MERGE, Code, Exact, Notice

COLLAPSED_SHARE = 0.98
RARE_SHARE = 0.2  # for a rarer outcome, accuracy says little
_CROWDED_SHARE = 0.9  # enough for a collapse, if the class is true of half of the rows at most


@dataclass(frozen=True)
class Vocabulary:
    """The names behind class and group numbers."""

    classes: Sequence[str]
    groups: Sequence[str]
    positive: int

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.groups), len(self.classes)


def number(value: Any) -> float | None:
    return float(value) if np.isfinite(value) else None


def assess(
    counts: np.ndarray,
    names: Vocabulary,
    *,
    small_groups: Collection[str] = (),
    collapse_cause: str | None = None,
    auc: float | None = None,
    by_person: Margins | None = None,
) -> Findings:
    """Of exact counts.

    The metrics cover the groups that can be measured, and `fairness_among_large_groups` also
    leaves out the `small_groups`. If the model has collapsed,
    `one_class` is set and the first notice says so. It ends with the sentence `collapse_cause`.
    Pass the `auc` of scores that rank well: a rare outcome is then not judged by accuracy.
    `by_person` are resamples of people, which then take the place of resampled rows.
    """
    margins, resampled = Margins.of(counts), by_person or resample(counts)
    measurable = Measurable.of(margins, names.positive, by_person)
    values, intervals = measurable.fairness(), measurable.intervals(resampled)
    intervals["accuracy"] = percentile_interval(metrics.accuracy(resampled))
    shown = [
        measurable.evidence(one, by_person) for one in KINDS if np.isfinite(values[one.metric])
    ]
    intervals = dict.fromkeys(values) | intervals
    intervals |= {one.target.metric: one.interval() for one in shown if one.target.is_floor}
    truth = measurable.fairness(margins.with_perfect_predictions())
    large = np.array([name not in small_groups for name in names.groups])
    among_large, among_all = (
        measurable.fairness(margins.only(large)),
        metrics.fairness(margins, names.positive),
    )
    unmeasured = {metric_of(c): measurable.unmeasured(Target(c), names.groups) for c in CRITERIA}
    at_least, at_most = measurable.rough_gaps()
    return Findings(
        accuracy=number(metrics.accuracy(margins)),
        majority_class_accuracy=number(_class_shares(margins)[1].max()),
        one_class=None if (top := collapsed_to(margins)) is None else names.classes[top],
        fairness={name: number(value) for name, value in values.items()},
        fairness_among_large_groups={name: number(value) for name, value in among_large.items()},
        fairness_among_all_groups={name: number(value) for name, value in among_all.items()},
        unmeasured_groups=unmeasured,
        groups_in_no_gap=list(compress(names.groups, np.asarray(~measurable.compared.any((0, 2))))),
        gaps_at_least=at_least,
        gaps_at_most=at_most,
        small_groups=[name for name in names.groups if name in small_groups],
        intervals={name: list(ends) if ends else None for name, ends in intervals.items()},
        true_labels={name: number(value) for name, value in truth.items()},
        perfectly_fair=perfectly_fair(shown),
        groups=_groups(margins, names, by_person),
        notices=[
            *collapse_notices(margins, names, collapse_cause, auc),
            *_undefined(margins.only(measurable.compared[0].any(-1)), names),
            *_thin_cells(margins, names, unmeasured["demographic_parity_gap"]),
        ],
    )


def perfectly_fair(shown: Iterable[Evidence]) -> Metrics:
    """Equal recalls may still be low, so a floor on them has no such figure."""
    found = {one.target.metric: one.by_chance() for one in shown}
    return {one.metric: found.get(one.metric) for one in KINDS if one.metric != LOWEST_RECALL}


def average(by_site: Mapping[str, Findings]) -> Findings:
    """The mean and the sample deviation over the sites' own models, on the same rows."""

    def combine(items: Sequence[Any], statistic: Any) -> Any:
        if isinstance(items[0], dict):
            return {key: combine([item[key] for item in items], statistic) for key in items[0]}
        if any(item is None for item in items):
            return None
        return statistic(items) if isinstance(items[0], float) else items[0]

    def mean(items: Sequence[float]) -> float:
        return float(np.mean(items))

    def deviation(items: Sequence[float]) -> float | None:
        return float(np.std(items, ddof=1)) if len(items) > 1 else None

    found = list(by_site.values())
    groups = zip(*([group.content() for group in one.groups] for one in found), strict=True)
    merged = combine([one.content() for one in found], mean)
    together = Findings.model_validate(merged | {"groups": [combine(own, mean) for own in groups]})
    # Intervals, curves and each model's cells have no mean.
    together.intervals = None
    for group in together.parts_of_rows():
        group.accuracy_interval = group.precision_interval = None
    for scores in filter(
        None, (together.scores, *(one.scores for one in together.parts_of_rows()))
    ):
        scores.intervals, scores.curve = None, []
    if sizes := together.cell_sizes:
        together.cell_sizes = CellSizes(rows_of_ten_people=sizes.rows_of_ten_people)
    headlines = [{"accuracy": one.accuracy, **(one.fairness or {})} for one in found]
    together.spread = combine(headlines, deviation)
    together.clients = [
        OwnModel(name=name, accuracy=own.accuracy, fairness=own.fairness, intervals=own.intervals)
        for name, own in by_site.items()
    ]
    common = [notice for notice in found[0].notices if all(notice in one.notices for one in found)]
    together.notices = common + [
        notice.of_one(name)
        for name, own in by_site.items()
        for notice in own.notices
        if notice not in common
    ]
    return together


def _groups(margins: Margins, names: Vocabulary, by_person: Margins | None) -> list[Group]:
    rates = {
        "base_rate": margins.base_rates,
        "selection_rate": margins.selection_rates,
        "true_positive_rate": margins.true_positive_rates,
        "false_positive_rate": margins.false_positive_rates,
        "precision": margins.precisions,
    }

    def intervals(parts: Callable[[Margins], tuple[np.ndarray, np.ndarray]]) -> list[list[float]]:
        counts = as_independent(*parts(margins), *parts(by_person)) if by_person else parts(margins)
        return [list(map(float, ends)) for ends in zip(*proportion_interval(*counts), strict=True)]

    of_accuracy = intervals(lambda one: (one.correct.sum(-1), one.rows))
    of_precision = intervals(
        lambda one: (one.correct[..., names.positive], one.predicted[..., names.positive])
    )

    def rates_of(group: int, label: int) -> dict[str, float | None]:
        return {name: number(values[group, label]) for name, values in rates.items()}

    return [
        Group(
            name=name,
            rows=int(margins.rows[group]),
            accuracy=number(margins.group_accuracy[group]),
            accuracy_interval=of_accuracy[group],
            precision_interval=of_precision[group],
            **rates_of(group, names.positive),
            by_class={
                label: ClassRates(**rates_of(group, i)) for i, label in enumerate(names.classes)
            },
        )
        for group, name in enumerate(names.groups)
    ]


def _class_shares(margins: Margins) -> tuple[np.ndarray, np.ndarray]:
    rows = margins.rows.sum()
    return margins.rate(margins.predicted.sum(0), rows), margins.rate(margins.actual.sum(0), rows)


def collapsed_to(margins: Margins) -> int | None:
    """The class that is predicted for nearly everyone, if there is one."""
    shares, actual = _class_shares(margins)
    top = int(shares.argmax())
    # A rare class is rightly predicted rarely, so the others must also be under-predicted.
    crowded = shares[top] >= COLLAPSED_SHARE and 1 - shares[top] <= (1 - actual[top]) / 2
    overrun = shares[top] >= _CROWDED_SHARE and actual[top] <= 0.5
    return top if crowded or overrun else None


def collapse_notices(
    margins: Margins,
    names: Vocabulary,
    cause: str | None,
    auc: float | None,
    *,
    is_exact: bool = True,
) -> Iterator[Notice]:
    def told(exact: str, rough: str = "") -> str | Exact:
        return Exact(exact, rough) if is_exact else rough

    shares, actual = _class_shares(margins)
    top, positive = collapsed_to(margins), names.positive
    if auc is not None and actual[positive] < RARE_SHARE and top != positive:
        if top is not None:
            few = told(f"only {shares[positive]:.1%}", "few")
            ranking = "Its scores do rank the rows", told(f", with an AUC of {auc:.3f}")
            yield rare_outcome(names.classes[positive], few, *ranking)
    elif top is not None:
        yield Notice.of(
            Code.COLLAPSED,
            f"The model has collapsed: it predicts {names.classes[top]!r} for ",
            told(f"{shares[top]:.1%}", "nearly all"),
            " of the rows. Its small gaps do not show fairness.",
            told(f" The majority class alone has accuracy {actual.max():.3f}."),
            f" {cause}" if cause else "",
        )
    elif metrics.accuracy(margins) <= actual.max():
        yield no_better_than_guessing(actual.max())


def rare_outcome(label: str, share: str | Exact, *ranking: str | Exact) -> Notice:
    return Notice.of(
        Code.RARE_OUTCOME,
        f"The outcome is rare, and the model gives {label!r} to ",
        share,
        " of the rows, so its small gaps do not show fairness. ",
        *ranking,
        ". Use them, or place the cut-off with --min-recall or --select-share.",
    )


def no_better_than_guessing(majority: float) -> Notice:
    text = "The model is no more accurate than always predicting the majority class"
    return Notice.of(Code.NO_BETTER_THAN_GUESSING, text, Exact(f" ({majority:.3f})"), ".")


def _undefined(margins: Margins, names: Vocabulary) -> Iterator[Notice]:
    """Say why a metric is missing, where its absence could be read as good news."""
    flawless = [names.groups[g] for g in np.flatnonzero(margins.group_accuracy == 1).tolist()]
    if (margins.rows > 0).sum() < 2:
        text = "Fewer than two groups have enough evaluated rows, so fairness cannot be measured."
        yield Notice.of(Code.ONE_GROUP, text)
    elif flawless and metrics.accuracy(margins) < 1:
        yield Notice.of(
            Code.GROUPS_WITHOUT_ERRORS,
            "The skewed error ratio is infinite, and so is not shown: some groups have errors, ",
            Exact(f"and these have none: {listing(flawless)}.", "and others have none."),
        )


def _thin_cells(margins: Margins, names: Vocabulary, left_out: Sequence[str]) -> Iterator[Notice]:
    rows = dict(zip(names.groups, margins.rows.tolist(), strict=True))
    cells = {
        f"{group} / {label}": count
        for group, counts in zip(names.groups, margins.actual.tolist(), strict=True)
        for label, count in zip(names.classes, counts, strict=True)
        if rows[group] and group not in left_out
    }
    few = f"fewer than {FEWEST_RELIABLE_ROWS} evaluated rows"
    if found := [group for group in left_out if not rows[group]]:
        text = f"Groups with no evaluated rows are left out of every metric: {listing(found)}."
        yield Notice.of(Code.EMPTY_GROUPS, text)
    if found := [group for group in left_out if rows[group]]:
        text = f"No gap covers {listing(found)}, whose evaluated rows are too few to measure."
        yield Notice.of(Code.UNMEASURED_GROUPS, text, f" {HOW_TO_MERGE}" * (len(rows) > 2))
    if found := [g for g in rows if 0 < rows[g] < FEWEST_RELIABLE_ROWS and g not in left_out]:
        text = f"Tiny groups, with {few}, make the gaps unreliable: {listing(found)}."
        yield Notice.of(Code.TINY_GROUPS, text)
    if found := [cell for cell, count in cells.items() if not count]:
        text = "Empty cells (group / class) are left out of the gaps, which may hide a larger one"
        yield Notice.of(Code.EMPTY_CELLS, text, Exact(f": {listing(found)}"), ".")
    if found := [cell for cell, count in cells.items() if 0 < count < FEWEST_RELIABLE_ROWS]:
        text = f"Opportunity and odds gaps are unreliable in cells (group / class) with {few}"
        yield Notice.of(Code.THIN_CELLS, text, Exact(f": {listing(found)}"), ".")
