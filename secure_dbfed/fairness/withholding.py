"""A model's accuracy and fairness from noised counts. A figure that is mostly noise is withheld.

Gaps compare only the rates that are shown, and the findings name the groups that this leaves out.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

import numpy as np

from secure_dbfed.errors import listing
from secure_dbfed.fairness import metrics
from secure_dbfed.fairness.assessment import (
    Vocabulary,
    collapse_notices,
    collapsed_to,
    number,
    perfectly_fair,
)
from secure_dbfed.fairness.bootstrap import fairness_intervals
from secure_dbfed.fairness.confusion import parts_and_bases
from secure_dbfed.fairness.criteria import (
    CRITERIA,
    KINDS,
    LOWEST_RECALL,
    RATIO,
    TRUE_POSITIVE,
    Target,
    metric_of,
)
from secure_dbfed.fairness.evidence import Evidence
from secure_dbfed.fairness.groups import is_catch_all
from secure_dbfed.fairness.measurable import PLAIN_GAP
from secure_dbfed.fairness.noised import (
    MOST_REACH,
    USEFUL_REACH,
    NoisedMargins,
    Rates,
    Totals,
    count_or_none,
    deviations,
    noised_margins,
    rate_deviations,
    resample_with_noise,
    rows_needed,
    shares_of,
)
from secure_dbfed.fairness.sections import (
    ClassRates,
    FairTarget,
    Findings,
    Group,
    GroupAccuracy,
    Selection,
    Summary,
)
from secure_dbfed.fairness.verdict import judgement, widest
from secure_dbfed.notices import HOW_TO_MERGE, Code, Notice

_RATES = "selection_rate", "true_positive_rate", "false_positive_rate"  # as in `Margins.rates`
_WIDEST_GAP = 2 * MOST_REACH
SURELY_MOST = 0.85  # the least that the share of a class must be, for a collapse to be stated

Estimates = dict[str, tuple[float, list[float]]]  # the metrics that are shown, with their intervals


@dataclass(frozen=True)
class NoisedTable:
    counts: np.ndarray  # [group, true, predicted]
    deviation: float  # of the noise in each of those cells
    totals: Totals
    names: Vocabulary

    @property
    def effect(self) -> float:
        return self.totals.effect

    @cached_property
    def margins(self) -> NoisedMargins:
        return noised_margins(self.counts)

    @cached_property
    def rates(self) -> Rates:
        """Each is [rate, group, class]. A group that may be empty has none."""
        classes = len(self.names.classes)
        noise = rate_deviations(self.deviation, classes)
        return Rates.of(*parts_and_bases(self.margins), noise, classes, self.effect)

    @cached_property
    def accuracy(self) -> Rates:
        right, classes = self.margins.correct.sum(-1), len(self.names.classes)
        return Rates.of(right, self.margins.rows, self.deviation, classes, self.effect)

    @cached_property
    def sizes(self) -> list[int | None]:
        noise = self.deviation * len(self.names.classes)
        return [count_or_none(rows, noise) for rows in self.margins.rows]

    @cached_property
    def estimates(self) -> Estimates:
        return self.among(self.names.groups)

    def compared(self, groups: Collection[str]) -> np.ndarray:
        """Marks those of the groups that show any rate."""
        shows_one = ~np.isnan(self.rates.values).all((0, 2))
        return np.asarray(shows_one & [name in groups for name in self.names.groups])

    def among(self, groups: Collection[str]) -> Estimates:
        if (kept := self.compared(groups)).sum() < 2:
            return {}
        counts, withheld = self.counts[kept], np.isnan(self.rates.values[:, kept])
        margins, positive = noised_margins(counts, withheld), self.names.positive
        values = metrics.fairness(margins, positive)
        drawn = resample_with_noise(counts, self.deviation, withheld, self.effect)
        intervals = fairness_intervals(margins, drawn, positive)
        # Resampling is too sure of a gap where the noise is large beside a group.
        intervals |= {one.metric: self.evidence(one, kept).interval() for one in KINDS}
        found = {
            name: (float(values[name]), list(ends))
            for name, ends in intervals.items()
            if ends and np.isfinite(values[name]) and _says_something(name, *ends)
        }
        # Without its gap, a variance would be of the other classes' rates alone.
        return {n: one for n, one in found.items() if n.replace("_variance", "_gap") in found}

    def evidence(self, target: Target, kept: np.ndarray | slice = slice(None)) -> Evidence:
        """Of the groups that are `kept`."""
        classes, effect = len(self.names.classes), self.effect
        judged = target.judged(classes, self.names.positive)
        parts = *parts_and_bases(self.margins), ~np.isnan(self.rates.values)
        hits, rows, shown = (one[target.rates][:, kept][..., judged] for one in parts)
        noise = rate_deviations(self.deviation, classes)[target.rates]
        return Evidence(target, hits / effect, rows / effect, shown, noise / effect, classes)

    def unmeasured(self, target: Target) -> list[str]:
        """The groups of which a rate that this gap compares is withheld."""
        lacking = np.asarray(~self.evidence(target).compared.all((0, 2)))
        return list(compress(self.names.groups, lacking))

    def expected(self, groups: Sequence[str]) -> list[str]:
        """Without a group of the unlisted values in which no rows are seen."""
        sizes = dict(zip(self.names.groups, self.sizes, strict=True))
        return [name for name in groups if sizes[name] or not is_catch_all(name)]

    def selection(self) -> Selection:
        (table, noise), classes = self._of_all_groups(), len(self.names.classes)
        parts = parts_and_bases(noised_margins(table[None]))
        rates = Rates.of(*parts, rate_deviations(noise, classes), classes, self.effect)
        share, recall = ((rate, 0, self.names.positive) for rate in range(2))
        return Selection(
            share=number(rates.values[share]),
            recall=number(rates.values[recall]),
            share_interval=interval_of(rates, *share),
            recall_interval=interval_of(rates, *recall),
        )

    def _of_all_groups(self) -> tuple[np.ndarray, float]:
        """counts[true, predicted], and the deviation in each."""
        wrong, right = self.totals.counts.T
        if len(right) == 2:
            return np.diag(right) + np.diag(wrong)[:, ::-1], self.totals.deviation
        return self.counts.sum(0), self.deviation * np.sqrt(len(self.counts))

    def overall(self) -> tuple[NoisedMargins, bool]:
        """Of all rows as one group, and whether most of them surely get one class."""
        table, noise = self._of_all_groups()
        shares = shares_of(table.sum(0), noise * np.sqrt(len(table)), self.effect)
        return noised_margins(table[None]), bool((shares.low >= SURELY_MOST).any())


def assess_noised(
    table: NoisedTable,
    *,
    small_groups: Collection[str] = (),
    collapse_cause: str | None = None,
    auc: float | None = None,
) -> Findings:
    """As `assess` does for exact counts."""
    names, accuracy, found = table.names, table.totals.accuracy(), table.estimates
    every = metrics.fairness(table.margins, names.positive).keys()
    large = [name for name in names.groups if name not in small_groups]
    is_same = (table.compared(large) == table.compared(names.groups)).all()
    among_large = found if is_same else table.among(large)
    truth = {}
    if found:
        perfect = noised_margins(
            table.counts[table.compared(names.groups)]
        ).with_perfect_predictions()
        truth = metrics.fairness(perfect, names.positive)
    shares = table.totals.class_shares().values
    majority = number(shares[table.totals.counts.sum(1).argmax()])
    overall, is_one_class = table.overall()
    top = collapsed_to(overall) if is_one_class else None
    notices = list(_withheld_notices(table))
    if top is not None:
        notices += collapse_notices(overall, names, collapse_cause, auc, is_exact=False)
    elif majority is not None and accuracy.values <= majority:
        notices.append(not_shown_better())
    return Findings(
        accuracy=number(accuracy.values),
        majority_class_accuracy=majority,
        one_class=None if top is None else names.classes[top],
        fairness={name: found[name][0] if name in found else None for name in every},
        fairness_among_large_groups={
            name: among_large[name][0] if name in among_large else None for name in every
        },
        small_groups=[name for name in names.groups if name in small_groups],
        intervals={name: found[name][1] if name in found else None for name in every}
        | {"accuracy": interval_of(accuracy)},
        true_labels={name: number(truth[name]) if name in found else None for name in every},
        perfectly_fair=perfectly_fair(table.evidence(one) for one in KINDS if one.metric in found),
        groups=_groups(table),
        unmeasured_groups={metric_of(one): table.unmeasured(Target(one)) for one in CRITERIA},
        groups_in_no_gap=list(compress(names.groups, ~table.compared(names.groups))),
        withholds=True,
        test_rows_needed=rows_needed(table.deviation, len(names.classes), table.effect),
        notices=notices,
    )


def not_shown_better() -> Notice:
    text = "The model is not shown to be more accurate than predicting the majority class."
    return Notice.of(Code.NO_BETTER_THAN_GUESSING, text)


def judge_noised(target: Target, before: NoisedTable, after: NoisedTable) -> FairTarget:
    """As `judge` does for exact counts. A group that could not be measured rules out "met"."""
    names, metric, evidence = after.names, target.metric, after.evidence(target)
    old, new, classes = _summary(before), _summary(after), len(names.classes)
    lacking = after.unmeasured(target)  # "(other)" too, since noise can hide a small group in it
    judged = judgement(evidence, after.counts.sum(), is_complete=not lacking)
    if metric not in after.estimates:  # the rates are mostly noise, so none of them may be assumed
        judged |= {"verdict": "inconclusive", "interval": [0.0, 1.0], "rows_to_settle": None}
    overall, is_one_class = after.overall()
    top = collapsed_to(overall) if is_one_class else None
    was, now = before.totals.accuracy().values, after.totals.accuracy().values
    # Both are of the same rows, so only their noise can set them apart by chance.
    spread = after.totals.deviation * np.sqrt(2 * classes) / max(after.totals.counts.sum(), 1)

    def worsened(name: str) -> bool:
        first, second = before.estimates.get(name), after.estimates.get(name)
        return bool(first and second and second[1][0] > first[1][1])

    return FairTarget(
        **judged,
        gap=new.metric(metric),
        one_class=None if top is None else names.classes[top],
        empty_cells=lacking,
        unmeasured_groups=after.unmeasured(target),
        widest=widest(evidence.rates, names) if metric in after.estimates else None,
        before=old,
        after=new,
        accuracy_paid=number(was - now),
        accuracy_paid_noise=float(deviations() * spread),
        worsened=[name for name in map(metric_of, CRITERIA) if name != metric and worsened(name)],
    )


def _says_something(metric: str, low: float, high: float) -> bool:
    if metric == "skewed_error_ratio":
        return high <= 4 * low
    if metric in (RATIO, LOWEST_RECALL):  # the best is 1
        low, high = 1 - high, 1 - low
    if metric.endswith("_variance"):  # of two rates, it is half of their gap's square
        low, high = (2 * low) ** 0.5, (2 * high) ** 0.5
    return high - low <= _WIDEST_GAP or low >= PLAIN_GAP


def interval_of(rates: Rates, *place: int) -> list[float] | None:
    ends = [float(rates.low[place]), float(rates.high[place])]
    return None if np.isnan(ends[0]) else ends


def _groups(table: NoisedTable) -> list[Group]:
    names, margins, rates, classes = table.names, table.margins, table.rates, table.counts.shape[1]
    base = Rates.of(margins.actual, margins.rows[:, None], table.deviation, classes, table.effect)
    noise = rate_deviations(table.deviation, classes)[TRUE_POSITIVE]  # it sums as many cells
    precision = Rates.of(margins.correct, margins.predicted, noise, classes, table.effect)
    each = {name: Rates(*(one[n] for one in rates)) for n, name in enumerate(_RATES)}
    each = {"base_rate": base, **each, "precision": precision}

    def rates_of(group: int, label: int) -> dict[str, float | None]:
        return {name: number(one.values[group, label]) for name, one in each.items()}

    return [
        Group(
            name=name,
            rows=table.sizes[group],
            accuracy=number(table.accuracy.values[group]),
            accuracy_interval=interval_of(table.accuracy, group),
            **rates_of(group, names.positive),
            precision_interval=interval_of(precision, group, names.positive),
            intervals={name: interval_of(one, group, names.positive) for name, one in each.items()},
            by_class={
                label: ClassRates(**rates_of(group, n)) for n, label in enumerate(names.classes)
            },
        )
        for group, name in enumerate(names.groups)
    ]


def _summary(table: NoisedTable) -> Summary:
    every, found = metrics.fairness(table.margins, table.names.positive), table.estimates
    return Summary(
        accuracy=number(table.totals.accuracy().values),
        fairness={name: found[name][0] if name in found else None for name in every},
        groups=[
            GroupAccuracy(name=name, accuracy=number(accuracy))
            for name, accuracy in zip(table.names.groups, table.accuracy.values, strict=True)
        ],
    )


def _withheld_notices(table: NoisedTable) -> Iterator[Notice]:
    classes = len(table.names.classes)
    lacking = {name for one in CRITERIA for name in table.unmeasured(Target(one))}
    groups = table.expected([name for name in table.names.groups if name in lacking])
    gaps = [metric_of(one) for one in CRITERIA if metric_of(one) not in table.estimates]
    if not (groups or gaps):
        return
    found = "Some gaps are withheld, since the test rows are too few for the noise."
    if groups:
        found = (
            f"The test rows of {listing(groups)} are too few for the noise, in all or of one "
            "outcome. Some of their rates are withheld, so a gap may be missing or too small."
        )
    in_a_group = rows_needed(table.deviation, classes, table.effect)
    in_a_class = rows_needed(table.deviation / np.sqrt(classes), classes, table.effect)
    yield Notice.of(
        Code.NOISY_TEST_COUNTS,
        f"{found} To know a rate within {USEFUL_REACH:g} would take about "
        f"{in_a_group:,} test rows in a group, and {in_a_class:,} of an "
        "outcome for the rates within it. More rows, a larger --dp-epsilon, fewer sites or shared "
        "noise would help. Without --dp-epsilon, the evaluate command gives exact figures on rows "
        "not trained on.",
        f" {HOW_TO_MERGE}" * bool(groups and len(table.expected(table.names.groups)) > 2),
    )
