"""Whether evaluated rows show a target as met, and what its rule cost."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from secure_dbfed.errors import listing
from secure_dbfed.fairness import metrics
from secure_dbfed.fairness.assessment import Vocabulary, collapsed_to, number
from secure_dbfed.fairness.bootstrap import CONFIDENCE
from secure_dbfed.fairness.confusion import Margins, parts_and_bases, ratio
from secure_dbfed.fairness.criteria import CRITERIA, Target, metric_of
from secure_dbfed.fairness.measurable import Measurable
from secure_dbfed.fairness.noised import rate_interval
from secure_dbfed.fairness.person_bootstrap import as_independent
from secure_dbfed.fairness.sections import (
    FairTarget,
    GroupAccuracy,
    Summary,
)
from secure_dbfed.notices import Code, Exact, Notice


def gap_interval(
    hits: np.ndarray,
    rows: np.ndarray,
    deviation: float | np.ndarray = 0.0,
    classes: int = 2,
    compared: np.ndarray | None = None,
) -> tuple[float, float]:
    """Bounds on the largest difference between groups in hits / rows, both [..., group, class].

    Every difference gets Newcombe's interval from exact Clopper–Pearson limits, and all of them
    hold together, by Bonferroni. An empty cell could have any rate. Only the cells that are marked
    as `compared` count, which by default are all.
    """
    compared = np.ones(rows.shape, bool) if compared is None else compared
    first, second = np.nonzero(~np.eye(rows.shape[-2], dtype=bool))
    by_group = np.moveaxis(compared, -2, 0)
    pairs = by_group[first] & by_group[second]
    if not (comparisons := pairs.sum() // 2):
        return 0.0, 1.0
    low, high = rate_interval(hits, rows, deviation, classes, 1 - (1 - CONFIDENCE) / comparisons)
    rates = np.nan_to_num(ratio(hits, rows), nan=0.5).clip(0, 1)
    rates, up, down = (np.moveaxis(a, -2, 0) for a in (rates, high - rates, rates - low))
    difference = rates[first] - rates[second]
    least = (difference - np.hypot(down[first], up[second]))[pairs]
    most = (difference + np.hypot(up[first], down[second]))[pairs]
    if not (rows > 0)[compared].all():
        return max(0.0, float(least.max())), 1.0
    return max(0.0, float(least.max())), min(1.0, float(most.max()))


def judge(
    target: Target,
    before: np.ndarray,
    after: np.ndarray,
    names: Vocabulary,
    by_person: Margins | None = None,
) -> FairTarget:
    """`before` and `after` are the same rows' exact confusion counts without and with the rule.

    `by_person` are resamples of the people behind `after`.
    """
    margins, metric = Margins.of(after), metric_of(target.criterion)
    measurable = Measurable.of(margins, names.positive, by_person)
    judged, unmeasured = measurable.judged, measurable.unmeasured(target, names.groups)
    compared = measurable.compared[target.rates][..., judged]
    hits, rows = (part[target.rates][..., judged] for part in parts_and_bases(margins))
    if by_person:
        drawn = (
            part[target.rates][..., judged].swapaxes(0, 1) for part in parts_and_bases(by_person)
        )
        hits, rows = as_independent(hits, rows, *drawn)
    low, high = gap_interval(hits, rows, compared=compared)
    cells = np.argwhere(margins.actual == 0)
    empty = [f"{names.groups[group]} / {names.classes[label]}" for group, label in cells]
    met = high <= target.max_gap and not empty and not unmeasured
    old, new = (_summary(one, measurable, names) for one in (Margins.of(before), margins))
    others = [metric_of(criterion) for criterion in CRITERIA if criterion != target.criterion]
    collapsed = collapsed_to(margins)

    def worsened(name: str) -> bool:
        was, now = old.metric(name), new.metric(name)
        return isinstance(was, float) and isinstance(now, float) and now > was

    return FairTarget(
        criterion=target.criterion,
        metric=metric,
        max_gap=target.max_gap,
        verdict="met" if met else "missed" if low > target.max_gap else "inconclusive",
        gap=new.metric(metric),
        interval=[low, high],
        one_class=None if collapsed is None else names.classes[collapsed],
        empty_cells=empty,
        unmeasured_groups=unmeasured,
        widest=widest(np.where(compared, margins.rate(hits, rows), np.nan), names),
        before=old,
        after=new,
        accuracy_paid=float(metrics.accuracy(Margins.of(before)) - metrics.accuracy(margins)),
        accuracy_paid_noise=None,
        worsened=[name for name in others if worsened(name)],
    )


def widest(rates: np.ndarray, names: Vocabulary) -> dict[str, Any] | None:
    """Where rates[rate, group, judged class] lie furthest apart."""
    if not (compared := np.isfinite(rates).sum(1) > 1).any():
        return None
    with metrics.allowing_empty_cells():
        gaps = np.where(compared, np.nanmax(rates, 1) - np.nanmin(rates, 1), -1)
    rate, label = np.unravel_index(gaps.argmax(), gaps.shape)
    own = rates[rate, :, label]
    order = np.argsort(own)[: np.isfinite(own).sum()]
    return {
        "groups": [names.groups[order[-1]], names.groups[order[0]]],
        "class": names.classes[names.positive if len(names.classes) == 2 else int(label)],
        "gap": float(gaps.max()),
    }


def verdict_notices(section: FairTarget) -> Iterator[Notice]:
    if section.one_class is not None:
        yield Notice.of(
            Code.RULE_GIVES_ONE_CLASS,
            f"With the fairness rule, one class is predicted for nearly everyone: "
            f"{section.one_class!r}. Its gap does not show fairness. Try --select-share.",
        )
    if section.verdict == "missed" and section.widest:
        groups = listing(section.widest["groups"])
        where = Exact(f" The gap is {section.gap:.3f}, between the groups {groups}.")
        yield Notice.of(Code.TARGET_MISSED, "The fairness target was missed.", where)


def _summary(margins: Margins, measurable: Measurable, names: Vocabulary) -> Summary:
    values = measurable.fairness(margins)
    return Summary(
        accuracy=number(metrics.accuracy(margins)),
        fairness={name: number(value) for name, value in values.items()},
        groups=[
            GroupAccuracy(name=name, accuracy=number(accuracy))
            for name, accuracy in zip(names.groups, margins.group_accuracy, strict=True)
        ],
    )
